"""Why a call on a worker failed. Those who handle a failure go by this, and never by its message."""

import re
from typing import Literal

Cause = Literal["refusal", "no_room", "code", "branch", "memory", "device", "network", "peer", "silence"]
"""
refusal: flatstep refused the workload. no_room: it did so because the workload cannot fit.
code: other code raised. branch: the rank file's `expect` did, since the model would take another branch here.
memory: an allocation failed. device, network: the GPU or the process group failed.
peer: another rank has gone, and this one is only a witness. silence: the process died, or gave no answer.
"""

# These libraries raise plain errors, so their words are all that there is to go by.
_OUT_OF_MEMORY_TEXTS = (
    r"MemoryError|can't allocate memory|std::bad_alloc|Cannot allocate memory",  # the host
    r"out of memory|OUT_OF_MEMORY|cudaErrorMemoryAllocation",  # CUDA's runtime and driver; NCCL and Triton quote them
    r"CU[A-Z]+_(STATUS_)?\w*ALLOC(ATION)?_FAILED",  # cuBLAS, cuDNN, cuFFT, cuSOLVER and the like
    r"Failed to CUDA (host )?c?alloc",  # NCCL
)
_OUT_OF_MEMORY = re.compile("|".join(_OUT_OF_MEMORY_TEXTS))
_PEER_LOST = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


def cause_in(words_of_a_library: str) -> Cause | None:
    if _PEER_LOST.search(words_of_a_library):
        return "peer"
    return "memory" if _OUT_OF_MEMORY.search(words_of_a_library) else None
