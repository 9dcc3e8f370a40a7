"""Replies that have arrived. Each waits in `waiting/<n>/` until it becomes an attempt or a trial."""

import shutil
from collections.abc import Callable, Iterator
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
    wait: Callable[[], None] = lambda: None
    """Returns when a reply waits, or none is on its way."""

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
        with self.log.lock:
            for folder in map(ReplyFolder, sorted(self.log.folder.glob("waiting/*/"))):
                if folder.has_unlogged:
                    self._log_kept(folder)

    def propose(self, context: Context) -> Received | None:
        self.recover()
        self.wait()
        return next(iter(self.log.waiting), None)

    def take(self, received: Received) -> Proposed:
        """Make it the next attempt."""
        fields = received.model_dump(exclude={"event", "time", "promotions", "is_trial"})
        proposed = Proposed(attempt=self.log.next_number, **fields)
        with self.moving(received, self.log.attempt_folder(proposed.attempt)):
            self.log.append(proposed)
        return proposed

    @contextmanager
    def moving(self, received: Received, to: ReplyFolder) -> Iterator[None]:
        """Moves its prompt and its text. What has become of the reply is to be logged within this."""
        folder = self.folder(received.reply)
        for name in ("prompt.md", "reply.md") if folder.has("prompt.md") else ("reply.md",):
            to.write(name, folder.read(name))
        yield
        shutil.rmtree(folder.path, ignore_errors=True)

    def _log_kept(self, folder: ReplyFolder) -> None:
        with folder.unpacked() as event:
            if isinstance(event, Received) and event.reply not in self.log.received:
                self.log.append(event)
