"""Watch a trace being made: which block each node belongs to, and which values Python read."""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from flatstep.errors import FlatstepError
from flatstep.workloads.source_lines import current_line
from flatten.tracing.collectives import make_functionally
from flatten.tracing.flop_counting import op_flops
from flatten.tracing.remat import Hollows
from flatten.tracing.scaffolding import is_on_meta
from flatten.tracing.without_ops import WithoutOps

_ACCUMULATE_GRAD = 2**64 - 1  # the sequence number of every AccumulateGrad node


class TraceWatcher(TorchDispatchMode):
    """Tags each new node's `meta` with its place in the model, and with `expect` where it needs a guard.

    The forward pass is cut into regions at the borders of the blocks. Autograd numbers its nodes in
    the order it makes them, so the number of the running node says whose backward this is.
    """

    def __init__(self, blocks: dict[str, nn.Module], units: Sequence[nn.Module], inputs: dict[str, Tensor]) -> None:
        """`units` are the inner modules that `fully_shard` would wrap, and `inputs` the step's tensors by name."""
        super().__init__()
        self.written: set[str] = set()
        self._inputs = {tensor.untyped_storage(): name for name, tensor in inputs.items()}
        self.regions: list[str | None] = [None]
        self.backward = False
        self.flops_by_dtype: Counter[torch.dtype] = Counter()
        self._blocks, self._units = blocks, units
        self._entered: set[str] = set()
        self._borders: list[int] = []
        self._region = 0
        self._hollows = Hollows()

    @contextmanager
    def recording(self) -> Iterator[None]:
        proxy_mode: Any = get_proxy_mode()
        self._graph = proxy_mode.tracer.graph
        with ExitStack() as stack:
            for unit in self._units:
                stack.enter_context(unit.register_forward_pre_hook(self._enter_unit, prepend=True, with_kwargs=True))
            for name, block in self._blocks.items():
                enter = partial(self._enter_block, f"{name}.")
                stack.enter_context(block.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(block.register_forward_hook(lambda *_: self._begin_region(None)))
            with WithoutOps(self.require_own_memory), self:
                yield

    def mark(self, tensor: torch.Tensor, **tags: Any) -> torch.Tensor:
        """Put a node with these tags into the graph: an alias of `tensor`."""
        alias: torch.Tensor = torch.ops.aten.alias.default(tensor)
        self.tag_last(**tags)
        return alias

    def tag_last(self, **tags: Any) -> None:
        next(iter(reversed(self._graph.nodes))).meta.update(tags)

    def require_own_memory(self, value: Tensor) -> None:
        """A rank file stands in for an assignment with a copy, which would not follow later writes to its source."""
        if (name := self._inputs.get(value.untyped_storage())) and not name.startswith("batch "):
            raise FlatstepError(f"{current_line()} assigns the {name} itself, so that two tensors share it. Clone it.")

    def _note_writes(self, func: Any, args: Any, kwargs: Any) -> None:
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        for each in func._schema.arguments:
            # The schemas of the batch norms hide that they update their statistics.
            if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_"):
                tensors = [x for x in pytree.tree_leaves(given.get(each.name)) if isinstance(x, Tensor)]
                self.written.update(filter(None, (self._inputs.get(x.untyped_storage()) for x in tensors)))

    def _enter_block(self, prefix: str, *_: Any) -> None:
        self._begin_region(None if prefix in self._entered else prefix)  # a second call is left unfolded
        self._entered.add(prefix)

    def _enter_unit(self, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return (args, kwargs) if self.backward else _pass_through_one_node(args, kwargs)

    def _begin_region(self, prefix: str | None) -> None:
        if not self.backward:  # checkpointing runs blocks again during backward
            self._borders.append(torch.autograd._get_sequence_nr())
            self._region = len(self.regions)
            self.regions.append(prefix)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # DTensor then calls this again, on this rank's part
        # Here and not in the export, since torch 2.11 cannot put one into a graph.
        if any(isinstance(arg, torch.Generator) for arg in (*args, *(kwargs or {}).values())):
            raise FlatstepError(f"{current_line()} uses a Generator of its own, which a rank file cannot hold.")
        if self._hollows.are_made_by(func, args):
            return self._hollows.make(func, args, kwargs or {})
        if func.namespace == "c10d":
            with self:
                return make_functionally(func, args)
        result = func(*args, **(kwargs or {}))
        self._note_writes(func, args, kwargs or {})
        running = torch._C._current_autograd_node() if self.backward else None
        if running is not None and running._sequence_nr() != _ACCUMULATE_GRAD:
            self._region = bisect.bisect_right(self._borders, running._sequence_nr())
        line = current_line()
        for node in reversed(self._graph.nodes):
            if "region" in node.meta:
                break
            node.meta.update(region=self._region, backward=self.backward, line=line)
            if node.target is func and not is_on_meta(node):
                self._guard(node, args, result)
                if not (self.backward and torch.is_grad_enabled()):  # recomputation does not count
                    self.flops_by_dtype.update(op_flops(func, args, kwargs or {}, result))
        return result

    def _guard(self, node: Any, args: Any, result: Any) -> None:
        """Python goes on with this call's number or shape, so the trace holds only while it is the same."""
        if isinstance(result, bool | int | float | complex):
            node.meta["expect"] = ("value", result)
        elif torch.Tag.dynamic_output_shape in node.target.tags:
            by_mask = any(getattr(arg, "dtype", None) == torch.bool for arg in pytree.tree_leaves(args[1:]))
            shape = list(pytree.tree_leaves(result)[0].shape)
            if (by_mask or node.target is not torch.ops.aten.index.Tensor) and all(type(n) is int for n in shape):
                node.meta["expect"] = ("shape", shape)


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tensors

    @staticmethod
    def backward(_: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return grads


def _pass_through_one_node(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """As `fully_shard` does to a block's inputs. Their gradients are then summed inside the block first."""
    leaves, spec = pytree.tree_flatten((args, kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if places:
        for place, tensor in zip(places, _Identity.apply(*(leaves[i] for i in places)), strict=True):
            leaves[place] = tensor
    args, kwargs = pytree.tree_unflatten(leaves, spec)
    return args, kwargs
