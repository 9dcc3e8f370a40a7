"""The controller's handle on one forked process per rank."""

import contextlib
import os
import re
import select
import signal
import time
from collections.abc import Callable
from typing import Any, Literal, Self

from flatten.errors import FlatstepError
from flatten.workers.channel import Channel

FailureKind = Literal["crash", "timeout", "over_memory"]

_WATCH_INTERVAL_S = 0.05
_PEER_LOST = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


class TeamFailure(FlatstepError):
    """A call raised, died or ran out of time on some rank. The team has been ended."""

    def __init__(self, team: "Team", kind: FailureKind, message: str) -> None:
        super().__init__(message)
        self.team = team
        self.kind = kind


class Team:
    def __init__(self, channels: list[Channel], pids: list[int], end: Callable[[], list[Any]]) -> None:
        self.pids = pids
        self.watch: Callable[[], str | None] | None = None
        """Polled during a call. If it returns a complaint, the call fails as `over_memory`."""
        self._channels = channels
        self._end: Callable[[], list[Any]] | None = end

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> list[Any]:
        """End the processes. Returns each one's exit status and last output."""
        end, self._end = self._end, None
        endings = end() if end else []
        for channel in self._channels:
            channel.close()
        return endings

    def call(self, method: str, timeout_s: float | None = None, /, **arguments: Any) -> list[Any]:
        """Run a method of the job on every rank, and return the results by rank."""
        self.send(method, **arguments)
        return self.receive(timeout_s)

    def send(self, method: str, /, **arguments: Any) -> None:
        for channel in self._channels:
            with contextlib.suppress(OSError):  # a dead rank is reported by `receive`
                channel.send({"method": method, "arguments": arguments})

    def receive(self, timeout_s: float | None = None) -> list[Any]:
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        replies: dict[int, Any] = {}
        while len(replies) < len(self._channels):
            waiting = self._collect(replies, _WATCH_INTERVAL_S)
            if any(reply is None or "result" not in reply for reply in replies.values()):
                self._collect(replies, 0)
                raise self._crash(replies)
            if waiting and self.watch and (complaint := self.watch()):
                self.close()
                raise TeamFailure(self, "over_memory", complaint)
            if waiting and time.monotonic() > deadline:
                raise self._timeout(waiting, timeout_s or 0)
        return [replies[rank]["result"] for rank in sorted(replies)]

    def _collect(self, replies: dict[int, Any], wait_s: float) -> list[int]:
        """Add the replies that are ready, and return the ranks that have yet to answer."""
        pending = {channel: rank for rank, channel in enumerate(self._channels) if rank not in replies}
        for channel in select.select(list(pending), [], [], wait_s)[0]:
            replies[pending.pop(channel)] = channel.receive()
        return list(pending.values())

    def _crash(self, replies: dict[int, Any]) -> TeamFailure:
        if any(reply and _PEER_LOST.search(reply.get("error", "")) for reply in replies.values()):
            self._collect(replies, 1.0)  # that rank is only a witness: wait for the one that it lost
        endings = self.close()
        if dead := [rank for rank in sorted(replies) if replies[rank] is None]:
            status, output = endings[dead[0]]["status"], endings[dead[0]]["output"]
            how = f"was killed by {signal.Signals(-status).name}" if (status or 0) < 0 else f"exited ({status})"
            return TeamFailure(self, "crash", f"Rank {dead[0]} {how}.\n{_innermost(output)}".strip())
        errors = {rank: reply for rank, reply in sorted(replies.items()) if "result" not in reply}
        rank = min(errors, key=lambda rank: bool(_PEER_LOST.search(errors[rank]["error"])))
        prefix = "" if errors[rank]["refusal"] else f"Rank {rank} raised "
        return TeamFailure(self, "crash", prefix + errors[rank]["error"])

    def _timeout(self, waiting: list[int], timeout_s: float) -> TeamFailure:
        for rank in waiting:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pids[rank], signal.SIGUSR1)
        time.sleep(0.2)  # for the stacks to be printed
        endings = self.close()
        places: dict[str, list[str]] = {}
        for rank in waiting:
            places.setdefault(_innermost(endings[rank]["output"]), []).append(str(rank))
        where = "\n".join(f"Rank {', '.join(ranks)} was at:\n{place}" for place, ranks in places.items())
        return TeamFailure(self, "timeout", f"No answer within {timeout_s:.3g} s.\n{where}")


def _innermost(output: str) -> str:
    """The innermost frames of the stack that faulthandler printed last, or else the last lines."""
    _, found, stack = output.rpartition("Stack (most recent call first):\n")
    if not found:
        return "\n".join(line[:200] for line in output.splitlines()[-5:])
    frames = re.findall(r'File "(?:.*/)?(.*)", (line \d+) in (.*)', stack)
    return "\n".join(f"{file}, {line}, in {function}" for file, line, function in frames[:6])
