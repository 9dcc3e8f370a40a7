"""A checksum of a tensor's bytes, made on its device."""

import torch

_ROW = 1 << 16


class Digester:
    """Sums each 32-bit word times a random odd 64-bit key of its position, modulo 2**64.

    Two tensors that differ anywhere agree with a chance of about 2**-32. Words of 64 bits would be
    quicker, but two flipped sign bits would then cancel. All NaNs count as one value.
    """

    def __init__(self, key: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(key)
        keys = torch.randint(-(2**63), 2**63 - 1, (2, _ROW), generator=generator).bitwise_or_(1)
        self._column_keys, self._row_keys = keys.to(device)
        # On a CPU a row at a time stays in cache; a GPU wants few large kernels.
        self._rows_at_once = 256 if device.type == "cuda" else 1

    def __call__(self, tensor: torch.Tensor) -> str:
        words = _words(canonical_nans(tensor).to(self._column_keys.device))
        whole = words.numel() // _ROW * _ROW
        total = (words[whole:] * self._column_keys[: words.numel() - whole]).sum()
        if whole:
            parts = words[:whole].view(-1, _ROW).split(self._rows_at_once)
            rows = torch.cat([(part * self._column_keys).sum(1) for part in parts])
            keys = self._row_keys.repeat(-(-len(rows) // _ROW))[: len(rows)]
            total += (rows * keys).sum()
        return f"{int(total) % 2**64:016x}"


def canonical_nans(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as real numbers with one NaN: a NaN's sign and payload follow the order of operands."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.sum().isnan():
        return tensor.masked_fill(tensor.isnan(), float("nan"))
    return tensor


def _words(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    if flat.itemsize >= 4:
        return flat.view(torch.int32)
    return flat.view(torch.int16 if flat.itemsize == 2 else torch.uint8)
