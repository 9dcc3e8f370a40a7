"""The autocast that a script calls its model under, as text: a dtype, or None where there is none."""

import torch

_UNCACHED = " without its cache"  # as Lightning has it


def current_autocast(device_type: str) -> str | None:
    if not torch.is_autocast_enabled(device_type):
        return None
    dtype = str(torch.get_autocast_dtype(device_type)).removeprefix("torch.")
    return dtype if torch.is_autocast_cache_enabled() else dtype + _UNCACHED


def casting(device_type: str, autocast: str | None) -> torch.autocast:
    dtype = getattr(torch, autocast.removesuffix(_UNCACHED)) if autocast else None
    return torch.autocast(device_type, dtype, bool(autocast), cache_enabled=_UNCACHED not in (autocast or ""))


def is_cached_by_autocast(weight: torch.Tensor) -> bool:
    is_caching = torch.is_autocast_enabled(weight.device.type) and torch.is_autocast_cache_enabled()
    return is_caching and weight.dtype == torch.float32 and weight.requires_grad and weight.is_leaf
