"""One rank's traced step as plain data: what a worker sends and `flatten.folding` prints."""

from typing import Literal

from pydantic import BaseModel

from flatstep.files.layout import Layout

Basis = Literal["real", "weightless", "symbolic"]
"""What a step is traced on.

real: real tensors. A value that Python reads is fixed, and the file checks it on each call.
weightless: the same, but with fake parameters, so that none is allocated. Libraries still see a real
    batch; on a fake one, transformers takes another attention path, with other bits.
symbolic: fake tensors. A value that Python reads stays a variable, and no branch may depend on it.
"""


class Value(BaseModel):
    """A tensor or a number that a node makes."""

    hint: str
    """What to call it: its op, or its name in the model."""
    layout: str
    """As a comment gives it, with ? for a size that depends on the data."""
    exact: Layout | None = None
    """The same as data, if it is a tensor whose sizes do not depend on the data."""
    is_dynamic: bool = False
    """Whether it has such a size."""
    nbytes: int = 0
    """The memory that it adds: none for a view, or if a size is unknown."""
    base: int | None = None
    """The value whose memory it shares."""


class Node(BaseModel):
    """One statement. Values are numbered by their place in `Trace.values`."""

    kind: Literal["weight", "batch", "constant", "op", "view", "grad", "output", "grad_output"]
    """A `grad` node hands its input out as the gradient of `key`. The last two kinds are those of a file's halves."""
    key: str = ""
    """The name of the weight or the batch entry, or the number of the constant."""
    namespace: str = ""
    op: str = ""
    """What it calls, such as `aten` and `clone`. Both are empty for arithmetic on numbers."""
    axis: str = ""
    """Of a collective: the mesh axis that it runs over."""
    is_check: bool = False
    """Whether it calls `expect`, to hold a value that Python read to what it was in the trace."""
    is_branch: bool = False
    """Whether that value is a truth value, and no number or size."""
    outcome: bool = False
    """What that truth value was."""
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
    line: str = ""
    """Of the model's code."""


class Constant(BaseModel):
    """A tensor that the model's code made outside the trace."""

    expression: str
    is_stored: bool
    """Whether it is too large to be written out, and so lies in a file beside the rank files."""


class Packing(BaseModel):
    """The units that `fully_shard` handles on one mesh."""

    shards: int
    replicas: int
    cast: str | None
    """Under mixed precision: what the shards are cast to."""
    collectives: dict[str, str]
    """The names that this torch has for `all_gather` and `reduce_scatter`."""
    has_mixed_gradients: bool = False
    """Under mixed precision: whether some of a unit's gradients are in float32 already."""
    experts: bool = False
    divisor: int | None = None
    """What the summed gradients are divided by, where that is not the mesh's size."""
    units: dict[str, dict[str, str]] = {}
    """Each unit's parameters in packing order, with their gathered shapes."""

    @property
    def gathers(self) -> bool:
        """Whether the step computes on other tensors than the rank holds."""
        return self.shards > 1 or self.cast is not None

    @property
    def suffix(self) -> str:
        """Of its functions in a rank file."""
        return "_experts" if self.experts else ""

    @property
    def axis_prefix(self) -> str:
        """The experts' axes are `efsdp` and `edp`."""
        return "e" if self.experts else ""


class Trace(BaseModel):
    """One rank's whole step."""

    values: list[Value]
    nodes: list[Node]
    regions: list[str | None]
    """The stretches of the forward pass in order: a block's prefix, or None between blocks."""
    grad_loss: int | None = None
    loss: int | None = None
    """The trace of a recorded workload has outputs in place of these two."""
    constants: list[Constant]
    packings: list[Packing] = []
    sizes: dict[str, str] = {}
    """The named sizes, each with the expression that reads it from `batch`. Literals and layouts may use them."""
    second: "Variant | None" = None


class Variant(BaseModel):
    """Another path that the model's Python takes. Its traces have the constants of the first."""

    condition: Trace
    """It reads only the batch, and its `loss` is a truth value."""
    when: bool
    """The value for which this path is taken."""
    trace: Trace
