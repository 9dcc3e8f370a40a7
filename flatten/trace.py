"""One rank's traced step as plain data: what a worker sends and the folder prints."""

from typing import Literal

from pydantic import BaseModel


class Value(BaseModel):
    hint: str
    """What to call it: its op, or its name in the model."""
    layout: str


class Node(BaseModel):
    """One statement. Values are numbered by their place in `Trace.values`."""

    kind: Literal["weight", "batch", "constant", "op", "view", "grad"]
    """A `grad` node hands its input out as the gradient of `key`."""
    key: str = ""
    """The name of the weight or the batch entry, or the number of the constant."""
    template: str = ""
    """The expression, with `{v[0]}` for an input and `{c[0]}` for a literal."""
    inputs: list[int] = []
    literals: list[str] = []
    literal_hints: list[str] = []
    outputs: list[int | None] = []
    unpacks: bool = False
    """Whether the expression gives a sequence. An output that nothing reads is None."""
    region: int = 0
    backward: bool = False


class Trace(BaseModel):
    values: list[Value]
    nodes: list[Node]
    regions: list[str | None]
    """The stretches of the forward pass in order: a block's prefix, or None between blocks."""
    grad_loss: int
    loss: int
    constants: list[str]
    """The expression that makes each tensor constant."""
    units: dict[str, dict[str, str]] = {}
    """Under fsdp: each unit's parameters in packing order, with their gathered shapes."""
    gather_dtype: str | None = None
    """Under fsdp's mixed precision: what the shards are cast to."""
