"""What a command prints: its lines, its JSON, and a sign of life while it works."""

import json
import threading
import time
from typing import Any, Self

from rich.console import Console
from rich.text import Text

from flatten.control.progress import duration

LONGEST_SILENCE_S = 20.0


class Output:
    """Text goes to stdout, unless that is kept for the one JSON object.

    Within a `with` block, a terminal shows the stage in its last line. A log gets that line after each long silence.
    """

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._console = Console(stderr=as_json, soft_wrap=True, highlight=False, markup=False, emoji=False)
        self._stage = "Working"
        self._spinner = self._console.status(Text(self._stage))
        self._start = self._last_line = time.monotonic()
        self._has_ended = threading.Event()
        self._heartbeat = threading.Thread(target=self._break_silences, daemon=True)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._spinner.start()
        else:
            self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        if self._console.is_terminal:
            self._spinner.stop()
        else:
            self._heartbeat.join()

    def say(self, text: str | Text) -> None:
        self._last_line = time.monotonic()
        self._console.print(text)

    def status(self, text: str) -> None:
        """Name the stage that the command is in."""
        self._stage = text
        self._spinner.update(Text(text))

    def result(self, fields: dict[str, Any]) -> None:
        if self._as_json:
            print(json.dumps(fields), flush=True)

    def _break_silences(self) -> None:
        while not self._has_ended.wait(self._last_line + LONGEST_SILENCE_S - time.monotonic()):
            if time.monotonic() >= self._last_line + LONGEST_SILENCE_S:
                self.say(f"     after {duration(time.monotonic() - self._start)}: {self._stage}")
