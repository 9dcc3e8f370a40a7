"""The worker job that watches a rank file run, and then rewrites it."""

import inspect
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from agent.compiler.named_sizes import NamedSizes
from agent.compiler.program import Program
from agent.rewrites import NotApplicable
from bench.worker.values import Place, watching
from flatstep.files.layout import Layout
from flatstep.training.runtime.flat_step import FlatStep
from flatten.jobs.allocator import avoid_page_faults
from flatten.jobs.rank import Rank
from flatten.jobs.setup import Setup

PLAIN_TYPES = (torch.Tensor,)
"""A subclass may do anything in an op, so no rewrite touches it."""


def observe_layouts(file: Path, device: torch.device, run: Callable[[], object]) -> dict[str, Layout]:
    """The layout of each `function.variable` of `file` that is the same in all of that function's calls."""
    layouts: dict[str, Layout | None] = {}

    def see(place: Place, name: str, tensor: torch.Tensor) -> None:
        is_plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
        is_here = tensor.device == device and not (tensor.is_conj() or tensor.is_neg())
        layout, key = Layout.of(tensor) if is_plain and is_here else None, f"{place.function}.{name}"
        if layouts.setdefault(key, layout) != layout:
            layouts[key] = None

    with watching(file, see):
        run()
    return {key: layout for key, layout in layouts.items() if layout}


class Rewriter:
    """Learns the layouts of a rank file's values from a step, and hands them to a rewrite."""

    def __init__(self, key: int, skipped: Sequence[str] = (), **job: Any) -> None:
        avoid_page_faults()
        self.setup = Setup(**job)
        self.rank = Rank(self.setup, key, skipped)

    def observe(self, seed: int, **form: Any) -> dict[str, Layout]:
        self.rank.prepare(seed, part="model", **form)
        layouts = observe_layouts(self.rank.file, self.setup.mesh.device, self.rank.run)
        self.rank.model.zero_grad()
        return layouts

    def rewrite(self, name: str, layouts: list[dict[str, Any]], arguments: dict[str, Any]) -> dict[str, Any] | None:
        """`layouts` has those at each sample of the named sizes.

        Any rewrite takes `functions`, the names of the only ones that it may change.
        """
        if dist.get_rank():
            return None
        assert isinstance(self.rank.step, FlatStep)
        sizes, source = NamedSizes(self.rank.step.manifest.sizes), self.rank.file.read_text("utf-8")
        known = sizes.layouts([{key: Layout.from_json(fields) for key, fields in each.items()} for each in layouts])
        program = Program(source, known, vars(self.rank.module), self.setup.mesh.device.type, sizes)
        function = import_module(f"agent.rewrites.{name}").rewrite
        takes = ["functions", *list(inspect.signature(function).parameters)[1:]]
        try:
            if unknown := arguments.keys() - set(takes):
                raise NotApplicable(f"it takes {' and '.join(takes)}, not {', '.join(unknown)}")
            if "functions" in arguments:
                program.restrict(arguments.pop("functions"))
            text = function(program, **arguments)
        except NotApplicable as reason:
            return {"skipped": str(reason), "notes": program.notes}
        outcome = {"text": text} if text != program.source else {"skipped": "it found nothing to change"}
        return outcome | {"notes": program.notes}
