"""Print a kernel as C++: a loop nest for each output, with every value that is no output computed in place."""

import math
from collections import Counter
from dataclasses import replace

from agent.compiler.backend import Rendered
from agent.compiler.cpu.numerics import C_TYPES
from agent.compiler.expressions import Apply, Choice, Expression, Load, Position, operands_of
from agent.compiler.trees import Kernel, Store, Unfusable, build_nest

_MOST_NESTS = 16
_GRAIN = 32768  # fewer elements are not worth a second thread

_Box = list[tuple[int, int]]


def render(kernel: Kernel, threads: int) -> Rendered:
    inputs = {name: f"in{n}" for n, name in enumerate(kernel.inputs)}
    pointers = inputs | {name: f"out{n}" for n, name in enumerate(kernel.outputs)}
    if any(kernel.layouts[name].dtype not in C_TYPES for name in pointers):
        raise Unfusable
    parameters = [
        f"{'const ' if name in inputs else ''}{C_TYPES[kernel.layouts[name].dtype]}* __restrict {pointer}"
        for name, pointer in pointers.items()
    ]
    parameters[len(inputs) : len(inputs)] = [f"long {name}" for name in kernel.sizes]
    nests = []
    for output in kernel.outputs:
        sizes, (store,) = build_nest(kernel, [output])
        boxes = [[(0, size) for size in sizes]]
        while boxes:
            box = boxes.pop(0)
            try:
                nests.append(_Nest(kernel, pointers, box).text(store, threads))
            except _Split as split:
                loop, at = split.args
                halves = ((box[loop][0], at), (at, box[loop][1]))
                boxes[:0] = [[*box[:loop], half, *box[loop + 1 :]] for half in halves]
            if len(nests) > _MOST_NESTS:
                raise Unfusable
        # Later outputs read it, and do not compute it again.
        kernel = replace(kernel, rules={name: rule for name, rule in kernel.rules.items() if name != output})
    return Rendered('extern "C" void', f"({', '.join(parameters)}) {{\n{''.join(nests)}}}")


class _Split(Exception):
    """A loop crosses a border of a cat or a padding. Split there, so that no loop has a branch."""


class _Nest:
    def __init__(self, kernel: Kernel, pointers: dict[str, str], box: _Box) -> None:
        self._layouts, self._pointers, self._box = kernel.layouts, pointers, box
        self._uses: Counter[Expression] = Counter()
        self._texts: dict[Expression, str] = {}
        self._statements: list[str] = []

    def text(self, store: Store, threads: int) -> str:
        self._count(store.value)
        loops = self._loops([store.address, *(node.address for node in self._uses if isinstance(node, Load))])
        self._counters = dict(zip(loops, "ijklmnopqrstu", strict=False))
        value = self._text(store.value)
        self._statements.append(f"{self._pointers[store.tensor]}[{store.address.text(self._counters)}] = {value};")
        heads = [f"FOR({self._counters[loop]}, {begin}, {end}) " for loop, (begin, end) in loops.items()]
        body = "".join(f"    {statement}\n" for statement in self._statements)
        if threads == 1 or math.prod(end - begin for begin, end in loops.values()) <= _GRAIN:
            return f"  {''.join(heads)}{{\n{body}  }}\n"
        begin, end = next(iter(loops.values()))
        heads[0] = f"parallel({begin}, {end}, 1, [=](long first, long last) {{ FOR(i, first, last) "
        return f"  {''.join(heads)}{{\n{body}  }} }});\n"

    def _chosen(self, node: Expression) -> Expression:
        """What a choice comes to within this box."""
        if not isinstance(node, Choice):
            return node
        lowest, highest = node.position.span(self._box)
        if highest < node.border or lowest >= node.border:
            return self._chosen(node.operands[lowest >= node.border])
        if len(node.position.terms) > 1:
            raise Unfusable
        ((loop, step),) = node.position.terms
        raise _Split(loop, -((node.position.offset - node.border) // step))

    def _count(self, node: Expression) -> None:
        node = self._chosen(node)
        self._uses[node] += 1
        for operand in operands_of(node) if self._uses[node] == 1 else ():
            self._count(operand)

    def _text(self, node: Expression) -> str:
        node = self._chosen(node)
        if node not in self._texts:
            if isinstance(node, Load):
                text = f"{self._pointers[node.tensor]}[{node.address.text(self._counters)}]"
                text = f"float({text})" if self._layouts[node.tensor].dtype == "bfloat16" else text
            else:
                assert isinstance(node, Apply)
                text = node.formula.format(*map(self._text, node.operands))
            if self._uses[node] > 1 and (isinstance(node, Load) or node.operands):
                name = f"v{len(self._statements)}"
                self._statements.append(f"auto {name} = {text};")
                text = name
            self._texts[node] = text
        return self._texts[node]

    def _loops(self, addresses: list[Position]) -> dict[int, tuple[int, int]]:
        """A loop merges into the next wherever all addresses allow."""
        loops: dict[int, tuple[int, int]] = {}
        for loop, (begin, end) in enumerate(self._box):
            if loops and begin == 0 and all(each.step(loop - 1) == each.step(loop) * end for each in addresses):
                begin, end = (bound * end for bound in loops.pop(loop - 1))
            loops[loop] = (begin, end)
        return loops
