"""Trace a workload, and prove the written files against the untouched eager model."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from flatstep.errors import FlatstepError, some_of
from flatstep.files.layer_loops import skippable_layers
from flatstep.files.manifest import Assumed, Manifest
from flatstep.files.rank_files import RankFiles, constants_name, manifest_name, tape_name
from flatstep.files.results import Digests, differing
from flatstep.files.size import Point
from flatstep.files.sizes import point_text
from flatstep.files.tape import Tape
from flatten.control.launcher import new_seed
from flatten.control.session import Session
from flatten.control.size_plans import Plan
from flatten.control.size_proof import proven_sizes
from flatten.control.tracings import Traced, Tracings, tracer_for
from flatten.folding.file import print_rank_files
from flatten.folding.sizes import Unsized
from flatten.ir.trace import Basis, Trace
from flatten.kit import kit_files
from flatten.workers.team import Team, TeamFailure

_LOSS_SCALES = (1.0, 0.3, 1.7, 1.0)  # one for each check
_CHECKS_OF_A_COSTLY_STEP = 2  # the gate then makes dozens more on its short step
_SAMPLER = "flatten.jobs.sampler:Sampler"


def proven_files(session: Session) -> tuple[RankFiles, Manifest]:
    """Where a recording's sizes cannot have names, the files serve its typical size alone."""
    session.say(f"Flattening {session.stored.settings.model} as {session.stored}")
    try:
        return _first_proven(session, tracings := Tracings(session))
    except FlatstepError as refusal:
        if not (tracings.plan and tracings.plan.seen):
            raise
        plan, reason = tracings.plan, refusal
    try:
        if plan.coarser():
            return _first_proven(session, Tracings(session, Plan.coarser))
    except FlatstepError as refusal:
        reason = refusal
    found = _first_proven(session, Tracings(session, lambda _: None))
    session.say(f"The files serve only {point_text(plan.typical)}, and other sizes will run eagerly. {reason}")
    return found


def _first_proven(session: Session, tracings: Tracings) -> tuple[RankFiles, Manifest]:
    """Each way of tracing is tried until one equals eager."""
    proof, reasons = _Proof(session, tracings), tracings.reasons
    for basis, traced in tracings.best_first():
        try:
            return proof.of(traced, basis)
        except _Unproven as reason:
            reasons[basis] = reason
    # Report why real tensors failed, which is the easiest to understand, unless they only did not fit.
    telling = (each for each in (reasons["real"], *reasons.values()) if getattr(each, "cause", None) != "no_room")
    raise next(telling, reasons["real"])


class _Unproven(FlatstepError):
    """Another way of tracing may do better."""


