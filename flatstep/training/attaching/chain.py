"""Hand a flat call's gradients to autograd block by block, through a chain of nodes.

The call's own node starts the backward pass. Each further node lets that go on until its block's gradients are there.
So DDP reduces one block while the next is computed, and accumulating needs no second set of gradients.
"""

import weakref
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable

from flatstep.files.uses import owner_of

Tensors = dict[str, Tensor]


def by_block(uses: Sequence[str], blocks: Sequence[str]) -> list[list[str]]:
    """The keys of the uses, in their order, cut wherever another block begins."""

    def block_of(key: str) -> str | None:
        return next((block for block in blocks if owner_of(key).startswith(f"{block}.")), None)

    return [list(keys) for _, keys in groupby(uses, block_of)]


class Chain:
    """The nodes behind one call's own. Make it before any of the tensors that they will get."""

    def __init__(self, device: torch.device) -> None:
        self.token = torch.empty(0, device=device)
        """What passes from node to node. By its device, autograd chooses their thread and their stream."""
        # Autograd runs the ready node with the highest number. With this one, a link waits for those that it has fed.
        self._number = torch.empty(0, requires_grad=True)[...].grad_fn._sequence_nr()  # type: ignore[union-attr]
        self._passes = weakref.WeakValueDictionary[int, _BackwardPass]()
        """A hook or another thread may start a second one. Autograd owns each, so one that fails is freed too."""

    def link(self, groups: Sequence[list[str]], sources: Tensors) -> Tensor:
        """Make a node for each group of uses. Returns the tensor that leads to the first."""
        token = self.token
        for keys in reversed(groups):
            token = _Link.apply(self, keys, token, *map(sources.__getitem__, keys))
            token.grad_fn._set_sequence_nr(self._number)
        return token

    def start(self, ready: Tensors, pieces: Iterator[Tensors], expected: frozenset[str]) -> None:
        """Begin a backward pass. Of the uses whose gradients are still to be computed, only the `expected` get one."""
        started = self._passes[torch._C._current_graph_task_id()] = _BackwardPass(ready, pieces, expected)
        Variable._execution_engine.queue_callback(started.finish)

    def take(self, keys: list[str]) -> list[Tensor | None]:
        running = self._passes.get(torch._C._current_graph_task_id())
        return running.take(keys) if running else [None] * len(keys)


class _BackwardPass:
    def __init__(self, ready: Tensors, pieces: Iterator[Tensors], expected: frozenset[str]) -> None:
        self._ready, self._pieces, self._expected = ready, pieces, expected

    def take(self, keys: list[str]) -> list[Tensor | None]:
        wanted = self._expected.intersection(keys)
        while not wanted <= self._ready.keys() and (piece := next(self._pieces, None)) is not None:
            self._ready |= piece
            piece.clear()  # autograd copies a gradient that anything else still holds
        return [self._ready.pop(key, None) for key in keys]

    def finish(self) -> None:
        """Autograd skips the nodes that a pass does not need. The file still ends, as it may restore some state."""
        for _ in self._pieces:
            pass


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, keys: list[str], _next: Tensor, *_sources: Tensor) -> Tensor:
        ctx.chain, ctx.keys = chain, keys
        ctx.set_materialize_grads(False)
        return chain.token.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, ctx.chain.token, *ctx.chain.take(ctx.keys)
