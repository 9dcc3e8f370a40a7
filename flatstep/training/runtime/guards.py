"""Decide before each call whether Python's state is still that under which the step was traced."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from flatstep.files.concealing import concealed, concealed_path
from flatstep.files.manifest import Assumed
from flatstep.files.variables import for_start_up
from flatstep.training.runtime.assumptions import CODE_OF, Reading, path_of_variable
from flatstep.training.runtime.hooks import ACCUMULATION

_LONGEST_TEXT = 80
# A manifest has the workers' values of these. The first check against eager shows whether the script's will do.
_OF_THE_WORKERS = frozenset(map(path_of_variable, for_start_up(threads=1)))


class Change(NamedTuple):
    """What is no longer as it was."""

    path: str
    text: str
    is_of_code: bool
    """Whether the model runs other code, such as a hook, and does not only read another value."""


class Guards:
    """Holds the state to the manifest until a call has passed, and from then on to what that call saw."""

    def __init__(
        self, model: nn.Module, assumed: Assumed | None, loss: Callable[[], object], is_inside: bool = False
    ) -> None:
        """`loss` gives the loss function once there is one. An older manifest has recorded nothing."""
        self._model, self._assumed, self._loss = model, assumed, loss
        self._is_inside = is_inside
        self._changing = list(assumed.changing) if assumed else []
        self._reading: Reading | None = None
        self._accepted: Reading | None = None
        self._change: Change | None = None

    def change(self) -> Change | None:
        if not (self._reading and self._reading.is_current()):
            self._reading = self._read()
            self._change = self._compare(self._reading)
        return self._change

    def change_after_eager(self) -> Change | None:
        """What an eager step has changed since `change` was asked is the step's own doing, and is no longer guarded."""
        if self._reading and not self._assumed:  # a manifest has its own list of these
            now = self._read().texts
            self._changing += [path for path, text in self._reading.texts.items() if now.get(path) != text]
        return self.change()

    def accept(self) -> None:
        self._reading = self._accepted = self._read()

    def _read(self) -> Reading:
        names, surroundings = (set(self._assumed.reads), self._assumed.surroundings) if self._assumed else (None, None)
        return Reading(self._model, self._loss(), names, self._changing, surroundings, self._is_inside)

    def _compare(self, now: Reading) -> Change | None:
        if before := self._accepted:
            values, hooks = before.texts, before.hooks
        elif self._assumed:
            stored = ((path, self._assumed.values.get(concealed_path(path))) for path in now.texts)
            values = {path: text for path, text in stored if text is not None and path not in _OF_THE_WORKERS}
            hooks = self._assumed.hooks
        else:
            values, hooks = {}, {place: names for place, names in now.hooks.items() if ACCUMULATION not in place}
        for place in (place for place in hooks | now.hooks if hooks.get(place) != now.hooks.get(place)):
            found, traced = now.hooks.get(place, "none"), hooks.get(place, "none")
            return Change(place, f"{place} is {found}, and was {traced} when the step was flattened.", True)
        for path in (
            path for path, text in now.texts.items() if values.get(path, text) not in (text, concealed(text, path))
        ):
            if path.startswith(CODE_OF):
                name = path.removeprefix(CODE_OF).rpartition(" in Python")[0]
                return Change(path, f"{name} has been edited since the step was flattened, so flatten it again.", True)
            found, traced = now.texts[path][:_LONGEST_TEXT], values[path][:_LONGEST_TEXT]
            return Change(path, f"{path} is {found}, and was {traced} when the step was flattened.", False)
        if not before:
            return None
        for path, _ in sorted(now.tensors.items() ^ before.tensors.items()):
            return Change(path, f"{path} has been set or removed since the step was loaded.", True)
        # Of the model alone, since the loss is built only when it is first needed.
        for path in (path for path in sorted(now.texts.keys() ^ values.keys()) if path.startswith("model.")):
            return Change(path, f"{path} has been set or removed since the step was loaded.", False)
        for path in (path for path, code in now.code.items() if before.code.get(path, code) is not code):
            return Change(path, f"{path} has been replaced since the step was loaded.", True)
        return None
