"""A quick trial: a few calls of a candidate, or a snippet beside the step's tensors. It proves nothing."""

from bench.gate.arena import Arena, ReferenceFailed
from bench.result import Rejection, TrialResult
from bench.side import Draw, Side
from flatten.control.launcher import new_seed
from flatten.store.redaction import redact
from flatten.workers.team import TeamFailure

MOST_OUTPUT = 16_000
"""In characters. It has room for one of the kit's larger parts, which models ask to read."""

_MOST_STEPS, _LEAST_SECONDS = 5, 5.0
_PAIRS = {False: 10, True: 2}  # by whether the step is costly


def try_candidate(arena: Arena) -> TrialResult:
    """One call at the typical size is compared. The timed ones repeat it, since drawing and comparing take long."""
    arena.session.status("Loading the files, and building their kernels")
    try:
        with arena.duel() as duel:
            duel.try_draws([Draw(new_seed())])
            times: dict[Side, list[float]] = {duel.reference: [], duel.candidate: []}
            for side in [*times] * _PAIRS[arena.manifest.is_costly]:
                times[side].append(max(side.team.call("run_again", side.allowance.call_s)))
            parts = duel.candidate.team.call("time_parts", arena.allowance.setup_s)[0]
    except Rejection as rejection:
        return TrialResult(verdict=rejection.verdict, feedback=redact(str(rejection)))
    except ReferenceFailed as failure:  # a model may refuse the stand-ins
        return TrialResult(verdict="crash", feedback=redact(str(failure)))
    ours, theirs = (min(each) * 1e3 for each in times.values())  # noise only adds time
    speedup = ours / theirs
    feedback = (
        f"Equal in one call at the typical size, and about {speedup:.2f}x: {theirs:.2f} ms against {ours:.2f}. "
        f"The gate checks much more.\n{str(parts)[:MOST_OUTPUT]}"
    )
    return TrialResult(verdict="equal", feedback=redact(feedback.strip()), speedup=speedup)


def run_snippet(arena: Arena, code: str, is_built: bool) -> TrialResult:
    """Beside the arena's candidate. Unless that `is_built`, its kernels are built first, to be kept for later."""
    session, allowance = arena.session, arena.allowance
    limit_s = max(_MOST_STEPS * arena.survey.step_s, _LEAST_SECONDS)
    session.status("Running the snippet")
    try:
        with session.staged(arena.candidate) as folder:
            if session.sandbox and not is_built:
                with Side(session, allowance) as builder:
                    builder.load(folder)
            with Side(session, allowance) as side:
                side.load(folder)
                side.team.keep_cache_as("snippet")  # a second name, so no other code gets what the snippet leaves
                side.team.cap_memory(allowance.resident_bytes and 2 * allowance.resident_bytes)
                limits = {"seed": new_seed(), "limit_s": limit_s, "most": MOST_OUTPUT}
                report = side.team.call("run_snippet", limit_s + (allowance.setup_s or 0), code=code, **limits)[0]
    except TeamFailure as failure:
        return TrialResult(verdict=failure.kind, output=redact(str(failure)))
    ending = next((each for each in ("ran", "timeout") if each == report["ending"]), "crash")
    return TrialResult.model_validate(
        {"verdict": ending, "output": redact(str(report["output"])[: MOST_OUTPUT + 2000])}
    )
