"""Count the flat calls and the eager ones, and tell the user each thing once."""

import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from flatstep.errors import FlatstepError

_MOST_REASONS = 32
_MODES = {"": "on", "1": "on", "true": "on", "0": "off", "false": "off"}
_MODES |= {mode: mode for mode in ("on", "off", "strict", "record")}


@dataclass(frozen=True)
class Counts:
    """The paths that a model's calls have taken."""

    flat: int = 0
    """The training calls that ran through a rank file."""
    eager: int = 0
    """The other training calls."""
    reasons: dict[str, int] = field(default_factory=dict)
    """Why those ran eagerly, with the number of calls for each reason."""
    evaluations: int = 0
    """The calls of evaluation and generation, which always run eagerly."""


class Eager(FlatstepError):
    """Why a call runs eagerly."""

    def __init__(self, reason: str, *, kind: str | None = None, is_news: bool = True, is_planned: bool = False) -> None:
        """Reasons of one `kind` count as one. One that `is_news` brings a warning, unless it `is_planned`.

        `FLATSTEP=strict` allows those that are planned.
        """
        super().__init__(reason)
        self.kind, self.is_news, self.is_planned = kind or reason, is_news and not is_planned, is_planned

    def again(self) -> "Eager":
        """A copy with no traceback. One that is kept after it was raised would keep the script's tensors alive."""
        return Eager(str(self), kind=self.kind, is_news=self.is_news, is_planned=self.is_planned)


class RanEagerly(Exception):
    """A call that began flat has been finished eagerly, and the model has returned `value`."""

    def __init__(self, reason: Eager, value: Any) -> None:
        super().__init__(reason)
        self.reason, self.value = reason, value


class Entry:
    """One call, as a ledger has counted it."""

    is_flat = True


class Ledger:
    """Keeps the counts of one attached model or optimizer, or of one loaded step."""

    def __init__(self, line: str) -> None:
        """`line` is the one that called `attach` or `load_step`."""
        self.line, self.is_strict = line, chosen_mode() == "strict"
        self._postponed: list[str] | None = None
        self._whole_call: Entry | None = None
        self.flat = self.evaluations = 0
        self._reasons: Counter[str] = Counter()
        self._first_of_kind: dict[str, str] = {}
        self._said: set[str] = set()
        self._warned: set[str] = set()

    def counts(self) -> Counts:
        return Counts(self.flat, self._reasons.total(), dict(self._reasons), self.evaluations)

    def count_eager(self, reason: Eager) -> None:
        if self.is_strict and not reason.is_planned:
            raise FlatstepError(f"FLATSTEP is strict, and this call would run eagerly. {reason}") from None
        if reason.kind not in self._first_of_kind and len(self._first_of_kind) >= _MOST_REASONS:
            self._reasons["There are further reasons."] += 1
            return
        if reason.is_news:
            self.warn_once(f"{reason} Such calls run eagerly.", reason.kind)
        self._reasons[self._first_of_kind.setdefault(reason.kind, str(reason))] += 1

    @contextmanager
    def as_one_call(self) -> Iterator[None]:
        """The calls of sharded blocks within this count as one, which is flat if all of them are."""
        flat, reasons, evaluations = self.flat, self._reasons.copy(), self.evaluations
        self._whole_call = whole = Entry()
        try:
            yield
        finally:
            self._whole_call = None
        first = list(self._reasons - reasons)[:1]
        self._reasons = reasons + Counter(first)
        self.flat = flat + (self.flat > flat and not first)
        whole.is_flat = self.flat > flat
        self.evaluations = evaluations + (self.evaluations > evaluations and self.flat == flat and not first)

    def entry(self) -> Entry:
        """For a flat call that begins now. The blocks of one call share it."""
        return self._whole_call or Entry()

    def recount_as_eager(self, entry: Entry, reason: Eager) -> None:
        """A call that was flat until its backward pass."""
        if entry.is_flat and self.flat:
            entry.is_flat = False
            self.flat -= 1
            self.count_eager(reason)

    def warn(self, text: str) -> None:
        if self._postponed is None:
            warnings.warn(f"flatstep ({self.line}): {text}", stacklevel=1)
        else:
            self._postponed.append(text)

    def warn_once(self, text: str, kind: str | None = None) -> None:
        if (kind or text) not in self._warned:
            self._warned.add(kind or text)
            self.warn(text)

    @contextmanager
    def warning_later(self) -> Iterator[None]:
        """The warnings come at the end, in the name of the line that has called the caller."""
        self._postponed = texts = list[str]()
        try:
            yield
        finally:
            self._postponed = None
        for text in texts:
            warnings.warn(text, stacklevel=4)

    def say(self, text: str) -> None:
        if text not in self._said and is_first_rank():
            print(f"flatstep: {text}", file=sys.stderr, flush=True)
        self._said.add(text)


def chosen_mode() -> str:
    if not (mode := _MODES.get((typed := os.environ.get("FLATSTEP", "")).strip().lower())):
        raise FlatstepError(f"FLATSTEP is {typed!r}. It takes on, off, strict or record.")
    return mode


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0
