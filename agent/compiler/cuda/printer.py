"""Print expression trees as CUDA C++, for a thread that holds several neighbouring elements of the last loop."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import repeat

from agent.compiler import expressions
from agent.compiler.expressions import Apply, Choice, Expression, Load, Position, Reduction, operands_of, positions_of
from agent.compiler.trees import Nest, Store

_LONGEST_INLINE = 48


@dataclass
class Lanes:
    """One turn of a thread: `width` elements, numbered by `e`, from the last loop's counter on."""

    width: int
    phase: Position = field(default_factory=Position)
    """The counter plus this is a multiple of the width."""
    before: list[str] = field(default_factory=list)
    each: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    texts: dict[Expression, str] = field(default_factory=dict)

    def lines(self) -> list[str]:
        return [*self.before, *block(f"UNROLLED(e, {self.width})", self.each), *self.after]


def block(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {lines[0]}"] if len(lines) == 1 else [f"{head} {{", *(f"  {line}" for line in lines), "}"]


class Printer:
    """What is the same along the last loop goes into `lines`, once. The rest goes into the `Lanes` at hand."""

    def __init__(self, nest: Nest, pointers: Mapping[str, str], counters: Mapping[int, str]) -> None:
        self.lines: list[str] = []
        self.names: dict[Expression, str] = {}
        self._pointers, self._counters, self._last = pointers, counters, len(nest.sizes) - 1
        self._ranges = [(0, size) for size in nest.sizes]
        self._nodes = expressions.walk(store.value for store in nest.stores)
        self._uses = Counter([*(store.value for store in nest.stores), *self._operands()])
        self._numbers = Counter[str]()
        self._varying: set[Expression] = set()
        for node in self._nodes:
            moves = any(position.step(self._last) for position in positions_of(node))
            if not isinstance(node, Reduction) and (moves or not self._varying.isdisjoint(operands_of(node))):
                self._varying.add(node)

    def can_take(self, width: int, phase: Position) -> bool:
        """Whether `width` neighbours always lie on the same side of each border."""
        borders = [(node.position, node.border) for node in self._nodes if isinstance(node, Choice)]
        for load in (node for node in self._nodes if isinstance(node, Load)):
            borders += [(position, border) for position, size in load.bounds for border in (0, size)]
        crossed = (position.shifted(-border) for position, border in borders if position.step(self._last))
        return width == 1 or all(self._is_aligned(position, width, phase) for position in crossed)

    def new_name(self, letter: str) -> str:
        self._numbers[letter] += 1
        return f"{letter}{self._numbers[letter] - 1}"

    def text(self, node: Expression, lanes: Lanes | None) -> str:
        lanes = lanes if node in self._varying else None
        texts = lanes.texts if lanes else self.names
        if node not in texts:
            texts[node] = self._load(node, lanes) if isinstance(node, Load) else self._computed(node, lanes)
        return texts[node]

    def store(self, store: Store, lanes: Lanes) -> None:
        name, to = self.new_name("y"), self._address(store.tensor, store.address)
        lanes.each.append(f"{name}[e] = {self.text(store.value, lanes)};")
        lanes.before.append(f"Floats<{lanes.width}> {name};")
        is_packed = lanes.width == 1 or self._is_aligned(store.address, lanes.width, lanes.phase)
        step = store.address.step(self._last)
        lanes.after.append(f"store({to}, {name});" if is_packed else f"scatter({to}, {step}, {name});")

    def store_once(self, store: Store) -> str:
        """The statement for a value of the whole row."""
        to = f"{self._pointers[store.tensor]}[{store.address.text(self._counters)}]"
        return f"narrow({to}, {self.text(store.value, None)});"

    def _operands(self) -> Iterable[Expression]:
        for node in self._nodes:
            for place, operand in enumerate(operands_of(node)):
                uses = node.formula.count(f"{{{place}}}") if isinstance(node, Apply) else 1
                yield from repeat(operand, uses)

    def _computed(self, node: Expression, lanes: Lanes | None) -> str:
        if isinstance(node, expressions.Counter):
            return f"({node.position.text(self._counters)} + {node.position.step(self._last)} * e)"
        operands = [self.text(operand, lanes) for operand in operands_of(node)]
        if isinstance(node, Choice):
            text = f"({node.position.text(self._counters)} < {node.border} ? {operands[0]} : {operands[1]})"
        else:
            assert isinstance(node, Apply)
            text = node.formula.format(*operands)
        is_short = len(text) <= _LONGEST_INLINE and self._uses[node] == 1
        if not operands or isinstance(operands_of(node)[0], Reduction) or (lanes and is_short):
            return text
        name = self.new_name("v")
        (lanes.each if lanes else self.lines).append(f"const float {name} = {text};")
        return name

    def _load(self, load: Load, lanes: Lanes | None) -> str:
        name, address = self.new_name("x"), self._address(load.tensor, load.address)
        if lanes is None:
            text, otherwise = f"widen({self._pointers[load.tensor]}[{load.address.text(self._counters)}])", "0"
        elif lanes.width == 1 or self._is_aligned(load.address, lanes.width, lanes.phase):
            text, otherwise = f"load<{lanes.width}>({address})", f"Floats<{lanes.width}>{{}}"
        else:
            text = f"gather<{lanes.width}>({address}, {load.address.step(self._last)})"
            otherwise = f"Floats<{lanes.width}>{{}}"
        conditions = []
        for position, size in load.bounds:
            (lowest, highest), place = position.span(self._ranges), position.text(self._counters)
            conditions += [
                test
                for test, can_fail in ((f"{place} >= 0", lowest < 0), (f"{place} < {size}", highest >= size))
                if can_fail
            ]
        if conditions:
            text = f"{' && '.join(conditions)} ? {text} : {otherwise}"
        (lanes.before if lanes else self.lines).append(f"const auto {name} = {text};")
        return f"{name}[e]" if lanes else name

    def _address(self, tensor: str, address: Position) -> str:
        text = address.text(self._counters)
        return f"{self._pointers[tensor]} + {text if text.isalnum() else f'({text})'}"

    def _is_aligned(self, position: Position, width: int, phase: Position) -> bool:
        """Whether it moves with the last loop, and is a multiple of `width` for a thread's first element."""
        others = (position.step(loop) - phase.step(loop) for loop in self._counters if loop != self._last)
        return position.step(self._last) == 1 and not any(n % width for n in (*others, position.offset - phase.offset))
