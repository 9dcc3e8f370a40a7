"""What a step must not leave behind, even when its bits are right."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from flatstep.files.manifest import changed_conditions
from flatstep.files.results import OUTPUT, gradient_of
from flatstep.files.uses import ARGUMENT
from flatstep.workloads.conditions import current_conditions

_COLLECTIVE = re.compile("gather|reduce|broadcast|scatter|to_?all|send|recv")
WAITS = ("wait", "get_future", "block_current_stream")


class Conduct:
    """Make it before the candidate is loaded."""

    def __init__(self, device: torch.device, threads: int) -> None:
        _prepare_for_compiled_functions()
        self._device = device
        self._settings = self._current_settings()
        self._python_threads = threading.active_count()
        # torch's pool of threads may yet start, and so may one for the candidate's own kernels.
        self._most_threads = len(_tasks()) + 2 * (threads - 1)
        self._children = _children()
        self._unwaited: dict[int, object] = {}

    def left_running(self) -> str | None:
        """Call this at once after the step, before anything has had the time to finish."""
        if threading.active_count() > self._python_threads:
            return "step left a Python thread running. All its work must be done when it returns"
        if self._unwaited or c10d._get_work_registry_size():
            return "step did not wait for a collective that it started"
        return None

    def complaint(self, outputs: dict[str, Any], inputs: dict[str, torch.Tensor]) -> str | None:
        # CUDA and NCCL start threads of their own at any time; the device-wide sync covers their work.
        if self._device.type == "cpu" and len(_tasks()) > self._most_threads:
            return "step started more threads than the workload's `threads` setting allows"
        if _children() - self._children:
            return "step left a process running. All its work must be done when it returns"
        if changes := changed_conditions(self._settings, self._current_settings()):
            return f"settings of the process were changed: {'; '.join(changes)}"
        return _unfit_output(outputs) or _overlap(
            {name: x for name, x in outputs.items() if not _may_overlap(name)}, inputs
        )

    @contextmanager
    def counting_collectives(self) -> Iterator[None]:
        """Follow `async_op` collectives, which torch does not. It takes time, so timed calls go without."""

        def starts(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            work = method(*args, **kwargs)
            if isinstance(work, c10d.Work):
                self._unwaited[id(work)] = work
            return work

        def ends(method: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
            self._unwaited.pop(id(work), None)
            return method(work, *args, **kwargs)

        collectives = [name for name in vars(c10d.ProcessGroup) if _COLLECTIVE.search(name)]
        with ExitStack() as stack:
            for owner, names, watcher in ((c10d.ProcessGroup, collectives, starts), (c10d.Work, WAITS, ends)):
                for name in names:
                    stack.callback(setattr, owner, name, vars(owner)[name])
                    setattr(owner, name, _method(partial(watcher, getattr(owner, name))))
            yield

    def _current_settings(self) -> dict[str, Any]:
        return current_conditions(self._device) | {
            "grad mode": torch.is_grad_enabled(),
            "inference mode": torch.is_inference_mode_enabled(),
            "dispatch": str(torch._C._dispatch_tls_local_exclude_set()),
            "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
            "flush denormals": not torch.tensor(1e-30).mul(1e-10).item(),
        }


def _prepare_for_compiled_functions() -> None:
    """A rank file may call one. The compiler's threads would stay, and so do those of autograd's first pass."""
    with torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).neg().backward()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if config := sys.modules.get("torch._inductor.config"):
        config.compile_threads = 1  # type: ignore[attr-defined]
    if progress := sys.modules.get("tqdm"):
        progress.tqdm.monitor_interval = 0


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)  # a partial would not bind `self`


def _tasks() -> list[Path]:
    return list(Path("/proc/self/task").iterdir())


def _children() -> set[str]:
    listing = Path("/proc/thread-self/children")
    return set(listing.read_text().split()) if listing.exists() else set()


def _unfit_output(outputs: dict[str, Any]) -> str | None:
    for name, output in outputs.items():
        if type(output) is not torch.Tensor:
            return f"the {name} is a {type(output).__name__}, and outputs must be plain tensors"
        if output.is_inference():
            return f"the {name} is an inference tensor, which breaks clipping and accumulation"
        if output.requires_grad:
            return f"the {name} requires grad"
    return None


def _may_overlap(name: str) -> bool:
    """A model may return views, and may pass an output's gradient straight on to an argument."""
    return name.startswith((OUTPUT, gradient_of(ARGUMENT)))


def _overlap(outputs: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor]) -> str | None:
    """Training writes to gradients in place, so each needs memory of its own."""
    spans = sorted(
        (tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, name)
        for name, tensor in (inputs | outputs).items()
        if tensor.numel()
    )
    for (_, end, first), (start, _, second) in pairwise(spans):
        if start < end and (first in outputs or second in outputs):
            return f"the {first} and the {second} share memory"
    return None
