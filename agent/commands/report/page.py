"""A run as one HTML page."""

from pathlib import Path

import jinja2

from agent.choices.usage import total
from agent.commands.report.chart import chart
from agent.llm.providers import NONE
from agent.log.events import Choices, Measured, Profiled, Stopped
from agent.log.run_log import Attempt, RunLog
from bench.decision import is_unproven_gain
from bench.mfu import mfu_text
from flatstep.errors import FlatstepError
from flatstep.files.target import Target

_DIFF_CHARACTERS = 100_000
_ALL_DIFF_CHARACTERS = 10_000_000


def page(log: RunLog) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    measured = [event for event in log.events if isinstance(event, Measured)]
    profiles = {event.digest: event.text for event in log.events if isinstance(event, Profiled)}
    ending = next((event for event in reversed(log.events) if not isinstance(event, Measured | Profiled)), None)
    most = min(_DIFF_CHARACTERS, _ALL_DIFF_CHARACTERS // max(len(log.attempts), 1))
    opening = measured[0].result if measured else None
    is_test = Target.parse(log.started.target).one_card
    return environment.get_template("page.html.jinja").render(
        log=log,
        llm=next((x.llm for x in reversed(log.events) if isinstance(x, Choices) and x.llm != NONE), NONE),
        opening=opening,
        closing=log.events[-1].result if measured[1:] and log.events[-1] is measured[-1] else None,
        stopped=ending.reason if isinstance(ending, Stopped) else None,
        usage=total(log.usages) if log.usages else None,
        is_test=is_test,
        is_unproven_gain=is_unproven_gain,
        mfu_text=mfu_text,
        chart=None if is_test else chart(log.attempts, opening.mfu if opening else None),
        diffs={attempt.number: _diff(log, attempt, most) for attempt in log.attempts},
        before=profiles.get(log.started.digest),
        after=profiles.get(str(log.incumbent_digest)),
    )


def _diff(log: RunLog, attempt: Attempt, most: int) -> tuple[str, list[str]]:
    """Its heading and its lines. Where no patch came of a reply, the reply stands in."""
    try:
        heading, text = (
            ("Diff", log.patch(attempt.number)) if attempt.digest else ("Reply", log.read(attempt.number, "reply.md"))
        )
    except FlatstepError:
        return "Its files are no longer in the run's folder", []
    if len(text) > most:
        heading += f", the first {most:,} of {len(text):,} characters; the run's folder has all"
    return heading, text[:most].splitlines()
