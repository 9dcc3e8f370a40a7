"""Divide the forward pass into spans: the places at which folding may cut it."""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook


class Spans:
    """A span is all that a module without children runs. Elsewhere it is one op, with its line's views before it."""

    def __init__(self, model: nn.Module) -> None:
        self._running: list[nn.Module] = []
        self._names = self._outside_blocks = _prefixes(model)
        self._keys = [("", "")]
        """Each span's module and line."""
        self._borders: list[int] = []
        """The sequence number of the first autograd node of each span but the first."""
        self._sequence_nr = 0
        self._current = 0
        self._is_finished = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        def leave(*_: Any) -> None:
            self._running.pop()

        # The hooks are global, since a scripted module takes none of its own.
        with (
            register_module_forward_pre_hook(lambda module, _: self._running.append(module)),
            register_module_forward_hook(leave, always_call=True),
        ):
            yield

    def begin_region(self, block: nn.Module | None, sequence_nr: int) -> None:
        self._names = self._outside_blocks if block is None else _prefixes(block)
        self._sequence_nr = sequence_nr
        self._begin(("", ""))

    def follow_forward(self, is_view: bool, line: str, sequence_nr: int) -> None:
        """An op has run, and autograd has made `sequence_nr` nodes so far."""
        module = next((each for each in reversed(self._running) if each in self._names), None)
        is_leaf = module is not None and not any(module.named_children())
        key = ("" if module is None else self._names[module], "" if is_leaf else line)
        if self._is_finished or key != self._keys[-1]:
            self._begin(key)
        self._sequence_nr, self._is_finished = sequence_nr, not (is_leaf or is_view)

    def follow_backward(self, sequence_nr: int) -> None:
        """The autograd node with this number is running."""
        self._current = bisect.bisect_right(self._borders, sequence_nr)

    def tags(self) -> dict[str, Any]:
        return {"span": self._current, "module": self._keys[self._current][0]}

    def _begin(self, key: tuple[str, str]) -> None:
        self._borders.append(self._sequence_nr)
        self._current = len(self._keys)
        self._keys.append(key)


def _prefixes(outer: nn.Module) -> dict[nn.Module, str]:
    return {module: f"{name}." for name, module in outer.named_modules() if name}
