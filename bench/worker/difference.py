"""Say how two tensors differ."""

import torch

from flatstep.workloads.digest import canonical_nans

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ROUNDING = 64  # times the dtype's epsilon, relative to the tensor's largest element


def describe_difference(expected: torch.Tensor, found: torch.Tensor, is_private: bool = False) -> str:
    """For tensors of one dtype and shape: how many elements differ, in what way, and the first of them.

    This goes into prompts, so of a tensor that `is_private` no value is given.
    """
    expected, found = canonical_nans(expected).contiguous(), canonical_nans(found).contiguous()
    ours, theirs = (tensor.view(_BITS[tensor.itemsize]) for tensor in (expected, found))
    differs = ours != theirs
    if not differs.any():
        return "differed once, and not when the call was repeated"
    first = tuple(int(i) for i in torch.unravel_index(differs.flatten().byte().argmax(), differs.shape))
    count = f"{int(differs.sum())} of {differs.numel()} elements differ"
    example = f"at {list(first)} expected {expected[first].item()!r}, got {found[first].item()!r}"
    example = f"the first is at {list(first)}" if is_private else example
    if not expected.is_floating_point():
        return f"{count}; {example}"

    a, b = expected[differs].double(), found[differs].double()
    if not (a.isfinite().all() and b.isfinite().all()):
        return f"{count} (NaN or inf in other places); {example}"
    if (a == b).all():
        return f"{count} (signed zero); {example}"
    ulps = _ulp_distance(ours[differs], theirs[differs])
    largest = expected.double().nan_to_num(0, 0, 0).abs().max()
    is_rounding = (a - b).abs().max() <= _ROUNDING * torch.finfo(expected.dtype).eps * largest
    kind = "rounding: another order of operations" if is_rounding else "wrong values, beyond rounding"
    return f"{count}, by up to {ulps} ULP ({kind}); {example}"


def _ulp_distance(ours: torch.Tensor, theirs: torch.Tensor) -> int:
    """The most steps between two floats, given as their bits."""
    magnitude = torch.iinfo(ours.dtype).max
    a, b = (ours & magnitude).long(), (theirs & magnitude).long()
    same_sign = (ours < 0) == (theirs < 0)
    return int(torch.where(same_sign, (a - b).abs().double(), a.double() + b.double()).max())
