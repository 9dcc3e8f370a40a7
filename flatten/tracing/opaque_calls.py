"""Trace a call of a compiled function as one op, and its backward pass as another."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from flatstep.errors import FlatstepError
from flatstep.training.runtime import compiled_regions
from flatstep.training.runtime.call_texts import Speller, Unspellable
from flatstep.workloads.casting import current_autocast
from flatstep.workloads.functions import closure_of
from flatstep.workloads.parts import PLAIN, Opaque, Parts, Skeleton, is_plain
from flatstep.workloads.source_lines import current_line
from flatstep.workloads.torch_versions import outside_fx_tracing
from flatstep.workloads.uses import find_uses

_COMPILE = torch.compile


@contextmanager
def keeping_compiled_calls_whole(model: nn.Module) -> Iterator[None]:
    """Under a tracer, a compiled function calls its plain one. Here that is replaced."""
    compiled, called = compiled_regions.compiled_functions(), dict[str, Any]()
    traced_call = partial(_traced_call, model, Speller(model), called)
    with ExitStack() as stack:
        for each in compiled:
            cell = compiled_regions.variables_of(each)["fn"]
            stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = partial(traced_call, each, cell.cell_contents)
        stack.enter_context(mock.patch.object(torch, "compile", _refuse_to_compile))
        stack.enter_context(torch._dynamo.config.patch(error_on_nested_fx_trace=False))
        yield


def _refuse_to_compile(*_: Any, **__: Any) -> NoReturn:
    raise FlatstepError(f"{current_line()} calls a function that is compiled during the step. Compile it before.")


@contextmanager
def _untraced(compiled: Any, plain: Any) -> Iterator[None]:
    cell = compiled_regions.variables_of(compiled)["fn"]
    stand_in, cell.cell_contents = cell.cell_contents, plain
    try:
        with outside_fx_tracing(), mock.patch.object(torch, "compile", _COMPILE):
            yield
    finally:
        cell.cell_contents = stand_in


def _traced_call(
    model: nn.Module, speller: Speller, called: dict[str, Any], compiled: Any, plain: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_dynamo_compiling():  # one compiled function calls another
        return plain(*args, **kwargs)
    name, inputs = compiled_regions.name_of(compiled), list[Tensor]()
    if isinstance(getattr(own := compiled._torchdynamo_orig_callable, "__self__", own), nn.Module):
        raise FlatstepError(f"{current_line()} calls a compiled module. Compile only functions of tensors inside it.")
    if _held_by(called.setdefault(name, own)) != _held_by(own):
        raise _refusal(name, "cannot be told from another of that name. Give each its own `def`")
    try:
        spelt = speller.spell((args, kwargs), inputs)
    except Unspellable as problem:
        raise _refusal(name, f"takes {problem}") from None
    if not all(is_plain(x) or isinstance(x, FakeTensor) for x in inputs):
        raise _refusal(name, "takes a tensor that is not plain and dense")
    inputs = inputs or [torch.empty(0, device=next(model.parameters()).device)]  # it tells the op where it runs
    call = _Call(name, repr((current_autocast(inputs[0].device.type), *spelt)), partial(_untraced, compiled, plain))
    skeleton, new, handed_on = call.rehearse(inputs, list(model.buffers()))
    outputs = _Opaque.apply(call, *(x.detach() if place in call.idle else x for place, x in enumerate(inputs)))
    return skeleton.filled(handed_on | dict(zip(new, outputs, strict=True)))


def _held_by(function: Any) -> list[int]:
    """The objects in a closure, or else the function itself."""
    if not isinstance(function, FunctionType):
        return [id(function)]
    return [id(value) for value in closure_of(function).values() if not isinstance(value, PLAIN)]


def _refusal(name: str, problem: str) -> FlatstepError:
    return FlatstepError(f"{current_line()} calls the compiled function {name}, which {problem}.")


class _Call:
    def __init__(self, name: str, text: str, untraced: Any) -> None:
        self.name, self.text, self.untraced = name, text, untraced

    def rehearse(self, inputs: list[Tensor], buffers: list[Tensor]) -> tuple[Skeleton, list[str], dict[str, Tensor]]:
        """What it returns, the names of the new tensors in that, and the inputs in it by their names there.

        The op may draw, and must have no other effect but its results.
        """
        device, watched = inputs[0].device, inputs + buffers
        with self.untraced(), compiled_regions.as_in_eager(inputs[0]):
            versions = [x._version for x in watched]
            with compiled_regions.drawing_from({}, device):
                value, leaves = compiled_regions.call_for_real(self.name, self.text, inputs)
            try:
                tensors, new = Parts(value).tensors, compiled_regions.new_tensors(value, leaves)
            except Opaque as problem:
                raise _refusal(self.name, f"returns too much: {problem}") from None
            is_shared = not {x.untyped_storage() for x in inputs}.isdisjoint(x.untyped_storage() for x in new.values())
            if is_shared or versions != [x._version for x in watched]:
                raise _refusal(self.name, "writes to an argument or a buffer, or returns a view of an argument")
            skeleton, trained = Skeleton(value, tensors), {str(k): x for k, x in enumerate(leaves) if x.requires_grad}
            uses = find_uses(new.values(), trained)
        self.trained, self.idle = list(map(int, trained)), {int(key) for key in trained if key not in uses}
        """The places of the inputs that require a gradient, and of those among them that the function does not use."""
        self.is_trained = [output.requires_grad for output in new.values()]
        given = {id(leaf): x for leaf, x in zip(leaves, inputs, strict=False)}
        return skeleton, list(new), {name: given[id(x)] for name, x in tensors.items() if name not in new}


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        with call.untraced():
            *outputs, token = torch.ops.flatstep.compiled(call.name, call.text, list(inputs))
        ctx.call = call
        ctx.save_for_backward(token, *inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(x for x, is_trained in zip(outputs, call.is_trained, strict=True) if not is_trained)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, (token, *inputs) = ctx.call, ctx.saved_tensors
        with call.untraced():
            found = torch.ops.flatstep.compiled_backward(call.name, call.text, inputs, token, list(grads))
        given = {place: grad for place, grad in zip(call.trained, found, strict=True) if grad.dtype != torch.bool}
        return None, *map(given.get, range(len(inputs)))
