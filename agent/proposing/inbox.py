"""Replies that were asked for ahead of their turn. Each waits in `waiting/<n>/` until it becomes an attempt."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from agent.log.events import Proposed, Received
from agent.log.reply_folder import ReplyFolder
from agent.log.run_log import RunLog
from agent.proposing.proposal import Context


@dataclass
class Inbox:
    """Takes replies in as they arrive, and proposes them in that order."""

    log: RunLog

    def folder(self, number: int) -> ReplyFolder:
        return ReplyFolder(self.log.folder / "waiting" / f"{number:03d}")

    @contextmanager
    def expecting(self, number: int, prompt: str) -> Iterator[None]:
        """Takes the disk space for a reply before it is paid for. If none comes, nothing is left behind."""
        folder = self.folder(number)
        try:
            with folder.room():
                folder.write("prompt.md", prompt)
                yield
        finally:
            if number not in self.log.received and not folder.has_unlogged:
                shutil.rmtree(folder.path, ignore_errors=True)

    def receive(self, received: Received, reply: str) -> None:
        folder = self.folder(received.reply)
        folder.keep(received, reply)
        self._log_kept(folder)

    def recover(self) -> None:
        """Log the replies that reached the disk, but not the log, before a kill or a full disk."""
        for folder in map(ReplyFolder, sorted(self.log.folder.glob("waiting/*/"))):
            if folder.has_unlogged:
                self._log_kept(folder)

    def propose(self, context: Context) -> Received | None:
        self.recover()
        return next(iter(self.log.waiting), None)

    def take(self, received: Received) -> Proposed:
        """Make it the next attempt."""
        log, folder = self.log, self.folder(received.reply)
        proposed = Proposed(attempt=log.next_number, **received.model_dump(exclude={"event", "time", "promotions"}))
        for name in ("prompt.md", "reply.md"):
            log.write(proposed.attempt, name, folder.read(name))
        log.append(proposed)
        shutil.rmtree(folder.path, ignore_errors=True)
        return proposed

    def _log_kept(self, folder: ReplyFolder) -> None:
        with folder.unpacked() as event:
            if isinstance(event, Received) and event.reply not in self.log.received:
                self.log.append(event)
