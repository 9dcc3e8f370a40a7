"""The modes in which a step can be run, by the names that `compare` and `sweep` take."""

from typing import NamedTuple


class Way(NamedTuple):
    """How one mode runs the step."""

    deterministic: bool
    """Under the conditions that equal bits need. Those who run the other modes do not pay for them."""
    compiles_step: bool = False
    """The model and the loss go to torch.compile together."""
    compiles_blocks: bool = False
    """Each block is compiled before it is sharded."""
    compile_mode: str | None = None


WAYS = {
    "eager": Way(deterministic=True),
    "eager-default": Way(deterministic=False),
    "compile": Way(False, compiles_step=True, compiles_blocks=True),
    "compile-deterministic": Way(True, compiles_step=True, compiles_blocks=True),
    "compile-graphs": Way(False, compiles_step=True, compiles_blocks=True, compile_mode="reduce-overhead"),
    "compile-graphs-deterministic": Way(True, compiles_step=True, compiles_blocks=True, compile_mode="reduce-overhead"),
    "compile-blocks": Way(False, compiles_blocks=True),
    "compile-outer": Way(False, compiles_step=True),
    "flat": Way(deterministic=True),
    "optimized": Way(deterministic=True),
}
