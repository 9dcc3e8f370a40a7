"""A rank file as the rewrites see it: straight-line functions of statements, with the layouts seen in a run."""

import ast
import io
import tokenize
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from agent.compiler import NotApplicable
from agent.compiler.named_sizes import NamedSizes
from agent.compiler.ops import Op, parse_op
from flatstep.files.layout import Layout
from flatten.ir.listing import Line, print_lines
from flatten.ir.names import Names

_SIMPLE = (ast.Assign, ast.Expr, ast.Delete, ast.Return, ast.Assert)
_OWN_SCOPE = (ast.Lambda, ast.comprehension, ast.JoinedStr, ast.NamedExpr, ast.Yield, ast.YieldFrom)
_GIVEN, _FILLED = ("weights", "batch", "grad_outputs"), ("grads", "saved", "outputs")
_CHANGES_LAYOUT = ("t_", "transpose_", "squeeze_", "unsqueeze_", "resize_", "as_strided_", "set_")


def _names(node: ast.AST, context: type) -> list[ast.Name]:
    found = (each for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context))
    return sorted(found, key=lambda name: (name.lineno, name.col_offset))


def _is_entry(node: ast.AST, *dictionaries: str) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name) and node.value.id in dictionaries


def _saves(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assign) and _is_entry(node.targets[0], "saved")


@dataclass(eq=False)
class Statement:
    """One line of a function in a rank file, with the names that it reads and writes."""

    code: str
    """Empty for a line that is only a comment, or that only `keeps` values alive."""
    comment: str = ""
    keeps: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.set_code(self.code)

    def set_code(self, code: str) -> None:
        self.code = code
        self.node: ast.stmt = ast.parse(code).body[0] if code else ast.Pass()
        self.reads = [*(name.id for name in _names(self.node, ast.Load)), *self.keeps]
        self.writes = [name.id for name in _names(self.node, ast.Store) if name.id != "_"]

    @property
    def target(self) -> str | None:
        """The name in `name = ...`."""
        match self.node:
            case ast.Assign([ast.Name(name)]):
                return name
        return None

    @property
    def results(self) -> list[str | None]:
        """The names that a call's results are bound to, with None for `_`. Empty for any other statement."""
        match self.node:
            case ast.Assign([ast.Name()]):
                return list(self.writes)
            case ast.Assign([ast.Tuple(items) | ast.List(items)]) if all(isinstance(i, ast.Name) for i in items):
                return [None if name == "_" else name for name in map(ast.unparse, items)]
        return []

    @property
    def expression(self) -> str:
        """Of an assignment: what stands on its right, as it is written."""
        assert isinstance(self.node, ast.Assign)
        return ast.get_source_segment(self.code, self.node.value) or ""

    @property
    def left_side(self) -> str:
        assert isinstance(self.node, ast.Assign)
        return ast.get_source_segment(self.code, self.node.targets[0]) or ""

    @property
    def returns(self) -> bool:
        return isinstance(self.node, ast.Return)

    def rename(self, names: Mapping[str, str]) -> None:
        if not any(name in names for name in self.reads):
            return
        lines = [line.encode() for line in self.code.split("\n")]  # ast counts columns in bytes
        for name in reversed(_names(self.node, ast.Load)):
            line, new = lines[name.lineno - 1], names.get(name.id, name.id).encode()
            lines[name.lineno - 1] = line[: name.col_offset] + new + line[name.end_col_offset :]
        self.keeps = tuple(names.get(name, name) for name in self.keeps)
        self.set_code(b"\n".join(lines).decode())


