"""Call ATen through torch's own bindings, below autograd.

`torch.ops` boxes each argument, and even under `no_grad` each call passes through autograd's kernels.
Inference mode would skip those too, but its tensors break gradient clipping and accumulation.
"""

import ast
import textwrap
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from agent.compiler.ops import RELAYOUTS, Op
from agent.compiler.program import Function, Program, Statement

_GUARD = "with torch._C._AutoDispatchBelowADInplaceOrView():  # no autograd, and outputs stay ordinary tensors"


def rewrite(program: Program) -> str:
    for function in program.functions:
        for statement in function.statements:
            op = function.op(statement)
            if op and statement.results and statement.expression.startswith("aten.") and "\n" not in statement.code:
                _respell(statement, op, function, program.namespace)
    for entry in map(program.definitions.get, ("forward", "backward") if program.has_halves else ("step",)):
        if entry and entry not in (function.node for function in program.functions):
            _run_below_autograd(program, entry)
    return program.render()


def _respell(statement: Statement, op: Op, function: Function, namespace: dict[str, Any]) -> None:
    """Take the first spelling that reaches the dispatcher with the same op and the same arguments."""
    targets, call = statement.left_side, statement.expression
    arguments = call[call.index("(") + 1 : -1]
    name = op.name
    if name == "_unsafe_view":  # it differs from view in autograd's bookkeeping alone
        name, call = "view", f"aten.view.default({arguments})"
    spellings = []
    for path, owner in (("torch", torch), ("torch._C._nn", torch._C._nn)):
        if isinstance(getattr(owner, name, None), BuiltinFunctionType):
            spellings.append(f"{path}.{name}({arguments})")
    if op.source and isinstance(getattr(torch.Tensor, name, None), MethodDescriptorType):
        rest = arguments.removeprefix(op.source).removeprefix(",").lstrip()
        methods = [f"{op.source}.{name}({rest})"]
        # x.view(2, 3) parses in half the time of a list.
        if len(op.args) == 2 and rest.startswith("[") and not op.kwargs:
            methods.insert(0, f"{op.source}.{name}({rest[1:-1]})")
        spellings = methods + spellings if name in RELAYOUTS else spellings + methods
    tensors = {read: function.layouts[read].on_meta() for read in statement.reads if read in function.layouts}
    expected = _first_dispatch(call, namespace, tensors)
    for spelling in spellings:
        if expected and _first_dispatch(spelling, namespace, tensors) == expected:
            statement.set_code(f"{targets} = {spelling}")
            return


class _Dispatched(BaseException):
    pass


class _StopAtFirstOp(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs or {}))
        described = [id(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in leaves]
        raise _Dispatched(func.overloadpacket, described, structure)


def _first_dispatch(call: str, namespace: dict[str, Any], tensors: dict[str, torch.Tensor]) -> object:
    try:
        with _StopAtFirstOp():
            eval(call, namespace, tensors)
    except _Dispatched as dispatched:
        return dispatched.args
    except (TypeError, RuntimeError, ValueError, IndexError):
        pass  # this spelling does not take these arguments
    return None


def _run_below_autograd(program: Program, step: ast.FunctionDef) -> None:
    lines = program.text_of(step).split("\n")
    has_long_string = any(isinstance(each, ast.Constant) and each.end_lineno != each.lineno for each in ast.walk(step))
    if lines[0] == "@torch.no_grad()" and lines[1].endswith("):") and not has_long_string:
        body = textwrap.indent("\n".join(lines[2:]), "    ")
        program.replace(step, f"{lines[1]}\n{' ' * step.body[0].col_offset}{_GUARD}\n{body}")
