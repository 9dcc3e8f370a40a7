"""How a worker and the controller both speak of a fault of memory."""

FAULT_STATUS = 86
"""A worker that exits with this has printed the fault that it found."""


def tensor_of(origin: int | str) -> str:
    """`origin` is the line that made it, or the name of an input."""
    if isinstance(origin, str):
        return f"the {origin}"
    return f"the tensor that line {origin} made" if origin else "grad_loss"


def position(offset: int, nbytes: int, what: str) -> str:
    side = "before the start of" if offset < 0 else "past the end of" if offset >= nbytes else "in"
    return f"{side} {what} (at byte {offset} of {nbytes})"
