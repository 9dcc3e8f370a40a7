"""Find out which of Python's state an eager step reads, and which it changes."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest import mock

from torch import nn

from flatstep.errors import FlatstepError
from flatstep.files.manifest import Assumed
from flatstep.training.runtime.assumptions import EVERY_NAME, GENERATORS, Reading
from flatstep.workloads.recorded import Recorded
from flatstep.workloads.source_lines import line_that_sets
from flatstep.workloads.workload import Workload
from flatten.jobs.surroundings import find_surroundings

_LATE_CALL = 10**9 - 1


def find_assumptions(workload: Workload, sample: Callable[[int], dict[str, str]], run: Callable[[], None]) -> Assumed:
    """`sample(seed)` draws inputs, makes a step and gives its digests. `run` is the step alone.

    One has been made already, so lazy caches are filled.
    """
    names, model, is_inside = set[str](), workload.model, isinstance(workload, Recorded)
    reading = partial(Reading, model, vars(model).get("forward") if is_inside else workload.loss, is_inside=is_inside)
    before = reading(EVERY_NAME)
    with _noting_reads(before.classes, names):
        sample(0)
    if is_inside:
        _require_unchanged(model, before, reading(EVERY_NAME))
    surroundings = find_surroundings(run)
    read = partial(reading, names, surroundings=surroundings)
    first = read()
    expected = sample(1)
    second = read()
    changing = [path for path, text in first.texts.items() if second.texts.get(path) != text]
    for path in changing:
        _require_harmless(path, *second.places.get(path, ({0: None}, 0)), lambda: sample(1) == expected)
    steady = read(changing)
    return Assumed(
        reads=sorted(names), changing=changing, values=steady.texts, hooks=steady.hooks, surroundings=surroundings
    )


def _require_unchanged(model: nn.Module, before: Reading, after: Reading) -> None:
    """The rest of a script is not traced, and may read whatever a call leaves behind."""
    for path in (path for path in after.texts | before.texts if before.texts.get(path) != after.texts.get(path)):
        modules = dict(model.named_modules(prefix="model"))
        owner = max((name for name in modules if path.startswith(f"{name}.")), key=len, default=None)
        line = owner and line_that_sets(modules[owner], re.split(r"\W", path[len(owner) + 1 :])[0])
        raise FlatstepError(
            f"{line or 'Each call of the model'} changes {path}, which a flat call would leave as it was. "
            "Return that value with the model's outputs, or keep it in a buffer."
        )


def _require_harmless(path: str, table: Any, key: Any, repeats: Callable[[], bool]) -> None:
    """A number that the step changes may count calls. Wind it forward, and see whether the results depend on it."""
    if isinstance(table[key], GENERATORS):
        raise FlatstepError(f"The step draws from {path}, and a trace would fix one draw. Use torch's generator.")
    if type(number := table[key]) not in (int, float):
        return
    with suppress(TypeError):  # a class's own attributes cannot be set this way
        table[key] = type(number)(_LATE_CALL)
        is_harmless = repeats() and repeats()
        table[key] = number
        if not is_harmless:
            raise FlatstepError(
                f"The step changes {path}, and its results depend on that once it has grown. "
                "A trace would fix one value. Keep it in a buffer."
            )


@contextmanager
def _noting_reads(classes: Iterable[Any], names: set[str]) -> Iterator[None]:
    def noting(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def read(holder: Any, name: str) -> Any:
            if name == "__call__" or not name.startswith("__"):
                names.add(name)
            return original(holder, name)

        return read

    with ExitStack() as stack:
        for cls in classes:
            with suppress(TypeError):  # a class that is written in C
                stack.enter_context(mock.patch.object(cls, "__getattribute__", noting(cls.__getattribute__)))
        yield
