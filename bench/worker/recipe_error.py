"""How far a layer's results under a recipe are from those in bf16."""

from typing import Any

import torch
import torch.distributed as dist

from flatstep.files.results import is_gradient
from flatten.jobs.rank import Rank
from flatten.jobs.setup import Setup


class RecipeError:
    """Steps on the same inputs under the workload's recipe and in bf16."""

    def __init__(self, key: int, **job: Any) -> None:
        self.setup = Setup(**job)
        self.rank = Rank(self.setup, key)

    def errors(self, seed: int) -> dict[str, float]:
        """The norm of the difference from bf16, over the norm of bf16's: of the output, and of the worst gradient."""
        ours, theirs = (self._tensors(recipe, seed) for recipe in (self.setup.settings.recipe, "bf16"))
        squares = torch.stack(
            [torch.stack([(a - b).square().sum(), b.square().sum()]) for a, b in zip(ours, theirs, strict=True)]
        )
        dist.all_reduce(squares)
        output, *gradients = (squares[:, 0] / squares[:, 1]).sqrt().nan_to_num(0, float("inf")).tolist()
        return {"output_error": output, "gradient_error": max(gradients)}

    def _tensors(self, recipe: str | None, seed: int) -> list[torch.Tensor]:
        model, found = self.rank.model, []
        model.recipe = recipe  # type: ignore[assignment]
        with model.register_forward_hook(lambda _module, _inputs, output: found.append(output.detach().float())):
            self.rank.prepare(seed)
            self.rank.run()
        return found + [tensor.float() for name, tensor in self.rank.outputs().items() if is_gradient(name)]
