"""Take a Python function apart, and make it again with other values. A mask of flex attention holds tensors in one."""

import dis
import zlib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any

_DEFAULTS = ("__defaults__", "__kwdefaults__")


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The variables that are set."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def held_by(function: FunctionType) -> dict[str, Any]:
    """All in which two functions with the same code differ: the closure and the defaults."""
    return closure_of(function) | {name: value for name in _DEFAULTS if (value := getattr(function, name))}


def holding(code: CodeType, own_globals: dict[str, Any], held: Mapping[str, Any]) -> FunctionType:
    """The function for which `held_by` gives `held`."""
    cells = tuple(CellType(held[name]) if name in held else CellType() for name in code.co_freevars)
    function = FunctionType(code, own_globals, closure=cells)
    function.__defaults__, function.__kwdefaults__ = map(held.get, _DEFAULTS)
    return function


def name_of_code(code: CodeType) -> str:
    """It has the name of its file, since the same file may be `__main__` in one process and not in another."""
    return f"{Path(code.co_filename).name}:{code.co_qualname} {_checksum(code)}"


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of every function which is defined in it."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from with_inner(each)


def text_of(code: CodeType) -> str:
    """All that decides what it does. Comments and the places of its lines are no part of that."""
    numbers = [text_of(x) if isinstance(x, CodeType) else x for x in code.co_consts if not isinstance(x, frozenset)]
    return repr((code.co_code, code.co_names, numbers))


@cache
def loaded(code: CodeType, instruction: str) -> tuple[str, ...]:
    """The names that it has after this instruction, such as `LOAD_GLOBAL`."""
    steps = (step for each in with_inner(code) for step in dis.get_instructions(each))
    return tuple(sorted({step.argval for step in steps if step.opname == instruction}))


@cache
def _checksum(code: CodeType) -> str:
    return f"{zlib.crc32(repr((text_of(code), code.co_freevars)).encode()):08x}"
