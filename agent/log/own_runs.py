"""Tell the runs that this user has made from logs that have come from elsewhere, which can say anything."""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from agent.log.events import Choices
from agent.log.run_log import RunLog
from flatten.kit.library import cache_folder


def _mark(log: RunLog, choices: Choices) -> Path:
    facts = (
        log.folder.resolve(),
        log.started.time.isoformat(),
        choices.llm,
        choices.base_url,
        choices.llm_options.prompts,
    )
    return cache_folder() / f"{sha256(repr(facts).encode()).hexdigest()[:32]}.run"


def note_as_own(log: RunLog) -> None:
    """After the user has made the log's latest choices."""
    with suppress(OSError):  # then they are asked for again
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _mark(log, log.choices).touch()


def is_own(log: RunLog, choices: Choices) -> bool:
    return _mark(log, choices).exists()
