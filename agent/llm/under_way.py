"""The requests that are under way. They run on an event loop beside the main thread, which meanwhile judges."""

from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack

from anyio.from_thread import BlockingPortal, start_blocking_portal


class UnderWay:
    """Starts requests, and tells how they have ended. Ctrl-C reaches only the main thread, so none is cut halfway."""

    def __init__(self) -> None:
        self._loop, self._futures = ExitStack(), list[Future[None]]()
        self._portal: BlockingPortal | None = None

    def __bool__(self) -> bool:
        return bool(self._futures)

    def start(self, request: Callable[[], Awaitable[None]]) -> None:
        self._portal = self._portal or self._loop.enter_context(start_blocking_portal())
        self._futures.append(self._portal.start_task_soon(request))

    def collect(self, waits: bool) -> list[BaseException]:
        """What the requests that have ended have raised. If it `waits`, at least one has ended."""
        ended = wait(self._futures, None if waits else 0, FIRST_COMPLETED).done
        failures = [failure for each in self._futures if each in ended and (failure := each.exception())]
        self._futures = [each for each in self._futures if each not in ended]
        if not self._futures:
            self.cancel()  # which ends the event loop
        return failures

    def cancel(self) -> None:
        """Returns when all have ended, and have logged what they have used."""
        futures, self._futures, self._portal = self._futures, [], None
        for each in futures:
            each.cancel()
        self._loop.close()
