"""What each statement of a function is to a rewrite that only reorders them. It needs no layouts."""

import ast
from enum import Enum, auto

from agent.compiler.ops import Op, parse_op
from agent.compiler.program import Function, Program, Statement

_CONTAINERS = ("grads", "saved", "outputs")
_PLAIN_FUNCTIONS = ("float", "int", "min", "max")
_COLLECTIVES = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "broadcast")


class Role(Enum):
    """All but `BARRIER` write to no tensor that exists before them."""

    LIGHT = auto()
    """It gives the device nothing to do: a view, a look-up, or arithmetic on sizes."""
    STORE = auto()
    """`grads[key] = name`."""
    WORK = auto()
    """An op or a kernel whose results follow from its arguments."""
    ORDERED = auto()
    """Work that must keep its place among its like, such as a random draw."""
    COLLECTIVE = auto()
    WAIT = auto()
    """For a functional collective."""
    BARRIER = auto()
    """It may do anything, so nothing moves past it."""


class Roles:
    """Of one function's statements."""

    def __init__(self, program: Program, function: Function) -> None:
        self._function, self._kernels = function, _kernels_of(program)
        self._locals = {name for each in function.statements for name in each.writes} | function.layouts.keys()
        self._roles = {statement: self._find(statement) for statement in function.statements}

    def __getitem__(self, statement: Statement) -> Role:
        return self._roles[statement]

    def op_name(self, statement: Statement) -> str | None:
        """Of a statement that assigns the result of one ATen call."""
        op = isinstance(statement.node, ast.Assign) and self._outline(statement.node.value)
        return op.name if op else None

    def _find(self, statement: Statement) -> Role:
        match statement.node:
            case ast.Assign([ast.Subscript(ast.Name("grads"))], ast.Name()):
                return Role.STORE
            case ast.Assign(_, ast.Call(ast.Attribute(ast.Attribute(ast.Name("c10d"), name)))) if statement.target:
                if name == "wait_tensor":
                    return Role.WAIT
                return Role.COLLECTIVE if name in _COLLECTIVES else Role.BARRIER
        if not statement.results or any(name in _CONTAINERS for name in statement.reads):
            return Role.BARRIER
        if op := self._function.op(statement):
            return _role_of(op)
        calls = (node for node in ast.walk(statement.node) if isinstance(node, ast.Call))
        return max(map(self._role_of_call, calls), key=lambda role: role.value, default=Role.LIGHT)

    def _role_of_call(self, call: ast.Call) -> Role:
        if op := self._outline(call):
            return _role_of(op)
        name = ast.unparse(call.func)
        return Role.WORK if name in self._kernels else Role.LIGHT if name in _PLAIN_FUNCTIONS else Role.BARRIER

    def _outline(self, node: ast.expr) -> Op | None:
        """The op without its arguments, which may be sizes that depend on the data."""
        if not isinstance(node, ast.Call):
            return None
        keywords = [ast.keyword(each.arg, ast.Constant(None)) for each in node.keywords]
        return parse_op(ast.Call(node.func, [], keywords), self._locals)


def _role_of(op: Op) -> Role:
    if op.writes:
        return Role.BARRIER
    if op.is_view or op.name.startswith("sym_"):
        return Role.LIGHT
    return Role.WORK if op.is_pure else Role.ORDERED


def _kernels_of(program: Program) -> set[str]:
    """A kernel of the kit reads its inputs and makes its outputs."""
    kernels = set()
    for node in program.tree.body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "kernel"))):
                kernels.add(name)
    return kernels
