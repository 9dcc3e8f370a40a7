"""Any shell command as the model: the prompt on its stdin, the reply on its stdout."""

import contextlib
import os
import re
import signal
import subprocess
from dataclasses import dataclass
from functools import partial

from agent.llm.providers.exchange import Reply, Request
from flatstep.errors import FlatstepError
from flatten.store.redaction import redact_typed
from flatten.workers.processes import die_with_parent

# Told of the controller's death, this shell ends its own process group, so that nothing goes on at the user's cost.
_WATCHED = 'trap "kill -KILL 0" TERM; exec 3<&0; /bin/sh -c "$1" <&3 3<&- & wait $!'


@dataclass
class Command:
    """The provider behind `command:CMD`."""

    command: str
    failures = ()  # a command does its own retrying

    def ask(self, request: Request, reply: Reply) -> None:
        pipe = subprocess.PIPE
        # With no terminal, a prompt for a password fails at once and does not wait for ever.
        # The signal of the parent's death comes when this thread ends, so the thread stays until the shell has ended.
        with subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", self.command],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
            preexec_fn=partial(die_with_parent, signal.SIGTERM),
        ) as shell:
            try:
                with request.cancellation.calling(partial(_kill_group, shell.pid)):
                    outputs = shell.communicate(request.text.encode(), request.timeout_s)
            except BaseException as error:
                _kill_group(shell.pid)
                if isinstance(error, subprocess.TimeoutExpired):
                    limit = f"--llm-timeout, {request.timeout_s:g} s"
                    raise FlatstepError(redact_typed(f"The command {self.command!r} took more than {limit}.")) from None
                raise
        text, errors = (data.decode(errors="replace") for data in outputs)
        if shell.returncode:
            raise FlatstepError(
                redact_typed(f"The command {self.command!r} exited with {shell.returncode}. {errors[-500:]}")
            )
        reply.pieces, reply.is_whole = [text], True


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
