"""Find the line of the model's own code, for a message. A library of models, such as transformers, counts."""

import inspect
import random
import re
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType

import numpy
import torch

from flatstep import home

_MODELS = f"{Path(__file__).with_name('models')}/"
_MACHINERY = ("<", *(f"{Path(file).parent}/" for file in (torch.__file__, numpy.__file__)))
_STANDARD_LIBRARY = f"{Path(random.__file__).parent}/"


def is_model_code(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file:
        return False
    return file.startswith(_MODELS) or not (file.startswith(_MACHINERY) or home.owns(file))


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename.rpartition('/')[2]}, line {frame.f_lineno}"


def current_line() -> str:
    """The innermost line of the model that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_model_code(frame):
        frame = frame.f_back
    return line_of(frame) if frame else "the backward pass"


def place_of(function: object) -> str:
    """Where it is defined, in brackets and with a leading space, or nothing if that is unknown."""
    code = getattr(function, "__code__", None)
    return f" ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else ""


def line_that_sets(holder: object, attribute: str) -> str | None:
    """The last line in the methods of `holder` that assigns to it. It is only a search of their text."""
    assignment, found = re.compile(rf"\bself\.{re.escape(attribute)}\b[^=(]*(=[^=]|\.append\()"), None
    bases = (base for base in reversed(type(holder).__mro__) if base is not torch.nn.Module)
    functions = (member for base in bases for member in vars(base).values())
    for code in (inspect.unwrap(function).__code__ for function in functions if inspect.isfunction(function)):
        with suppress(OSError):  # it has no source
            lines, first = inspect.getsourcelines(code)
            for number in (number for number, line in enumerate(lines, first) if assignment.search(line)):
                found = f"{Path(code.co_filename).name}, line {number}"
    return found
