"""Trace a workload at several sizes, and on both sides of a branch on its mask, and make one trace of all that."""

from contextlib import suppress
from typing import Any, NamedTuple

from flatstep.files.fitting import Fitter
from flatstep.files.layout import Layout
from flatstep.files.size import Point
from flatstep.files.sizes import Form, Mask, Sizes, point_text
from flatstep.files.tape import Tape
from flatten.control.launcher import Say
from flatten.control.progress import counted
from flatten.control.size_plans import Plan
from flatten.folding.sizes import Unsized, first_difference, with_named_sizes
from flatten.folding.tapes import joined_tape
from flatten.folding.variants import tensors_that_decide, with_second
from flatten.ir.trace import Basis, Trace
from flatten.workers.team import Team, TeamFailure, share_out

_SAMPLES = 3
_SAMPLES_FOR_QUOTIENTS = 8  # it takes more to tell how each is rounded
_AS_IN_THE_FIRST = ("outputs", "fixed_outputs", "saved_outputs", "uses")


class SampledTrace(NamedTuple):
    """The step at one size."""

    point: Point
    traces: list[Trace]
    """One for each rank."""
    facts: dict[str, Any]


class SizedTracing:
    """On one basis. The first tracer has just made the `typical` sample, and any other shares the rest with it."""

    def __init__(self, tracers: list[Team], basis: Basis, plan: Plan, typical: SampledTrace, status: Say) -> None:
        self._status = status
        self._tracers, self._basis, self._plan, self._typical = tracers, basis, plan, typical
        self._masks: dict[str, bool] = tracers[0].call("masks")[0]
        self._made: dict[tuple[str, Mask | None], SampledTrace] = {(point_text(typical.point), None): typical}

    def result(self) -> tuple[list[Trace], Sizes, Tape | str | None]:
        """Only a recorded workload has a tape, or a reason for having none. Raises `Unsized`."""
        samples = self._alike_samples()
        texts = self._typical.facts.get("output_texts", {})
        for name in (name for each in samples for name in texts if each.facts["output_texts"].get(name) != texts[name]):
            raise Unsized(
                f"The model's output `{name}` is no tensor, and changes with the sizes. Return it as a tensor."
            )
        fitter, traces = _fitted(samples)
        if fitter.derived:
            more = (self._sample(x, None) for x in self._plan.samples(_SAMPLES_FOR_QUOTIENTS, are_neighbours=True))
            samples += [each for each in more if each not in samples and not _first_difference(samples[0], each)]
            fitter, traces = _fitted(samples)
        mask, second = self._second_variant(traces, samples, fitter)
        batches = [{key: Layout.from_json(x) for key, x in each.facts["batch"].items()} for each in samples]
        layouts = {key: fitter.layout([each[key] for each in batches], may_derive=True) for key in batches[0]}
        known = {key: layout for key, layout in layouts.items() if layout}
        if known.keys() != layouts.keys() or not (form := Form.of(known, fitter.names, fitter.derived)):
            raise Unsized(f"The shapes of the batch do not follow simply from {' and '.join(self._plan.ranges)}.")
        for trace in traces:
            trace.sizes = {name: _reading(*place) for name, place in form.places.items()} | form.derived
        joined = with_second(traces[0], second) if second else None
        plan, points = self._plan, [each.point for each in samples]
        sizes = Sizes(ranges=plan.ranges, mix=plan.mix, corners=plan.corners, samples=points, form=form)
        variants = [samples, [self._sample(point, mask) for point in points]] if joined else [samples]
        taped = [[sample.facts.get("taped") for sample in variant] for variant in variants]
        tape = taped[0][0] and joined_tape(taped, fitter)
        return ([joined], sizes.model_copy(update={"mask": mask}), tape) if joined else (traces, sizes, tape)

    def _alike_samples(self) -> list[SampledTrace]:
        """At a rare size the ops differ by chance, as when a view changes nothing. More samples make up for that."""
        groups = [[self._typical]] if min(self._typical.point.values()) > 1 else []
        self._make(self._plan.samples(_SAMPLES)[: _SAMPLES + len(self._typical.point) - 1 - len(groups)], None)
        for point in [*self._plan.samples(_SAMPLES), *self._plan.samples(2 * _SAMPLES)]:
            sample = self._sample(point, None)
            group = next((each for each in groups if not _first_difference(each[0], sample)), None)
            if group is None:
                groups.append(group := [])
            group += [] if any(each.point == point for each in group) else [sample]
            is_varied = all(len({each.point[name] for each in group}) >= _SAMPLES for name in point)
            if is_varied and len(group) >= _SAMPLES + len(point) - 1:
                return group
        if len(groups) == 1:  # the ranges have no more to give
            return groups[0]
        first, other = groups[-2][0], groups[-1][0]
        line = _first_difference(first, other)
        raise Unsized(f"{line} runs other ops at {point_text(first.point)} than at {point_text(other.point)}.")

    def _second_variant(
        self, traces: list[Trace], samples: list[SampledTrace], fitter: Fitter
    ) -> tuple[Mask | None, Trace | None]:
        """Ranks that took different variants might wait for each other, so only a lone rank has one."""
        key = next((key for key in tensors_that_decide(traces[0]) if key in self._masks), None)
        if key is None or len(traces) > 1:
            return None, None
        for mask in [(key, None)] if self._masks[key] else [(key, 1), (key, 0)]:
            with suppress(TeamFailure, Unsized):  # such calls then run eagerly
                self._make([each.point for each in samples[: len(self._tracers)]], mask)
                if not _first_difference(samples[0], self._sample(samples[0].point, mask)):
                    continue
                self._make([each.point for each in samples], mask)
                first, *others = found = [self._sample(each.point, mask) for each in samples]
                is_alike = _promises(first.facts) == _promises(self._typical.facts)
                is_alike &= all(each in traces[0].constants for each in first.traces[0].constants if each.is_stored)
                if is_alike and not any(_first_difference(first, other) for other in others):
                    return mask, with_named_sizes([each.traces[0] for each in found], fitter)
        return None, None

    def _sample(self, point: Point, mask: Mask | None) -> SampledTrace:
        self._make([point], mask)
        return self._made[point_text(point), mask]

    def _make(self, points: list[Point], mask: Mask | None) -> None:
        """Trace at those of the points that are new."""
        new = [point for point in points if (point_text(point), mask) not in self._made]
        turns = [new[first : first + len(self._tracers)] for first in range(0, len(new), len(self._tracers))]
        for turn in counted(self._status, f"Tracing {'the second variant' if mask else 'other sizes'}", turns):
            calls = [{"basis": self._basis, "sizes": point, "mask": mask} for point in turn]
            traced = share_out(self._tracers, "trace", None, calls)
            for tracer, point, traces in zip(self._tracers, turn, traced, strict=False):
                sample = SampledTrace(point, list(map(Trace.model_validate, traces)), tracer.call("facts")[0])
                self._made[point_text(point), mask] = sample


def _fitted(samples: list[SampledTrace]) -> tuple[Fitter, list[Trace]]:
    fitter = Fitter([each.point for each in samples])
    return fitter, [with_named_sizes(traces, fitter) for traces in zip(*(x.traces for x in samples), strict=True)]


def _first_difference(ours: SampledTrace, theirs: SampledTrace) -> str | None:
    return next(filter(None, map(first_difference, ours.traces, theirs.traces)), None)


def _promises(facts: dict[str, Any]) -> list[Any]:
    """What the manifest says of both variants."""
    return [
        facts["written"],
        facts.get("output_texts"),
        *(facts.get("halves", {}).get(key) for key in _AS_IN_THE_FIRST),
    ]


def _reading(key: str, dim: int, more: int) -> str:
    return f'batch["{key}"].shape[{dim}]' + (f" {'-' if more > 0 else '+'} {abs(more)}" if more else "")
