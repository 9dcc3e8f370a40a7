"""Find the tensors of a workload that each stress can be aimed at: its labels, masks, tokens and routers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flatten.ir.stresses import BATCH_SCALES, Aim

_CHOICES = ("topk", "argmax", "argmin", "sort", "argsort", "max", "kthvalue")
_SIGN_TESTS = {("lt", 0), ("ge", 0), ("le", -1), ("gt", -1)}
_MASKED_SCORE = -1e4  # an additive mask holds zeros and one value up to this


def find_aims(
    step: Callable[[], None], weights: Mapping[str, Tensor], batch: Mapping[str, Tensor], more: Sequence[Any]
) -> dict[str, list[Aim]]:
    """`step` runs on `weights` and `batch`. `more` holds the tensors of other batches, by name."""
    batch = {name: tensor for name, tensor in batch.items() if tensor.numel() and not tensor.is_complex()}
    with _Flow(weights, batch) as flow:
        step()
    levels = {name: _mask_levels(torch.cat([each[name].flatten() for each in more])) for name in batch}
    low, high = ([Aim(name, pair[end]) for name, pair in levels.items() if pair] for end in (0, 1))
    data = [Aim(name) for name in batch if not levels[name]]
    floats = [aim for aim in data if batch[aim.tensor].is_floating_point()]
    matrices = [Aim(name) for name, weight in weights.items() if weight.dim() > 1 and weight.is_floating_point()]
    ignored = [aim for aim in flow.ignored if aim.value not in (levels[aim.tensor] or ())]
    return {
        **dict.fromkeys(("ignored", "all-ignored", "one-kept"), ignored),
        **dict.fromkeys(("holes", "low-row", "all-low"), low),
        **dict.fromkeys(("high-row", "all-high"), high),
        **dict.fromkeys(("repeated", "zero-row"), data),
        **dict.fromkeys((*BATCH_SCALES, "infinite-batch", "nan-batch"), floats),
        "few": [aim for aim in data if aim not in floats],
        "idle": [Aim(name) for name in weights if name in flow.routers],
        "early-nan": matrices[:1],
        "vast-head": matrices[-1:],
    }


def _mask_levels(values: Tensor) -> tuple[float, float] | None:
    """The lower and the higher value of a mask, or None if `values` are not those of one."""
    if ((values == 0) | (values == 1)).all():
        return 0, 1
    lowest = values.min().item()
    return (lowest, 0) if lowest <= _MASKED_SCORE and ((values == 0) | (values == lowest)).all() else None


class _Origin(NamedTuple):
    integers: frozenset[str] = frozenset()
    """The tensors of the batch that this was made from, with no float on the way."""
    weights: frozenset[str] = frozenset()
    """The last matrix that went into this, and the weights after it."""
    is_data: bool = False
    """Whether the batch went into this at all."""


class _Flow(TorchDispatchMode):
    """Follows the batch's integers to the values that ops single out, and the weights to the choices of experts."""

    def __init__(self, weights: Mapping[str, Tensor], batch: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.ignored: dict[Aim, None] = {}
        self.routers: set[str] = set()
        self._batch = batch
        self._origins = {_memory(x): _Origin(weights=frozenset([name])) for name, x in weights.items()}
        for name, x in batch.items():
            self._origins[_memory(x)] = _Origin(frozenset([name] if _is_integer(x) else []), is_data=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [(x, self._origin(x)) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        self._note(func.overloadpacket.__name__, args)
        results = func(*args, **(kwargs or {}))
        integers = frozenset[str]().union(*(origin.integers for _, origin in inputs))
        is_data = any(origin.is_data for _, origin in inputs)
        is_layer = any(origin.weights and not origin.is_data and x.dim() > 1 for x, origin in inputs)
        weights = frozenset[str]().union(*(origin.weights for _, origin in inputs if not (is_layer and origin.is_data)))
        for result in tree_leaves(results):
            if isinstance(result, Tensor):
                kept = integers if _is_integer(result) else frozenset()
                self._origins[_memory(result)] = _Origin(kept, weights, is_data)
        return results

    def _note(self, op: str, args: Any) -> None:
        match op, args:
            case "nll_loss_backward" | "nll_loss2d_backward", (_, _, labels, _, _, value, *_):
                self._note_ignored(labels, value)
            case "embedding_dense_backward", (_, tokens, _, value, *_) if value >= 0:
                self._note_ignored(tokens, value)
            case "eq" | "ne", (tensor, int(value)):
                self._note_ignored(tensor, value)
            case _, (tensor, int(value)) if (op, value) in _SIGN_TESTS:
                self._note_ignored(tensor, -1)
            case _, (Tensor() as scores, *_) if op in _CHOICES and scores.is_floating_point():
                self.routers |= self._origin(scores).weights

    def _note_ignored(self, tensor: Tensor, value: int) -> None:
        for name in sorted(self._origin(tensor).integers):
            limits = torch.iinfo(self._batch[name].dtype)
            if limits.min <= value <= limits.max:
                self.ignored[Aim(name, value)] = None

    def _origin(self, tensor: Tensor) -> _Origin:
        return self._origins.get(_memory(tensor), _Origin())


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _memory(tensor: Tensor) -> int:
    """The same for a tensor and its views."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
