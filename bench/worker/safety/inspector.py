"""The part of a side that loads and steps a rank file with its memory watched. The process serves for nothing else."""

import runpy
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from bench.faults import position, tensor_of
from bench.worker.safety.cuda_sanitizer import Launches, find_sanitizer
from bench.worker.safety.fences import POISONS, Fences, Origin
from bench.worker.safety.lines import Lines
from bench.worker.safety.native import Watch
from flatstep.files.rank_files import rank_file_name
from flatstep.training.runtime import compiled_regions
from flatstep.workloads import batches, sharding
from flatten.jobs.allocator import avoid_page_faults
from flatten.jobs.rank import Rank


class Inspector:
    """Steps a rank with its tensors between fences and its kit's kernels watched."""

    def __init__(self, rank: Rank, device: torch.device, uncaptured: Callable[[], AbstractContextManager[None]]):
        """Within `uncaptured` the rank steps without its CUDA graph."""
        self._rank, self._device, self._uncaptured = rank, device, uncaptured
        self._damaging_line = 0

    def load(self, folder: str, name: str) -> None:
        avoid_page_faults()
        self._lines = Lines(Path(folder, rank_file_name(name, dist.get_rank())))
        self._fences = Fences(self._device, self._lines.running, guard_pages=self._device.type == "cpu")
        self._launches = Launches(self._lines)
        self.watch = Watch(self._fences, self._lines)
        run_path, resize = runpy.run_path, torch.UntypedStorage.resize_

        def run_kit(*args: Any, **kwargs: Any) -> dict[str, Any]:
            namespace = run_path(*args, **kwargs)
            if {"build", "with_header", "FLAGS"} <= namespace.keys():
                self.watch.take_over(namespace["build"].__globals__)
            if "CudaLibrary" in namespace:
                self._launches.take_over(namespace)
            return namespace

        def resize_unless_fenced(storage: torch.UntypedStorage, nbytes: int) -> Any:
            """A step may free a storage and later take it back, as fsdp does. A fenced one just stays."""
            return resize(storage, nbytes) if storage.resizable() or nbytes > storage.nbytes() else storage

        runpy.run_path = run_kit
        torch.UntypedStorage.resize_ = resize_unless_fenced  # type: ignore[assignment, method-assign]
        torch.compiler.set_stance("force_eager")  # or dynamo would trace the fences
        compiled_regions.call_for_real = _unwatched()(compiled_regions.call_for_real)
        with self._fences:
            self._rank.load(folder, name)

    def run(self, poison: int, poisoned: list[Origin] | None = None, suspect: Origin | None = None) -> dict[str, Any]:
        """One step on the prepared inputs. The margins of the `suspect` tensors are checked after every line."""
        fences = self._fences
        fences.poison, fences.poisoned, fences.damage = POISONS[poison], poisoned, None
        self._enclose_inputs()
        with self._uncaptured(), nullcontext() if suspect is None else self._checking_lines(suspect), fences:
            self._rank.run()
        fences.check(fences.live)
        fences.sweep()
        report = {
            "digests": self._rank.digests(),
            "origins": list(fences.origins),
            "has_cuda_kernels": self._launches.has_kernels,
            "can_sanitize": self._launches.has_kernels and bool(find_sanitizer()),
            "damaged": None,
        }
        if damage := fences.damage:
            finding = f"The step writes {position(damage.offset, damage.nbytes, tensor_of(damage.origin))}."
            where = f"\nAt {self._lines.quote(self._damaging_line)}" if self._damaging_line else ""
            report |= {"damaged": damage.origin, "finding": finding + where}
        return report

    def quote(self, line: int) -> str:
        return self._lines.quote(line)

    def sanitize(self) -> dict[str, str]:
        """One step on the prepared inputs, whose CUDA launches are then repeated under compute-sanitizer."""
        with tempfile.TemporaryDirectory() as folder:
            with self._uncaptured(), self._launches.saving(Path(folder)):
                # An optimizer's kernel gets addresses in a table, which the sanitizer's process could not use.
                self._rank.run_model()
            return self._launches.sanitize()

    def _enclose_inputs(self) -> None:
        model = self._rank.model
        inputs = {f"parameter {name}": sharding.local(x) for name, x in self._rank.params.items()}
        inputs |= {f"buffer {name}": sharding.local(x) for name, x in model.named_buffers()}
        inputs |= {f"batch {name}": x for name, x in batches.tensors(self._rank.batch).items()}
        if self._rank.part == "update":
            inputs.clear()
        if self._rank.optimizer and self._rank.part != "model":
            inputs |= self._rank.optimizer.tensors()
        by_memory = defaultdict(list)
        for name, tensor in inputs.items():
            if tensor.layout == torch.strided and tensor.device == self._device and tensor.numel():
                by_memory[tensor.untyped_storage().data_ptr()].append(name)
        for names in by_memory.values():
            self._fences.enclose([inputs[name] for name in names], names[0])

    @contextmanager
    def _checking_lines(self, suspect: Origin) -> Iterator[None]:
        fences, last_line = self._fences, 0

        def trace(frame: FrameType, event: str, _argument: Any) -> Any:
            nonlocal last_line
            if frame.f_code.co_filename != str(self._lines.file):
                return None
            if not self._damaging_line and not fences.is_capturing():
                with torch._C.DisableTorchFunction():
                    fences.check([fence for fence in fences.live if fence.origin == suspect])
                self._damaging_line = last_line if fences.damage else 0
            last_line = self._lines.running(frame.f_back) if event == "return" else frame.f_lineno
            return trace

        for fence in fences.live:  # such as a scratch buffer, which still has the damage of the last step
            fences.mend(fence)
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(None)


@contextmanager
def _unwatched() -> Iterator[None]:
    """A function that the script has compiled is not the candidate's, and has its bits only as it is compiled."""
    watcher = sys.gettrace()
    sys.settrace(None)
    try:
        with torch.compiler.set_stance("default"):
            yield
    finally:
        sys.settrace(watcher)
