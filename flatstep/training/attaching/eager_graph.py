"""Eager's own autograd graph for one call, kept beside the script's graph and run from the call's node.

It is built on stand-ins for the parameters and the arguments, so none of their hooks runs in it and DDP sees nothing.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from flatstep.workloads.uses import Use, backward_by_use, copy_grad_dtype, find_uses, graph_nodes

Tensors = dict[str, Tensor]
Edge = tuple[Any, int]
"""A node, and which of its results is meant."""


def stand_in(tensor: Tensor, is_leaf: bool) -> Tensor:
    """It has the same memory and count of versions. Autocast caches the casts of leaves alone."""
    with torch.enable_grad():
        # A compiled function tells a parameter from another tensor, and might take other kernels.
        leaf = nn.Parameter(tensor.detach()) if is_leaf and type(tensor) is nn.Parameter else tensor.detach()
        leaf.requires_grad_()
        return copy_grad_dtype(tensor, leaf) if is_leaf else leaf[...]


def edge_of(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


class EagerGraph:
    """Gives each use of a weight or an argument its gradient, as a file's backward half does."""

    def __init__(self, outputs: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
        self.sources, self.uses = dict(sources), find_uses(outputs.values(), sources)
        self.edges = {name: get_gradient_edge(output) for name, output in outputs.items() if output.requires_grad}
        self.waiting: list[tuple[GradientEdge, Tensor]] = []
        """What second derivatives have sent into the middle of this graph. The next pass takes it along."""

    def backward(self, seeds: Mapping[str, Tensor], retain_graph: bool) -> Tensors:
        roots, self.waiting = [*self.waiting, *((self.edges[name], seed) for name, seed in seeds.items())], []
        grads: Tensors = {}
        edges, values = zip(*roots, strict=True)
        flags = {"retain_graph": retain_graph, "create_graph": torch.is_grad_enabled()}
        backward_by_use(edges, values, self.sources.values(), self.uses, grads.__setitem__, **flags)
        return grads

    @contextmanager
    def lending_grads(self, params: Mapping[str, Tensor]) -> Iterator[None]:
        """Within this, each stand-in has its parameter's `.grad`. What the model does to that holds for both."""
        pairs = [(param, self.sources[name]) for name, param in params.items() if name in self.sources]
        for param, own in pairs:
            own.grad = param.grad
        yield
        for param, own in pairs:
            param.grad, own.grad = own.grad, None

    def tie(
        self, grads: Tensors, ties: Mapping[Edge, Tensor], call_token: Tensor, stop: Callable[[str], Exception]
    ) -> Tensors:
        """Puts gradients that were made with `create_graph=True` into the script's graph.

        `ties` has the script's tensor for each edge of this graph that stands for one. The nodes that made the
        gradients run behind one new node, which hands on each of their results alone, so that autograd adds them up
        in eager's order. Results for this graph's inner nodes wait for the call's node, which `call_token` leads to.
        """
        live = {key: grad.view_as(grad) for key, grad in grads.items() if grad.requires_grad}
        old = {*graph_nodes(edge.node for edge in self.edges.values()), *(node for node, _ in ties)}
        new = (node for node in graph_nodes((x.grad_fn for x in live.values()), until=old) if node not in old)
        crossings = {
            Use(node, at): edge for node in new for at, edge in enumerate(node.next_functions) if edge[0] in old
        }
        inner = {use: edge not in ties for use, edge in crossings.items()}
        inputs = (ties.get(edge, call_token) for edge in crossings.values())
        tied = _SecondDerivatives.apply(self, live, crossings, inner, stop, *inputs) if live else ()
        return grads | dict(zip(live, tied, strict=True))


class _SecondDerivatives(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: EagerGraph, grads: Tensors, crossings: Any, inner: Any, stop: Any, *_: Tensor) -> Any:
        ctx.stop = stop
        ctx.graph, ctx.grads, ctx.crossings, ctx.inner = graph, list(grads.values()), crossings, inner
        ctx.set_materialize_grads(False)
        return tuple(grad.detach() for grad in grads.values())

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ctx.stop("The script takes a third derivative.")
        roots = [(grad, seed) for grad, seed in zip(ctx.grads, seeds, strict=True) if seed is not None]
        found: dict[Use, Tensor] = {}
        if roots:
            targets, uses = [GradientEdge(*edge) for edge in set(ctx.crossings.values())], {x: x for x in ctx.crossings}
            grads, values = zip(*roots, strict=True)
            backward_by_use(grads, values, targets, uses, found.__setitem__, retain_graph=True)
        for use in (use for use in ctx.crossings if ctx.inner[use] and use in found):
            ctx.graph.waiting.append((GradientEdge(*ctx.crossings[use]), found.pop(use)))
        return None, None, None, None, None, *map(found.get, ctx.crossings)
