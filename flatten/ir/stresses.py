"""The rare weights, batches and loss scales on which a step is checked. No torch here: the controller reads it."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

# New weights keep activations near 0, and huge ones saturate them. A wrong exp can be exact at both ends, and
# differ only on the way between them, which is where training goes.
SCALES = {"doubled": "2", "fourfold": "4", "eightfold": "8", "32-fold": "32", "tiny": "1e-12", "huge": "1e3"}
BATCH_SCALES = {"large-batch": "1e3", "vast-batch": "1e15", "tiny-batch": "1e-38"}
LOSS_SCALES = {"zero-scale": "-0.0", "vast-scale": "1e35"}

# Each stress, and how feedback describes it. A call without one is "ordinary". One whose description has `{aims}`
# changes only the tensors that it is aimed at, and is left out for a workload that has none of that kind.
STRESSES = {
    "moved": "The weights had been moved to new memory for this call.",
    **{name: f"The weights were scaled by {scale} for this call." for name, scale in SCALES.items()},
    "nonfinite": "One weight held an inf and a NaN for this call.",
    "ignored": "Some labels or tokens had the value that is ignored for this call: {aims}.",
    "all-ignored": "All labels or tokens had the value that is ignored for this call: {aims}.",
    "one-kept": "All labels or tokens but one had the value that is ignored for this call: {aims}.",
    "repeated": "One token or row was repeated throughout {aims} for this call.",
    "few": "There were only three values, among them the lowest and the highest, in {aims} for this call.",
    "holes": "A mask had holes in the middle of its rows for this call: {aims}.",
    "low-row": "A whole row of a mask had one value for this call: {aims}.",
    "high-row": "A whole row of a mask had one value for this call: {aims}.",
    "all-low": "A whole mask had one value for this call: {aims}.",
    "all-high": "A whole mask had one value for this call: {aims}.",
    "idle": "All tokens chose the same experts for this call, and the others were idle, because of zeros in {aims}.",
    "zero-row": "A whole row, and some other elements, of {aims} were 0 or -0 for this call.",
    "zeros": "A row and a third of the other elements of each weight were 0 or -0 for this call.",
    "initial": "The weights were the workload's own for this call, with any that start as zeros.",
    **{name: f"The values of {{aims}} were scaled by {scale} for this call." for name, scale in BATCH_SCALES.items()},
    **{name: f"The loss scale was {scale} for this call." for name, scale in LOSS_SCALES.items()},
    "vast-head": "The weight {aims} was scaled by 1e33 for this call.",
    "early-nan": "The weight {aims} held NaNs for this call.",
    "infinite": "One weight held infinities, and no NaN, for this call.",
    "infinite-batch": "There was an infinity in {aims} for this call.",
    "nan-batch": "There was a NaN in {aims} for this call.",
}

# These are only for a workload with an optimizer, and change what that gets.
UPDATE_STRESSES = {
    "update-tiny": "The optimizer's gradients were so small that their squares are denormal, and a third were 0 or -0.",
    "update-vast": "The optimizer's gradients were so large that their squares overflow, and lr and beta2 were 0.",
    "update-inf": "One of the optimizer's gradients held an infinity for this call.",
    "update-nan": "One of the optimizer's gradients held a NaN for this call.",
    "update-odd": "The optimizer had betas below 0.5, an eps of 0, dampening, a count of steps for each parameter, "
    "and tensors that start at no round address.",
}

Part = Literal["both", "model", "update"]
"""What a call runs: the model's step, the optimizer's update, or both. The two have no tensor in common."""

IN_FULL = ("initial", "fourfold", "repeated")
"""Under these a file computes every row, as it does for a script that reads all outputs."""

NOT_FINITE = ("nonfinite", "early-nan", "infinite", "infinite-batch", "nan-batch")

LEAST_LOSS = dict.fromkeys(NOT_FINITE, math.inf) | {"vast-head": 1e25}
"""These stresses count only on a draw for which the reference's loss is at least as large, or is a NaN."""


class Aim(NamedTuple):
    """A tensor of the batch or a weight that a stress changes, and the value to put there if the stress takes one."""

    tensor: str
    value: bool | int | float | None = None
    """All three, or a stored one would come back as a float."""

    def __str__(self) -> str:
        return f"`{self.tensor}`" if self.value is None else f"{self.value} in `{self.tensor}`"


def is_aimed(stress: str) -> bool:
    return "{aims}" in STRESSES.get(stress, "")


def part_under(stress: str) -> Part:
    """The part of a call that `stress` has an effect on."""
    return "update" if stress in UPDATE_STRESSES else "both" if stress in ("ordinary", "moved") else "model"


def has_reached(stress: str, losses: Iterable[float]) -> bool:
    """Whether a draw with `stress` counts, given each rank's loss."""
    return not all(abs(loss) < LEAST_LOSS.get(stress, 0) for loss in losses)


def describe(stress: str, aims: tuple[Aim, ...]) -> str:
    return (STRESSES | UPDATE_STRESSES).get(stress, "").format(aims=", ".join(map(str, aims[:6])))
