"""What a recording and a manifest say of the script's optimizer."""

from typing import Literal

from pydantic import BaseModel

from flatstep.files.layout import Layout

FLAGS = ("amsgrad", "decoupled_weight_decay", "maximize", "momentum", "nesterov", "weight_decay")
"""The options that decide which ops an update runs. A number counts as on unless it is 0."""


class ParamGroup(BaseModel):
    """Of one of the optimizer's groups: the model's parameters in it that get a gradient."""

    params: dict[str, Layout]
    flags: list[str]
    """Those of `FLAGS` that are on."""


class Update(BaseModel):
    """What a file's `update` stands for. Rates and other numbers are its inputs, and are not here."""

    algorithm: Literal["Adam", "AdamW", "SGD"]
    foreach: bool
    """Whether torch runs its `foreach` implementation, or else its loop. Their bits can differ."""
    groups: list[ParamGroup]

    @property
    def layouts(self) -> dict[str, Layout]:
        return {name: layout for group in self.groups for name, layout in group.params.items()}

    @property
    def dtypes(self) -> list[str]:
        return sorted({layout.dtype for layout in self.layouts.values()})

    def shrunk(self, prefixes: tuple[str, ...]) -> "Update":
        """The same, with only a few elements in each parameter whose name starts with one of the `prefixes`."""

        def shrunk(name: str, layout: Layout) -> Layout:
            return Layout(layout.dtype, (min(layout.extent, 67),), (1,)) if name.startswith(prefixes) else layout

        groups = [
            ParamGroup(params={k: shrunk(k, x) for k, x in each.params.items()}, flags=each.flags)
            for each in self.groups
        ]
        return self.model_copy(update={"groups": groups})

    def state_keys(self, group: ParamGroup) -> tuple[str, ...]:
        """The optimizer's tensors that have their parameter's layout."""
        if self.algorithm == "SGD":
            return ("momentum_buffer",) if "momentum" in group.flags else ()
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if "amsgrad" in group.flags else []))

    @property
    def counts_steps(self) -> bool:
        return self.algorithm != "SGD"
