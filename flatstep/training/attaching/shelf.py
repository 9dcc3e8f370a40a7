"""The recorded workloads under a root: which may serve a call, and where a new recording goes."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from flatstep.errors import FlatstepError
from flatstep.files.manifest import Manifest
from flatstep.files.model_names import RECORDED
from flatstep.files.rank_files import manifest_name, rank_file_name
from flatstep.files.settings import Settings, read_settings
from flatstep.files.stored import StoredWorkload, settings_files
from flatstep.training.attaching import conditions
from flatstep.training.attaching.bound_file import BoundFile
from flatstep.training.runtime.ledger import Eager, Ledger
from flatstep.workloads.casting import current_autocast
from flatstep.workloads.parts import Parts

_claimed: dict[Path, object] = {}
"""The recordings that this process has made, each with what tells its model from another of the same class."""


class Shelf:
    """Finds the files that may serve one model. The folder is read once, at the first training call on a device."""

    def __init__(self, model: nn.Module, root: Path, name: str | None, ledger: Ledger) -> None:
        self._model, self._root, self._name, self._ledger = model, root, name, ledger
        self._stem = (
            name or re.sub(r"\W+", "_", type(model).__name__.removeprefix("FSDP").lower()).strip("_") or "model"
        )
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

    def place_for(self, parts: Parts, autocast: str | None, device: torch.device, may_replace: bool) -> StoredWorkload:
        """Where to record such calls. Only with `may_replace` is it a workload that has files."""
        fitting = (file for file in self.files_on(device) if file.takes(parts, autocast) and file.fits_the_model())
        if may_replace and (name := self._name or next((file.name for file in fitting), None)):
            return self._workload(name, device)
        mark = [(name, param.shape) for name, param in self._model.named_parameters()], parts.texts
        others = () if self._name else (f"{self._stem}_{number}" for number in itertools.count(2))
        for stored in (self._workload(name, device) for name in itertools.chain([self._stem], others)):
            if _is_free(stored) and _claimed.setdefault(stored.settings_file, mark) == mark:
                return stored
        raise FlatstepError(f"the name {self._name} is taken. Pass another, or replace it with FLATSTEP=record")

    def _workload(self, name: str, device: torch.device) -> StoredWorkload:
        stored = StoredWorkload(self._root, conditions.target_of(device), name, Settings(model=RECORDED))
        folder = (stored.folder / "recordings" / name).relative_to(self._root)
        return replace(stored, settings=Settings(model=f"{RECORDED}{folder}", threads=torch.get_num_threads()))

    def _read(self, device: torch.device) -> list[BoundFile]:
        stored, files = self._workload(self._stem, device), []
        names = [self._name] if self._name else settings_files(stored.folder)
        for name in sorted(names, key=lambda name: (name.startswith(self._stem), len(name), name), reverse=True):
            try:
                if (path := stored.optimized / manifest_name(name)).exists() and (
                    manifest := Manifest.read(path)
                ).halves:
                    file = stored.optimized / rank_file_name(name, 0)
                    files.append(BoundFile(name, file, manifest, self._model, self._ledger))
            except FlatstepError as problem:
                self._problems.append(str(problem))
        return files


def files_for(files: list[BoundFile], parts: Parts, device: torch.device) -> list[BoundFile]:
    """Those that were recorded with such arguments. Raises `Eager` if there is none."""
    autocast = current_autocast(device.type)
    if fitting := [file for file in files if file.takes(parts, autocast)]:
        return fitting
    raise Eager(files[0].difference(parts, autocast), kind="arguments")


def _is_free(stored: StoredWorkload) -> bool:
    if (stored.optimized / rank_file_name(stored.name, 0)).exists():
        return False
    return not stored.settings_file.exists() or read_settings(stored.settings_file).model.startswith(RECORDED)
