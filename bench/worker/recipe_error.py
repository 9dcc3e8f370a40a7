"""One rank of a layer under a recipe."""

import torch
import torch.distributed as dist

from bench.worker.side import SideJob


class Recipe(SideJob):
    def errors(self, seed: int) -> dict[str, float]:
        """The norm of the difference from bf16, over the norm of bf16's: of the output, and of the worst gradient."""
        ours, theirs = (self._tensors(recipe, seed) for recipe in (self.settings.recipe, "bf16"))
        squares = torch.stack(
            [torch.stack([(a - b).square().sum(), b.square().sum()]) for a, b in zip(ours, theirs, strict=True)]
        )
        dist.all_reduce(squares)
        output, *gradients = (squares[:, 0] / squares[:, 1]).sqrt().nan_to_num(0, float("inf")).tolist()
        return {"output_error": output, "gradient_error": max(gradients)}

    def _tensors(self, recipe: str | None, seed: int) -> list[torch.Tensor]:
        model, found = self.workload.model, []
        model.recipe = recipe  # type: ignore[assignment]
        with model.register_forward_hook(lambda _module, _inputs, output: found.append(output.detach().float())):
            self.prepare(seed)
            self.run()
        return found + [tensor.float() for name, tensor in self.outputs().items() if name != "loss"]
