"""Model FLOPs utilisation: the share of a device's peak that goes into the model's own FLOPs."""

import re
from typing import NamedTuple

from flatstep.files.cards import name_words
from flatstep.files.manifest import Manifest
from flatstep.files.target import Target
from flatten.workers.cpu_peak import cpu_peak_tflops

# Dense bf16 TFLOPS. A card matches when its name has all the words, and the first match wins.
_PUBLISHED_BF16 = {
    "h100 nvl": 835.0,
    "h100 pcie": 756.0,
    "h100 hbm3": 989.0,  # the SXM card calls itself "H100 80GB HBM3"
    "h100 sxm": 989.0,
    "h100 sxm5": 989.0,
    "h200 nvl": None,  # not the H200's figure
    "h200": 989.0,
    "h20": 148.0,
    "a100": 312.0,
    "rtx a6000": 154.85,
    "l40s": 362.0,
    "gb200": 2500.0,
    "b200": 2250.0,
    "mi250x": 191.5,  # one GCD, which is what a rank gets
    "mi300x": 1300.0,
    "mi325x": 1300.0,
    "mi355x": 2500.0,
}


class Peak(NamedTuple):
    """A device's highest rate of multiplying and adding, and where that figure comes from."""

    tflops: float
    source: str
    """`published`, `measured` or `set`."""


def published_peak_tflops(device_name: str, dtype: str) -> float | None:
    """None for a CPU, an unknown card, a slice of one, a name that hides the variant, or a dtype with no figure."""
    words = set(name_words(device_name))
    if dtype not in ("bfloat16", "float16") or _is_slice(device_name):
        return None
    return next((peak for card, peak in _PUBLISHED_BF16.items() if set(card.split()) <= words), None)


def _is_slice(device_name: str) -> bool:
    """MIG says so in the name. A virtual GPU's name ends with its profile, as in H100-20C or H100-3-40C."""
    return "mig" in name_words(device_name) or bool(re.search(r"-\d+[ABCQ]\b", device_name))


def choose_peak(manifest: Manifest, device_name: str, override_tflops: float | None) -> Peak | None:
    """None if the only figure at hand was measured on another device."""
    if override_tflops:
        return Peak(override_tflops, "set")
    if published := published_peak_tflops(device_name, manifest.compute_dtype):
        return Peak(published, "published")
    if device_name != manifest.conditions["device"]:
        return None
    peak, target = manifest.measured_peak_tflops, Target.parse(manifest.target)
    if target.device_type == "cpu":  # a stored figure may be a matmul's rate, or come from a slower machine
        peak = max(peak, cpu_peak_tflops(manifest.compute_dtype, manifest.settings.threads, target.world_size) or 0)
    return Peak(peak, "measured")


def tflops(flops_per_rank: float, step_time_s: float) -> float:
    return flops_per_rank / step_time_s / 1e12


def mfu_percent(flops_per_rank: float, step_time_s: float, peak_tflops: float) -> float:
    return 100 * tflops(flops_per_rank, step_time_s) / peak_tflops


def mfu_text(percent: float | None) -> str:
    """Only a test on one card has none."""
    return "none, a test on one card" if percent is None else f"{percent:.2f}%"
