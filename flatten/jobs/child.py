"""A forked rank: join the team's process group, then run the controller's calls on one object."""

import contextlib
import faulthandler
import os
import pkgutil
import signal
import tempfile
import traceback
from datetime import timedelta
from operator import attrgetter
from pathlib import Path
from typing import Any

from flatstep import home
from flatstep.errors import FlatstepError
from flatstep.files.room import NoRoom
from flatstep.files.target import Target
from flatten.jobs.sandbox import build_cache, sealing
from flatten.workers.causes import Cause, cause_in
from flatten.workers.channel import Channel
from flatten.workers.team import WORKLOAD

_NEVER = timedelta(hours=24)  # the controller keeps the deadlines


def serve(scratch: str, controller: Channel, is_sandboxed: bool) -> None:
    os.setpgid(0, 0)
    with contextlib.suppress(OSError):  # should the machine run out of memory, let it take this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # "where are you?", after a timeout
    job: Any = None
    their_scratch = scratch
    while (call := controller.receive()) is not None:
        try:
            result, arguments = None, _on_this_machine(call["arguments"], their_scratch, scratch)
            if call["method"] == "join":
                their_scratch = arguments.pop("scratch")
                if is_sandboxed:
                    build_cache.fill(scratch, [WORKLOAD])
                _join(is_sandboxed=is_sandboxed, **arguments)
            elif call["method"] == "seal":
                sealing.seal_now([])
            elif call["method"] == "fill_cache":
                build_cache.fill(scratch, **arguments)
            elif call["method"] == "start":
                job = pkgutil.resolve_name(arguments.pop("job"))(**arguments)
            else:
                result = attrgetter(call["method"])(job)(**arguments)
            controller.send({"result": result})
        except BaseException as error:
            controller.send({"error": _describe(error), "cause": _cause(error)})


def _on_this_machine(arguments: dict[str, Any], their_scratch: str, scratch: str) -> dict[str, Any]:
    """Paths in the controller's private folder become this machine's, and so do the values in `by_machine`."""
    arguments |= {key: values[int(os.environ["GROUP_RANK"])] for key, values in arguments.pop("by_machine", {}).items()}
    return {key: x.replace(their_scratch, scratch) if isinstance(x, str) else x for key, x in arguments.items()}


def _join(store: str, endpoint: str | None, target: str, blocking_launches: bool, is_sandboxed: bool) -> None:
    import torch.distributed as dist

    from flatten.jobs.gpu import claim_gpu

    if blocking_launches:
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    parsed = Target.parse(target)
    device = claim_gpu(parsed.one_card) if parsed.device_type == "cuda" else None
    if endpoint:  # torchrun's own store, under a prefix that no other team has
        shared = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_NEVER)
        meeting: dist.Store = dist.PrefixStore(store, shared)
    else:
        path = str(Path(tempfile.gettempdir(), Path(store).name)) if is_sandboxed else store
        meeting = dist.FileStore(path, int(os.environ["WORLD_SIZE"]))
    with sealing.nccl_settings() if is_sandboxed and device else contextlib.nullcontext():
        dist.init_process_group(
            "nccl" if device else "gloo",
            store=meeting,
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
            timeout=_NEVER,
            device_id=device if parsed.world_size > 1 else None,  # with it NCCL starts at once, which takes seconds
        )


def _cause(error: BaseException) -> Cause:
    import torch

    from flatten.jobs.gpu import has_faulted

    if isinstance(error, FlatstepError):
        return "no_room" if isinstance(error, NoRoom) else "refusal"
    if traceback.extract_tb(error.__traceback__)[-1].name == "expect":
        return "branch"
    if cause := cause_in("".join(traceback.format_exception_only(error))):
        return cause
    if isinstance(error, torch.AcceleratorError) or has_faulted():
        return "device"
    return "network" if isinstance(error, torch.distributed.DistError) else "code"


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
    return home.owns(filename) or filename.startswith("<") or "/lib/python" in filename
