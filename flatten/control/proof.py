"""Trace a workload, and prove the written files against the untouched eager model."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from flatten.config.room import require_room
from flatten.control.launcher import new_seed
from flatten.control.session import Session
from flatten.errors import FlatstepError, some_of
from flatten.folding.estimate import estimate
from flatten.folding.file import print_rank_files
from flatten.ir.results import Digests, differing
from flatten.ir.trace import Basis, Trace
from flatten.kit import kit_files
from flatten.store.manifest import Manifest
from flatten.store.rank_files import RankFiles, constants_name, manifest_name
from flatten.workers.team import TeamFailure

_CHECKS = 4
_SAMPLER = "flatten.jobs.sampler:Sampler"
_TRACER = "flatten.jobs.tracer:Tracer"


def proven_files(session: Session) -> tuple[RankFiles, Manifest]:
    """Each way of tracing is tried until one equals eager."""
    stored, proof = session.stored, _Proof(session)
    session.say(f"Flattening {stored.settings.model} as {stored}")
    bases: list[Basis] = []
    reasons: dict[Basis, FlatstepError] = {}
    while not bases or len(reasons) < len(bases):
        # One team at a time: eager and the trace may not fit the device together.
        with session.start(_TRACER) as tracer:
            bases = bases or tracer.call("bases")[0]
            basis = bases[len(reasons)]
            proof.constants.unlink(missing_ok=True)
            free_bytes = min(tracer.call("free_bytes")) * (
                stored.machines.nnodes if stored.target.device_type == "cpu" else 1
            )
            try:
                traced = tracer.call("trace", basis=basis, constants_file=str(proof.constants))
            except TeamFailure as failure:
                reasons[basis] = failure
                continue
            traces = [Trace.model_validate(each) for each in traced]
            if basis != "real":
                needs = estimate(traces[0])
                require_room(
                    stored.target, needs.peak_bytes + needs.weight_bytes, free_bytes, "the step and its checks"
                )
            facts = tracer.call("facts")[0]
            facts["measured_peak_tflops"] = session.measured_peak_tflops(tracer, facts["compute_dtype"])
        try:
            return proof.of(traces, facts, basis)
        except _Unproven as reason:
            reasons[basis] = reason
    # Report why real tensors failed, which is the easiest to understand, unless they only did not fit.
    telling = (each for each in (reasons["real"], *reasons.values()) if getattr(each, "cause", None) != "no_room")
    raise next(telling, reasons["real"])


class _Unproven(FlatstepError):
    """Another way of tracing may do better."""


class _Proof:
    def __init__(self, session: Session) -> None:
        self._session, self._stored = session, session.stored
        self.constants = session.pool.scratch / constants_name(session.stored.name)
        # Every second check starts from the buffers that the one before has left, as a training step does.
        self._draws = [{"seed": new_seed(), "keep_buffers": bool(number % 2)} for number in range(_CHECKS)]

    def of(self, traces: list[Trace], facts: dict[str, Any], basis: Basis) -> tuple[RankFiles, Manifest]:
        stored, name = self._stored, self._stored.name
        layouts, expected = self._eager
        manifest = Manifest(target=str(stored.target), settings=stored.settings, **layouts, **facts)
        support = {manifest_name(name): manifest.text().encode(), **kit_files(name, stored.target.device_type)}
        if self.constants.exists():
            support[self.constants.name] = self.constants.read_bytes()
        try:
            files = RankFiles(name, print_rank_files(traces, name, str(stored.target)), support)
            with self._session.staged(files) as folder, self._session.start_rank(_SAMPLER) as flat:
                flat.call("rank.load", folder=str(folder), name=name)
                found = [flat.call("sample", **draw) for draw in self._draws]
        except TeamFailure as failure:
            raise _Unproven(f"The trace of {stored} fails on new inputs, so it was not kept.\n{failure}") from None
        except FlatstepError as refusal:
            raise _Unproven(refusal) from None
        for ours, theirs in zip(expected, found, strict=True):
            if wrong := differing(ours, theirs):
                raise self._explain(list(wrong), basis)
        ops = sum(node.kind in ("op", "view") for node in traces[0].nodes)
        size = f"{ops} ops in {len(files.sources[0]) / 1000:.0f} kB"
        self._session.say(f"Flattened to {size}, byte-equal to eager on {_CHECKS} new sets of weights and inputs")
        return files, manifest

    @cached_property
    def _eager(self) -> tuple[dict[str, Any], list[Digests]]:
        self._session.say("Checking the trace against eager")
        with self._session.start_rank(_SAMPLER) as eager:
            layouts = eager.call("layouts")[0]
            expected = [eager.call("sample", **draw) for draw in self._draws]
            if any(eager.call("has_drawn_in_python")):
                raise FlatstepError(
                    f"{eager.call('line_that_draws')[0]} draws from Python's or numpy's random generator inside "
                    "the step, and a trace would fix one draw. Use torch's, or draw in `batch`."
                )
            if reason := next(filter(None, eager.call("unfit_as_reference")), None):
                raise FlatstepError(f"{self._stored} cannot serve as a reference: on its own inputs {reason}.")
        return layouts, expected

    def _explain(self, wrong: list[str], basis: Basis) -> FlatstepError:
        with self._session.start_rank(_SAMPLER) as eager:
            again = [eager.call("sample", **self._draws[0]) for _ in range(2)]
        cause = self._unsteady_line(basis)
        if unstable := [name for each in again for name in differing(self._eager[1][0], each)]:
            return FlatstepError(
                f"{self._stored} does not repeat itself: two eager runs from one seed differ in "
                f"{some_of(list(dict.fromkeys(unstable)))}.{cause} "
                "Draw batches from the generator that is passed in, and keep state in buffers."
            )
        listed = some_of(wrong)
        return _Unproven(f"The trace of {self._stored} differs from eager in {listed}, so it was not kept.{cause}")

    def _unsteady_line(self, basis: Basis) -> str:
        """Trace two calls, and name the first op in which they differ."""
        with suppress(TeamFailure), self._session.start(_TRACER) as tracer:
            first, second = (Trace.model_validate(tracer.call("trace", basis=basis, seed=seed)[0]) for seed in (0, 1))
            for ours, theirs in zip(first.nodes, second.nodes, strict=False):
                is_constant = ours.kind == theirs.kind == "constant"
                if ours != theirs or (
                    is_constant and first.constants[int(ours.key)] != second.constants[int(ours.key)]
                ):
                    return f" {ours.line} uses a value from outside torch that changes from call to call."
        return ""