@dataclass(eq=False)
class Function:
    """Each of its names is bound once. Its `del`s are taken out, and put back when it is printed."""

    node: ast.FunctionDef
    first_line: int
    statements: list[Statement]
    layouts: dict[str, Layout]
    released: set[str]
    """The names that it deletes. The others stay alive: a raw pointer may depend on that."""
    sizes: NamedSizes = field(default_factory=NamedSizes)
    """The file's, if it takes them as arguments."""

    def op(self, statement: Statement) -> Op | None:
        is_call = isinstance(statement.node, ast.Assign | ast.Expr)
        return parse_op(statement.node.value, self.layouts, self.sizes.names) if is_call else None  # type: ignore[attr-defined]

    def may_write(self, statement: Statement) -> bool:
        """Whether the statement could change a tensor that exists before it."""
        op = self.op(statement)
        if op:
            return op.writes
        calls = [node.func for node in ast.walk(statement.node) if isinstance(node, ast.Call)]
        stores = [node for node in ast.walk(statement.node) if isinstance(getattr(node, "ctx", None), ast.Store)]
        return any(ast.unparse(call) not in ("saved.pop", "layer.split") for call in calls) or not all(
            isinstance(store, ast.Name | ast.Tuple | ast.List) or _is_entry(store, *_FILLED) for store in stores
        )

    def is_pure(self, statement: Statement) -> bool:
        """Whether all that the statement does is to give its results."""
        op = self.op(statement)
        node = statement.node
        return op.is_pure if op else isinstance(node, ast.Assign) and _is_entry(node.value, *_GIVEN)

    def users(self) -> dict[str, list[Statement]]:
        users: dict[str, list[Statement]] = {name: [] for each in self.statements for name in each.writes}
        for statement in self.statements:
            for name in dict.fromkeys(statement.reads):
                users.setdefault(name, []).append(statement)
        return users

    def drop_dead_code(self) -> None:
        needed: set[str] = set()
        for statement in reversed(list(self.statements)):
            is_dead = self.is_pure(statement) and statement.writes and needed.isdisjoint(statement.writes)
            if is_dead and len(self.statements) > 1:
                self.statements.remove(statement)
            else:
                needed.update(statement.reads)

    def lines(self) -> list[str]:
        lines = [Line(each.code, each.reads, each.writes, each.comment) for each in self.statements]
        # What the last lines read is freed on return anyway, so it needs no `del`.
        closing = [each for each in self.statements if each.returns or _saves(each.node)]
        return print_lines(lines, self.released - {name for each in closing for name in each.reads})


