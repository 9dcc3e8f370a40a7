"""See which of a call's outputs the script sends gradients into, without changing its autograd graph."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import get_gradient_edge

from flatstep.files.layout import Layout
from flatstep.workloads.parts import is_plain, laid_out
from flatstep.workloads.sharding import local, spec_of, spread
from flatstep.workloads.uses import graph_nodes

Tensors = dict[str, Tensor]


class SeedWatcher:
    """An output's gradient may also come from inside, as that of the logits does from the loss. That is taken off."""

    def __init__(
        self,
        outputs: Tensors,
        arguments: Tensors,
        on_start: Callable[[], None],
        on_end: Callable[[Tensors, list[str]], None],
    ):
        """`on_end` also gets the outputs whose gradient from inside the script looks at, through a hook or `.grad`."""
        self._on_start, self._on_end = on_start, on_end
        self._outputs = weakref.WeakValueDictionary(outputs)
        self._seeds: Tensors = {}
        self._watched: list[str] = []
        self._inner: Tensors = {}
        self._handles: list[Any] = []
        self._is_running = False
        edges = {name: get_gradient_edge(x) for name, x in outputs.items() if x.requires_grad}
        names = {(edge.node, edge.output_nr): name for name, edge in edges.items()}
        for name, edge in edges.items():  # on the node, since the script may yet write to the tensor
            self._handles.append(edge.node.register_prehook(partial(self._note_total, name, edge.output_nr)))
        for node in graph_nodes((x.grad_fn for x in outputs.values()), until={x.grad_fn for x in arguments.values()}):
            for at, edge in enumerate(node.next_functions):
                if edge in names:
                    self._handles.append(node.register_hook(partial(self._note_inner, names[edge], at)))

    def _note_total(self, name: str, at: int, grads: tuple[Tensor | None, ...]) -> None:
        if not self._is_running:
            self._is_running = True
            Variable._execution_engine.queue_callback(self._finish)
            self._on_start()
        total, inner = grads[at], self._inner.pop(name, None)
        if total is None:
            return
        total, spec = local(total), spec_of(total)
        if not is_plain(total):
            return
        if inner is not None and (output := self._outputs.get(name)) is not None:
            self._watched += [name] if output._backward_hooks or output.retains_grad else []
        if inner is None or not torch.equal(total, inner):
            self._seeds[name] = spread(on_host(total if inner is None else (total - inner).contiguous()), spec)

    def _note_inner(self, name: str, at: int, grads: tuple[Tensor | None, ...], _: object) -> None:
        if (grad := grads[at]) is not None and is_plain(grad := local(grad)):
            self._inner[name] = self._inner[name] + grad.detach() if name in self._inner else grad.detach()

    def _finish(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._on_end(self._seeds, self._watched)


def on_host(tensor: Tensor) -> Tensor:
    """A copy with the same layout. It takes none of a GPU's memory, of which training may have none to spare."""
    return laid_out(Layout.of(tensor), tensor.detach().cpu())
