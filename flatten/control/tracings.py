"""The ways of tracing a workload, in the order in which they are tried."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from flatstep.errors import FlatstepError
from flatstep.files.manifest import COSTLY_FLOPS
from flatstep.files.model_names import RECORDED
from flatstep.files.rank_files import constants_name
from flatstep.files.room import require_room
from flatstep.files.stored import StoredWorkload
from flatstep.files.tape import Tape
from flatten.control.session import Session
from flatten.control.size_plans import Plan
from flatten.control.sized_tracing import SampledTrace, SizedTracing
from flatten.folding.branches import with_skipped_branches
from flatten.folding.estimate import estimate
from flatten.folding.sizes import Unsized
from flatten.folding.tapes import joined_tape
from flatten.ir.trace import Basis, Trace
from flatten.workers.team import TeamFailure

_SHARE_FOR_GROWTH = 8  # the gate holds two sides and an inspection


def tracer_for(stored: StoredWorkload) -> str:
    is_recorded = stored.settings.model.startswith(RECORDED)
    return "flatten.jobs.halves_tracer:HalvesTracer" if is_recorded else "flatten.jobs.tracer:Tracer"


@dataclass
class Traced:
    """What one way of tracing gave."""

    traces: list[Trace]
    """One for each rank."""
    facts: dict[str, Any]
    constants: bytes | None
    fits_twice: bool
    """Whether the device has room for eager and the files at once."""
    tape: Tape | str | None
    """Of a recorded workload: its tape, or why it has none."""
    unguarded: Sequence[str] = ()
    """The lines where the model branches on real tensors, and this trace does not check the branch."""


class Tracings:
    """Traces a workload on one basis after another, and only when the one before has not served."""

    def __init__(self, session: Session, choose: Callable[[Plan], Plan | None] = lambda plan: plan) -> None:
        """`choose` gets the named sizes that the workload asks for."""
        self._session, self._choose = session, choose
        self.reasons: dict[Basis, FlatstepError] = {}
        """Why a basis has not served."""
        self.plan: Plan | None = None
        """The named sizes, once a trace at the typical size has been made."""

    def best_first(self) -> Iterator[tuple[Basis, Traced]]:
        first, concrete = self._trace(None)
        # A number or a size that the batches so far had in common need not stay so. Symbolic tracing leaves it open.
        is_loose = concrete and any(node.is_check and not node.is_branch for node in concrete.traces[0].nodes)
        if concrete and not is_loose:
            yield first, concrete
        _, symbolic = self._trace("symbolic")
        guarded = symbolic and concrete and _with_branches(symbolic, concrete)
        if guarded and not guarded.unguarded:
            yield "symbolic", guarded
        if concrete and is_loose:
            yield first, concrete
        if guarded and guarded.unguarded:
            yield "symbolic", guarded
        # Here the model takes both sides of a branch, so the proof covers both.
        if symbolic and not (guarded and guarded.traces == symbolic.traces):
            yield "symbolic", symbolic
        if first != "real" and (real := self._trace("real")[1]):
            yield "real", real

    def _trace(self, basis: Basis | None) -> tuple[Basis, Traced | None]:
        """With None, on the real batch, and on real weights unless the model has not allocated any."""
        session, stored = self._session, self._session.stored
        constants = session.pool.share({}) / constants_name(stored.name)
        # One team at a time: eager and the trace may not fit the device together.
        with session.start(tracer_for(stored)) as tracer, ExitStack() as stack:
            chosen: Basis = basis or tracer.call("first_basis")[0]
            machines = stored.machines.nnodes if stored.target.device_type == "cpu" else 1
            free_bytes = min(tracer.call("free_bytes")) * machines
            session.status("Tracing the step")
            try:
                traced = tracer.call("trace", basis=chosen, constants_file=str(constants))
            except TeamFailure as failure:
                self.reasons[chosen] = failure
                return chosen, None
            traces = [Trace.model_validate(each) for each in traced]
            needs = estimate(traces[0])
            if chosen != "real":
                needed = needs.peak_bytes + needs.weight_bytes
                require_room(stored.target, needed, free_bytes, "the step and its checks")
            fits_twice = _SHARE_FOR_GROWTH * needs.peak_bytes * stored.target.world_size < free_bytes * 2
            facts = _of_all_ranks(tracer.call("facts"))
            facts["measured_peak_tflops"] = session.measured_peak_tflops(tracer, facts["compute_dtype"])
            tape = joined_tape([[facts["taped"]]]) if "taped" in facts else None
            wanted = tracer.call("wanted_sizes")[0]
            if wanted and (plan := self._choose(Plan.of(**wanted))):
                activations = needs.peak_bytes - needs.weight_bytes
                self.plan = plan = plan.within(lambda times: times * activations < free_bytes / _SHARE_FOR_GROWTH)
                tracers = [tracer]
                if fits_twice and session.can_overlap and facts["flops_per_rank"] >= COSTLY_FLOPS["cpu"]:
                    tracers.append(stack.enter_context(session.start(tracer_for(stored))))
                try:
                    traces, facts["sizes"], tape = SizedTracing(
                        tracers, chosen, plan, SampledTrace(plan.typical, traces, facts), session.status
                    ).result()
                except (TeamFailure, Unsized) as failure:
                    self.reasons[chosen] = failure
                    return chosen, None
        return chosen, Traced(traces, facts, constants.read_bytes() if constants.exists() else None, fits_twice, tape)


def _of_all_ranks(facts: list[dict[str, Any]]) -> dict[str, Any]:
    """One manifest stands for all ranks."""
    if not (halves := facts[0].get("halves")):
        return facts[0]
    calls = [each["halves"]["call"] for each in facts]
    for name in dict.fromkeys(name for call in calls for name in call):
        texts = [call.get(name, "missing") for call in calls]
        if rank := next((rank for rank, text in enumerate(texts) if text != texts[0]), None):
            if any(name in each["batch"] or name not in call for each, call in zip(facts, calls, strict=True)):
                raise FlatstepError(
                    f"The model's argument `{name}` is {texts[0]} on rank 0 and {texts[rank]} on rank {rank}. "
                    "All ranks must pass the same arguments, with tensors of the same shapes."
                )
            halves["call_by_rank"][name] = texts
    halves["idle_numbers"] = [
        x for x in halves["idle_numbers"] if all(x in each["halves"]["idle_numbers"] for each in facts)
    ]
    return facts[0]


def _with_branches(symbolic: Traced, concrete: Traced) -> Traced:
    traces, unguarded = zip(*map(with_skipped_branches, symbolic.traces, concrete.traces), strict=True)
    return replace(symbolic, traces=list(traces), unguarded=unguarded[0])
