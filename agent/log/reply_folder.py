"""The folder of one reply, with writes that lose nothing to a kill or a full disk."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from agent.log.events import EVENT, Event
from flatstep.errors import FlatstepError
from flatstep.files.writing import write_files, writing
from flatten.store.redaction import redact

_UNLOGGED = "unlogged.json"
_ROOM_BYTES = 2**19  # twice a reply of 64,000 tokens


@dataclass(frozen=True)
class ReplyFolder:
    """`attempts/<n>/`, `trials/<n>/`, or `waiting/<n>/` for a reply that is neither yet."""

    path: Path

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def read(self, name: str) -> str:
        try:
            return (self.path / name).read_bytes().decode(errors="replace")
        except OSError as error:
            raise FlatstepError(f"Cannot read {self.path / name}: {error.strerror}.") from None

    def write(self, name: str, text: str) -> None:
        path = self.path / name
        partial = path.with_suffix(".partial")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                # Emptying the file first would give away the room that `room` has taken.
                with partial.open("r+b" if partial.exists() else "wb") as file:
                    file.write(redact(text).encode(errors="replace"))
                    file.truncate()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def room(self) -> Iterator[None]:
        """Takes the disk space for `keep` before the reply is paid for."""
        room = (self.path / _UNLOGGED).with_suffix(".partial")
        try:
            write_files({room: bytes(_ROOM_BYTES)})
            yield
        finally:
            with suppress(OSError):
                room.unlink(missing_ok=True)
                self.path.rmdir()  # only if nothing was asked or proposed

    def keep(self, event: Event, reply: str) -> None:
        """The reply has been paid for, so the first thing on disk is enough to go on from."""
        try:
            self.write(_UNLOGGED, json.dumps({"event": event.model_dump(mode="json"), "reply": redact(reply)}))
        except FlatstepError as error:
            raise FlatstepError(
                f"{error} The reply could not be kept, so it follows here. To have it judged without asking again, "
                f"save it as FILE and resume with --llm 'command:cat FILE'.\n\n{redact(reply)}"
            ) from None

    @property
    def has_unlogged(self) -> bool:
        return self.has(_UNLOGGED)

    @contextmanager
    def unpacked(self) -> Iterator[Event]:
        """Writes the kept reply to `reply.md`, and gives its event, which is to be logged within this."""
        kept = json.loads(self.read(_UNLOGGED))
        try:
            self.write("reply.md", kept["reply"])
            yield EVENT.validate_python(kept["event"])
        except FlatstepError as error:
            where = self.path / _UNLOGGED
            raise FlatstepError(f"{error} The reply is kept in {where}, and a resume does not ask again.") from None
        (self.path / _UNLOGGED).unlink()
