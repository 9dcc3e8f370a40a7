"""Print the function that finds a batch's live rows, before the forward pass begins."""

import math
from collections.abc import Mapping

from agent.compiler.program import Statement
from agent.compiler.rows.graph import Node, Value, ancestors
from agent.compiler.rows.needs import Formula, Pool
from agent.compiler.rows.plan import Mask, Plan
from flatten.ir.listing import INDENT
from flatten.ir.names import Names


class SetNames:
    """The names by which a file's functions ask for sets of rows. A function may serve both variants."""

    def __init__(self) -> None:
        self._names, self._known = Names(), dict[object, str]()

    def of(self, masks: list[Mask]) -> str:
        """For the masks of one value, in each variant that has it."""
        sets = tuple(mask.rows for mask in masks)
        return next((self.of_pool(x) for x in sets if isinstance(x, Pool)), None) or self._name(sets, "read")

    def of_pool(self, pool: Pool) -> str:
        return self._name(pool, "live")

    def _name(self, key: object, hint: str) -> str:
        self._known[key] = self._known.get(key) or self._names.new(hint)
        return self._known[key]


class Listing:
    """The body of that function for one variant. It repeats the lines that make the masks and the labels."""

    def __init__(self, plan: Plan, set_names: SetNames, taken: list[str]) -> None:
        self._plan, self._set_names, self._names, self._lines = plan, set_names, Names([*taken, "rows"]), list[str]()
        self._variables: dict[Value, str] = {}
        self._seen: set[Node] = set()
        self._by_code: dict[str, list[str]] = {}

    def body(self, sets: Mapping[str, list[Mask]], checks_zeros: bool) -> list[str]:
        """`sets` has the masks that use each name."""
        plan, name_of = self._plan, self._set_names.of_pool
        members = [(name, mask.rows) for name, masks in sets.items() for mask in masks]
        members += [(name_of(pool), rows) for pool, each in plan.needs.members.items() for rows in each]
        calls = [f'rows.need("{name}", {self._code(rows)})' for name, rows in members if isinstance(rows, Formula)]
        for queries, keys, shape, bias, is_causal in plan.needs.attentions:
            seeing = f'"{name_of(queries)}"' if queries else None
            calls.append(f'rows.attend({seeing}, "{name_of(keys)}", {list(shape)}, {self._code(bias)}, {is_causal})')
        work = ", ".join(f'"{name}": {sum(x.work for x in masks):_}' for name, masks in sets.items() if masks)
        limits = ", ".join(f"2.0**{math.log2(each):.0f}" for each in (plan.limit, plan.gradient_limit))
        calls.append(f"rows.settle({{{work}}}{', checks_zeros=True' if checks_zeros else ''})")
        lines = [*self._lines, f"rows = Rows({limits})", *dict.fromkeys(calls)]
        return [INDENT + line for line in (*lines, "return rows")]

    def _code(self, part: Formula | Value) -> str:
        if isinstance(part, Value):
            for node in ancestors(part, self._seen):
                self._print(node)
            return self._variables[part]
        return part.template.format(*map(self._operand, part.parts))

    def _operand(self, part: Formula | Value) -> str:
        is_infix = isinstance(part, Formula) and (" + {}" in part.template or "{} != " in part.template)
        return f"({self._code(part)})" if is_infix else self._code(part)

    def _print(self, node: Node) -> None:
        """Each layer makes its mask anew, and here once is enough."""
        statement = Statement(node.statement.code)
        statement.rename({name: self._variables[value] for name, value in node.inputs.items()})
        code = node.entry or statement.expression
        if code not in self._by_code or any(value.writes for value in (*node.inputs.values(), *node.results)):
            targets = [self._names.new(name) if name else "_" for name in statement.results]
            self._by_code[code] = [name for name in targets if name != "_"]
            self._lines.append(f"{', '.join(targets)} = {code}")
        self._variables |= dict(zip(node.results, self._by_code[code], strict=True))
