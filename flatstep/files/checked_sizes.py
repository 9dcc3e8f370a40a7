"""Remember across runs at which sizes a rank file has been checked against eager. It is a cache, and may be lost."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from flatstep.files.rank_files import support_names
from flatstep.files.sizes import point_text

Case = str
"""A size and a variant, in words."""


def case_of(point: Mapping[str, int], is_second_variant: bool) -> Case:
    return point_text(point) + (" in the second variant" if is_second_variant else "")


class CheckedSizes:
    """Of one rank file under one set of `surroundings`. Any number of processes may add to it at once."""

    def __init__(self, file: Path, surroundings: str) -> None:
        key = sha256(surroundings.encode())
        for path in (file, *map(file.with_name, support_names(file.stem.rpartition("_rank")[0]))):
            key.update(path.read_bytes() if path.exists() else b"")
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flatstep")
        self.path = cache / f"{key.hexdigest()[:32]}.sizes"
        self.outcomes: dict[Case, str | None] = {}
        """What differed in each case, or None."""
        with suppress(OSError):
            for line in self.path.read_bytes().splitlines():
                with suppress(ValueError, AttributeError):  # a kill has cut it short
                    self.outcomes |= {case: self.outcomes.get(case) or x for case, x in json.loads(line).items()}

    def note(self, outcomes: dict[Case, str | None]) -> None:
        self.outcomes |= outcomes
        with suppress(OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(f"\n{json.dumps(outcomes)}")

    def forget(self) -> None:
        self.outcomes.clear()
        with suppress(OSError):
            self.path.unlink()
