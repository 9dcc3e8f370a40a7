"""Several requests at once, each on a thread of its own."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from agent.llm.providers.cancelling import Cancellation, Cancelled

_GRACE_S = 2.0


class Batch:
    """Runs tasks side by side, and lets one at a time write to the run's log.

    The threads write for themselves, because Ctrl-C cannot interrupt them halfway. They are daemons, since one that
    is still connecting cannot be woken, and must not keep the process alive.
    """

    def __init__(self) -> None:
        self.cancellation = Cancellation()
        self._lock, self._is_over = threading.Lock(), False

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For a task's use of the log. Raises `Cancelled` after `run`, when the log may have another writer."""
        with self._lock:
            if self._is_over:
                raise Cancelled
            yield

    def run(self, tasks: Sequence[Callable[[], None]]) -> list[BaseException]:
        """Returns what the tasks have raised. An interrupt cancels them, and gives them a moment to log their use."""
        failures: list[BaseException] = []

        def work(task: Callable[[], None], done: threading.Event) -> None:
            try:
                task()
            except BaseException as failure:
                failures.append(failure)
            finally:
                done.set()

        # An interrupted `Thread.join` can take a thread that is still running for one that has ended.
        ends: list[threading.Event] = []
        try:
            for task in tasks:
                ends.append(threading.Event())
                threading.Thread(target=work, args=(task, ends[-1]), daemon=True).start()
            for end in ends:
                end.wait()
        except BaseException:
            self.cancellation.cancel()
            deadline = time.monotonic() + _GRACE_S
            for end in ends:
                end.wait(max(deadline - time.monotonic(), 0))
            raise
        finally:
            with self._lock:
                self._is_over = True
        return failures
