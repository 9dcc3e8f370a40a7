"""The terminal: a line for each attempt, and on a live terminal what is going on just now."""

from textwrap import shorten

from rich.text import Text

from agent.choices.usage import Usage, total
from agent.log.events import Carrying, Event, Judged, Promoted, Proposed, Received, Skipped, Stopped, Tried, Wasted
from agent.log.run_log import RunLog
from bench.mfu import mfu_text
from bench.promotion import one_line
from bench.result import BYTE_EQUAL, Result, TrialResult
from flatten.control.output import Output

_STYLES = {"faster": "bold green", "inconclusive": "yellow", "slower": "yellow"}
_OUTCOMES = {True: ("held", "green"), False: ("did not hold", "red"), None: ("not tried", "yellow")}


def _patches(count: int) -> str:
    return f"{count} patch{'' if count == 1 else 'es'}"


class Display(Output):
    """Shows a run in the terminal, or on stderr when stdout is kept for JSON."""

    def __init__(self, as_json: bool) -> None:
        super().__init__(as_json)
        self._idea = ""
        self._usage: Usage | None = None
        self._usages: dict[int | None, Usage | None] = {}

    def on_event(self, event: Event) -> None:
        match event:
            case Skipped():
                self.say(Text(f"     skipped {event.source}: {event.reason}", "dim"))
            case Carrying():
                origins = " and ".join(dict.fromkeys(patch.origin for patch in event.patches))
                self.say(f"Carrying over {_patches(len(event.patches))} from {origins}, with no LLM")
            case Received():
                self._usages[event.reply] = event.usage
            case Tried():
                self.trial(event.trial, event.result, event.idea)
                if usage := self._usages.get(event.reply):
                    self.say(Text(f"     {usage}", "dim"))
            case Proposed():
                self._idea, self._usage = event.idea, event.usage
            case Judged():
                self.attempt(event.attempt, event.result, self._idea)
                if self._usage:
                    self.say(Text(f"     {self._usage}", "dim"))
            case Wasted():
                self.say(Text(f"     a stream broke: {event.usage}", "dim"))
            case Stopped():
                self.say(f"\n{event.reason}")
            case Promoted():
                self.say(Text(f"     promoted in commit {event.commit[:8]}", "green"))

    def totals(self, log: RunLog) -> None:
        self._carried(log)
        trials = f", with {len(log.trials)} trial{'' if len(log.trials) == 1 else 's'}" if log.trials else ""
        promoted = f"{log.promotions} of {len(log.attempts)} attempts promoted{trials}."
        self.say(f"{promoted} In all, {total(log.usages)}." if log.usages else promoted)
        if waiting := log.waiting:
            self.say(
                "1 reply waits for its verdict:"
                if len(waiting) == 1
                else f"{len(waiting)} replies wait for their verdicts:"
            )
        for each in waiting:
            self.say(f"  {each.idea}")

    def _carried(self, log: RunLog) -> None:
        if not (rows := log.carried_patches()):
            return
        self.say(f"{sum(row['held'] is True for row in rows)} of {_patches(len(rows))} carried over:")
        for number, row in enumerate(rows, 1):
            word, style = _OUTCOMES[row["held"]]
            self.say(Text.assemble("  ", Text(f"{word:<13}", style), f"patch {number}: {row['idea']}"))
            if row["reason"]:
                self.say(Text(f"{'':15}{shorten(row['reason'], 240, placeholder=' ...')}", "dim"))

    def trial(self, number: int, result: TrialResult, note: str) -> None:
        gain = f"about {result.speedup:.2f}x  " if result.speedup else ""
        self.say(Text(f"{f'T{number}':>3}  {result.verdict:<12} {gain}{note}", "dim"))

    def attempt(self, number: int, result: Result, note: str) -> None:
        verdict = Text(f"{result.verdict:<12}", _STYLES.get(result.verdict, "red"))
        if result.verdict in BYTE_EQUAL:
            rest = f"{result.speedup:.3f}x {result.step_time_ms:9.2f} ms  MFU {mfu_text(result.mfu):>6}  {note}"
        else:
            rest = f"{note}: {one_line(result.feedback)}"
        self.say(Text.assemble(f"{number:>3}  ", verdict, " ", rest))
