"""Find the line of the model's own code, for a message. A library of models, such as transformers, counts."""

import random
import sys
from pathlib import Path
from types import FrameType

import numpy
import torch

_PACKAGE = Path(__file__).parents[1]
_MACHINERY = (f"{_PACKAGE}/", *(f"{Path(file).parent}/" for file in (torch.__file__, numpy.__file__)))
_STANDARD_LIBRARY = f"{Path(random.__file__).parent}/"


def is_model_code(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file:
        return False
    return file.startswith(f"{_PACKAGE}/models/") or not file.startswith((*_MACHINERY, "<"))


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
