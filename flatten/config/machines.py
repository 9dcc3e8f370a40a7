"""The machines that a target's ranks are spread over."""

import os
import re
from typing import Annotated

from pydantic import Field, field_validator

from flatten.config.options import Options
from flatten.config.target import Target
from flatten.errors import FlatstepError

SECRET = "FLATSTEP_SECRET"

_DEFAULT_PORT = 29400
_SHORTEST_SECRET = 16


class Machines(Options):
    """The flags `--nnodes` and `--rdzv-endpoint`."""

    nnodes: Annotated[int, Field(ge=1)] = 1
    rdzv_endpoint: str | None = None
    """The controller's machine. torchrun meets on this port, and the controller listens on the next."""

    @field_validator("rdzv_endpoint")
    @classmethod
    def _add_port(cls, value: str | None) -> str | None:
        found = re.fullmatch(r"([\w.-]+|\[[\w:]+\])(?::(\d+))?", (value or "").strip())
        if value is not None and not (found and 0 < int(found[2] or 1) < 65535):
            raise ValueError("give HOST or HOST:PORT")
        return f"{found[1]}:{found[2] or _DEFAULT_PORT}" if found else None

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = str(self.rdzv_endpoint).rpartition(":")
        return host.strip("[]"), int(port)

    def ranks_each(self, target: Target) -> int:
        if (self.nnodes > 1) != bool(self.rdzv_endpoint):
            raise FlatstepError("--rdzv-endpoint and --nnodes of 2 or more go together.")
        if target.world_size % self.nnodes:
            raise FlatstepError(f"--nnodes {self.nnodes} does not divide the {target.world_size} rank(s) of {target}.")
        return target.world_size // self.nnodes


def read_secret() -> bytes:
    secret = os.environ.get(SECRET, "").strip()
    if len(secret) < _SHORTEST_SECRET:
        raise FlatstepError(
            f"Several machines need {SECRET}, of {_SHORTEST_SECRET} characters or more and the same on each, so that "
            f"nobody else can hand them code. Make one with: export {SECRET}=$(openssl rand -hex 32)"
        )
    return secret.encode()
