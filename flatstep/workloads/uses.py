"""Find each use of a tensor in an autograd graph, and get that use's gradient alone. See `flatstep.files.uses`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode

from flatstep.files.uses import CAST, key_of


class Use(NamedTuple):
    """The edge of a node that leads to the tensor."""

    node: Any
    edge: int


def has_own_grad_dtype(leaf: Tensor) -> bool:
    """Whether its gradient is not rounded to its dtype. `fully_shard` sets that from torch 2.15 on."""
    return leaf.is_leaf and leaf.grad_dtype != leaf.dtype


def copy_grad_dtype(original: Tensor, leaf: Tensor) -> Tensor:
    """Returns `leaf`, which stands for `original`."""
    if has_own_grad_dtype(original):
        leaf.grad_dtype = original.grad_dtype
    return leaf


def graph_nodes(roots: Iterable[Any], until: Any = ()) -> list[Any]:
    """All nodes from `roots` on, in the order in which autograd runs them. It does not look behind those in `until`."""
    found = dict.fromkeys(filter(None, roots))
    pending: list[Any] = list(found)
    while pending:
        node = pending.pop()
        for following, _ in () if node in until else node.next_functions:
            if following is not None and following not in found:
                found[following] = None
                pending.append(following)
    return sorted(found, key=lambda node: -node._sequence_nr())


def find_uses(outputs: Iterable[Tensor], sources: Mapping[str, Tensor]) -> dict[str, Use]:
    """By key. A cast's uses stand where autograd adds the cast's own gradient to the weight's."""
    names = {get_gradient_edge(tensor).node: name for name, tensor in sources.items()}
    uses: dict[str, list[Use]] = defaultdict(list)
    order = []
    for node in graph_nodes((output.grad_fn for output in outputs), until=names):
        if names.get(node, "").endswith(CAST):
            order += [(names[node], number) for number in range(len(uses[names[node]]))]
        for edge, (following, _) in enumerate(() if node in names else node.next_functions):
            if name := names.get(following):
                order += [] if name.endswith(CAST) else [(name, len(uses[name]))]
                uses[name].append(Use(node, edge))
    return {key_of(name, number + 1): uses[name][number] for name, number in order}


def backward_by_use(
    outputs: Sequence[Any],
    seeds: Sequence[Tensor],
    sources: Iterable[Any],
    uses: Mapping[Any, Use],
    take: Callable[[Any, Tensor], object],
    **options: Any,
) -> None:
    """Run the backward pass, and hand each use's gradient to `take`. Nothing is added up, and no `.grad` changes.

    The outputs and the sources are tensors or edges, and the `options` are those of `torch.autograd.grad`.
    """

    def divert(key: Any, edge: int, grads: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        if (grad := grads[edge]) is not None:
            take(key, grad)
        return (*grads[:edge], None, *grads[edge + 1 :])

    with ExitStack() as stack:
        for key, use in uses.items():
            stack.enter_context(use.node.register_hook(partial(divert, key, use.edge)))
        torch.autograd.grad(outputs, list(sources), seeds, allow_unused=True, **options)


def cached_casts(weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Under autocast: the very casts that its cache gives every op, by key. Those that it lacks are made."""
    for name, weight in weights.items():
        with _Catch() as catch:
            torch.mm(weight, weight)
        yield name + CAST, catch.caught


class _Catch(TorchDispatchMode):
    """The cache has no interface. So this sees what autocast passes on to a matmul, which is never run."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.mm.default:
            return func(*args, **(kwargs or {}))
        self.caught: Tensor = args[0]
        with torch.utils._python_dispatch._disable_current_modes():
            return torch.empty(())

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first call would import dynamo, which takes seconds
