"""The machines that a target's ranks are spread over, and the sandbox on them."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from flatstep.errors import FlatstepError
from flatstep.files.options import Options
from flatstep.files.target import Target

SECRET = "FLATSTEP_SECRET"

_DEFAULT_PORT = 29400
_SHORTEST_SECRET = 16


class Machines(Options):
    """The flags `--nnodes`, `--rdzv-endpoint`, `--sandbox` and `--sandbox-read`."""

    nnodes: Annotated[int, Field(ge=1)] = 1
    """Machines to spread the ranks over. The others run `flatstep worker`."""
    rdzv_endpoint: str | None = None
    """HOST:PORT of the controller's machine, where torchrun meets. The next port is used too."""
    # A run's log leaves these two out: someone else's log must not be able to open the sandbox.
    sandbox: Literal["auto", "on", "off"] = Field(default="auto", exclude=True)
    """`auto` confines patches, and `on` the workload too."""
    sandbox_read: tuple[Path, ...] = Field(default=(), exclude=True)
    """One more file or folder that can be read in the sandbox."""

    @field_validator("sandbox_read", mode="before")
    @classmethod
    def _find_paths(cls, value: Any) -> Any:
        given = value if isinstance(value, list | tuple) else [value]
        paths = [Path(str(each)).expanduser().absolute() for each in given]
        if missing := [path for path in paths if not path.exists()]:
            raise ValueError(f"there is no {missing[0]}")
        if any(path.resolve() == Path("/") for path in paths):
            raise ValueError("name the folders that are needed, or pass --sandbox off")
        return paths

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
