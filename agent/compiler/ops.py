"""Recognise an ATen call however it is spelt, and know what the op may do."""

import ast
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from flatstep.files.size import Size

# Views of the same elements from the same first address, when they keep the number of elements.
RELAYOUTS = frozenset(
    ("view", "_unsafe_view", "t", "transpose", "permute", "squeeze", "unsqueeze", "expand", "slice")
) | {"detach", "alias"}

_NAMESPACES = ("aten", "torch.ops.aten", "torch", "torch._C._nn")
_HIDDEN_WRITES = ("batch_norm", "instance_norm", "rrelu", "fused_moving_avg")  # their schemas do not say so
_READ_ONLY = ("_functional", "_backward")
_HIDDEN_ALIASES = ("unsafe_", "lift")


@dataclass(frozen=True)
class Variable:
    """An argument that is one of the function's own tensors."""

    name: str


@dataclass(frozen=True)
class Invariant:
    """An expression such as `RANK` or `torch.float32`, which is the same on every call."""

    text: str


@dataclass
class Op:
    """One ATen call, however the file spells it."""

    name: str
    args: list[Any]
    """Python values, `Variable`s for the function's tensors, `Invariant`s, and lists of these."""
    kwargs: dict[str, Any]

    @property
    def writes(self) -> bool:
        schemas = [each._schema for each in _overloads(self.name)]
        outs = {argument.name for schema in schemas for argument in schema.arguments if argument.is_out}
        hidden = any(word in self.name for word in _HIDDEN_WRITES) and not self.name.endswith(_READ_ONLY)
        return (
            hidden
            or not {"out", "inplace", *outs}.isdisjoint(self.kwargs)
            or all(schema.is_mutable for schema in schemas)
        )

    @property
    def is_pure(self) -> bool:
        """Whether the result follows from the arguments, and making it has no other effect."""
        overloads = _overloads(self.name)
        is_random = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
        is_random = is_random and (self.by_name() or {}).get("dropout_p") != 0
        returns = all(each._schema.returns for each in overloads)
        return returns and not (self.writes or is_random or "empty" in self.name)

    @property
    def is_view(self) -> bool:
        return self.name in RELAYOUTS or any(each.is_view for each in _overloads(self.name))

    @property
    def may_alias(self) -> bool:
        """Whether the result may share memory with an argument. A composite op may return its argument."""
        return any(word in self.name for word in _HIDDEN_ALIASES) or any(
            each.is_view or each.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
            for each in _overloads(self.name)
        )

    @property
    def out_keyword(self) -> str | None:
        """What names the tensor that the op's own kernel for CPUs writes its one result into, if it has such a form."""
        for overload in _overloads(self.name):
            formals = overload._schema.arguments
            outs, others = ([each.name for each in formals if each.is_out == is_out] for is_out in (True, False))
            if len(outs) == 1 and others == list(self.by_name() or ()) and overload.has_kernel_for_dispatch_key("CPU"):
                return str(outs[0])
        return None

    def by_name(self) -> dict[str, Any] | None:
        """The arguments by their names in the first schema that takes them, with its defaults filled in."""
        for overload in _overloads(self.name):
            formals = overload._schema.arguments
            positional = [each.name for each in formals if not each.kwarg_only]
            given = {each.name: each.default_value for each in formals if each.has_default_value()}
            given |= dict(zip(positional, self.args, strict=False)) | self.kwargs
            if len(self.args) <= len(positional) and given.keys() == {each.name for each in formals}:
                return {each.name: given[each.name] for each in formals}
        return None

    def code(self) -> str:
        """The call as a rank file may write it."""
        arguments = [*map(_text, self.args), *(f"{key}={_text(value)}" for key, value in self.kwargs.items())]
        return f"aten.{self.name}({', '.join(arguments)})"

    @property
    def source(self) -> str | None:
        """The tensor that is the first argument."""
        return self.args[0].name if self.args and isinstance(self.args[0], Variable) else None


def _text(argument: Any) -> str:
    if isinstance(argument, list):
        return f"[{', '.join(map(_text, argument))}]"
    if isinstance(argument, Variable):
        return argument.name
    return argument.text if isinstance(argument, Invariant) else repr(argument)


def parse_op(node: ast.expr, tensors: Container[str], sizes: Mapping[str, Size] | None = None) -> Op | None:
    """None unless `node` is one ATen call whose arguments are `tensors`, constants and formulas of `sizes`."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return None
    owner, name = ast.unparse(node.func.value), node.func.attr
    arguments = list(node.args)
    if owner in tensors:
        arguments.insert(0, node.func.value)
    elif owner.rpartition(".")[0] in _NAMESPACES[:2]:
        name = owner.rpartition(".")[2]
    elif owner not in _NAMESPACES:
        return None
    if not _overloads(name) or any(keyword.arg is None for keyword in node.keywords):
        return None
    try:
        args = [_argument(each, tensors, sizes or {}) for each in arguments]
        return Op(name, args, {str(each.arg): _argument(each.value, tensors, sizes or {}) for each in node.keywords})
    except ValueError:
        return None


def _argument(node: ast.expr, tensors: Container[str], sizes: Mapping[str, Size]) -> Any:
    match node:
        case ast.Name() | ast.BinOp() | ast.UnaryOp() if sizes and _is_formula(node, sizes):
            return eval(ast.unparse(node), dict(sizes))
        case ast.Name(name) if name in tensors:
            return Variable(name)
        case ast.Name(name) if name.isupper():
            return Invariant(name)
        case ast.Attribute(ast.Name("torch")) | ast.Call(ast.Name("float"), [ast.Constant()]):
            return Invariant(ast.unparse(node))
        case ast.List(items) | ast.Tuple(items):
            return [_argument(item, tensors, sizes) for item in items]
    return ast.literal_eval(node)


def _is_formula(node: ast.expr, sizes: Container[str]) -> bool:
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult(), right):
            return _is_formula(left, sizes) and _is_formula(right, sizes)
        case ast.UnaryOp(ast.USub(), operand):
            return _is_formula(operand, sizes)
        case ast.Name(name):
            return name in sizes
    return isinstance(node, ast.Constant) and type(node.value) is int


@cache
def _overloads(name: str) -> list[Any]:
    """Those that the dispatcher knows. TorchScript adds others under the same names, for lists and numbers."""
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return [each for each in overloads if torch._C._dispatch_has_kernel(each.name())]
