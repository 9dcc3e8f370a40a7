"""The recorded workloads under a root: which may serve a call, and where a new recording goes."""

import itertools
import os
import re
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock, Timeout
from torch import nn

from flatstep.errors import FlatstepError
from flatstep.files.manifest import Manifest
from flatstep.files.model_names import RECORDED
from flatstep.files.rank_files import manifest_name, rank_file_name
from flatstep.files.recording import Recording
from flatstep.files.settings import Settings, read_settings
from flatstep.files.stored import StoredWorkload, settings_files
from flatstep.training.attaching.block_mesh import BlockMesh
from flatstep.training.attaching.bound_file import BoundFile
from flatstep.training.attaching.choices import Choices
from flatstep.training.runtime.ledger import Eager
from flatstep.workloads.casting import current_autocast
from flatstep.workloads.parts import Parts

_claims: dict[Path, tuple[int, object, BaseFileLock]] = {}
"""The recordings that this process is making: its id, what tells the model from another of its class, and the lock."""


class Shelf:
    """Finds the files that may serve one model. The folder is read once, at the first training call on a device."""

    def __init__(self, model: nn.Module, method: str, choices: Choices, mesh: BlockMesh) -> None:
        self._model, self.method, self.mesh = model, method, mesh
        self.root, name, self._ledger = choices.root, choices.name, choices.ledger
        self._is_named = bool(name)
        self._given_out: set[str] = set()
        self._stem = (
            name or re.sub(r"\W+", "_", type(model).__name__.removeprefix("FSDP").lower()).strip("_") or "model"
        )
        self._stem += "" if method == "forward" else f"_{method}"
        self._problems: list[str] = []
        self._files: dict[torch.device, list[BoundFile]] = {}

    def files_on(self, device: torch.device) -> list[BoundFile]:
        if device not in self._files:
            self._files[device] = self._read(device)
        return self._files[device]

    def release_memory(self) -> None:
        for file in itertools.chain(*self._files.values()):
            file.release_memory()

    def some_files(self, device: torch.device) -> list[BoundFile]:
        """The newest first. Raises `Eager` if there is none."""
        if not (files := self.files_on(device)):
            absent = "There is no optimized file for this model yet."
            raise Eager(next(iter(self._problems), absent), is_news=bool(self._problems))
        return files

    def place_for(
        self, parts: Parts, autocast: str | None, device: torch.device, may_replace: bool, is_further: bool
    ) -> StoredWorkload:
        """Where to record such calls. No other process records there until this one ends.

        Only with `may_replace` is it a workload that has files, or the recording of another model or another call.
        The user's name is for the first kind of call, and one that `is_further` gets a number after it.
        """
        fitting = (file for file in self.files_on(device) if file.takes(parts, autocast) and file.fits_the_model())
        mark, is_bound = (self.subject(parts, autocast), parts.texts), self._is_named and not is_further
        if may_replace and (name := next((file.name for file in fitting), self._stem if is_bound else None)):
            if not _claim(stored := self.workload(name, device), mark, may_replace=True):
                raise FlatstepError(f"another process is recording {name}")
            self._given_out.add(name)
            return stored
        others = () if is_bound else (f"{self._stem}_{number}" for number in itertools.count(2))
        subject = None if may_replace else self.subject(parts, autocast)
        names = (name for name in itertools.chain([self._stem], others) if name not in self._given_out)
        for stored in (self.workload(name, device) for name in names):
            if _is_free(stored, subject) and _claim(stored, mark):
                self._given_out.add(stored.name)
                return stored
        raise FlatstepError(f"the name {self._stem} is taken. Pass another, or replace it with FLATSTEP=record")

    def subject(self, parts: Parts, autocast: str | None) -> str:
        """As `Recording` has it."""
        layers = re.sub(r"0x\w+", "", repr(self._model))  # with their rates of dropout and the like
        return sha256(repr((self._shapes(), layers, parts.texts_of_the_kind, autocast)).encode()).hexdigest()[:16]

    def _shapes(self) -> list[tuple[str, torch.Size, bool]]:
        return [(name, param.shape, param.requires_grad) for name, param in self._model.named_parameters()]

    def workload(self, name: str, device: torch.device) -> StoredWorkload:
        stored = StoredWorkload(self.root, self.mesh.target(device), name, Settings(model=RECORDED))
        folder = recording_folder(stored).relative_to(self.root)
        return replace(stored, settings=Settings(model=f"{RECORDED}{folder}", threads=torch.get_num_threads()))

    def _read(self, device: torch.device) -> list[BoundFile]:
        stored, files = self.workload(self._stem, device), []
        own = (name for name in settings_files(stored.folder) if re.fullmatch(rf"{re.escape(self._stem)}(_\d+)?", name))
        for name in sorted(own, key=lambda name: (len(name), name), reverse=True):
            try:
                if (
                    (path := stored.optimized / manifest_name(name)).exists()
                    and (manifest := Manifest.read(path)).halves
                    and manifest.halves.method == self.method
                ):
                    file = stored.optimized / rank_file_name(name, self.mesh.rank)
                    files.append(BoundFile(name, file, manifest, self._model, self._ledger, self.mesh))
            except FlatstepError as problem:
                self._problems.append(str(problem))
        return files


def files_for(files: list[BoundFile], parts: Parts, device: torch.device) -> list[BoundFile]:
    """Those that were recorded with such arguments. Raises `Eager` if there is none."""
    autocast = current_autocast(device.type)
    if fitting := [file for file in files if file.takes(parts, autocast)]:
        return fitting
    raise Eager(files[0].difference(parts, autocast), kind="arguments")


def recording_folder(stored: StoredWorkload) -> Path:
    return stored.folder / "recordings" / stored.name


def _is_free(stored: StoredWorkload, subject: str | None) -> bool:
    """With a `subject`, it must hold no recording of another."""
    if (stored.optimized / rank_file_name(stored.name, 0)).exists():
        return False
    with suppress(FlatstepError):
        if subject and Recording.read(recording_folder(stored)).subject not in (None, subject):
            return False
    return not stored.settings_file.exists() or read_settings(stored.settings_file).model.startswith(RECORDED)


def _claim(stored: StoredWorkload, mark: object, may_replace: bool = False) -> bool:
    folder = recording_folder(stored)
    if (known := _claims.get(folder)) and known[0] == os.getpid():
        return may_replace or known[1] == mark
    folder.parent.mkdir(parents=True, exist_ok=True)
    (folder.parent / ".gitignore").write_text("# Recordings hold your data and your weights.\n*\n")
    try:
        (lock := FileLock(folder.with_name(f".{folder.name}.lock"), thread_local=False)).acquire(blocking=False)
    except Timeout:
        return False
    _claims[folder] = os.getpid(), mark, lock
    return True
