"""The modes in which a step can be run, by the names that `compare` and `sweep` take."""

from typing import Literal, NamedTuple


class Mode(NamedTuple):
    """How one mode runs the step."""

    deterministic: bool
    """Under the conditions that equal bits need. Those who run the other modes do not pay for them."""
    compiles_step: bool = False
    """The model and the loss go to torch.compile together."""
    compiles_blocks: bool = False
    """Each block is compiled before it is sharded."""
    compile_mode: str | None = None
    files: Literal["flattened", "optimized"] | None = None
    """The rank files that it steps through."""


MODES = {
    "eager": Mode(deterministic=True),
    "eager-default": Mode(deterministic=False),
    "compile": Mode(False, compiles_step=True, compiles_blocks=True),
    "compile-deterministic": Mode(True, compiles_step=True, compiles_blocks=True),
    "compile-graphs": Mode(False, compiles_step=True, compiles_blocks=True, compile_mode="reduce-overhead"),
    "compile-graphs-deterministic": Mode(
        True, compiles_step=True, compiles_blocks=True, compile_mode="reduce-overhead"
    ),
    "compile-blocks": Mode(False, compiles_blocks=True),
    "compile-outer": Mode(False, compiles_step=True),
    "flat": Mode(deterministic=True, files="flattened"),
    "optimized": Mode(deterministic=True, files="optimized"),
}
