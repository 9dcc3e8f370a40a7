"""The script's optimizer on one rank, with new parameters, gradients, state and rates for every call.

The tensors are its own, and not the model's. Updating with the step's gradients would blur a wrong bit in them.
"""

import math
import random
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from flatstep.files.layout import Layout
from flatstep.files.update import Update
from flatstep.training.updating.flat_update import FlatUpdate
from flatstep.training.updating.intercepting import intercept
from flatten.jobs.allocator import on_huge_pages

_SHIFTS = 4096
_GRADIENT_SCALES = {"update-tiny": 1e-21, "update-vast": 1e19}
_SPOILERS = {"update-inf": [math.inf], "update-nan": [math.nan]}


class DrawnUpdate:
    """It steps a real optimizer: eagerly, or after `load` through a file, as training does."""

    def __init__(self, update: Update, device: torch.device) -> None:
        self.update, self._device = update, device
        self._params = {name: nn.Parameter(self._empty(layout)) for name, layout in update.layouts.items()}
        groups = [{"params": [self._params[name] for name in group.params]} for group in update.groups]
        self.optimizer = getattr(torch.optim, update.algorithm)(groups, lr=1.0, foreach=update.foreach)
        self._noise: Tensor | None = None
        self._is_odd = False

    def load(self, file: ModuleType) -> None:
        intercept(self.optimizer, FlatUpdate(file, self.update, self.optimizer, self._params))

    @property
    def own_bytes(self) -> int:
        """What training would not need: it has the state, but no second set of parameters and gradients."""
        return 0 if self._noise is None else self._noise.nbytes + 2 * sum(x.nbytes for x in self._params.values())

    def release(self) -> None:
        self.optimizer.state.clear()
        self._noise = None
        for param in self._params.values():
            param.data, param.grad = param.new_empty(0), None

    def draw(self, seed: int, stress: str = "ordinary") -> None:
        update, chance = self.update, random.Random(seed)
        if self._noise is None or stress in ("moved", "update-odd") or self._is_odd:
            self._allocate(is_odd=stress == "update-odd")
        scale = _GRADIENT_SCALES.get(stress, 10 ** chance.uniform(-4, 0))
        count = round(10 ** chance.uniform(0, 5))
        for group, recorded in zip(self.optimizer.param_groups, update.groups, strict=True):
            group.update(_options(group, recorded.flags, chance, stress))
            for param in group["params"]:
                state = self.optimizer.state[param]
                self._fill(param.data, 0.05, chance, stress)
                self._fill(param.grad, scale, chance, stress)
                for key in update.state_keys(recorded):
                    self._fill(state[key], scale / 2, chance, stress, squares=key.endswith("_sq"))
                if update.counts_steps:
                    state["step"] = torch.tensor(float(chance.randrange(4) if self._is_odd else count))
        for value in _SPOILERS.get(stress, ()):
            grad = _in_memory_order(chance.choice(list(self._params.values())).grad)
            grad[chance.choice([0, -1, chance.randrange(len(grad))])] = value * chance.choice([1, -1])

    def run(self) -> None:
        if self._noise is None:  # a profile may follow a release
            self.draw(0)
        self.optimizer.step()

    def tensors(self) -> dict[str, Tensor]:
        """Those that an update writes to."""
        return {
            f"optimizer's {key} of {name}": tensor
            for name, param in self._params.items()
            for key, tensor in {"param": param, "grad": param.grad, **self.optimizer.state[param]}.items()
        }

    def _allocate(self, is_odd: bool) -> None:
        """With `is_odd`, no tensor starts at a round address, as in a flat buffer."""
        self.release()
        self._is_odd, layouts = is_odd, self.update.layouts
        largest = max(layout.extent for layout in layouts.values())
        generator = torch.Generator(self._device).manual_seed(0)
        self._noise = torch.randn(largest + _SHIFTS, generator=generator, device=self._device)
        for group in self.update.groups:
            for name, layout in group.params.items():
                param = self._params[name]
                param.data = self._empty(layout, is_odd)
                param.grad = self._empty(layout, is_odd)
                self.optimizer.state[param] = {x: self._empty(layout, is_odd) for x in self.update.state_keys(group)}

    def _empty(self, layout: Layout, is_odd: bool = False) -> Tensor:
        memory = torch.empty(layout.extent + is_odd, dtype=getattr(torch, layout.dtype), device=self._device)
        return (
            on_huge_pages(memory).new_empty(0).set_(memory.untyped_storage(), int(is_odd), layout.shape, layout.strides)
        )

    def _fill(self, tensor: Any, scale: float, chance: random.Random, stress: str, squares: bool = False) -> None:
        """From one pool of noise, at the speed of a copy."""
        assert self._noise is not None
        flat = _in_memory_order(tensor)
        noise = self._noise[(shift := chance.randrange(_SHIFTS)) : shift + len(flat)]
        torch.mul(noise, scale * chance.uniform(0.5, 2), out=flat)
        if stress == "update-tiny":
            flat[chance.randrange(3) :: 3] *= 0  # which keeps their signs
        if squares:
            flat.square_()


def _in_memory_order(tensor: Any) -> Tensor:
    flat: Tensor = tensor.as_strided((tensor.numel(),), (1,))
    return flat


def _options(group: dict[str, Any], flags: list[str], chance: random.Random, stress: str) -> dict[str, Any]:
    def rate(lowest: int, highest: int) -> float:
        return 10 ** chance.uniform(lowest, highest)

    options: dict[str, Any] = {
        key: key in flags for key in ("amsgrad", "decoupled_weight_decay", "maximize", "nesterov")
    }
    options |= {"lr": 0.0 if stress == "update-vast" else rate(-5, -1), "eps": rate(-12, -5)}
    options |= {"weight_decay": rate(-4, 0), "momentum": 1 - rate(-2, -1), "dampening": 0}
    options["betas"] = 1 - rate(-2, -1), 1 - rate(-4, -1)
    if stress == "update-odd":
        options |= {"betas": (chance.uniform(0.01, 0.5), chance.random() / 2), "eps": 0.0, "dampening": chance.random()}
    if stress == "update-vast":
        options["betas"] = 0.5, 0.0
    options |= {key: 0 for key in ("weight_decay", "momentum") if key not in flags}
    return {key: value for key, value in options.items() if key in group}
