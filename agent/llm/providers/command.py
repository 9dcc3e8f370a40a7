"""Any shell command as the model: the prompt on its stdin, the reply on its stdout."""

import os
import re
import subprocess
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO

import anyio
from anyio.streams.text import TextReceiveStream

from agent.llm.providers.exchange import Reply, Request
from flatstep.errors import FlatstepError
from flatten.store.redaction import redact_typed

# If its stdin closes without a line, as it does when the request is cancelled or the controller dies, this shell ends
# its own process group. So nothing goes on at the user's cost.
_WATCHED = 'exec 3<&0; (read -r _ <&3 || kill -KILL 0) >/dev/null & exec /bin/sh -c "$1" <"$2" 3<&-'


@dataclass
class Command:
    """The provider behind `command:CMD`."""

    command: str
    failures = ()  # a command does its own retrying

    async def ask(self, request: Request, reply: Reply) -> None:
        with TemporaryFile() as prompt, TemporaryFile() as errors:
            prompt.write(request.text.encode())
            prompt.flush()
            if status := await self._run(prompt.fileno(), errors, reply):
                errors.seek(max(errors.seek(0, os.SEEK_END) - 500, 0))
                said = errors.read().decode(errors="replace")
                raise FlatstepError(redact_typed(f"The command {self.command!r} exited with {status}. {said}"))
        reply.is_whole = True

    async def _run(self, prompt: int, errors: IO[bytes], reply: Reply) -> int:
        words = ["/bin/sh", "-c", _WATCHED, "sh", self.command, f"/dev/fd/{prompt}"]
        # With no terminal, a prompt for a password fails at once and does not wait for ever.
        async with await anyio.open_process(words, stderr=errors, pass_fds=[prompt], start_new_session=True) as shell:
            assert shell.stdin and shell.stdout
            async for text in TextReceiveStream(shell.stdout, errors="replace"):
                reply.add(text)
            await shell.stdin.send(b"\n")
            return await shell.wait()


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
