"""Why a call on a worker failed. Those who handle a failure go by this, and never by its message."""

import re
from typing import Literal

from flatstep.files.room import says_out_of_memory

Cause = Literal["refusal", "no_room", "code", "branch", "memory", "device", "network", "peer", "silence"]
"""
refusal: flatstep refused the workload. no_room: it did so because the workload cannot fit.
code: other code raised. branch: the rank file's `expect` did, since the model would take another branch here.
memory: an allocation failed. device, network: the GPU or the process group failed.
peer: another rank has gone, and this one is only a witness. silence: the process died, or gave no answer.
"""

_PEER_LOST = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


def cause_in(words_of_a_library: str) -> Cause | None:
    if _PEER_LOST.search(words_of_a_library):
        return "peer"
    return "memory" if says_out_of_memory(words_of_a_library) else None
