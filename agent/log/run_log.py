"""A run's folder. Its event log is the run's only state: history, resume and replay all read it."""

import itertools
import json
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from agent.choices.limits import Limits
from agent.choices.usage import Usage, total
from agent.log.events import (
    EVENT,
    FORMAT,
    Carried,
    Carrying,
    Choices,
    Event,
    Judged,
    Limited,
    Profiled,
    Promoted,
    Proposed,
    Received,
    Skipped,
    Started,
    Stopped,
    Tried,
    Wasted,
)
from agent.log.reply_folder import ReplyFolder
from bench.result import Result, Verdict
from flatstep.errors import FlatstepError
from flatstep.files.manifest import Origin
from flatstep.files.rank_files import RankFiles
from flatstep.files.stored import StoredWorkload
from flatstep.files.writing import write_files
from flatten.store.json_lines import JsonLines
from flatten.store.redaction import redact

NEAR_MISSES = "near-misses"
CARRIED = "carried:"
COMMAND_LINE = "command line"


@dataclass
class Attempt:
    """One proposal with its verdict."""

    number: int
    source: str
    """`rewrite:NAME`, `near-misses`, `carried:NUMBER`, or the LLM's name."""
    idea: str
    result: Result
    digest: str | None
    """Of the candidate's code. None if the reply gave no candidate."""
    reference: str | None
    """The digest of the incumbent of its time."""
    rules: object
    usage: Usage | None = None
    carried_origin: Origin | None = None
    commit: str | None = None
    header: str | None = None

    @property
    def verdict(self) -> Verdict:
        return self.result.verdict

    @property
    def promoted(self) -> bool:
        return self.commit is not None

    @property
    def speedup(self) -> float | None:
        """Over the incumbent of its time."""
        return self.result.speedup

    @property
    def mfu(self) -> float | None:
        """In percent."""
        return self.result.mfu

    @property
    def feedback(self) -> str:
        return self.result.feedback

    @property
    def is_rewrite(self) -> bool:
        return self.source.startswith("rewrite:")

    @property
    def origin(self) -> Origin:
        return self.carried_origin or Origin(key=self.idea, idea=self.idea, patches=0 if self.is_rewrite else 1)

    @property
    def is_carried(self) -> bool:
        """A patch that was promoted on earlier files, and has been ported to these."""
        return self.source.startswith(CARRIED)

    @property
    def is_near_miss(self) -> bool:
        """Byte-equal and seemingly faster, but not by enough to be sure."""
        return self.verdict == "inconclusive" and (self.speedup or 0) > 1

    @property
    def is_built_in(self) -> bool:
        return self.is_rewrite or self.is_carried or self.source == NEAR_MISSES

    @property
    def is_asked_for(self) -> bool:
        """Whether the loop got it from an LLM or a proposer, so that it counts towards the limits."""
        return not self.is_built_in and self.source != COMMAND_LINE


