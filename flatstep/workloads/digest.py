"""A checksum of a tensor's bytes, made on its device."""

import math
from collections.abc import Mapping

import torch
import xxhash

from flatstep.files.layout import Layout

_ROW = 1 << 16
_ROWS_AT_ONCE = 64  # 32 MiB of products, which a step that keeps its own pool of memory cannot share


class Digester:
    """All NaNs count as one value. Digests compare only between digesters of one key and kind of device."""

    def __init__(self, key: int, device: torch.device) -> None:
        self._key = key
        self._checksum = None if device.type == "cpu" else Checksum(key, device)

    def __call__(self, tensor: torch.Tensor) -> str:
        dense = canonical_nans(tensor.detach()).resolve_neg().contiguous()
        flat = dense.as_strided((dense.numel(),), (1,))
        if self._checksum and not flat.is_cpu:
            return f"{self._checksum(flat):016x}"
        return xxhash.xxh3_64_hexdigest(flat.view(torch.uint8).numpy().data, self._key)


class Checksum:
    """For tensors that would be slow to copy to the host: the sum of each 32-bit word times a random odd
    64-bit key of its position, modulo 2**64.

    Two tensors that differ anywhere agree with a chance of about 2**-32. Words of 64 bits would be
    quicker, but two flipped sign bits would then cancel.
    """

    def __init__(self, key: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(key)
        keys = torch.randint(-(2**63), 2**63 - 1, (2, _ROW), generator=generator).bitwise_or_(1)
        self._column_keys, self._row_keys = keys.to(device)

    def __call__(self, flat: torch.Tensor) -> int:
        words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.itemsize, torch.int32))
        whole = words.numel() // _ROW * _ROW
        total = (words[whole:] * self._column_keys[: words.numel() - whole]).sum()
        if whole:
            parts = words[:whole].view(-1, _ROW).split(_ROWS_AT_ONCE)
            rows = torch.cat([(part * self._column_keys).sum(1) for part in parts])
            keys = self._row_keys.repeat(-(-len(rows) // _ROW))[: len(rows)]
            total += (rows * keys).sum()
        return int(total) % 2**64


def described_digests(tensors: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, str]:
    """Each tensor's layout and checksum, for a check against eager during training."""
    digest = Digester(0, device)
    return {name: f"{Layout.of(tensor)} {digest(tensor)}" for name, tensor in tensors.items()}


def rng_states(device: torch.device) -> dict[str, torch.Tensor]:
    on_gpu = {"CUDA RNG state": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"RNG state": torch.default_generator.get_state(), **on_gpu}


def set_rng_states(states: Mapping[str, torch.Tensor], device: torch.device) -> None:
    """Takes some or all of what `rng_states` gives."""
    if "RNG state" in states:
        torch.default_generator.set_state(states["RNG state"])
    if "CUDA RNG state" in states:
        torch.cuda.set_rng_state(states["CUDA RNG state"], device)


def canonical_nans(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as real numbers with one NaN: a NaN's sign and payload follow the order of operands."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point() and tensor.itemsize > 1 and math.isnan(tensor.sum()):
        return tensor.masked_fill(tensor.isnan(), float("nan"))
    return tensor
