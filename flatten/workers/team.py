"""The controller's handle on one forked process per rank."""

import contextlib
import re
import select
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from flatstep.errors import FlatstepError
from flatten.workers.causes import Cause, cause_in
from flatten.workers.channel import Channel
from flatten.workers.closing import Closing

FailureKind = Literal["crash", "timeout", "over_memory"]

WORKLOAD = "workload"
"""In place of a digest, for the build cache of a team that has run the workload alone."""

_POLL_S = 0.05
_COPY_TIMEOUT_S = 300.0


class TeamFailure(FlatstepError):
    """A call raised, died or ran out of time on some rank. The team has been ended."""

    def __init__(
        self, team: "Team", kind: FailureKind, message: str, cause: Cause = "silence", status: int | None = None
    ) -> None:
        super().__init__(message)
        self.team = team
        self.kind = kind
        self.cause = cause
        self.status = status
        """Of a rank that died: its exit status, or minus its signal."""


class Team(Closing):
    """One process on each rank, all running the same job."""

    def __init__(
        self,
        number: int,
        channels: list[Channel],
        zygotes: list[Channel],
        store: Path,
        require_machines: Callable[[], None],
        digests_for: Callable[[Path], list[str]] | None = None,
    ) -> None:
        """`require_machines` raises if a machine has been lost, which is then what a failure is put down to.

        A team in a sandbox has `digests_for`, as in `Sandbox`.
        """
        self.size, self._number, self._channels, self._zygotes = len(channels), number, channels, zygotes
        self._store, self._require_machines, self._digests_for = store, require_machines, digests_for

    def close(self) -> list[Any]:
        """End the processes. Returns each one's exit status and last output."""
        self._tell_zygotes("end")
        zygotes, self._zygotes, endings = self._zygotes, [], []
        for zygote in zygotes:
            ending = answer_about(self._number, zygote)
            endings.append(ending or {"status": None, "output": "torchrun's worker is gone", "is_over_cap": False})
        self._store.unlink(missing_ok=True)
        for channel in self._channels:
            channel.close()
        return endings

    def cap_memory(self, growth_bytes: int | None) -> None:
        """From now on, a rank whose memory grows by more is killed, and the call fails as `over_memory`."""
        self._cap_bytes = growth_bytes
        self._tell_zygotes("cap", growth_bytes=growth_bytes)

    def keep_cache_as(self, digest: str) -> None:
        """When the team ends, what it has built in its sandbox is kept for later teams that run the same code."""
        self._tell_zygotes("keep_cache", digest=digest)

    def use_cache_of(self, folder: Path) -> None:
        """In a sandbox: start from what was built for the rank files in `folder`, and keep for them what is added."""
        if self._digests_for and (digests := self._digests_for(folder)):
            self.keep_cache_as(digests[0])
            self.call("fill_cache", _COPY_TIMEOUT_S, digests=digests)

    def call(self, method: str, timeout_s: float | None = None, /, **arguments: Any) -> list[Any]:
        """Run a method of the job, or of a part of it as in `rank.load`, on every rank. Gives the results by rank."""
        self.send(method, **arguments)
        return self.receive(timeout_s)

    def send(self, method: str, /, **arguments: Any) -> None:
        if method == "rank.load":  # only now is it known whose build cache the sandbox needs
            self.use_cache_of(Path(arguments["folder"]))
        for channel in self._channels:
            with contextlib.suppress(OSError):  # a dead rank is reported by `receive`
                channel.send({"method": method, "arguments": arguments})

    def receive(self, timeout_s: float | None = None) -> list[Any]:
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        replies: dict[int, Any] = {}
        while len(replies) < len(self._channels):
            waiting = self._collect(replies, _POLL_S)
            if any(reply is None or "result" not in reply for reply in replies.values()):
                self._collect(replies, 0)
                raise self._crash(replies)
            if waiting and time.monotonic() > deadline:
                raise self._timeout(waiting, timeout_s or 0)
        return [replies[rank]["result"] for rank in sorted(replies)]

    def _tell_zygotes(self, do: str, **more: Any) -> None:
        """Only a process's own parent signals it, since that may be on another machine."""
        for zygote in self._zygotes:
            with contextlib.suppress(OSError):
                zygote.send({"do": do, "team": self._number, **more})

    def _collect(self, replies: dict[int, Any], wait_s: float) -> list[int]:
        """Add the replies that are ready, and return the ranks that have yet to answer."""
        pending = {channel: rank for rank, channel in enumerate(self._channels) if rank not in replies}
        for channel in select.select(list(pending), [], [], wait_s)[0]:
            replies[pending.pop(channel)] = channel.receive()
        return list(pending.values())

    def _crash(self, replies: dict[int, Any]) -> TeamFailure:
        if any(reply and reply.get("cause") == "peer" for reply in replies.values()):
            self._collect(replies, 1.0)  # that rank is only a witness: wait for the one that it lost
        endings = self.close()
        self._require_machines()
        if over := [rank for rank, ending in enumerate(endings) if ending["is_over_cap"]]:
            grown = f"{(self._cap_bytes or 0) / 2**20:,.0f} MiB"
            return TeamFailure(
                self, "over_memory", f"Rank {over[0]} was stopped after it had grown by more than {grown}.", "memory"
            )
        if dead := [rank for rank in sorted(replies) if replies[rank] is None]:
            status, output = endings[dead[0]]["status"], endings[dead[0]]["output"]
            how = f"was killed by {signal.Signals(-status).name}" if (status or 0) < 0 else f"exited ({status})"
            message = f"Rank {dead[0]} {how}.\n{_innermost(output)}".strip()
            return TeamFailure(self, "crash", message, "memory" if cause_in(message) == "memory" else "silence", status)
        errors = {rank: reply for rank, reply in sorted(replies.items()) if "result" not in reply}
        rank = min(errors, key=lambda rank: errors[rank]["cause"] == "peer")
        prefix = "" if errors[rank]["cause"] in ("refusal", "no_room") else f"Rank {rank} raised "
        return TeamFailure(self, "crash", prefix + errors[rank]["error"], errors[rank]["cause"])

    def _timeout(self, waiting: list[int], timeout_s: float) -> TeamFailure:
        self._require_machines()
        self._tell_zygotes("ask_where")
        time.sleep(0.2)  # for the stacks to be printed
        endings = self.close()
        places: dict[str, list[str]] = {}
        for rank in waiting:
            places.setdefault(_innermost(endings[rank]["output"]), []).append(str(rank))
        where = "\n".join(f"Rank {', '.join(ranks)} was at:\n{place}" for place, ranks in places.items())
        return TeamFailure(self, "timeout", f"No answer within {timeout_s:.3g} s.\n{where}")


