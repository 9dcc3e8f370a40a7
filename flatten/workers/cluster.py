"""The controller's end of the other machines, each of which runs `flatstep worker`. Alone it does nothing."""

import base64
import contextlib
import ipaddress
import queue
import socket
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from hashlib import sha256
from importlib.metadata import version
from typing import Any

from flatstep import home
from flatstep.errors import FlatstepError
from flatstep.files.machines import Machines, read_secret
from flatstep.files.target import Target
from flatten.workers.link import Link
from flatten.workers.torchrun import Launch

JOIN_TIMEOUT_S = 900


class NodeLost(FlatstepError):
    """It is the draw of the trusted side, if that failed verdict."""


def software() -> str:
    """What must be the same on every machine."""
    files = sorted(file for package in home.PACKAGES for file in (home.HOME / package).rglob("*.py"))
    return (
        f"torch {version('torch')} and flatstep {sha256(b''.join(file.read_bytes() for file in files)).hexdigest()[:8]}"
    )


class Cluster:
    """The other machines of a run."""

    def __init__(self, local_address: str) -> None:
        """Connections of other machines' workers are carried to the Unix socket at `local_address`."""
        self._local_address = local_address
        self._machines: dict[str, Link] = {}
        self._listener: socket.socket | None = None
        self._joining: queue.Queue[tuple[Link, str]] = queue.Queue()
        self.interface = "lo"

    def gather(self, machines: Machines, target: Target, say: Callable[[str], None]) -> None:
        if machines.nnodes == 1:
            return
        secret, self._listener = read_secret(), _listen(*machines.address)
        threading.Thread(target=self._serve, args=(self._listener, secret), daemon=True).start()
        command = f"flatstep worker --rdzv-endpoint {machines.rdzv_endpoint}"
        say(f"Waiting for {machines.nnodes - 1} more machine(s). On each, run: {command}")
        for number in range(1, machines.nnodes):
            try:
                link, host = self._joining.get(timeout=JOIN_TIMEOUT_S)
            except queue.Empty:
                raise FlatstepError(
                    f"Only {number} of {machines.nnodes} machines came within {JOIN_TIMEOUT_S} s."
                ) from None
            self._machines[f"Machine {number} ({host})"], self.interface = link, link.interface
        self.ask(do="check", software=software(), target=str(target), ranks=machines.ranks_each(target))

    def launch(self, launch: Launch) -> None:
        for number, name in enumerate(self._machines, 1):
            self._ask(name, do="launch", launch=asdict(replace(launch, node_rank=number)))

    def put(self, folder: str, files: Mapping[str, bytes]) -> None:
        if self._machines:
            self.ask(do="put", folder=folder, files={name: base64.b64encode(x).decode() for name, x in files.items()})

    def drop(self, folder: str) -> None:
        with contextlib.suppress(NodeLost):
            self.ask(do="drop", folder=folder)

    def require_all(self) -> None:
        self.ask(do="failure")

    def ask(self, **order: Any) -> list[Any]:
        return [self._ask(name, **order) for name in self._machines]

    def close(self) -> None:
        if self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
        while not self._joining.empty():
            self._joining.get()[0].socket.close()
        for link in self._machines.values():
            with contextlib.suppress(OSError), link.socket:
                link.send(do="leave")

    def _ask(self, name: str, **order: Any) -> Any:
        try:
            self._machines[name].send(**order)
            answer = self._machines[name].receive()
        except OSError:
            self._machines[name].socket.close()
            raise NodeLost(f"{name} was lost. Start its worker again.") from None
        if "error" in answer:
            raise FlatstepError(f"{name}: {answer['error']}")
        return answer["result"]

    def _serve(self, listener: socket.socket, secret: bytes) -> None:
        while True:
            try:
                connected = listener.accept()[0]
            except ConnectionError:
                continue
            except OSError:
                return
            threading.Thread(target=self._greet, args=(connected, secret), daemon=True).start()

    def _greet(self, connected: socket.socket, secret: bytes) -> None:
        with contextlib.suppress(OSError):  # a stranger, or a machine that has gone again
            link = Link(connected, secret, is_controller=True)
            if host := link.receive().get("joins"):
                return self._joining.put((link, host))
            local = socket.socket(socket.AF_UNIX)
            local.connect(self._local_address)
            link.bridge(local)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # If torchrun's port is taken, fail now and not later with its unclear message.
        socket.create_server(address, family=family).close()
        # Some systems give their own name a loopback address, which other machines know better.
        is_alias = ipaddress.ip_address(address[0]).is_loopback and host not in ("localhost", address[0])
        return socket.create_server(("" if is_alias else str(address[0]), port + 1), family=family)
    except OSError as error:
        raise FlatstepError(
            f"--rdzv-endpoint must name this machine, with ports {port} and {port + 1} free: {error.strerror}."
        ) from None
