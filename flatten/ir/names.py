"""Variable names that are valid, unique and shadow nothing."""

import builtins
import keyword
import re
from collections.abc import Iterable

_RESERVED = {
    *dir(builtins),
    *keyword.kwlist,
    *("torch", "aten", "c10d", "dist", "math", "runpy", "expect", "step", "i"),
    *("weights", "shards", "batch", "groups", "layer", "saved", "grads"),
    *("forward", "backward", "outputs", "grad_outputs"),
    *("gather", "reduce", "unshard", "reshard", "reduce_grads", "unit_shapes", "padded_numels"),
}


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = _RESERVED | set(taken)
        self._counts: dict[str, int] = {}

    def new(self, hint: str) -> str:
        """`hint` as an identifier; `mm`, then `mm_1`, and so on."""
        stem = re.sub(r"[^0-9A-Za-z]+", "_", hint).strip("_") or "value"
        stem = name = f"input_{stem}" if stem[0].isdigit() else stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name
