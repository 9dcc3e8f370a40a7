"""An open gate that carries out orders, one at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from agent.desk.journal import journal
from agent.desk.orders import Answer, Order, Setting
from agent.llm.facts import facts_of, survey_machine
from agent.llm.templates import Templates
from agent.log.events import Judged, Proposed
from agent.log.run_log import COMMAND_LINE, RunLog
from agent.trials import log_trial
from bench.gate import Gate, Stale, open_gate
from bench.promotion import one_line, promote
from bench.result import TrialResult
from bench.summary import describe_against, describe_gate
from flatstep.errors import FlatstepError
from flatstep.files.model_names import RECORDED
from flatstep.files.rank_files import RankFiles, rank_file_name
from flatten.control.launcher import Say
from flatten.control.session import Session
from flatten.store.redaction import redact
from flatten.workers.closing import Closing


class Desk(Closing):
    """Holds the workload's lock only during an order, so other commands may change its files in between."""

    def __init__(self, setting: Setting, say: Say, status: Say) -> None:
        self._setting, self._stored, self._say, self._status = setting, setting.stored, say, status
        self._resources, self._known = ExitStack(), list[object]()

    def serve(self, order: Order) -> Answer:
        with self._at_work(order):
            if order.do == "brief":
                return self._brief()
            self._session.require_sandbox()
            candidate = None if order.candidate is None else self._files_of(order.candidate)
            with journal(self._session, self._gate, self._setting.options, self._incumbent) as log:
                if order.do == "try" or not candidate:
                    return self._try(order, candidate, log)
                return self._judge(order, candidate, log)

    def close(self) -> None:
        self._known = []
        self._resources.close()

    @contextmanager
    def _at_work(self, order: Order) -> Iterator[None]:
        if self._known and self._known != self._state():
            self.close()
        if was_open := bool(self._known):
            self._session.lock()
        else:
            self._open()
        try:
            if was_open and order.do == "promote":  # the model's code may have changed, which only a step shows
                self._require_eagers_bits()
            yield
        finally:
            self._session.unlock()

    def _open(self) -> None:
        with ExitStack() as stack:
            self._session = stack.enter_context(Session(self._stored, self._say, Gate.PRELOADS, status=self._status))
            self._gate = open_gate(self._session, self._setting.options)
            self._incumbent = self._session.read(self._stored.optimized)
            self._say(describe_gate(self._gate))
            self._known, self._resources = self._state(), stack.pop_all()

    def _require_eagers_bits(self) -> None:
        try:
            Gate(self._session, self._setting.options)
        except Stale:
            self.close()
            self._open()

    def _state(self) -> list[object]:
        """It changes with the workload's files and its recording."""
        stored, model = self._stored, self._stored.settings.model
        recording = [stored.root / model.removeprefix(RECORDED)] if model.startswith(RECORDED) else []
        folders = [stored.flattened, stored.optimized, *recording]
        files = (file for folder in folders for file in sorted(folder.glob("*.*")))
        return [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    def _files_of(self, sources: str | tuple[str, ...]) -> RankFiles:
        """Each ends with a line break, as it would after the logged patch."""
        if isinstance(sources, tuple):
            return replace(self._incumbent, sources=tuple(each.removesuffix("\n") + "\n" for each in sources))
        if self._incumbent.edits_constants(sources):
            raise FlatstepError(
                "The candidate has other rank constants than rank 0's file, which it must be a copy of."
            )
        return self._incumbent.carry_over(sources.removesuffix("\n") + "\n")

    def _brief(self) -> Answer:
        stored, gate = self._stored, self._gate
        facts = facts_of(stored, gate.manifest, gate.survey.conditions, gate.rule, survey_machine(gate))
        file, profile = stored.optimized / rank_file_name(stored.name, 0), gate.profile(self._incumbent).text
        text = redact(Templates(None).render("brief.md.jinja", **facts, path=file, profile=profile))
        return Answer(text=text, fields={"brief": text, "file": str(file), "profile": profile})

    def _try(self, order: Order, candidate: RankFiles | None, log: RunLog) -> Answer:
        result = self._gate.try_out(self._incumbent, candidate, order.snippet)
        self._log_trial(order, candidate, result, log)
        text = f"{result.verdict}\n{result.text}" if candidate else result.text
        fields = result.model_dump() | {"run": str(log.folder)}
        return Answer(text=text, fields=fields, status=int(result.verdict not in ("equal", "ran")))

    def _judge(self, order: Order, candidate: RankFiles, log: RunLog) -> Answer:
        gate, incumbent, commit = self._gate, self._incumbent, None
        proposed = Proposed(attempt=log.next_number, source=COMMAND_LINE, idea=one_line(order.idea))
        self._say(f"Judging {proposed.idea}")
        result = gate.judge(incumbent, candidate)
        if order.do == "promote":
            log.write(proposed.attempt, "patch.diff", patch := incumbent.diff(candidate))
            log.append_proposal(proposed, patch)
            log.append(Judged(attempt=proposed.attempt, result=result, digest=candidate.digest))
        else:  # to a resume, an attempt that is `faster` and has no commit would be a promotion to finish
            self._log_trial(order, candidate, TrialResult(**result.model_dump()), log)
        figures = describe_against("incumbent", "candidate", result, gate) if result.speedup else result.feedback
        text = f"{result.verdict}\n{figures}"
        if order.do == "promote" and result.verdict == "faster":
            self._incumbent, commit = promote(self._session, incumbent, gate.as_proven(candidate), result, order.idea)
            log.append_promotion(self._incumbent, commit)
            self._known, text = self._state(), f"{text}\nPromoted in commit {commit[:8]}"
        fields = {
            "peak_tflops": gate.survey.peak.tflops,
            "peak_source": gate.survey.peak.source,
            "run": str(log.folder),
        }
        fields |= result.model_dump() | {"promoted": commit is not None, "commit": commit}
        return Answer(text=text, fields=fields, status=int(result.verdict != "faster"))

    def _log_trial(self, order: Order, candidate: RankFiles | None, result: TrialResult, log: RunLog) -> None:
        fields = {"source": COMMAND_LINE, "idea": one_line(order.idea), "digest": candidate and candidate.digest}
        log_trial(log, self._incumbent, candidate, order.snippet, result, **fields)
