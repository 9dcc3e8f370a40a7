"""A connection between machines, in which each message proves that its sender knows the run's secret.

Each side draws a nonce, and the two make the connection's key. A message's tag covers its direction and its
number, so none can be forged, replayed, reflected or reordered. Nothing is encrypted.
"""

import contextlib
import hmac
import json
import secrets
import socket
import threading
from typing import Any

import psutil

_NONCE_BYTES = _TAG_BYTES = 32
_HANDSHAKE_S = 10
# A machine that has gone silent is given up after about half a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}


class WrongSecret(OSError):
    """A message was not signed with the run's secret."""


class Link:
    """One end of such a connection."""

    def __init__(self, connected: socket.socket, secret: bytes, is_controller: bool) -> None:
        """Raises `OSError`, as the other methods do, and closes the socket, unless the other side knows the secret."""
        self.socket, self._counts = connected, {True: 0, False: 0}
        self._is_controller = is_controller
        try:
            connected.settimeout(_HANDSHAKE_S)
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (_KEEP_ALIVE | {"TCP_NODELAY": 1}).items():
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
            connected.sendall(ours := secrets.token_bytes(_NONCE_BYTES))
            theirs = self._read(_NONCE_BYTES)
            self._key = hmac.digest(secret, ours + theirs if is_controller else theirs + ours, "sha256")
            self.send_bytes(b"")
            self.receive_bytes()
            connected.settimeout(None)
        except OSError:
            connected.close()
            raise

    def send(self, **message: Any) -> None:
        self.send_bytes(json.dumps(message).encode())

    def receive(self) -> Any:
        return json.loads(self.receive_bytes())

    def send_bytes(self, data: bytes) -> None:
        size = len(data).to_bytes(8)  # the length is signed too, so that a stranger cannot make us allocate
        self.socket.sendall(b"".join(part + self._tag(self._is_controller, part) for part in (size, data)))

    def receive_bytes(self) -> bytes:
        return self._read_tagged(int.from_bytes(self._read_tagged(8)))

    def bridge(self, local: socket.socket) -> None:
        """Carry a local connection's bytes both ways, until either end closes."""

        def carry(read: Any, write: Any) -> None:
            with contextlib.suppress(OSError):
                while data := read():
                    write(data)
            for end in (local, self.socket):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

        with local, self.socket:
            back = threading.Thread(target=carry, args=(self.receive_bytes, local.sendall), daemon=True)
            back.start()
            carry(lambda: local.recv(1 << 20), self.send_bytes)
            back.join()

    @property
    def interface(self) -> str:
        """The network interface that it goes through, which gloo should use too."""
        address = self.socket.getsockname()[0].removeprefix("::ffff:")
        owners = (name for name, all in psutil.net_if_addrs().items() if any(each.address == address for each in all))
        return next(owners, "lo")

    def _tag(self, from_controller: bool, data: bytes) -> bytes:
        self._counts[from_controller] += 1
        return hmac.digest(self._key, f"{from_controller} {self._counts[from_controller]} ".encode() + data, "sha256")

    def _read_tagged(self, count: int) -> bytes:
        data, tag = self._read(count), self._read(_TAG_BYTES)
        if not hmac.compare_digest(tag, self._tag(not self._is_controller, data)):
            raise WrongSecret
        return data

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (part := self.socket.recv(min(count - len(data), 1 << 20))):
                raise ConnectionResetError("the connection was closed")
            data += part
        return bytes(data)
