"""Trace a call of a compiled function as one op, and its backward pass as another."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from flatstep.errors import FlatstepError
from flatstep.training.runtime import compiled_regions
from flatstep.training.runtime.compiled_regions import MARKS, trained_parameters
from flatstep.workloads.casting import current_autocast
from flatstep.workloads.parts import PLAIN, is_plain
from flatstep.workloads.source_lines import current_line
from flatstep.workloads.torch_versions import outside_fx_tracing

_COMPILE = torch.compile
_PLAIN = (bool, int, float, str, type(None))


@contextmanager
def keeping_compiled_calls_whole(model: nn.Module) -> Iterator[None]:
    """Under a tracer, a compiled function calls its plain one. Here that is replaced."""
    compiled, called = compiled_regions.compiled_functions(), dict[str, Any]()
    with ExitStack() as stack:
        for each in compiled:
            cell = compiled_regions.variables_of(each)["fn"]
            stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = partial(_traced_call, model, called, each, cell.cell_contents)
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
    model: nn.Module, called: dict[str, Any], compiled: Any, plain: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_dynamo_compiling():  # one compiled function calls another
        return plain(*args, **kwargs)
    name, given = compiled_regions.name_of(compiled), tree_leaves((args, kwargs))
    if isinstance(getattr(own := compiled._torchdynamo_orig_callable, "__self__", own), nn.Module):
        raise FlatstepError(f"{current_line()} calls a compiled module. Compile only functions of tensors inside it.")
    if _held_by(called.setdefault(name, own)) != _held_by(own):
        raise _refusal(name, "cannot be told from another of that name. Give each its own `def`")
    inputs: list[Tensor] = []
    for each in given:
        inputs += [each] if isinstance(each, Tensor) else trained_parameters(each).values()
    if not (inputs and all(is_plain(x) or isinstance(x, FakeTensor) for x in inputs)):
        raise _refusal(name, "takes no tensor, or one that is not plain and dense")
    marked = tree_map(partial(_mark, model, name), (args, kwargs))
    call = _Call(name, repr((current_autocast(inputs[0].device.type), *marked)), partial(_untraced, compiled, plain))
    parts, structure = tree_flatten(call.rehearse(inputs, list(model.buffers())))
    outputs = iter(_Opaque.apply(call, *inputs))
    return tree_unflatten([next(outputs) if isinstance(each, Tensor) else each for each in parts], structure)


def _held_by(function: Any) -> list[int]:
    """The objects in a closure, or else the function itself."""
    if not isinstance(function, FunctionType):
        return [id(function)]
    return [id(cell.cell_contents) for cell in function.__closure__ or () if not isinstance(cell.cell_contents, PLAIN)]


def _mark(model: nn.Module, name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        is_parameter = any(value is each for each in model.parameters())
        return MARKS[is_parameter, value.requires_grad and torch.is_grad_enabled()]
    if type(value) is float and not math.isfinite(value):
        if math.isnan(value):
            raise _refusal(name, "takes a NaN")
        return _Infinite(value)
    if type(value) in _PLAIN:
        return value
    for path, module in model.named_modules(prefix="model"):
        for key, each in (("", module), *vars(module).items()):
            if each is value:
                return f"{path}.{key}".rstrip(".").encode()
    raise _refusal(name, f"takes a {type(value).__name__}, and that is no tensor, number, text or part of the model")


def _refusal(name: str, problem: str) -> FlatstepError:
    return FlatstepError(f"{current_line()} calls the compiled function {name}, which {problem}.")


class _Infinite(float):
    def __repr__(self) -> str:
        return "1e999" if self > 0 else "-1e999"


class _Call:
    def __init__(self, name: str, text: str, untraced: Any) -> None:
        self.name, self.text, self.untraced = name, text, untraced

    def rehearse(self, inputs: list[Tensor], buffers: list[Tensor]) -> Any:
        """What it returns. The op may draw, and must have no other effect but its results."""
        device, watched = inputs[0].device, inputs + buffers
        with self.untraced(), compiled_regions.as_in_eager(inputs[0]), torch._C.DisableTorchFunction():
            versions = [x._version for x in watched]
            with compiled_regions.drawing_from({}, device):
                value, _ = compiled_regions.call_for_real(self.name, self.text, inputs)
            outputs = [each for each in tree_leaves(value) if isinstance(each, Tensor)]
            is_shared = not {x.untyped_storage() for x in inputs}.isdisjoint(x.untyped_storage() for x in outputs)
            if is_shared or versions != [x._version for x in watched]:
                raise _refusal(self.name, "writes to an argument or a buffer, or returns a view of an argument")
        self.is_trained = [output.requires_grad for output in outputs]
        return value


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
            found = iter(torch.ops.flatstep.compiled_backward(call.name, call.text, inputs, token, list(grads)))
        given = (next(found) if is_needed else None for is_needed in ctx.needs_input_grad[1:])
        return None, *(None if grad is None or grad.dtype == torch.bool else grad for grad in given)
