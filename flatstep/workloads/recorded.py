"""A workload that `attach` has recorded: the model's call stands for the script's forward, loss and backward."""

import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flatstep.files.layout import Layout
from flatstep.files.results import OUTPUT, gradient_of
from flatstep.files.update import Update
from flatstep.files.uses import ARGUMENT, SEED
from flatstep.workloads import batches
from flatstep.workloads.ambience import Entry
from flatstep.workloads.casting import casting
from flatstep.workloads.left_behind import attributes_of, left_behind
from flatstep.workloads.parts import Parts, Skeleton, call_with, is_unread
from flatstep.workloads.sharding import Spec, local, spread
from flatstep.workloads.workload import Workload

_PLAIN_FIELDS: tuple[str, ...] = ("texts", "device_type", "autocast", "differentiable_arguments", "arguments_on_host")
_PLAIN_FIELDS += ("output_names", "left_behind", "method", "specs", "ambience", "grad_dtypes")


@dataclass
class RecordedCall:
    """How the script calls the model. As a function of a model and a batch, it is the workload's loss.

    The batch holds the call's tensors, and the gradient that the script sent into each output. The first output
    that is a scalar is left out there, and gets the loss's own gradient.
    """

    arguments: Skeleton
    texts: dict[str, str]
    device_type: str
    autocast: str | None
    grad_outputs: dict[str, Layout]
    differentiable_arguments: list[str]
    arguments_on_host: list[str]
    output_names: list[str] = field(default_factory=list)
    """Those that the model returns."""
    left_behind: list[str] = field(default_factory=list)
    """The paths of the tensors that each call leaves in the model's attributes. These are outputs too."""
    method: str = "forward"
    specs: dict[str, Spec] = field(default_factory=dict)
    """Of the batch's tensors that are this rank's part of a DTensor."""
    ambience: list[Entry] = field(default_factory=list)
    grad_dtypes: dict[str, torch.dtype | None] = field(default_factory=dict)
    """Of the parameters that have their own, which pickle drops."""
    output_texts: dict[str, str] | None = None
    """Of the last eager call. A flat call gives the same numbers and text at every size."""
    found: dict[str, Tensor | None] = field(default_factory=dict)
    """What the last step gave besides a loss and the parameters' gradients. None is an output that it left out."""

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "RecordedCall":
        layouts = {name: Layout.from_json(fields) for name, fields in data["grad_outputs"].items()}
        arguments = Skeleton(data["arguments"], data["slots"])
        return cls(arguments, grad_outputs=layouts, **{name: data[name] for name in _PLAIN_FIELDS if name in data})

    def as_data(self) -> dict[str, Any]:
        """For a recording, which must open wherever flatstep's own classes have moved to."""
        slots = self.arguments.new_slots()
        return {name: getattr(self, name) for name in _PLAIN_FIELDS} | {
            "arguments": self.arguments.filled(slots),
            "slots": slots,
            "grad_outputs": {name: list(layout) for name, layout in self.grad_outputs.items()},
        }

    def __call__(self, model: nn.Module, given: Any) -> Tensor:
        self.found.clear()
        tensors = self.tensors_in(given)
        for name in self.differentiable_arguments:
            tensors[name].register_hook(partial(self._note_gradient, name))
        with self.casting():
            outputs = self.outputs(model, tensors)
        self.found |= {OUTPUT + name: None if is_unread(x) else local(x).detach() for name, x in outputs.items()}
        seeds = [tensors.get(SEED + name) for name in self.grad_outputs]
        loss: Tensor = _Seeded.apply(seeds, *(outputs[name] for name in self.grad_outputs))
        return loss

    def tensors_in(self, given: Any) -> dict[str, Tensor]:
        """Those of a batch, as the model gets them. Autocast would cache the cast of a leaf, so there is none."""
        batch = self.spread(batches.tensors(given))
        return batch | {x: batch[x].detach().requires_grad_().view_as(batch[x]) for x in self.differentiable_arguments}

    def spread(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: spread(part, self.specs.get(name)) for name, part in parts.items()}

    def _note_gradient(self, name: str, grad: Tensor) -> None:
        self.found[gradient_of(ARGUMENT + name)] = local(grad)

    def casting(self) -> AbstractContextManager[Any]:
        return casting(self.device_type, self.autocast)

    def bound(self, model: nn.Module, tensors: Mapping[str, Tensor]) -> Callable[[], Any]:
        return partial(
            call_with,
            model if self.method == "forward" else getattr(model, self.method),
            self.arguments.filled(tensors),
        )

    def outputs(self, model: nn.Module, tensors: Mapping[str, Tensor], run: Any = operator.call) -> dict[str, Tensor]:
        """`run` gets the model's call, and makes it."""
        before = attributes_of(model) if self.left_behind else None
        parts = Parts(run(self.bound(model, tensors)))
        self.output_texts = parts.texts_without_sizes
        left = left_behind(model, before, [*tensors.values(), *parts.tensors.values()]) if before else {}
        return parts.tensors | {name: left[name] for name in self.left_behind if name in left}


@dataclass
class Recorded(Workload):
    """A workload whose rank file has two halves."""

    loss: RecordedCall
    conditions: dict[str, Any] = field(default_factory=dict)
    """Those of the script."""
    update: Update | None = None
    """What its optimizer does, if that was attached."""


class _Seeded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, seeds: list[Tensor | None], *outputs: Tensor) -> Tensor:
        ctx.seeds = seeds
        return first.sum() if (first := local(outputs[0])).dim() else first.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(grad_loss if seed is None else seed for seed in ctx.seeds)
