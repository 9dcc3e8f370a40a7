"""Trace a call of a compiled function as one op, and its backward pass as another."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType, FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.attention.flex_attention import create_block_mask

from flatstep.errors import FlatstepError
from flatstep.training.runtime import compiled_regions
from flatstep.training.runtime.call_texts import Speller, Unspellable
from flatstep.workloads.casting import current_autocast
from flatstep.workloads.functions import closure_of
from flatstep.workloads.parts import PLAIN, Opaque, Parts, Skeleton, is_plain
from flatstep.workloads.source_lines import current_line
from flatstep.workloads.torch_versions import outside_fx_tracing
from flatstep.workloads.uses import find_uses, graph_nodes

_COMPILE = torch.compile


class CompiledCalls:
    """Those of one trace."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._speller, self._called = model, Speller(model), dict[str, Any]()
        self.passed: dict[str, set[str]] = {}
        """By each compiled function's name, the names of the functions among its arguments."""

    @contextmanager
    def kept_whole(self) -> Iterator[None]:
        """Under a tracer, a compiled function calls its plain one. Here that is replaced."""
        with ExitStack() as stack:
            for each in compiled_regions.compiled_functions():
                cell = compiled_regions.variables_of(each)["fn"]
                stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = partial(self._traced_call, each, cell.cell_contents)
            stack.enter_context(mock.patch.object(torch, "compile", _compile_in_the_step))
            stack.enter_context(torch._dynamo.config.patch(error_on_nested_fx_trace=False))
            yield

    def _traced_call(self, compiled: Any, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # one compiled function calls another
            return plain(*args, **kwargs)
        name, inputs, model = compiled_regions.name_of(compiled), list[Tensor](), self._model
        if isinstance(getattr(own := compiled._torchdynamo_orig_callable, "__self__", own), nn.Module):
            raise FlatstepError(
                f"{current_line()} calls a compiled module. Compile only functions of tensors inside it."
            )
        if _held_by(self._called.setdefault(name, own)) != _held_by(own):
            raise _refusal(name, "cannot be told from another of that name. Give each its own `def`")
        try:
            spelt = self._speller.spell((args, kwargs), inputs, self.passed.setdefault(name, set()))
        except Unspellable as problem:
            raise _refusal(name, f"takes {problem}") from None
        if not all(is_plain(x) or isinstance(x, FakeTensor) for x in inputs):
            raise _refusal(name, "takes a tensor that is not plain and dense")
        inputs = inputs or [torch.empty(0, device=next(model.parameters()).device)]  # it tells the op where it runs
        call = _Call(name, repr((current_autocast(inputs[0].device.type), *spelt)), partial(_untraced, compiled, plain))
        skeleton, new, handed_on = call.rehearse(inputs, list(model.buffers()))
        outputs = _Opaque.apply(call, *(x.detach() if place in call.idle else x for place, x in enumerate(inputs)))
        return skeleton.filled(handed_on | dict(zip(new, outputs, strict=True)))


@contextmanager
def refusing_calls_of(functions: Sequence[FunctionType]) -> Iterator[None]:
    """For those in a model's arguments. Traced, they would leave their globals in the file, unguarded."""
    codes = {function.__code__ for function in functions}

    def refuse(frame: FrameType, *_: Any) -> None:
        if frame.f_code in codes:
            raise FlatstepError(
                f"{current_line()} belongs to a mask that the model is passed, and runs outside torch.compile."
            )

    with _profiling(refuse if codes else None):
        yield


@contextmanager
def _profiling(function: Any) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(before)


def _compile_in_the_step(function: Any = None, **_: Any) -> Any:
    if function is create_block_mask:  # transformers does this. It gives whole numbers, however it is computed
        return function
    raise FlatstepError(f"{current_line()} calls a function that is compiled during the step. Compile it before.")


@contextmanager
def _untraced(compiled: Any, plain: Any) -> Iterator[None]:
    cell = compiled_regions.variables_of(compiled)["fn"]
    stand_in, cell.cell_contents = cell.cell_contents, plain
    try:
        with _profiling(None), outside_fx_tracing(), mock.patch.object(torch, "compile", _COMPILE):
            yield
    finally:
        cell.cell_contents = stand_in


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
            uses, nodes = find_uses(new.values(), trained), graph_nodes(x.grad_fn for x in new.values())
            if not {id(node.variable) for node in nodes if hasattr(node, "variable")} <= set(map(id, leaves)):
                raise _refusal(self.name, "uses a tensor that requires a gradient, and is not passed to it")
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
