"""Any shell command as the model: the prompt on its stdin, the reply on its stdout."""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

from agent.providers import Reply
from flatten.errors import FlatstepError
from flatten.redaction import redact
from flatten.workers.child import die_with_parent


@dataclass
class Command:
    command: str

    def complete(self, prompt: str) -> Reply:
        pipe = subprocess.PIPE
        # With no terminal, a prompt for a password fails at once and does not wait for ever.
        with subprocess.Popen(
            self.command,
            shell=True,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
            preexec_fn=die_with_parent,
        ) as shell:
            try:
                reply, errors = (data.decode(errors="replace") for data in shell.communicate(prompt.encode()))
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
                raise
        if shell.returncode:
            raise FlatstepError(redact(f"The command {self.command!r} exited with {shell.returncode}. {errors[-500:]}"))
        return Reply(reply)


def connect(command: str, base_url: str | None, say: Callable[[str], None]) -> Command:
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
