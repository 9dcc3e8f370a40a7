"""Print a kernel: a loop nest for each output, with every value that is no output computed in place."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from agent.rewrites.elements import C_TYPES, Index, Position, Rule
from flatten.manifest import Layout

_MOST_NESTS = 16
_GRAIN = 32768  # fewer elements are not worth a second thread


class TooIntricate(Exception):
    """The kernel's source would be longer than it is worth."""


@dataclass
class Kernel:
    inputs: list[str]
    outputs: list[str]
    rules: dict[str, Rule]
    """How to compute each value that the kernel makes, its outputs included."""
    layouts: Mapping[str, Layout]

    def source(self, threads: int) -> str:
        """The C++ after the function's name. It names no variable of the file, so that like kernels are equal."""
        pointers = {name: f"in{n}" for n, name in enumerate(self.inputs)}
        results = {name: f"out{n}" for n, name in enumerate(self.outputs)}
        parameters = [
            f"{'const ' * (name in pointers)}{C_TYPES[self.layouts[name].dtype]}* __restrict {pointer}"
            for name, pointer in (pointers | results).items()
        ]
        nests = []
        for output in self.outputs:
            boxes = [[(0, size) for size in self.layouts[output].shape]]
            while boxes:
                box = boxes.pop(0)
                try:
                    nests.append(_Nest(self, pointers, box).text(output, results[output], threads))
                except _Split as split:
                    loop, at = split.args
                    halves = ((box[loop][0], at), (at, box[loop][1]))
                    boxes[:0] = [[*box[:loop], half, *box[loop + 1 :]] for half in halves]
                if len(nests) > _MOST_NESTS:
                    raise TooIntricate
            pointers[output] = results[output]  # later outputs read it, and do not compute it again
        return f"({', '.join(parameters)}) {{\n{''.join(nests)}}}"


class _Split(Exception):
    """A loop crosses a border of a cat or a padding. Split there, so that no loop has a branch."""


class _Nest:
    def __init__(self, kernel: Kernel, pointers: dict[str, str], box: list[tuple[int, int]]) -> None:
        self._kernel, self._pointers, self._box = kernel, pointers, box
        self._accesses: list[tuple[list[int], int]] = []
        self._numbers: dict[tuple[str, Index], int] = {}
        self._expressions: list[str] = []

    def element(self, name: str, index: Index) -> str:
        """A placeholder, `<n>` for a value and `@n@` for an address, to be filled once all are known."""
        if (name, index) not in self._numbers:
            if name in self._pointers:
                expression = self._access(self._pointers[name], name, index)
                is_bf16 = self._kernel.layouts[name].dtype == "bfloat16"
                expression = f"float({expression})" if is_bf16 else expression
            else:
                expression = self._kernel.rules[name](self, index)
            self._numbers[name, index] = len(self._expressions)
            self._expressions.append(expression)
        return f"<{self._numbers[name, index]}>"

    def is_below(self, position: Position, border: int) -> bool:
        if position.loop is None:
            return position.offset < border
        begin, end = self._box[position.loop]
        if begin < border - position.offset < end:
            raise _Split(position.loop, border - position.offset)
        return begin + position.offset < border

    def text(self, output: str, pointer: str, threads: int) -> str:
        layout = self._kernel.layouts[output]
        index = tuple(Position(dim if size > 1 else None) for dim, size in enumerate(layout.shape))
        root = self._kernel.rules[output](self, index)
        target = self._access(pointer, output, index)
        uses = Counter(re.findall(r"<(\d+)>", " ".join([root, *self._expressions])))
        statements: list[str] = []
        texts: list[str] = []

        def filled(expression: str) -> str:
            return re.sub(r"<(\d+)>", lambda match: texts[int(match[1])], expression)

        for number, expression in enumerate(self._expressions):
            texts.append(filled(expression))
            if uses[str(number)] > 1:
                statements.append(f"auto v{len(statements)} = {texts[-1]};")
                texts[-1] = f"v{len(statements) - 1}"
        statements.append(f"{target} = {filled(root)};")

        loops = self._loops(layout)
        counters = dict(zip(loops, "ijklmnopqrstu", strict=False))

        def address(match: re.Match[str]) -> str:
            strides, offset = self._accesses[int(match[1])]
            terms = [f"{strides[d]} * {i}" if strides[d] != 1 else i for d, i in counters.items() if strides[d]]
            return " + ".join([*terms, *([str(offset)] if offset or not terms else [])]).replace("+ -", "- ")

        heads = [f"FOR({counters[dim]}, {begin}, {end}) " for dim, (begin, end) in loops.items()]
        body = re.sub(r"@(\d+)@", address, "".join(f"    {statement}\n" for statement in statements))
        if threads == 1 or math.prod(end - begin for begin, end in loops.values()) <= _GRAIN:
            return f"  {''.join(heads)}{{\n{body}  }}\n"
        begin, end = next(iter(loops.values()))
        heads[0] = f"parallel({begin}, {end}, 1, [=](long first, long last) {{ FOR(i, first, last) "
        return f"  {''.join(heads)}{{\n{body}  }} }});\n"

    def _access(self, pointer: str, name: str, index: Index) -> str:
        strides, offset = [0] * len(self._box), 0
        for position, stride in zip(index, self._kernel.layouts[name].strides, strict=True):
            offset += position.offset * stride
            if position.loop is not None:
                strides[position.loop] += stride
        self._accesses.append((strides, offset))
        return f"{pointer}[@{len(self._accesses) - 1}@]"

    def _loops(self, layout: Layout) -> dict[int, tuple[int, int]]:
        """In the order of the output's memory. A loop merges into the next wherever all addresses allow."""
        dims = sorted((dim for dim, size in enumerate(layout.shape) if size > 1), key=lambda d: -layout.strides[d])
        loops: dict[int, tuple[int, int]] = {}
        for dim in dims:
            begin, end = self._box[dim]
            outer = next(reversed(loops), None)
            if outer is not None and begin == 0 and all(s[outer] == s[dim] * end for s, _ in self._accesses):
                begin, end = (bound * end for bound in loops.pop(outer))
            loops[dim] = (begin, end)
        return loops