class RunLog:
    """Appends a run's events, and answers questions about them."""

    started: Started
    choices: Choices
    """As the run was last started or resumed."""
    limits: Limits

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.baseline = folder / "baseline" / "optimized_models"
        self.on_event: Callable[[Event], None] = lambda _: None
        self.events: list[Event] = []
        self.attempts: list[Attempt] = []
        self.trials: list[Tried] = []
        self.lock = threading.RLock()
        """Replies arrive on another thread, which holds this while it logs one."""
        self.skipped: set[str] = set()
        self.usages: list[Usage] = []
        """Of every request, whatever came of it."""
        self.unjudged: Proposed | None = None
        self.received: dict[int, Received] = {}
        """The replies that have arrived, by their numbers."""
        self._taken: set[int] = set()
        self.carrying: Carrying | None = None
        self.carried: dict[int, Carried] = {}
        """What has come of each patch so far, by its number."""
        self._file = folder / "events.jsonl"
        self._lines = JsonLines(self._file)

    @classmethod
    def create(cls, runs: Path) -> "RunLog":
        stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
        for number in itertools.count(1):
            folder = runs / (stamp if number == 1 else f"{stamp}-{number}")
            try:
                folder.mkdir(parents=True)
            except FileExistsError:
                continue
            write_files({folder / ".gitignore": b"# To commit a run all the same, use git add --force.\n*\n"})
            return cls(folder)
        raise AssertionError

    @classmethod
    def open(cls, folder: Path, first_line_only: bool = False) -> "RunLog":
        log = cls(Path(os.path.normpath(folder.absolute())))  # runs/ may be a link to other storage
        if not log._file.is_file():
            raise FlatstepError(f"{folder} is not a run: it has no events.jsonl.")
        lines = log._lines.read(first_line_only)
        for number, line in enumerate(lines, 1):
            try:
                fields = json.loads(line)
                if number == 1 and fields["format"] != FORMAT:
                    raise FlatstepError(f"{log._file} has format {fields['format']}; this flatstep reads {FORMAT}.")
                log._absorb(EVENT.validate_python(fields))
            except (ValueError, LookupError, TypeError, AttributeError):
                raise FlatstepError(f"{log._file}, line {number}, is not an event that belongs there.") from None
        if not lines:
            raise FlatstepError(f"{log._file} is empty: the run never started.")
        return log

    def append(self, event: Event) -> None:
        with self.lock:
            self._lines.append(redact(event.model_dump_json()))
            self._absorb(event)
            self.on_event(event)

    def start(
        self, stored: StoredWorkload, flattened: RankFiles, incumbent: RankFiles, choices: dict[str, Any]
    ) -> None:
        """Keep the files that the run starts from, and write its first line. `choices` has the fields of `Choices`."""
        flattened.write(self.baseline.with_name(stored.flattened.name))
        incumbent.write(self.baseline)
        workload: dict[str, Any] = {"target": str(stored.target), "name": stored.name, "settings": stored.settings}
        self.append(Started(digest=incumbent.digest, **workload, **choices))

    def append_promotion(self, promoted: RankFiles, commit: str) -> None:
        """Of the last attempt."""
        self.append(Promoted(attempt=len(self.attempts), commit=commit, header=promoted.header.partition("\n")[0]))

    def room_for_reply(self) -> AbstractContextManager[None]:
        """Takes the disk space for `append_proposal` before the reply is paid for."""
        return self.attempt_folder(self.next_number).room()

    def append_proposal(self, proposed: Proposed, reply: str) -> None:
        self.attempt_folder(proposed.attempt).keep(proposed, reply)
        with self.attempt_folder(proposed.attempt).unpacked():
            self.append(proposed)

    def awaiting_verdict(self) -> Proposed | None:
        """The proposal that an earlier process left unjudged, even if it never reached the log."""
        if not self.unjudged and (folder := self.attempt_folder(self.next_number)).has_unlogged:
            with folder.unpacked() as proposed:
                self.append(proposed)
        return self.unjudged

    def skip(self, source: str, reason: str) -> None:
        self.append(Skipped(source=source, reason=reason))

    @property
    def next_number(self) -> int:
        return len(self.attempts) + 1

    @property
    def waiting(self) -> list[Received]:
        """The replies that are no attempts or trials yet, as they arrived."""
        with self.lock:
            return [each for number, each in self.received.items() if number not in self._taken]

    @property
    def promotions(self) -> int:
        return sum(attempt.promoted for attempt in self.attempts)

    def profile_of(self, files: RankFiles) -> Profiled | None:
        profiles = (each for each in reversed(self.events) if isinstance(each, Profiled))
        return next((each for each in profiles if each.digest == files.digest), None)

    def is_noisy_gain(self, attempt: Attempt) -> bool:
        """Whether it gained enough for this run on the whole, so that only noise has kept it from a promotion."""
        return attempt.is_near_miss and (attempt.speedup or 0) >= self.choices.options.min_speedup

    def since_promotion(self) -> list[Attempt]:
        """The attempts that were judged against today's incumbent."""
        return list(itertools.takewhile(lambda attempt: not attempt.promoted, reversed(self.attempts)))[::-1]

    @property
    def incumbent_digest(self) -> str | None:
        return next((each.digest for each in reversed(self.attempts) if each.promoted), self.started.digest)

    def summary(self) -> dict[str, Any]:
        """As `--json` prints it."""
        fields = ("number", "source", "idea", "verdict", "promoted", "speedup", "mfu", "commit", "feedback")
        attempts = [
            {field: getattr(each, field) for field in fields} | {"usage": each.usage and each.usage.model_dump()}
            for each in self.attempts
        ]
        return {
            "run": str(self.folder),
            "stopped": next((each.reason for each in reversed(self.events) if isinstance(each, Stopped)), None),
            "promotions": self.promotions,
            "usage": total(self.usages).model_dump(),
            "attempts": attempts,
            "trials": [
                {"number": each.trial, "source": each.source, "idea": each.idea} | each.result.model_dump()
                for each in self.trials
            ],
            "waiting": [each.model_dump(include={"source", "idea", "usage"}) for each in self.waiting],
            "carried": self.carried_patches(),
        }

    def carried_patches(self) -> list[dict[str, Any]]:
        """Each patch that the run set out to carry over. `held` is None for one that it has not come to."""
        rows = []
        for number, patch in enumerate(self.carrying.patches if self.carrying else [], 1):
            row = {"origin": patch.origin, "idea": patch.idea, "held": None, "reason": "", "attempt": None}
            outcome = self.carried.get(number)
            rows.append(row | (outcome.model_dump(include={"held", "reason", "attempt"}) if outcome else {}))
        return rows

    def write(self, attempt: int, name: str, text: str) -> None:
        self.attempt_folder(attempt).write(name, text)

    def patch(self, attempt: int) -> str:
        """The attempt's diff. Of a bad reply, that of the edits that did apply, which may be empty."""
        name = "patch.diff" if self.attempts[attempt - 1].digest else "partial.diff"
        return self.read(attempt, name) if name == "patch.diff" or self.attempt_folder(attempt).has(name) else ""

    def read(self, attempt: int, name: str) -> str:
        return self.attempt_folder(attempt).read(name)

    def trial_folder(self, trial: int) -> ReplyFolder:
        return ReplyFolder(self.folder / "trials" / f"{trial:03d}")

    def attempt_folder(self, attempt: int) -> ReplyFolder:
        return ReplyFolder(self.folder / "attempts" / f"{attempt:03d}")

    def _absorb(self, event: Event) -> None:
        self.events.append(event)
        if isinstance(event, Choices):
            self.choices = event
        if isinstance(event, Choices | Limited):
            self.limits = event.limits
        if isinstance(event, Proposed | Tried) and event.reply is not None:
            self._taken.add(self.received[event.reply].reply)
        elif isinstance(event, Proposed | Received | Wasted) and event.usage:
            self.usages.append(event.usage)
        match event:
            case Started():
                self.started = event
            case Skipped():
                self.skipped.add(event.source)
            case Carrying():
                self.carrying = event
            case Carried():
                self.carried[event.patch] = event
            case Received():
                self.received[event.reply] = event
            case Tried():
                self.trials.append(event)
            case Proposed():
                self.unjudged = event
            case Judged():
                if self.unjudged is None:
                    raise ValueError("a verdict with no proposal")
                proposed, self.unjudged = self.unjudged, None
                against = (self.incumbent_digest, self.choices.rules)
                judged = (event.attempt, proposed.source, proposed.idea, event.result, event.digest)
                self.attempts.append(Attempt(*judged, *against, proposed.usage, proposed.origin))
            case Promoted():
                self.attempts[-1].commit, self.attempts[-1].header = event.commit, event.header
