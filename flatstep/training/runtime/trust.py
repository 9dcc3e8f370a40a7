"""Which calls through a rank file are compared with eager, and what follows from a difference.

`attach`, `load_step` and the optimizer each know how to make their call both ways. All else is decided here.
"""

import resource
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import psutil
import torch
from torch import Tensor

from flatstep.errors import some_of
from flatstep.files.manifest import changed_conditions
from flatstep.files.results import LOSS, differing
from flatstep.files.room import free_host_bytes
from flatstep.files.size import Point
from flatstep.training.runtime.ledger import Eager, Ledger
from flatstep.training.runtime.peers import Peers
from flatstep.training.runtime.size_checks import SizeCase, SizeChecks
from flatstep.workloads.conditions import current_conditions
from flatstep.workloads.settings import kernel_settings


class Difference(Eager):
    """A check has found other bits than eager's, and no new size explains them."""


@dataclass
class Trust:
    """Has calls 1, 2, 4, 8 and so on checked, and the first one at a new size or under other settings of torch."""

    checks_recur: ClassVar[bool] = True
    """`compare` turns this off in its workers, so that no timed call holds a check. The first call still has one."""

    ledger: Ledger
    device: torch.device
    conditions: dict[str, Any]
    """Those under which the file was proven."""
    size_checks: SizeChecks | None = None
    needed_bytes: int = 0
    """The memory that a check takes. At 0, `measuring` finds it out."""
    checks: bool = True
    every: int | None = None
    """Every call with a multiple of this as its number is checked too."""
    peers: Peers = field(default_factory=Peers)
    known_cause: Callable[[], str | None] = lambda: None
    """Gives the cause of a difference, if the caller's guards have seen one."""
    retired: str | None = None
    """Why the file is used no more."""

    def __post_init__(self) -> None:
        self._calls, self._checked = 0, set[tuple[Any, ...]]()
        self._is_owed = self._is_owed_in_full = False

    def ticket(self) -> "Ticket":
        """For a new call. A check that falls on a call which runs eagerly is made on the next flat one."""
        self._calls += 1
        if self.checks_recur:
            is_asked_for, is_doubled = bool(self.every and self._calls % self.every == 0), self._calls.bit_count() == 1
            self._is_owed |= is_doubled or is_asked_for
            self._is_owed_in_full |= (is_doubled and self._calls.bit_length() % 4 == 1) or is_asked_for
        is_new = (settings := kernel_settings()) not in self._checked
        return Ticket(self, settings, self.checks and (self._is_owed or is_new), not (self._is_owed_in_full or is_new))

    def retire(self, reason: object) -> Eager:
        self.retired = str(reason)
        return Eager(self.retired)

    def has_room(self) -> bool:
        """Whether a check fits. A host that runs out kills the process, and ranks cannot recover together."""
        if self.device.type == "cpu":
            return self.needed_bytes <= free_host_bytes()
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return self.needed_bytes <= torch.cuda.mem_get_info(self.device)[0] + cached

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """The peaks belong to the script and are not reset, so only a check that raises them can be measured."""
        used, peak = self._usage()
        yield
        if (new_peak := self._usage()[1]) > peak and not self.needed_bytes:
            self.needed_bytes = new_peak - used

    def _usage(self) -> tuple[int, int]:
        if self.device.type == "cpu":
            return psutil.Process().memory_info().rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        return torch.cuda.memory_allocated(self.device), torch.cuda.max_memory_allocated(self.device)

    def _settle(self, settings: tuple[Any, ...]) -> None:
        self._is_owed = self._is_owed_in_full = False
        self._checked.add(settings)

    def _cause(self) -> str:
        cause = self.known_cause() or "The model's code has changed, or the rank file is wrong for this call."
        # A GPU always has that setting by now, and a CPU does not need it.
        now = current_conditions(self.device) | {"deterministic": True}
        if changes := changed_conditions(self.conditions, now):
            cause += f" These conditions also differ from those of its proof: {'; '.join(changes)}."
        return cause


class Ticket:
    """Says whether one call is checked, and takes the outcome. Other calls may begin before that is known."""

    def __init__(self, trust: Trust, settings: tuple[Any, ...], is_due: bool, may_be_short: bool) -> None:
        self._trust, self._settings, self.is_due = trust, settings, is_due
        self.may_be_short = may_be_short
        """Whether a costly step may get less than a full check. Calls 1, 16, 256 and so on may not."""
        self._case: SizeCase | None = None
        self.is_at_new_size = False

    def note_size(self, point: Point | None, batch: Mapping[str, Tensor]) -> None:
        """Raises `Eager` if the file is known to differ at these named sizes."""
        trust = self._trust
        if trust.size_checks and point:
            self._case = trust.size_checks.case(point, batch, self._settings)
            if self._case.problem:
                raise Eager(self._case.problem, kind="size")
            self.is_at_new_size = trust.checks and self._case.is_new
            self.is_due |= self.is_at_new_size

    def require_equal(self, expected: dict[str, str], found: dict[str, str]) -> None:
        """Compares eager's digests with the file's, on all ranks at once."""
        wrong = list(differing([expected], [found]))
        self.require_none(wrong, is_certain=LOSS in wrong or not self._trust.peers.are_several)

    def require_none(self, wrong: list[str], is_certain: bool = True) -> None:
        """Raises `Eager` if the call's size may be why these results differ, and else `Difference`.

        Without `is_certain`, the fault may lie on another rank.
        """
        case = self._case
        is_of_size = bool(wrong and case and case.takes_the_blame(some_of(wrong), is_certain))
        differs, is_explained = self._trust.peers.on_any(bool(wrong), is_of_size)
        if is_explained:
            raise Eager((case and case.problem) or "Another rank's size differs from eager.", kind="size")
        if differs:
            if case:
                case.distrust_all()
            where = f"in {some_of(wrong)}" if wrong else "on another rank"
            raise Difference(f"A check found that the file differs from eager {where}. {self._trust._cause()}")

    def note_pass(self, grads: Iterable[Tensor] = ()) -> None:
        if self._case:
            self._case.note_pass(grads)
        self._trust._settle(self._settings)

    def note_no_room(self) -> None:
        """Training goes on unchecked, except at a size that no check has passed."""
        self._trust.ledger.warn_once("A check against eager does not fit in memory, so it is skipped.")
        if self._case:
            self._case.note_no_room()
        self._trust._settle(self._settings)