def call_each(
    calls: Sequence[tuple[Team, str]], timeout_s: float | None, at_once: bool, /, **arguments: Any
) -> list[list[Any]]:
    """Run a method on each of several teams, at once or one after the other. Gives the results by team and rank."""
    if not at_once:
        return [team.call(method, timeout_s, **arguments) for team, method in calls]
    for team, method in calls:
        team.send(method, **arguments)
    return [team.receive(timeout_s) for team, _ in calls]


def share_out(
    teams: Sequence[Team], method: str, timeout_s: float | None, calls: Sequence[dict[str, Any]]
) -> list[list[Any]]:
    """Run a method once for each set of arguments, on teams that work at once. Gives the results by call and rank."""
    results = []
    for first in range(0, len(calls), len(teams)):
        turn = list(zip(teams, calls[first:], strict=False))
        for team, arguments in turn:
            team.send(method, **arguments)
        results += [team.receive(timeout_s) for team, _ in turn]
    return results


def answer_about(team: int, zygote: Channel) -> Any:
    """None if the zygote is gone."""
    while (answer := zygote.receive()) and answer["team"] != team:
        pass  # the answer to an order that Ctrl-C cut short
    return answer


def _innermost(output: str) -> str:
    """The innermost frames of the stack that faulthandler printed last, or else the last lines."""
    _, found, stack = output.rpartition("Stack (most recent call first):\n")
    if not found:
        return "\n".join(line[:200] for line in output.splitlines()[-5:])
    frames = re.findall(r'File "(?:.*/)?(.*)", (line \d+) in (.*)', stack)
    return "\n".join(f"{file}, {line}, in {function}" for file, line, function in frames[:6])
