"""JSON messages over a Unix socket. Never pickle: the other end runs candidates."""

import json
import socket
from multiprocessing.connection import Connection
from typing import Any

_MAX_MESSAGE_BYTES = 256 << 20


class Channel:
    """One end of a connection between the controller and a worker."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        self._connection = Connection(connected.detach())

    @classmethod
    def connect(cls, address: str, **greeting: Any) -> "Channel":
        connected = socket.socket(socket.AF_UNIX)
        connected.connect(address)
        channel = cls(connected)
        channel.send(greeting)
        return channel

    def send(self, message: Any) -> None:
        self._connection.send_bytes(json.dumps(message).encode())

    def receive(self) -> Any:
        """The next message, or None once the other end is gone."""
        try:
            return json.loads(self._connection.recv_bytes(_MAX_MESSAGE_BYTES))
        except (EOFError, OSError, ValueError):
            return None

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()
