"""Lay a kernel's loops out over blocks and threads, and print it as CUDA C++."""

import math
from collections.abc import Callable

from agent.compiler.backend import Rendered
from agent.compiler.cuda.numerics import C_TYPES
from agent.compiler.cuda.orders import Order
from agent.compiler.cuda.printer import Lanes, Printer, block
from agent.compiler.cuda.rows import Fold
from agent.compiler.expressions import Position, Reduction, positions_of, walk
from agent.compiler.trees import Kernel, Nest, Unfusable, build_nest
from flatstep.files.size import Size, value_at

_THREADS = 256
_ROWS_IN_A_BLOCK = 4  # where a row has one warp
_MOST_UNROLLED_TURNS = 8
_LONG_ROW = 1024
_MOST_POINTERS = 64


def render(kernel: Kernel) -> Rendered:
    if len(kernel.inputs) + len(kernel.outputs) > _MOST_POINTERS:
        raise Unfusable
    nest = build_nest(kernel, kernel.outputs)
    return _Renderer(kernel, nest if nest.sizes else Nest((1,), nest.stores)).rendered()


class _Renderer:
    def __init__(self, kernel: Kernel, nest: Nest) -> None:
        self._kernel, self._stores, self._last = kernel, nest.stores, len(nest.sizes) - 1
        self._pointers = {name: f"in{n}" for n, name in enumerate(kernel.inputs)}
        self._pointers |= {name: f"out{n}" for n, name in enumerate(kernel.outputs)}
        if any(kernel.layouts[name].dtype not in C_TYPES for name in self._pointers):
            raise Unfusable
        nodes = walk(store.value for store in nest.stores)
        self._reductions = {
            node: node.fold for node in nodes if isinstance(node, Reduction) and isinstance(node.fold, Fold)
        }
        positions = [*(store.address for store in nest.stores), *(p for node in nodes for p in positions_of(node))]
        self._loops = self._merged(nest.sizes, positions)
        self._length = self._loops[self._last]
        self._counters = {loop: f"i{n}" for n, loop in enumerate(self._loops)} | {self._last: "j"}
        self._printer = Printer(nest, self._pointers, self._counters)
        counts = math.prod(nest.sizes), *(kernel.layouts[name].extent for name in self._pointers)
        largest = max(value_at(count, kernel.sizes) for count in counts)
        self._integer = "int" if largest < 2**30 * 1.9 else "i64"  # with room for a last block that is not full
        self._elements = math.prod(nest.sizes)

    def rendered(self) -> Rendered:
        blocks, threads = self._by_rows() if self._reductions else self._pointwise()
        declared = list(map(self._parameter, self._pointers))
        declared[len(self._kernel.inputs) : len(self._kernel.inputs)] = [f"i64 {name}" for name in self._kernel.sizes]
        parameters = ", ".join(declared)
        launch = [("blocks", blocks), ("threads", threads), *([("reduces", True)] if self._reductions else [])]
        body = "".join(f"  {line}\n" for line in self._printer.lines)
        return Rendered(f"KERNEL({threads})", f"({parameters}) {{\n{body}}}", tuple(launch))

    def _parameter(self, name: str) -> str:
        pointer = f"{C_TYPES[self._kernel.layouts[name].dtype]}* __restrict {self._pointers[name]}"
        return f"const {pointer}" if name in self._kernel.inputs else pointer

    def _merged(self, sizes: tuple[int, ...], positions: list[Position]) -> dict[int, int]:
        """The size of each loop that is left, after merging each into the next wherever all positions allow."""
        loops: dict[int, int] = {}
        for loop, size in enumerate(sizes):
            is_row = bool(self._reductions) and loop == self._last
            if loops and not is_row and all(each.step(loop - 1) == each.step(loop) * size for each in positions):
                size *= loops.pop(loop - 1)
            loops[loop] = size
        return loops

    def _pointwise(self) -> tuple[int | str, int]:
        """A thread takes up to 16 bytes of each large tensor."""
        if any(self._kernel.layouts[store.tensor].extent != self._elements for store in self._stores):
            raise Unfusable
        layouts = (self._kernel.layouts[name] for name in self._pointers)
        width = 16 // max(layout.itemsize for layout in layouts if layout.extent >= self._elements)
        while self._length % width or not self._printer.can_take(width, Position()):
            width //= 2
        is_long = not isinstance(self._length, Size) and self._length >= _LONG_ROW
        if width == 1 and is_long and self._elements >= _LONG_ROW * self._length:
            return self._rows(Order(_THREADS, 1, warps=0), Position())  # a loop keeps several loads in flight
        lines, lanes = self._printer.lines, Lanes(width)
        lines.append(f"const {self._integer} at = ({self._integer}(blockIdx.x) * {_THREADS} + threadIdx.x) * {width};")
        lines.append(f"if (at >= {self._elements}) return;")
        self._set_counters("at", self._loops)
        self._store_elements(lanes)
        lines += lanes.lines()
        return _pieces(self._elements, _THREADS * width), _THREADS

    def _by_rows(self) -> tuple[int | str, int]:
        first, order = next((node, fold.order) for node, fold in self._reductions.items())
        if any((fold.order, node.row_start) != (order, first.row_start) for node, fold in self._reductions.items()):
            raise Unfusable
        phase = first.row_start if self._length % order.width else Position()
        if not self._printer.can_take(order.width, phase):
            raise Unfusable
        return self._rows(order, phase)

    def _rows(self, order: Order, phase: Position) -> tuple[int | str, int]:
        """A row has a warp or a block. Threads of ATen's that would find no element are left out."""
        lines, rows = self._printer.lines, self._elements // self._length
        self._order, self._phase = order, phase
        self._threads = 32 * -(-min(order.threads, -(-self._length // order.width)) // 32)
        in_a_block = _ROWS_IN_A_BLOCK if self._threads == 32 else 1
        row = f"{self._integer}(blockIdx.x) * {in_a_block} + threadIdx.x / 32" if in_a_block > 1 else "blockIdx.x"
        lines += [f"const {self._integer} row = {row};", f"const int t = threadIdx.x % {self._threads};"]
        if rows % in_a_block:
            lines.append(f"if (row >= {rows}) return;")
        self._set_counters("row", {loop: size for loop, size in self._loops.items() if loop != self._last})
        if order.has_ragged_ends:
            lines.append(f"const int shift = ({phase.text(self._counters)}) % {order.width};")
            lines.append(f"const int body = shift ? {order.threads} - shift : 0;")
            lines.append(f"const int tail = {self._length} - ({self._length} - body) % {order.threads * order.width};")
        pending = list(self._reductions)
        while pending:  # those that need no other's result share a pass
            ready = [each for each in pending if set(walk(each.operands)).isdisjoint(pending)]
            self._reduce(ready)
            pending = [each for each in pending if each not in ready]
        for store in self._stores:
            if not store.address.step(self._last):
                lines.append(f"if (t == 0) {self._printer.store_once(store)}")
        if any(store.address.step(self._last) for store in self._stores):
            self._pass(self._store_elements)
        return _pieces(rows, in_a_block), self._threads * in_a_block

    def _reduce(self, reductions: list[Reduction]) -> None:
        printer, order = self._printer, self._order
        names = {each: printer.new_name("fold") for each in reductions}
        count, own = (f"[{order.width}]", "[e]") if order.sums_each_lane else ("", "")

        def add(lanes: Lanes) -> None:
            for reduction, name in names.items():
                terms = ", ".join(printer.text(operand, lanes) for operand in reduction.operands)
                lanes.each.append(f"{name}{own}.add({terms});")

        printer.lines += [f"{self._reductions[each].kind} {name}{count};" for each, name in names.items()]
        self._pass(add)
        merge = (
            f"across_threads<{self._threads}, {order.warps}>" if order.warps else f"threads_in_order<{self._threads}>"
        )
        for reduction, name in names.items():
            printer.names[reduction] = result = printer.new_name("all")
            printer.lines.append(f"const auto {result} = {merge}({f'in_order({name})' if count else name});")

    def _store_elements(self, lanes: Lanes) -> None:
        for store in self._stores:
            if store.address.step(self._last) or not self._reductions:
                self._printer.store(store, lanes)

    def _pass(self, fill: Callable[[Lanes], None]) -> None:
        """Go along the row once, in ATen's order."""
        (threads, width, *_), length = self._order, self._length

        def body(width: int) -> list[str]:
            fill(lanes := Lanes(width, self._phase))
            return lanes.lines()

        step = threads * width
        if self._order.has_ragged_ends:
            lines = []
            if length % width:
                lines += block("if (shift && t >= shift)", ["const int j = t - shift;", *body(1)])
            lines += block(f"STRIDED(j, body + {width} * t, tail, {step})", body(width))
            lines += block(f"STRIDED(j, tail + t, {length}, {threads})", body(1))
        elif length > _MOST_UNROLLED_TURNS * step:
            lines = block(f"STRIDED(j, {width} * t, {length}, {step})", body(width))
        else:
            guard = [f"if (j >= {length}) continue;"] if length % step else []
            first = f"const int j = {step} * turn + {width} * t;"
            lines = block(f"UNROLLED(turn, {-(-length // step)})", [first, *guard, *body(width)])
        self._printer.lines += block(f"if (t < {threads})", lines) if threads < 32 else lines

    def _set_counters(self, whole: str, loops: dict[int, int]) -> None:
        counters, inner, total = [], 1, math.prod(loops.values())
        for loop, size in reversed(loops.items()):
            text = whole if inner == 1 else f"{whole} / {_divisor(inner)}"
            inner *= size
            counters.append(f"{self._counters[loop]} = {text if inner == total else f'{text} % {_divisor(size)}'}")
        if counters:
            self._printer.lines.append(f"const {self._integer} {', '.join(reversed(counters))};")


def _pieces(count: int, size: int) -> int | str:
    """Of named sizes, it is a formula in Python."""
    if isinstance(count, Size):
        return repr(count) if size == 1 else f"{count + size - 1} // {size}"
    return -(-count // size)


def _divisor(number: int) -> str:
    return f"({number!r})" if " " in repr(number) else repr(number)
