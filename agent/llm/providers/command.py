"""Any shell command as the model: the prompt on its stdin, the reply on its stdout."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryFile
from typing import IO

from agent.llm.providers.exchange import MOST_CHARACTERS, Reply, Request, TooLong
from flatstep.errors import FlatstepError
from flatten.store.redaction import redact_typed
from flatten.workers.processes import die_with_parent

_MOST_BYTES = 4 * MOST_CHARACTERS + 1
# Told of the controller's death, this shell ends its own process group, so that nothing goes on at the user's cost.
_WATCHED = 'trap "kill -KILL 0" TERM; exec 3<&0; /bin/sh -c "$1" <&3 3<&- & wait $!'


@dataclass
class Command:
    """The provider behind `command:CMD`."""

    command: str
    failures = ()  # a command does its own retrying

    def ask(self, request: Request, reply: Reply) -> None:
        with TemporaryFile() as prompt, TemporaryFile() as errors:
            prompt.write(request.text.encode())
            prompt.seek(0)
            start = time.monotonic()
            status, output = self._run(request, prompt, errors)
            reply.add(output.decode(errors="replace"))
            if status and time.monotonic() - start > request.timeout_s:
                limit = f"--llm-timeout, {request.timeout_s:g} s"
                raise FlatstepError(redact_typed(f"The command {self.command!r} took more than {limit}."))
            if status:
                errors.seek(max(errors.seek(0, os.SEEK_END) - 500, 0))
                said = errors.read().decode(errors="replace")
                raise FlatstepError(redact_typed(f"The command {self.command!r} exited with {status}. {said}"))
        reply.is_whole = True

    def _run(self, request: Request, prompt: IO[bytes], errors: IO[bytes]) -> tuple[int, bytes]:
        """The exit status, and the output as far as a reply can be long."""
        # With no terminal, a prompt for a password fails at once and does not wait for ever.
        # The signal of the parent's death comes when this thread ends, so the thread stays until the shell has ended.
        with subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", self.command],
            stdin=prompt,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
            preexec_fn=partial(die_with_parent, signal.SIGTERM),
        ) as shell:
            assert shell.stdout
            (timer := threading.Timer(request.timeout_s, end := partial(_kill_group, shell.pid))).start()
            try:
                with request.cancellation.calling(end):
                    if len(output := shell.stdout.read(_MOST_BYTES)) == _MOST_BYTES:
                        raise TooLong
                    return shell.wait(), output
            except BaseException:
                end()
                raise
            finally:
                timer.cancel()


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def connect(command: str, base_url: str | None) -> Command:
    if not command:
        raise FlatstepError("Give the command after command:, as in --llm 'command:python my_model.py'.")
    program = command.split()[0]
    # Say so now, and not after flattening and the rewrites.
    if (
        re.fullmatch(r"[\w./-]+", program)
        and subprocess.run(f"command -v {program}", shell=True, capture_output=True).returncode
    ):
        raise FlatstepError(f"--llm command: there is no program {program}.")
    return Command(command)
