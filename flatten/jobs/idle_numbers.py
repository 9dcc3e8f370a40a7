"""Find the whole numbers that a script passes to its model, and that the model only hands on or drops."""

from contextlib import suppress
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from flatstep.workloads.digest import described_digests
from flatstep.workloads.parts import Parts
from flatstep.workloads.recorded import RecordedCall
from flatstep.workloads.sharding import locals_of


class _Tripwire:
    """It passes for an int, and has no value."""

    is_tripped = False
    __class__ = int  # type: ignore[assignment]

    def _trip(self, *_: Any) -> NoReturn:
        self.is_tripped = True
        raise TypeError

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = __str__ = __format__ = __index__ = __int__ = __float__ = _trip
    __lt__ = __le__ = __gt__ = __ge__ = __getattr__ = __reduce_ex__ = _trip


def idle_numbers(call: RecordedCall, model: nn.Module, tensors: dict[str, Tensor], device: torch.device) -> list[str]:
    """The names of the arguments without whose values the model gives the same outputs, and makes its backward pass."""

    def results(**replaced: object) -> dict[str, str]:
        def run(bound: partial[Any]) -> Any:
            function, arguments = bound.args
            return bound.func(function, {key: replaced.get(str(key), x) for key, x in arguments.items()})

        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        with torch.random.fork_rng([device] if device.type == "cuda" else []), _reparametrize_module(model, buffers):
            with call.casting():
                outputs = call.outputs(model, {name: x.clone() for name, x in tensors.items()}, run)
            if ends := [x for x in outputs.values() if x.requires_grad]:  # a hook may use a number only now
                sources = [x for x in (*model.parameters(), *tensors.values()) if x.requires_grad]
                torch.autograd.grad(ends, sources, list(map(torch.ones_like, ends)), allow_unused=True)
            return described_digests(locals_of(outputs), device)

    if not (numbers := Parts(call.arguments.filled(tensors)).numbers):
        return []
    idle, expected = [], cache(results)
    for name in numbers:
        with suppress(Exception):
            if results(**{name: (wire := _Tripwire())}) == expected() and not wire.is_tripped:
                idle.append(name)
    return idle
