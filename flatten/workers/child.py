"""A forked rank: join the team's process group, then run the controller's calls on one object."""

import contextlib
import ctypes
import faulthandler
import os
import pkgutil
import signal
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any

from flatten.errors import FlatstepError
from flatten.workers.channel import Channel

_PR_SET_PDEATHSIG = 1
_NEVER = timedelta(hours=24)  # the controller keeps the deadlines
_PACKAGES = Path(__file__).resolve().parents[2]


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def serve(address: str, team: int, parent: int) -> None:
    os.setpgid(0, 0)
    die_with_parent()
    if os.getppid() != parent:
        return
    with contextlib.suppress(OSError):  # should the machine run out of memory, let it take this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # "where are you?", after a timeout
    controller = Channel.connect(address, rank=int(os.environ["RANK"]), pid=os.getpid(), team=team)
    job: Any = None
    while (call := controller.receive()) is not None:
        try:
            result = None
            if call["method"] == "join":
                _join(**call["arguments"])
            elif call["method"] == "start":
                job = pkgutil.resolve_name(call["arguments"].pop("job"))(**call["arguments"])
            else:
                result = getattr(job, call["method"])(**call["arguments"])
            controller.send({"result": result})
        except BaseException as error:
            controller.send({"error": _describe(error), "refusal": isinstance(error, FlatstepError)})


def _join(store: str, device_type: str) -> None:
    import torch
    import torch.distributed as dist

    device = None
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device else "gloo",
        store=dist.FileStore(store, int(os.environ["WORLD_SIZE"])),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=_NEVER,
        device_id=device,
    )


def _describe(error: BaseException) -> str:
    """The error, and then the frames of the user's or the candidate's code, where there are any."""
    if isinstance(error, FlatstepError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not _is_library(frame.filename)]
    lines = [
        f"{Path(frame.filename).name}, line {frame.lineno}, in {frame.name}: {(frame.line or '')[:300]}"
        for frame in (theirs or frames)[-6:]
    ]
    return "\n".join(["".join(traceback.format_exception_only(error)).strip()[:4000], *lines])


def _is_library(filename: str) -> bool:
    ours = tuple(f"{_PACKAGES / package}/" for package in ("agent", "bench", "flatten"))
    return filename.startswith((*ours, "<")) or "/lib/python" in filename