class Program:
    """A parsed rank file, and the edits that a rewrite has made to it so far."""

    def __init__(
        self,
        source: str,
        layouts: Mapping[str, Layout],
        namespace: dict[str, Any],
        device_type: str,
        sizes: NamedSizes | None = None,
    ):
        self.source, self.device_type, self.sizes = source, device_type, sizes or NamedSizes()
        self.namespace: dict[str, Any] = namespace | self.sizes.example if self.sizes.names else namespace
        self.tree = ast.parse(source)
        self._lines = source.split("\n")
        tokens = tokenize.generate_tokens(io.StringIO(source).readline)
        self._comments = {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}
        self.names = Names([*namespace, *(node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name))])
        """Makes names that are new to the file."""
        definitions = [node for node in self.tree.body if isinstance(node, ast.FunctionDef)]
        counts = Counter(node.name for node in ast.walk(self.tree) if isinstance(node, ast.FunctionDef))
        varying = [node for node in ast.walk(self.tree) if isinstance(node, ast.Assign) and self._varies(node)]
        self._varying = {name.id for node in varying for name in _names(node, ast.Store)}
        self.varying_lines = [node.lineno for node in varying]
        """Those that make a value whose size depends on the data."""
        self.definitions = {node.name: node for node in definitions if counts[node.name] == 1}
        self.functions = list(filter(None, (self._parse(node, layouts) for node in self.definitions.values())))
        self._as_parsed = {function: function.lines() for function in self.functions}
        self._edits: list[tuple[int, int, list[str]]] = []
        self.notes: list[str] = []
        """Sentences for the user, such as why a kernel was dropped."""

    @property
    def has_halves(self) -> bool:
        """Whether it is a recorded workload's, which training enters through `forward` and `backward`."""
        return "HALVES" in self.namespace

    def restrict(self, names: str | list[str]) -> None:
        """Leave all other functions alone."""
        names = names if isinstance(names, list) else [str(names)]
        if missing := set(map(str, names)) - {function.node.name for function in self.functions}:
            raise NotApplicable(f"{', '.join(sorted(missing))}: no such function of straight-line code runs in a step")
        self.functions = [function for function in self.functions if function.node.name in names]

    def text_of(self, node: ast.stmt) -> str:
        return "\n".join(self._lines[first_line(node) - 1 : node.end_lineno])

    def replace(self, node: ast.stmt, text: str) -> None:
        """Put `text` in place of the node's lines."""
        self._edits.append((first_line(node) - 1, node.end_lineno or 0, text.split("\n") if text else []))

    def insert_before(self, node: ast.stmt, text: str) -> None:
        start = first_line(node) - 1
        while self._lines[start - 1].startswith("#") and start > 1:
            start -= 1
        self._edits.append((start, start, [*text.split("\n"), "", ""]))

    def insert_after(self, node: ast.stmt, text: str) -> None:
        self._edits.append((node.end_lineno or 0, node.end_lineno or 0, text.split("\n")))

    def rename(self, node: ast.FunctionDef, name: str) -> None:
        """Its calls stay as they are."""
        self._edits.append((node.lineno - 1, node.lineno, [self._lines[node.lineno - 1].replace(node.name, name, 1)]))

    def insert_line(self, node: ast.stmt, code: str) -> None:
        """Put a statement right before the node."""
        self._edits.append((node.lineno - 1, node.lineno - 1, [" " * node.col_offset + code]))

    def add_parameter(self, node: ast.FunctionDef, parameter: str) -> None:
        head = self._lines[node.lineno - 1].replace("):", f", {parameter}):")
        self._edits.append((node.lineno - 1, node.lineno, [head]))

    def add_argument(self, statement: ast.Expr | ast.Assign, argument: str, before: str = "") -> None:
        """To the call that the statement is. `before` goes in front of the call."""
        call = (ast.get_source_segment(self.source, statement) or "").removesuffix(")").rstrip(", \n")
        self.replace(statement, f"{' ' * statement.col_offset}{before}{call}, {argument})")

    def render(self) -> str:
        """The source with the edits made, and with the functions whose statements changed printed anew."""
        edits, lines = list(self._edits), list(self._lines)
        for function in self.functions:
            if function.lines() != self._as_parsed[function]:
                edits.append((function.first_line - 1, function.node.end_lineno or 0, function.lines()))
        for start, end, new in sorted(edits, key=lambda edit: edit[:2], reverse=True):
            lines[start:end] = new
        return "\n".join(lines)

    def _varies(self, node: ast.Assign) -> bool:
        """A rank file marks a size that depends on the data with ? in the value's comment, and nowhere else."""
        return "?" in self._comments.get(node.end_lineno or 0, "").partition("[")[2]

    def _parse(self, node: ast.FunctionDef, all_layouts: Mapping[str, Layout]) -> Function | None:
        """None for a function that did not run, or that is more than straight-line code."""
        prefix = f"{node.name}."
        layouts = {key.removeprefix(prefix): each for key, each in all_layouts.items() if key.startswith(prefix)}
        inner = [each for statement in node.body for each in ast.walk(statement)]
        bound = [name.id for name in _names(node, ast.Store) if name.id != "_"]
        bound += [argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)]
        if (
            not layouts
            or len(set(bound)) < len(bound)
            or node.body[0].col_offset != 4
            or not all(isinstance(statement, _SIMPLE) for statement in node.body)
            or any(isinstance(each, _OWN_SCOPE) or getattr(each, "attr", "") in _CHANGES_LAYOUT for each in inner)
        ):
            return None
        start = node.body[0].lineno
        while self._lines[start - 2].lstrip().startswith("#"):
            start -= 1
        function, line = Function(node, start, [], layouts, set()), start
        for statement in node.body:
            above = (self._comments[n] for n in range(line, statement.lineno) if n in self._comments)
            function.statements += [Statement("", comment[1:].strip()) for comment in above]
            end = statement.end_lineno or 0
            comment = self._comments.get(end, "")[1:].strip() if end >= line else ""
            line = end + 1
            self._add(function, statement, comment)
        _forget_varying_layouts(function, self._varying)
        if self.sizes.names.keys() <= {argument.arg for argument in node.args.args}:
            function.sizes = self.sizes
        else:
            function.layouts = {name: each for name, each in layouts.items() if not each.has_named_sizes}
        return function

    def _add(self, function: Function, node: ast.stmt, comment: str) -> None:
        if not (isinstance(node, ast.Delete) and all(isinstance(each, ast.Name) for each in node.targets)):
            lines = [line.encode() for line in self._lines[node.lineno - 1 : node.end_lineno]]
            lines[-1] = lines[-1][: node.end_col_offset]
            function.statements.append(Statement(b"\n".join(lines)[node.col_offset :].decode(), comment))
            return
        deleted = [name.id for name in _names(node, ast.Del)]
        function.released.update(deleted)
        last = function.statements[-1] if function.statements else Statement("")
        kept = tuple(name for name in deleted if name not in (*last.reads, *last.writes))
        if kept or comment:  # deleted later than its last use, perhaps for a reason
            function.statements.append(Statement("", comment, keeps=kept))


def _forget_varying_layouts(function: Function, varying: set[str]) -> None:
    """What a run showed of them may hold by chance. A value that was saved has its comment where it was made."""
    for statement in function.statements:
        for name in statement.writes:
            if "?" in statement.comment or (name in varying and "saved" in statement.reads):
                function.layouts.pop(name, None)


def first_line(node: ast.stmt) -> int:
    return min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", []))])
