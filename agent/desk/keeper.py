"""The process that keeps a desk and its workers warm between commands. It ends by itself when it has been idle.

A command makes its socket, and starts it with that; see `reaching`.
"""

import os
import select
import signal
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from agent.desk.desk import Desk
from agent.desk.orders import Order, Setting
from flatstep.errors import FlatstepError
from flatten.workers.channel import Channel

_GREETING_S = 10.0


class Keeper:
    """Serves one command at a time, as long as they come with the setting and the surroundings of the first."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener, self._idle_s = listener, _GREETING_S
        self._opened_with: Any = None
        self._caller: Channel | None = None

    def run(self) -> None:
        with ExitStack() as stack:
            desk = None
            while select.select([self._listener], [], [], self._idle_s)[0]:
                if not (call := self._accept()):
                    continue
                if self._opened_with not in (None, opened_with := (call["setting"], call["surroundings"])):
                    return  # the caller finds the line closed, and starts another keeper
                self._opened_with, self._idle_s = opened_with, call["idle_s"]
                setting = Setting.model_validate(call["setting"])
                desk = desk or stack.enter_context(Desk(setting, self._sender("say"), self._sender("status")))
                self._serve(desk, Order.model_validate(call["order"]))

    def _accept(self) -> Any:
        """The next command's call. None if it is another user's, or has given up."""
        if self._caller:
            self._caller.close()
        connected = self._listener.accept()[0]
        _, user, _ = struct.unpack("3i", connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        self._caller = Channel(connected)
        if user != os.getuid() or not select.select([self._caller], [], [], _GREETING_S)[0]:
            return None
        call = self._caller.receive()
        return None if select.select([self._caller], [], [], 0)[0] else call

    def _serve(self, desk: Desk, order: Order) -> None:
        self._sender("status")("Starting")
        is_done = threading.Event()
        (watcher := threading.Thread(target=self._end_with_the_caller, args=[is_done], daemon=True)).start()
        try:
            kind, value = "answer", desk.serve(order).model_dump(mode="json")
        except (FlatstepError, OSError) as error:
            kind, value = "error", {"message": str(error)}
        finally:
            is_done.set()
            watcher.join()
        self._sender(kind)(value)

    def _end_with_the_caller(self, is_done: threading.Event) -> None:
        """So Ctrl-C stops the work, and nothing is promoted that nobody waits for."""
        assert self._caller
        while not is_done.wait(0.05):
            if select.select([self._caller], [], [], 0)[0]:
                return signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _sender(self, kind: str) -> Callable[[Any], None]:
        def send(value: Any) -> None:
            with suppress(OSError):
                assert self._caller
                self._caller.send({kind: value})

        return send


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), socket.socket(fileno=int(sys.argv[1])) as listening:
        listening.set_inheritable(False)
        Keeper(listening).run()
