"""`flatstep worker`: lend this machine to a controller on another, for one command."""

import base64
import contextlib
import shutil
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flatstep.errors import FlatstepError
from flatstep.files.machines import SECRET, Machines, read_secret
from flatstep.files.model_names import locate_model
from flatstep.files.target import Target
from flatten.workers.cluster import JOIN_TIMEOUT_S, software
from flatten.workers.hardware import require_hardware
from flatten.workers.link import Link, WrongSecret
from flatten.workers.torchrun import Launch, Torchrun


class Lender:
    """Each `_do_` method is an order that the controller can give."""

    def __init__(self, machines: Machines, root: Path, say: Callable[[str], None]) -> None:
        host, port = machines.address
        self._address, self._secret, self._root, self._say = (host, port + 1), read_secret(), root, say

    def serve(self) -> None:
        self._say(f"Waiting for the controller at {self._address[0]}, port {self._address[1]}")
        self._link, self._torchrun = self._join(), Torchrun()
        threading.Thread(target=self._carry_workers, daemon=True).start()
        try:
            self._link.send(joins=socket.gethostname())
            while (order := self._link.receive())["do"] != "leave":
                try:
                    answer = {"result": getattr(self, f"_do_{order.pop('do')}")(**order)}
                except (FlatstepError, OSError) as error:
                    self._link.send(error=str(error))
                    raise FlatstepError(str(error)) from None
                self._link.send(**answer)
        except OSError:
            raise FlatstepError("The controller was lost.") from None
        finally:
            self._link.socket.close()
            self._torchrun.close(grace_s=2)
        self._say("The controller is done")

    def _join(self) -> Link:
        deadline = time.monotonic() + JOIN_TIMEOUT_S
        while True:
            try:
                return self._connect()
            except WrongSecret:
                raise FlatstepError(
                    f"What listens there does not know this {SECRET}, so it gets no work done."
                ) from None
            except OSError as error:
                if time.monotonic() > deadline or getattr(error, "errno", None) == socket.EAI_NONAME:
                    raise FlatstepError(f"Found no controller at {self._address[0]}: {error}") from None
                time.sleep(0.2)

    def _connect(self) -> Link:
        return Link(socket.create_connection(self._address, timeout=10), self._secret, is_controller=False)

    def _carry_workers(self) -> None:
        """The workers reach the controller through this process, so they never hold the secret."""
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=[self._torchrun.listener.accept()[0]], daemon=True).start()

    def _carry(self, worker: socket.socket) -> None:
        with contextlib.suppress(OSError), worker:
            link = self._connect()
            link.send()
            link.bridge(worker)

    def _do_check(self, target: str, ranks: int, **expected: str) -> None:
        if software() != expected["software"]:
            raise FlatstepError(f"This machine has {software()}, and the controller {expected['software']}.")
        require_hardware(Target.parse(target), ranks)
        self._say(f"Joined, with {ranks} of the ranks of {target}")

    def _do_launch(self, launch: dict[str, Any]) -> None:
        self._torchrun.end(grace_s=2)
        self._torchrun.launch(Launch(**launch), self._link.interface)

    def _do_failure(self) -> str | None:
        return self._torchrun.failure()

    def _do_put(self, folder: str, files: dict[str, str]) -> None:
        (self._torchrun.scratch / folder).mkdir()
        for name, text in files.items():
            path = self._torchrun.scratch / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(base64.b64decode(text))

    def _do_drop(self, folder: str) -> None:
        shutil.rmtree(self._torchrun.scratch / folder, ignore_errors=True)

    def _do_locate(self, model: str, target: str) -> str:
        return locate_model(model, self._root, Target.parse(target))
