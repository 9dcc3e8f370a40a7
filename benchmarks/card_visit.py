"""Run a list of commands in calls of limited length, each of which may be on a fresh machine.

All that a call leaves is three files: `progress.json`, its log, and an archive of what it wrote. The next call unpacks
the archives into a new working folder. This imports only the standard library, since the machine may lack the rest.
"""

import json
import os
import signal
import subprocess
import tarfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

_GRACE_S = 10.0  # for a command to end after Ctrl-C
_SHARE_FOR_CLOSING = 1 / 16  # of a call, for that and for the archive
_PROGRESS = "progress.json"


class Part(NamedTuple):
    """A command, which runs in the working folder. It has passed if its status is 0."""

    name: str
    command: Sequence[str]
    limit_s: float
    least_s: float | None = None
    """A part that can itself go on where it stopped is begun with this much time left. Others need their limit."""
    is_essential: bool = False
    """Whether it opens every call, and ends the call if it fails."""


class Visit:
    """One call. It reads earlier calls' files in `after`, and leaves its own in `out`."""

    def __init__(self, parts: Sequence[Part], after: Path, out: Path, work: Path, seconds: float) -> None:
        self._start, self._parts, self._after, self._out, self._work = time.monotonic(), parts, after, out, work
        self._deadline = self._start + seconds * (1 - _SHARE_FOR_CLOSING)
        stored = json.loads(file.read_text()) if (file := after / _PROGRESS).exists() else {}
        self._number: int = stored.get("calls", 0) + 1
        self._outcomes: dict[str, dict[str, Any]] = stored.get("parts", {})
        self._last_line = ""

    def run(self, names: Sequence[str], environment: Mapping[str, str]) -> bool:
        """Run the named parts, or with no names those that have not ended. Returns whether none of them failed."""
        for folder in (self._out, self._work):
            folder.mkdir(parents=True, exist_ok=True)
        for archive in sorted(self._after.glob("call-*.tar.gz")):
            with tarfile.open(archive) as files:
                files.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4 on
                files.extractall(self._work)
        before = self._times_of_files()
        chosen = [x for x in self._parts if x.is_essential or (x.name in names if names else not self._has_ended(x))]
        try:
            self._run_in_turn(chosen, environment)
        finally:
            self._pack(before)
            self._summarize(chosen)
        own = (each for each in self._outcomes.values() if each["call"] == self._number)
        return all(each["outcome"] in ("passed", "cut short") for each in own)

    def _run_in_turn(self, parts: Sequence[Part], environment: Mapping[str, str]) -> None:
        is_first = True  # no later call would have more time for it
        for part in parts:
            start = time.monotonic()
            left_s = self._deadline - start
            if not is_first and left_s < (part.least_s or part.limit_s):
                return
            self._say(f"== {part.name}")
            self._last_line = ""
            status = self._status_of(part.command, environment, min(part.limit_s, left_s))
            if status is None:
                outcome = "timed out" if is_first or part.limit_s <= left_s else "cut short"
            else:
                outcome = "failed" if status else "passed"
            seconds = round(time.monotonic() - start)
            self._outcomes[part.name] = {
                "outcome": outcome,
                "seconds": seconds,
                "call": self._number,
                "said": self._last_line,
            }
            (self._out / _PROGRESS).write_text(json.dumps({"calls": self._number, "parts": self._outcomes}, indent=1))
            self._say(f"== {part.name}: {outcome} after {seconds} s")
            if part.is_essential and outcome != "passed":
                return
            is_first = is_first and part.is_essential

    def _status_of(self, command: Sequence[str], environment: Mapping[str, str], limit_s: float) -> int | None:
        """None if the command had to be stopped. What it has started in its own process group ends with it."""
        process = subprocess.Popen(
            command,
            cwd=self._work,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        (relay := threading.Thread(target=self._relay, args=[process.stdout], daemon=True)).start()
        try:
            return process.wait(limit_s)
        except subprocess.TimeoutExpired:
            return None
        finally:
            # Ctrl-C comes first, on which pytest prints its failures and flatstep ends its workers.
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(_GRACE_S)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            relay.join(2)

    def _relay(self, output: IO[str]) -> None:
        with output:
            for line in filter(None, map(str.rstrip, output)):
                self._say(line)
                self._last_line = line.strip("= ")[:200]

    def _say(self, text: str) -> None:
        """Each line has its time, so the log also shows how long each phase took."""
        print(line := f"[{time.monotonic() - self._start:3.0f} s] {text}", flush=True)
        with (self._out / f"call-{self._number:02}.log").open("a", encoding="utf-8") as log:
            print(line, file=log)

    def _has_ended(self, part: Part) -> bool:
        return part.name in self._outcomes and self._outcomes[part.name]["outcome"] != "cut short"

    def _times_of_files(self) -> dict[Path, int]:
        return {path: path.lstat().st_mtime_ns for path in self._work.rglob("*")}

    def _pack(self, before: Mapping[Path, int]) -> None:
        with tarfile.open(self._out / f"call-{self._number:02}.tar.gz", "w:gz", compresslevel=6) as archive:
            for path, changed in sorted(self._times_of_files().items()):
                if changed != before.get(path):
                    archive.add(path, path.relative_to(self._work), recursive=False)

    def _summarize(self, chosen: Sequence[Part]) -> None:
        for name, each in self._outcomes.items():
            self._say(f"{name:<20}{each['outcome']:<10}{each['seconds']:4} s  {each['said']}")
        done = {n for n, x in self._outcomes.items() if x["call"] == self._number and x["outcome"] != "cut short"}
        self._say(f"This call's files are in {self._out}.")
        if left := [part.name for part in chosen if part.name not in done]:
            self._say(f"To go on, call again with those files in {self._after}, or name the parts: {' '.join(left)}")