class _Proof:
    def __init__(self, session: Session, tracings: Tracings) -> None:
        self._session, self._stored, self._tracings = session, session.stored, tracings
        # Every second check starts from the buffers that the one before has left, as a training step does.
        self._draws = [
            {"seed": new_seed(), "keep_buffers": bool(number % 2), "loss_scale": scale}
            for number, scale in enumerate(_LOSS_SCALES)
        ]
        self._expected: list[Digests] = []
        self._layouts: dict[str, Any] = {}
        self._tape_difference = "It was not tried on placeholders."

    def of(self, traced: Traced, basis: Basis) -> tuple[RankFiles, Manifest]:
        stored, name, traces = self._stored, self._stored.name, traced.traces
        with ExitStack() as stack:
            eager = None if self._expected else stack.enter_context(self._start_eager())
            manifest = Manifest(target=str(stored.target), settings=stored.settings, **self._layouts, **traced.facts)
            if manifest.is_costly:
                del self._draws[_CHECKS_OF_A_COSTLY_STEP:]
            support = {manifest_name(name): manifest.text().encode(), **kit_files(name, stored.target.device_type)}
            if traced.constants:
                support[constants_name(name)] = traced.constants
            if eager:
                eager.send("samples", draws=self._draws)
            if eager and not (traced.fits_twice and self._session.can_overlap):
                self._finish_eager(eager, manifest, traced)
            try:
                files = RankFiles(name, print_rank_files(traces, name, str(stored.target), manifest.update), support)
                flat = self._start_flat(files, stack)
            except FlatstepError as failure:
                raise self._unproven(failure) from None
            finally:  # a fault of the model itself comes before any of its trace
                if eager and not self._expected:
                    self._finish_eager(eager, manifest, traced)
            try:
                found = _by_draw(flat.receive())
            except TeamFailure as failure:
                raise self._unproven(failure) from None
        for ours, theirs in zip(self._expected, found, strict=True):
            if wrong := differing(ours, theirs):
                raise self._explain(list(wrong), basis)
        no_tape = self._tape_difference if isinstance(traced.tape, Tape) else traced.tape
        if manifest.halves and isinstance(traced.tape, Tape) and not no_tape:
            manifest.halves.has_tape = True
            files = replace(files, support=files.support | {tape_name(name): traced.tape.text().encode()})
        if isinstance(self._assumptions, Assumed):
            manifest.assumed = self._assumptions
        elif no_tape or not traced.tape:  # only now, since a failed proof can name a line
            if no_tape:
                why = f"The model's Python cannot run on placeholders, and so would not run at all. {no_tape}"
                raise FlatstepError(f"{self._assumptions}\n{why}")
            raise self._assumptions
        if manifest.sizes and self._tracings.plan:
            try:
                skipped = skippable_layers(files.sources[0]) if manifest.is_costly else ()
                manifest.sizes = proven_sizes(self._session, files, manifest.sizes, self._tracings.plan, skipped)
            except Unsized as refusal:
                raise _Unproven(refusal) from None
        files = manifest.within(files)
        if changing := manifest.assumed and manifest.assumed.changing:
            self._session.say(f"The eager step changes {some_of(changing)}. The flat step leaves that as it is")
        for line in traced.unguarded:
            self._session.say(f"{line} branches on the weights in eager, and the flat step cannot check that branch")
        ops = sum(node.kind in ("op", "view") for node in traces[0].nodes)
        size = f"{ops} ops in {len(files.sources[0]) / 1000:.0f} kB"
        self._session.say(f"Flattened to {size}, byte-equal to eager on {len(found)} new sets of weights and inputs")
        if no_tape:
            self._session.say(f"The model's Python will not run in flat calls, and guards will stand for it. {no_tape}")
        if sizes := manifest.sizes:
            variants = f", with and without padding in {sizes.mask[0]}" if sizes.mask else ""
            self._session.say(f"The files serve {sizes}{variants}")
        return files, manifest

    def _start_eager(self) -> Team:
        self._session.say("Checking the trace against eager")
        self._session.status("Checking the trace against eager")
        eager = self._session.start_rank(_SAMPLER)
        self._layouts = eager.call("layouts")[0]
        return eager

    def _finish_eager(self, eager: Team, manifest: Manifest, traced: Traced) -> None:
        """Take the samples that eager has been asked for, learn what its step assumes, and end it."""
        self._expected = _by_draw(eager.receive())
        if any(eager.call("has_drawn_in_python")):
            raise FlatstepError(
                f"{eager.call('line_that_draws')[0]} draws from Python's or numpy's random generator inside "
                "the step, and a trace would fix one draw. Use torch's, or draw in `batch`."
            )
        if reason := next(filter(None, eager.call("unfit_as_reference")), None):
            raise FlatstepError(f"{self._stored} cannot serve as a reference: on its own inputs {reason}.")
        self._assumptions = _on_every_rank(eager, manifest.cheap_sizes)
        if isinstance(traced.tape, Tape):
            point = manifest.cheap_sizes or (manifest.sizes and manifest.sizes.mix[0])
            has_failed = isinstance(self._assumptions, TeamFailure)
            with self._session.start_rank(_SAMPLER) if has_failed else eager as team:
                self._tape_difference = team.call("difference_from", tape=traced.tape.model_dump(), point=point)[0]
        eager.close()

    def _start_flat(self, files: RankFiles, stack: ExitStack) -> Team:
        """The team is at work on its samples when this returns."""
        folder = stack.enter_context(self._session.staged(files))
        flat = stack.enter_context(self._session.start_rank(_SAMPLER))
        flat.call("rank.load", folder=str(folder), name=files.name)
        flat.send("samples", draws=self._draws)
        return flat

    def _unproven(self, failure: FlatstepError) -> _Unproven:
        if isinstance(failure, TeamFailure):
            return _Unproven(f"The trace of {self._stored} fails on new inputs, so it was not kept.\n{failure}")
        return _Unproven(failure)

    def _explain(self, wrong: list[str], basis: Basis) -> FlatstepError:
        with self._session.start_rank(_SAMPLER) as eager:
            again = [eager.call("sample", **self._draws[0]) for _ in range(2)]
        cause = self._unsteady_line(basis)
        if unstable := [name for each in again for name in differing(self._expected[0], each)]:
            return FlatstepError(
                f"{self._stored} does not repeat itself: two eager runs from one seed differ in "
                f"{some_of(list(dict.fromkeys(unstable)))}.{cause} "
                "Draw batches from the generator that is passed in, and keep state in buffers."
            )
        listed = some_of(wrong)
        return _Unproven(f"The trace of {self._stored} differs from eager in {listed}, so it was not kept.{cause}")

    def _unsteady_line(self, basis: Basis) -> str:
        """Trace two calls, and name the first op in which they differ."""
        with suppress(TeamFailure), self._session.start(tracer_for(self._stored)) as tracer:
            first, second = (Trace.model_validate(tracer.call("trace", basis=basis, seed=seed)[0]) for seed in (0, 1))
            for ours, theirs in zip(first.nodes, second.nodes, strict=False):
                is_constant = ours.kind == theirs.kind == "constant"
                if ours != theirs or (
                    is_constant and first.constants[int(ours.key)] != second.constants[int(ours.key)]
                ):
                    return f" {ours.line} uses a value from outside torch that changes from call to call."
        return ""


def _by_draw(by_rank: list[list[dict[str, str]]]) -> list[Digests]:
    return [list(each) for each in zip(*by_rank, strict=True)]


def _on_every_rank(eager: Team, sizes: Point | None) -> Assumed | TeamFailure:
    """A value that differs between ranks is left out, so `load_step` takes it as it finds it."""
    try:
        first, *others = map(Assumed.model_validate, eager.call("assumptions", sizes=sizes))
    except TeamFailure as failure:
        return failure
    first.values = {
        path: text for path, text in first.values.items() if all(o.values.get(path) == text for o in others)
    }
    return first
