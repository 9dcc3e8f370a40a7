"""Which sizes a loaded file has been checked at. Each needs a check, since ATen's order of summing may change."""

import sys
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from flatten.eager.conditions import current_conditions
from flatten.eager.resizing import is_uniform
from flatten.ir.size import Point
from flatten.store.checked_sizes import Case, CheckedSizes, case_of
from flatten.store.sizes import Sizes

_MOST_FAILURES = 3


class SizeChecks:
    """Of one model and one file."""

    def __init__(self, sizes: Sizes, file: Path, model: nn.Module, device: torch.device) -> None:
        self._sizes, self._file, self._model, self._device = sizes, file, model, device
        self._memories: dict[tuple[Any, ...], CheckedSizes] = {}
        self._has_passed, self._failures = False, 0

    def case(self, point: Point, batch: Mapping[str, Tensor], settings: tuple[Any, ...]) -> "SizeCase":
        """`settings` are torch's, as the schedule of checks knows them."""
        if settings not in self._memories:
            self._memories[settings] = CheckedSizes(self._file, surroundings_of(self._model, self._device))
        mask = self._sizes.mask
        is_second = bool(mask and is_uniform(batch[mask[0]]) == mask[1])
        return SizeCase(self, self._memories[settings], case_of(point, is_second))


class SizeCase:
    """The size and the variant of one call."""

    def __init__(self, checks: SizeChecks, memory: CheckedSizes, case: Case) -> None:
        self._checks, self._memory, self._case = checks, memory, case
        self.is_new = case not in memory.outcomes

    @property
    def problem(self) -> str | None:
        """Why such calls run eagerly."""
        wrong = self._memory.outcomes.get(self._case)
        return wrong and f"At {self._case}, a check found that the file differs from eager in {wrong}."

    def note_pass(self) -> None:
        self._checks._has_passed = True
        if self.is_new:
            self._memory.note({self._case: None})

    def takes_the_blame(self, wrong: str) -> bool:
        """Whether a difference may be due to the size. If so, this size stays eager, and the others go on."""
        checks = self._checks
        checks._failures += 1
        if not self.is_new or (checks._failures >= _MOST_FAILURES and not checks._has_passed):
            return False
        self._memory.outcomes[self._case] = wrong
        if checks._has_passed:  # until then the cause may be the script, which will be put right
            self._memory.note({self._case: wrong})
        return True


def surroundings_of(model: nn.Module, device: torch.device) -> str:
    """What an earlier check must share with this process to count: the conditions, and the model's code."""
    # The workers always have that setting, a GPU needs it anyway, and on a CPU the first call is checked without it.
    key = sha256(repr(current_conditions(device) | {"deterministic": True}).encode())
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    for text in sorted({text for cls in classes for text in _code_of(cls)}):
        key.update(text.encode())
    return key.hexdigest()


def _code_of(cls: type) -> list[str]:
    """A library is known by its version, and the user's own class by the bytecode of its methods."""
    library = sys.modules.get(cls.__module__.partition(".")[0])
    if version := getattr(library, "__version__", None):
        return [f"{getattr(library, '__name__', '')} {version}"]
    return [_text_of(each.__code__) for each in vars(cls).values() if hasattr(each, "__code__")]


def _text_of(code: CodeType) -> str:
    numbers = [_text_of(x) if isinstance(x, CodeType) else x for x in code.co_consts if not isinstance(x, frozenset)]
    return repr((code.co_code, code.co_names, numbers))
