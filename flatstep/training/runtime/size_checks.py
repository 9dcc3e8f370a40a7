"""Which sizes a loaded file has been checked at. Each needs a check, since ATen's order of summing may change."""

import inspect
import math
import sys
from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from flatstep.files.checked_sizes import Case, CheckedSizes, case_of
from flatstep.files.manifest import Manifest
from flatstep.files.size import Point
from flatstep.files.sizes import Sizes
from flatstep.training.runtime.assumptions import is_installed
from flatstep.workloads.conditions import current_conditions
from flatstep.workloads.functions import text_of
from flatstep.workloads.resizing import is_uniform

_MOST_FAILURES = 3


class SizeChecks:
    """Remembers at which sizes one file has given one model eager's bits."""

    def __init__(self, sizes: Sizes, file: Path, model: nn.Module, device: torch.device) -> None:
        self._sizes, self._file, self._model, self._device = sizes, file, model, device
        self._memories: dict[tuple[Any, ...], CheckedSizes] = {}
        self._has_passed, self._failures = False, 0
        self._output_texts: dict[str, str] | None = None

    def expect_outputs(self, texts: dict[str, str]) -> None:
        """From now on, an earlier check counts only if the model returned these numbers and this text there too."""
        self._output_texts = texts
        self._memories.clear()

    def case(self, point: Point, batch: Mapping[str, Tensor], settings: tuple[Any, ...]) -> "SizeCase":
        """`settings` are torch's, as `kernel_settings` gives them."""
        if settings not in self._memories:
            surroundings = surroundings_of(self._model, self._device, self._output_texts)
            self._memories[settings] = CheckedSizes(self._file, surroundings)
        mask = self._sizes.mask
        is_second = bool(mask and is_uniform(batch[mask[0]]) == (mask[1] is not None))
        return SizeCase(self, self._memories[settings], case_of(point, is_second))


class SizeCase:
    """The size and the variant of one call."""

    def __init__(self, checks: SizeChecks, memory: CheckedSizes, case: Case) -> None:
        self._checks, self._memory, self._case = checks, memory, case
        self.is_new = case not in memory.outcomes

    @property
    def problem(self) -> str | None:
        """Why such calls run eagerly."""
        problem = self._memory.outcomes.get(self._case)
        return problem and f"At {self._case}, {problem}."

    def note_pass(self, grads: Iterable[Tensor]) -> None:
        """Gradients that overflow, or that are all zero, would match whatever the file does."""
        self._checks._has_passed = True
        if self.is_new and 0 < sum(map(_largest, grads)) < math.inf:
            self._memory.note({self._case: None})

    def note_no_room(self) -> None:
        if self.is_new:
            self._memory.outcomes[self._case] = "the check against eager does not fit in memory"

    def takes_the_blame(self, wrong: str, is_certain: bool = True) -> bool:
        """Whether a difference may be due to the size. If so, this size stays eager, and the others go on.

        Without `is_certain`, it may have come from another rank.
        """
        checks = self._checks
        checks._failures += 1
        if not self.is_new or (checks._failures >= _MOST_FAILURES and not checks._has_passed):
            return False
        outcome = self._memory.outcomes[self._case] = f"a check found that the file differs from eager in {wrong}"
        if checks._has_passed and is_certain:  # until then the cause may be the script, which will be put right
            self._memory.note({self._case: outcome})
        return True

    def distrust_all(self) -> None:
        """After a difference that no new size explains."""
        self._memory.forget()


def _largest(grad: Tensor) -> float:
    ends = (torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad).aminmax() if grad.numel() else ()
    return sum(abs(float(end)) for end in ends)


def size_checks_for(manifest: Manifest, file: Path, model: nn.Module, device: torch.device) -> SizeChecks | None:
    return SizeChecks(manifest.sizes, file, model, device) if manifest.sizes else None


def surroundings_of(model: nn.Module, device: torch.device, output_texts: dict[str, str] | None) -> str:
    """What an earlier check must share with this process to count: the conditions, and the model's code."""
    # The workers always have that setting, a GPU needs it anyway, and on a CPU the first call is checked without it.
    key = sha256(repr((current_conditions(device) | {"deterministic": True}, output_texts)).encode())
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    for text in sorted({text for cls in classes for text in _code_of(cls)}):
        key.update(text.encode())
    return key.hexdigest()


def _code_of(cls: type) -> list[str]:
    """An installed library is known by its version, and the user's own class by the bytecode of its methods."""
    library: Any = sys.modules.get(cls.__module__.partition(".")[0])
    if hasattr(library, "__version__") and is_installed(getattr(library, "__file__", None) or ""):
        return [f"{library.__name__} {library.__version__}"]
    members = (each.fget if isinstance(each, property) else each for each in vars(cls).values())
    methods: list[Any] = [each for each in members if isinstance(each, FunctionType | staticmethod | classmethod)]
    functions = map(inspect.unwrap, methods)
    return [text_of(each.__code__) for each in functions if isinstance(each, FunctionType)]
