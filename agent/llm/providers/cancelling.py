"""End requests that run on other threads, which Ctrl-C does not reach."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any


class Cancelled(Exception):
    """A request was not made, because nobody waits for it any more."""


class Cancellation:
    """Shared by the requests that are to end together."""

    def __init__(self) -> None:
        self._event, self._lock = threading.Event(), threading.Lock()
        self._endings: list[Callable[[], None]] = []

    @property
    def is_set(self) -> bool:
        return self._event.is_set()

    def cancel(self) -> None:
        with self._lock:
            self._event.set()
            for end in self._endings:
                end()

    def check(self) -> None:
        if self.is_set:
            raise Cancelled

    def sleep(self, seconds: float) -> None:
        """It is cut short by a cancellation."""
        self._event.wait(seconds)

    @contextmanager
    def calling(self, end: Callable[[], None]) -> Iterator[None]:
        """Within this, a cancellation calls `end`. So does one that has come already."""
        with self._lock:
            self._endings.append(end)
            if self.is_set:
                end()
        try:
            yield
        finally:
            with self._lock:
                self._endings.remove(end)

    def hanging_up(self, response: Any) -> AbstractContextManager[None]:
        """Within this, a cancellation breaks the connection of an HTTP response."""
        return self.calling(partial(_hang_up, response))


def _hang_up(response: Any) -> None:
    """Closing the response would not wake a thread that is reading it."""
    with suppress(OSError):
        response.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)
