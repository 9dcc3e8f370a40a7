"""`attach` beside `load_step` on one file, and what it costs a call that runs eagerly.

python benchmarks/attach_overhead.py [PRESET]
"""

import copy
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial

import torch
from racing import optimize
from scripts import race
from torch import Tensor, nn

import flatstep
from bench.decision import Pair, speedup
from flatstep.files.presets import DEFAULTS, PRESETS
from flatstep.workloads.materialize import materialize
from flatstep.workloads.models.llama import llama_workload


class WithLoss(nn.Module):
    """`load_step` takes a recorded file only if the model returns the loss."""

    def __init__(self, workload: flatstep.Workload) -> None:
        super().__init__()
        self.model, self.loss = workload.model, workload.loss

    def forward(self, *batch: Tensor) -> Tensor:
        return self.loss(self.model, batch)


def stepping(model: nn.Module, step: Callable[[], object]) -> Callable[[], object]:
    def whole() -> None:
        model.zero_grad()
        step()

    return whole


def by_autograd(model: nn.Module, batch: tuple[Tensor, ...]) -> Callable[[], object]:
    return stepping(model, lambda: model(*batch).backward())


if __name__ == "__main__":
    preset = (sys.argv[1:] or ["llama3_small"])[0]
    torch.set_num_threads(1)
    workload = llama_workload(PRESETS[preset].config, DEFAULTS[preset]["seq_len"], DEFAULTS[preset]["batch_size"])
    materialize(workload, torch.device("cpu"))
    batch, twin = workload.batch(torch.default_generator), partial(copy.deepcopy, WithLoss(workload))
    with tempfile.TemporaryDirectory() as root:
        by_autograd(flatstep.attach(twin(), root=root), batch)()
        optimize("cpu", root)
        step = flatstep.load_step("cpu", loaded := twin(), root=root)
        attached, hooked = flatstep.attach(twin(), root=root), flatstep.attach(twin(), root=root)
        steps = {"load_step": stepping(loaded, partial(step, batch)), "attach": by_autograd(attached, batch)}
        steps |= {"eager": by_autograd(plain := twin(), batch), "a failed guard": by_autograd(hooked, batch)}
        steps["a failed guard"]()
        for model in (plain, hooked):
            model.model.register_forward_hook(lambda _, __, output: output * 1)
        warnings.simplefilter("ignore")
        times = race(steps)
    assert not flatstep.counts(attached).eager and flatstep.counts(hooked).flat == 1
    for name, other in (("attach", "load_step"), ("a failed guard", "eager")):
        value, low, high = (each - 1 for each in speedup(list(map(Pair, times[name], times[other])), 0.95))
        print(f"Over {other}, {name} adds {value:.1%} (95% interval {low:.1%} to {high:.1%})")
