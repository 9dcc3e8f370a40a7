"""One variant of a file's two halves as a single graph, with the loops over layers unrolled."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch.utils._pytree import tree_map_only

from agent.compiler import NotApplicable
from agent.compiler.ops import Op, Variable
from agent.compiler.program import Function, Program, Statement
from flatstep.files.layout import Layout

RESHAPES = frozenset(("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach"))
_FROM_LAYOUT_ALONE = ("empty_like", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_empty")
_MOST_DIMENSIONS = 16


class Value:
    """A tensor, in one call of the function that makes it."""

    def __init__(self, node: "Node", name: str, base: "Value | None") -> None:
        self.node, self.name, self.layout = node, name, node.function.layouts.get(name)
        self.root: Value = base.root if base else self
        """The value whose memory it has."""
        self.writes: list[Node] = base.writes if base else []
        """To that memory, at any time."""
        self.age = len(self.writes)
        self.users: list[Node] = []

    @property
    def shape(self) -> tuple[int, ...]:
        assert isinstance(self.layout, Layout)
        return self.layout.shape

    @property
    def later_writes(self) -> "list[Node]":
        return self.writes[self.age :]


@dataclass(eq=False)
class Node:
    """A statement, in one call of its function."""

    function: Function
    statement: Statement
    op: Op | None
    inputs: dict[str, Value]
    given: dict[str, Any]
    """The op's arguments by name, with a `Value` for each tensor."""
    results: list[Value] = field(default_factory=list)
    entry: str = ""
    """For a value that is looked up, the code for that: `weights["head.bias"]`."""
    after: "list[Node]" = field(default_factory=list)
    """The writes that have changed its inputs since they were made."""

    @property
    def name(self) -> str:
        """The op's, which is the same for its form that works in place. It is empty for any other statement."""
        return self.op.name.removesuffix("_") if self.op and self.given else ""

    @property
    def source(self) -> Value:
        """The op's first argument."""
        first: Value = next(iter(self.given.values()))
        return first

    @property
    def operands(self) -> list[Value]:
        """The inputs whose numbers matter."""
        return [] if self.name in _FROM_LAYOUT_ALONE else list(self.inputs.values())


class Graph:
    """Made by running the file's `forward` and `backward`, with each function read in place of being called."""

    def __init__(self, program: Program, is_second_variant: bool) -> None:
        self._nodes: list[Node] = []
        self._ops: dict[Statement, tuple[Op | None, dict[str, Any]]] = {}
        self.calls: list[tuple[Function, dict[str, Value]]] = []
        """Each call, with its arguments that are tensors."""
        self.outputs: dict[str, Node] = {}
        """The statement that hands out each."""
        scope: dict[str, Any] = {each.node.name: partial(self._call, each) for each in program.functions}
        scope["model_branches"] = lambda *_: is_second_variant
        halves = [copy(program.definitions[name]) for name in ("forward", "backward")]
        for half in halves:
            half.decorator_list = []
        exec(compile(ast.Module([*halves], []), "<halves>", "exec"), scope)
        batch = defaultdict[str, Any](lambda: SimpleNamespace(shape=[1] * _MOST_DIMENSIONS))
        try:
            saved = scope["forward"]({}, batch)[1]
            self.forward, self._nodes, self.calls = self._nodes, [], []
            self.grads: dict[str, Value] = scope["backward"]({}, batch, saved, {})
        except (NameError, KeyError, TypeError, AttributeError):
            raise NotApplicable("its halves do more than to call functions of straight-line code") from None
        self.backward = self._nodes

    def _call(self, function: Function, *arguments: Any) -> Any:
        local = dict(zip((each.arg for each in function.node.args.args), arguments, strict=True))
        self.calls.append((function, {name: x for name, x in local.items() if isinstance(x, Value)}))
        for statement in function.statements:
            match statement.node:
                case ast.Return(ast.expr() as value):
                    return eval(ast.unparse(value), local)
                case ast.Assign([ast.Subscript(ast.Name("outputs"), key)], ast.Name()):
                    self.outputs[eval(ast.unparse(key), local)] = self._node(function, statement, local)
                case ast.Assign([ast.Subscript()]) | ast.Assign(_, ast.Call(ast.Attribute(ast.Name("saved")))):
                    exec(statement.code, local)
                case ast.Assign(_, ast.Subscript(ast.Name("weights" | "batch" | "grad_outputs" as table), key)):
                    node = self._add(function, statement, local)
                    node.entry = f'{table}["{eval(ast.unparse(key), local)}"]'
                case _ if statement.code:
                    self._add(function, statement, local)
        return None

    def _node(self, function: Function, statement: Statement, local: dict[str, Any]) -> Node:
        if statement not in self._ops:
            op = function.op(statement)
            is_known = op and all(name in function.layouts for name in statement.writes)
            self._ops[statement] = op, (op and is_known and op.by_name()) or {}
        op, given = self._ops[statement]
        inputs = {name: local[name] for name in statement.reads if isinstance(local.get(name), Value)}
        node = Node(function, statement, op, inputs, tree_map_only(Variable, lambda x: inputs[x.name], given))
        node.after = [write for each in inputs.values() for write in each.later_writes]
        return node

    def _add(self, function: Function, statement: Statement, local: dict[str, Any]) -> Node:
        self._nodes.append(node := self._node(function, statement, local))
        for value in node.inputs.values():
            value.users.append(node)
        is_write = node.op and node.op.name.endswith("_")
        base = next(iter(node.inputs.values()), None) if node.op and (is_write or node.op.is_view) else None
        if base and is_write:
            base.writes.append(node)
        node.results = [Value(node, name, base) for name in statement.writes]
        local.update({value.name: value for value in node.results})
        return node


def ancestors(value: Value, seen: set[Node]) -> Iterator[Node]:
    """The nodes that make it, in an order in which they can run, except for those in `seen`, which gets them."""
    stack = [(value.node, False), *((write, False) for write in value.later_writes)][::-1]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            earlier = [*(each.node for each in node.inputs.values()), *node.after]
            stack += [(node, True), *((each, False) for each in reversed(earlier))]
