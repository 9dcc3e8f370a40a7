"""Remember what the gate has found, so that a later command on unchanged files proves nothing twice.

It is a cache, and may be lost. No sandbox can write to it, since each has a cache of its own in that place.
"""

import os
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

import flatstep
from bench.gate.survey import Findings
from bench.result import Profile, Result
from bench.side import Allowance, Side
from flatstep.errors import FlatstepError
from flatstep.files.manifest import Manifest
from flatstep.files.model_names import RECORDED
from flatstep.files.rank_files import RankFiles, manifest_name
from flatstep.files.writing import write_files
from flatten.control.session import Session
from flatten.ir.stresses import STRESSES, UPDATE_STRESSES
from flatten.kit.library import cache_folder, find_compiler
from flatten.workers.team import TeamFailure

_MOST_FILES = 8


class Known(BaseModel):
    """What is known of files that have passed the checks."""

    against_eager: Result | None = None
    profile: Profile | None = None


class _Record(BaseModel):
    findings: Findings | None = None
    files: dict[str, Known] = {}


class _Look(NamedTuple):
    """What one eager step has shown of the model as it is today."""

    fingerprints: list[str]
    free_bytes: int


class Remembered:
    """What holds for one baseline, one model and one machine. Making this takes a short eager step."""

    def __init__(self, session: Session, manifest: Manifest, skippable: tuple[str, ...]) -> None:
        session.status("Looking at the model as it is today")
        self._record, self._path = _Record(), None
        self.free_bytes = 0
        """Of the device, while it holds one side's weights."""
        if look := _look(session, skippable) or (skippable and _look(session, ())):
            self.free_bytes = look.free_bytes
            self._path = cache_folder() / f"{_key(session, manifest, look.fingerprints)}.gate"
            with suppress(OSError, ValidationError):
                self._record = _Record.model_validate_json(self._path.read_bytes())

    @property
    def findings(self) -> Findings | None:
        return self._record.findings

    def keep_findings(self, findings: Findings) -> None:
        self._record.findings = findings
        self._save()

    def known(self, files: RankFiles) -> Known | None:
        """None unless these files have passed the checks."""
        return self._record.files.get(_identity(files))

    def keep(self, files: RankFiles, **learnt: Result | Profile) -> None:
        """For files that have passed the checks. Those that were met last are kept."""
        known = self._record.files.pop(_identity(files), Known()).model_copy(update=learnt)
        self._record.files = dict(list(self._record.files.items())[1 - _MOST_FILES :]) | {_identity(files): known}
        self._save()

    def _save(self) -> None:
        if self._path:
            with suppress(OSError, FlatstepError):
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_files({self._path: self._record.model_dump_json().encode()})


def _look(session: Session, skipped: tuple[str, ...]) -> _Look | None:
    """None if eager fails. The gate's checks then say how."""
    with suppress(TeamFailure), Side(session, Allowance(), skipped=skipped) as eager:
        return _Look(eager.team.call("fingerprint"), eager.release())
    return None


def _key(session: Session, manifest: Manifest, fingerprints: list[str]) -> str:
    stored = session.stored
    model = stored.settings.model
    recording = sorted((stored.root / model.removeprefix(RECORDED)).iterdir()) if model.startswith(RECORDED) else []
    parts = [
        *(flatstep.__version__, *STRESSES, *UPDATE_STRESSES),
        *(fingerprints, find_compiler(), os.environ.get("CXX"), stored.machines.nnodes, bool(session.sandbox)),
        *(stored.settings.model_dump_json(), _identity(session.read(stored.flattened)), manifest.is_costly),
        manifest.model_dump_json(exclude={"conditions", "measured_peak_tflops", "origins"}),
        *((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in recording),
    ]
    return sha256(repr(parts).encode()).hexdigest()[:32]


def _identity(files: RankFiles) -> str:
    """Names the code of all ranks and the kit, whatever the header and the manifest say."""
    support = (data for name, data in sorted(files.support.items()) if name != manifest_name(files.name))
    return sha256(b"\0".join([files.digest.encode(), *support])).hexdigest()[:32]
