"""Erase the nodes that compute nothing: autograd's and DTensor's bookkeeping, and the tracer's own."""

from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from flatten.tracing.export import ARITHMETIC, is_dynamic

_IDENTITIES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def drop_scaffolding(graph: fx.Graph) -> None:
    # After an op such as `t_`, a tensor and its alias no longer have one layout.
    keep_aliases = any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in graph.nodes)
    for node in reversed(graph.nodes):
        if node.meta.get("seed"):
            (ones,), node.args = node.all_input_nodes, ()
            graph.erase_node(ones)
        elif _is_identity(node) and not keep_aliases:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif not node.users and (_is_on_sizes(node) or is_on_meta(node)):
            graph.erase_node(node)


def is_on_meta(node: fx.Node) -> bool:
    """For an op that has no sharding rule, DTensor derives one by running its decomposition on meta tensors."""
    results = [each for each in pytree.tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)]
    return node.op == "call_function" and bool(results) and all(each.device.type == "meta" for each in results)


def _is_on_sizes(node: fx.Node) -> bool:
    return node.target in ARITHMETIC or getattr(node.target, "__name__", "").startswith("sym_")


def _is_identity(node: Any) -> bool:
    if node.target is torch.ops.aten.view.default:
        ours, theirs = (each.meta.get("val") for each in (node, node.args[0]))
        is_static = theirs is not None and not (is_dynamic(ours) or is_dynamic(theirs))
        return is_static and (ours.shape, ours.stride()) == (theirs.shape, theirs.stride())
    return node.target in _IDENTITIES and node.meta.keys().isdisjoint(("gradient", "output", "weight"))
