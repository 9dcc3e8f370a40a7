"""One torchrun rank: import what is slow to import, then fork a child for each job.

This process must run no op and never query CUDA. A child forked after either would hang or fail.
"""

import contextlib
import gc
import importlib
import os
import select
import shutil
import signal
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatstep.errors import FlatstepError
from flatten.jobs import child
from flatten.jobs.build_lock import use_build_lock
from flatten.jobs.resident import resident_memory
from flatten.jobs.sandbox.box import Boxes
from flatten.jobs.sandbox.entering import enter
from flatten.jobs.sandbox.plan import BoxPlan
from flatten.jobs.sandbox.sealing import seal_later
from flatten.workers.channel import Channel
from flatten.workers.processes import adopting_orphans, die_with_parent

_OUTPUT_KEPT_BYTES = 4000
_WATCH_INTERVAL_S = 0.05


@dataclass
class _Child:
    pid: int
    output_fd: int
    output: bytes = b""
    ceiling_bytes: int | None = None
    is_over_cap: bool = False

    def watch(self) -> None:
        if self.ceiling_bytes is not None and resident_memory(self.pid).now > self.ceiling_bytes:
            self.is_over_cap = True
            os.kill(self.pid, signal.SIGKILL)

    def drain(self) -> bool:
        """Keep only the end of what the child prints, so that a flood costs nothing. False at its end."""
        try:
            data = os.read(self.output_fd, 1 << 16)
        except BlockingIOError:
            return False
        self.output = (self.output + data)[-_OUTPUT_KEPT_BYTES:]
        return bool(data)

    def end(self) -> dict[str, Any]:
        """Kill the child and whatever it started, and report how it ended."""
        for kill in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError):
                kill(self.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.drain()
        os.close(self.output_fd)
        return {"status": status, "output": self.output.decode(errors="replace"), "is_over_cap": self.is_over_cap}


def _fork(
    scratch: str, address: str, team: int, entry: dict[str, Any] | None, controller: Channel, siblings: list[_Child]
) -> _Child:
    """With an `entry`, the child is in that sandbox.

    Only a new process can be given an id in a box. So the first child enters, forks the real one, and leaves it to us.
    """
    (read_fd, write_fd), (pid_read_fd, pid_write_fd) = os.pipe(), os.pipe()
    parent, holder = os.getpid(), (entry or {}).get("holder")
    with adopting_orphans():
        if pid := os.fork():
            os.close(write_fd)
            os.close(pid_write_fd)
            with os.fdopen(pid_read_fd) as pipe:
                inner_pid = pipe.read() if holder else None
            if inner_pid:
                os.waitpid(pid, 0)
            os.set_blocking(read_fd, False)
            return _Child(int(inner_pid or pid), read_fd)
    try:
        controller.close()
        os.dup2(write_fd, 1)
        os.dup2(write_fd, 2)
        for fd in (read_fd, write_fd, pid_read_fd, *(sibling.output_fd for sibling in siblings)):
            os.close(fd)
        die_with_parent()  # a rank in a box dies with the box instead
        if os.getppid() != parent:
            os._exit(1)
        channel = Channel.connect(address, rank=int(os.environ["RANK"]), team=team)
        if entry:
            enter(entry)
            seal_later("box" if holder else "fence")
        if holder and (pid := os.fork()):
            os.write(pid_write_fd, str(pid).encode())
            os._exit(0)
        os.close(pid_write_fd)
        child.serve(scratch, channel, is_sandboxed=bool(entry))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _open_box(scratch: str, order: dict[str, Any], boxes: Boxes) -> dict[str, Any]:
    needed = order["needed"][int(os.environ["GROUP_RANK"])]
    plan = BoxPlan(Path(scratch), needed, order["granted"], order["on_gpu"], order["is_spread"])
    try:
        return {"entry": boxes.open(order["team"], plan).entry}
    except (FlatstepError, OSError) as error:
        return {"problem": str(error)}


def main(scratch: str, address: str, *preloads: str) -> None:
    gc.disable()  # collecting would take a quarter of the imports' time
    for module in preloads:
        importlib.import_module(module)
    use_build_lock()
    gc.freeze()  # or each child's first collection would copy every page of the heap
    gc.enable()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    controller = Channel.connect(address, rank=int(os.environ["RANK"]), team=None)
    children: dict[int, _Child] = {}
    boxes = Boxes()
    silent: set[int] = set()
    try:
        while True:
            talking = {each.output_fd: each for each in children.values() if each.pid not in silent}
            wait_s = _WATCH_INTERVAL_S if any(each.ceiling_bytes for each in children.values()) else None
            ready = select.select([controller.fileno(), *talking], [], [], wait_s)[0]
            for each in children.values():
                each.watch()
            silent.update(talking[fd].pid for fd in ready if fd in talking and not talking[fd].drain())
            if controller.fileno() not in ready:
                continue
            order = controller.receive()
            if order is None:
                return
            team = order["team"]
            if order["do"] == "open_box":
                if os.environ["LOCAL_RANK"] == "0":
                    controller.send({"team": team, **_open_box(scratch, order, boxes)})
            elif order["do"] == "fork":
                entry = order["entries"] and order["entries"][int(os.environ["GROUP_RANK"])]
                children[team] = _fork(scratch, address, team, entry, controller, list(children.values()))
                boxes.make_spare(team)
            elif order["do"] == "keep_cache":
                if team in boxes.by_team:
                    boxes.by_team[team].cache.digests.add(order["digest"])
            elif order["do"] == "cap":
                growth_bytes = order["growth_bytes"]
                children[team].ceiling_bytes = growth_bytes and resident_memory(children[team].pid).now + growth_bytes
            elif order["do"] == "ask_where":
                os.kill(children[team].pid, signal.SIGUSR1)
            else:
                silent.discard(children[team].pid)
                ending = children.pop(team).end()
                boxes.close(team)
                controller.send({"team": team, **ending})
    finally:
        for each in children.values():
            each.end()
        boxes.close_all()


if __name__ == "__main__":
    scratch, address, *preloads = sys.argv[1:]
    torchrun = os.getppid()
    with contextlib.suppress(OSError):  # the controller has gone
        main(scratch, address, *preloads)
    if not Path(address).exists():  # the socket's path goes through the controller's /proc entry, so that is dead
        if os.getppid() == torchrun != 1:
            os.kill(torchrun, signal.SIGKILL)
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # tearing torch down takes a second, and there is nothing to save
