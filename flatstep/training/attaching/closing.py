"""What an attached model says when the script ends."""

import atexit
import ctypes
import os
import re
import time
from contextlib import suppress
from pathlib import Path

import torch

from flatstep.training.attaching.attachment import Attachment
from flatstep.training.attaching.forecast import Outlook
from flatstep.training.runtime.ledger import Counts, Ledger

_PAUSE_S, _MOST_PAUSES = 0.05, 20
_UNSEEN = (
    "No training call has reached it, so flatstep did nothing. If the script trains through another "
    "method than forward, name that in attach's methods=. If it trains a copy of the model, attach the copy. And a "
    "model that is compiled runs as it is."
)


def say_closing_words_later(attachment: Attachment) -> None:
    """The model may be gone by then, and this does not keep it."""
    atexit.register(_say, attachment.ledger, attachment.outlook, os.getpid())


def _say(ledger: Ledger, outlook: Outlook, process: int) -> None:
    if os.getpid() != process:
        return
    let_autograd_finish()
    counts = ledger.counts()
    if not (counts.flat or counts.eager):
        words = _UNSEEN
    else:
        words = outlook.forecast(counts.eager) if outlook.workloads and not counts.flat else _summary(counts)
    if os.environ.get("RANK", "0") == "0":  # the process group is gone by now
        ledger.say(f"For the model from {ledger.line}: {words}")
    if ledger.is_strict and not counts.flat:
        ledger.say("FLATSTEP is strict, and no call was flat, so the script's exit status is 1.")
        _fail_at_the_very_end()


def let_autograd_finish() -> None:
    """A card's thread frees Python's objects after `backward` has returned. If Python ends meanwhile, it aborts."""
    for _ in range(_MOST_PAUSES if torch.cuda.is_initialized() else 0):
        time.sleep(_PAUSE_S)
        with suppress(OSError):  # a thread has ended
            states = [file.read_text() for file in Path("/proc/self/task").glob("*/stat")]
            if not any(re.search(r"\(pt_autograd\w*\) R", state) for state in states):
                return


def _summary(counts: Counts) -> str:
    total = counts.flat + counts.eager
    text = f"{counts.flat:,} of {total:,} training calls were flat ({100 * counts.flat // total}%)."
    if not counts.reasons:
        return text
    return f"{text} The main reason for the others: {max(counts.reasons, key=counts.reasons.__getitem__)}"


def _fail_at_the_very_end() -> None:
    """Python's exit handlers cannot set the status. C's run later, when the script's files have been closed."""
    library = ctypes.CDLL(None)
    library["__cxa_atexit"](library["_exit"], ctypes.c_void_p(1), None)
