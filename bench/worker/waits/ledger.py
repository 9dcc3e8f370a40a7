"""Who has read and written each piece of memory, and whether a new access has waited for them."""

import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from traceback import walk_stack
from typing import NamedTuple, NoReturn

from torch import Tensor, UntypedStorage

from bench.worker.safety.lines import Lines
from bench.worker.waits.clocks import Clocks, Moment
from bench.worker.waits.regions import Region

Stack = tuple[int, ...]
"""The lines of the rank file that are running, innermost first."""


def stack_in(lines: Lines) -> Stack:
    name = str(lines.file)
    return tuple(line for frame, line in walk_stack(sys._getframe()) if frame.f_code.co_filename == name)


class MissingWait(BaseException):
    """It is no `Exception`, so that it passes through the file's own handlers."""


class Action(NamedTuple):
    """An op, a kernel or a collective."""

    moment: Moment
    stack: Stack
    """Empty for what the caller did before the call."""
    is_collective: bool = False


class _Access(NamedTuple):
    stream: int
    writes: bool
    region: Region


class _Leftover(NamedTuple):
    """The last use, by one stream, of memory that has been freed."""

    action: Action
    freed_at: Stack


@dataclass
class _Memory:
    pool: int
    """The stream that allocated it. Once it is freed, the allocator gives it to that stream's next tensors at once."""
    leftovers: list[_Leftover]
    """Of all that the pool had got back by then. Any of that may be this memory, if not in this run then in another."""
    uses: dict[_Access, Action] = field(default_factory=dict)
    recorded: set[int] = field(default_factory=set)
    """The streams that the allocator waits for, because of `record_stream`."""


class AccessLedger:
    """Its methods raise `MissingWait`, with a finding that names both lines."""

    def __init__(self, clocks: Clocks, lines: Lines, main_name: str) -> None:
        """`main_name` is what a finding calls the caller's stream."""
        self._clocks, self._lines, self._main_name = clocks, lines, main_name
        self._memories: dict[int, _Memory] = {}  # by the storage's id
        self._leftovers: dict[int, dict[int, _Leftover]] = {}  # by pool, and then by the stream that used them
        self._last_actions: dict[int, Action] = {}  # by stream
        self._callers_stream = 0

    def hand_in(self, tensors: Iterable[Tensor], stream: int) -> None:
        """The caller has just written these on its stream, as an optimizer does."""
        self._callers_stream, action = stream, Action(self._clocks.tick(stream), ())
        for tensor in tensors:
            self._memory(tensor.untyped_storage()).uses[_Access(stream, True, Region.of(tensor))] = action

    def allocate(self, storage: UntypedStorage, stream: int) -> None:
        memory = self._memory(storage)
        memory.pool, memory.leftovers = stream, list(self._leftovers.get(stream, {}).values())

    def record_stream(self, storage: UntypedStorage, stream: int) -> None:
        self._memory(storage).recorded.add(stream)

    def access(self, action: Action, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> None:
        stream = action.moment.stream
        for tensor, is_write in [*((x, False) for x in reads), *((x, True) for x in writes)]:
            memory, use = self._memory(tensor.untyped_storage()), _Access(stream, is_write, Region.of(tensor))
            for other, earlier in memory.uses.items():
                is_unordered = (is_write or other.writes) and not self._clocks.has_waited(stream, earlier.moment)
                if is_unordered and use.region.overlaps(other.region):
                    self._refuse_access(action, is_write, earlier, other.writes)
            for leftover in memory.leftovers if is_write else ():
                if not self._clocks.has_waited(stream, leftover.action.moment):
                    self._refuse_reuse(action, leftover)
            memory.uses[use] = self._last_actions[stream] = action

    def take_away(self, storage: UntypedStorage, stream: int) -> None:
        """The storage gives up its memory while it lives on, so a collective's hold on it is no help."""
        for action in self._memory(storage).uses.values():
            if action.is_collective and not self._clocks.has_waited(stream, action.moment):
                self._refuse(
                    "The step frees memory that a collective may still use.",
                    ("Freed at", stack_in(self._lines)),
                    ("Started at", action.stack),
                )
        self._free(self._memory(storage))

    def require_joined(self, stream: int, returned_at: Stack) -> None:
        for action in self._last_actions.values():
            if not self._clocks.has_waited(stream, action.moment):
                finding = f"The step returns, and did not wait for {self._name(action)}."
                self._refuse(finding, ("Returns at", returned_at), ("Started at", action.stack))

    def _memory(self, storage: UntypedStorage) -> _Memory:
        if (key := id(storage)) not in self._memories:
            self._memories[key] = _Memory(self._callers_stream, [])
            weakref.finalize(storage, lambda: self._free(self._memories.pop(key))).atexit = False
        return self._memories[key]

    def _free(self, memory: _Memory) -> None:
        """A collective holds its tensors, so only streams can be left using them."""
        pool, stack = self._leftovers.setdefault(memory.pool, {}), stack_in(self._lines)
        for use, action in memory.uses.items():
            is_later = use.stream not in pool or action.moment > pool[use.stream].action.moment
            if is_later and not action.is_collective and use.stream not in memory.recorded - {memory.pool}:
                pool[use.stream] = _Leftover(action, stack)
        memory.uses = {}

    def _name(self, action: Action) -> str:
        if action.is_collective:
            return "a collective"
        return self._main_name if action.moment.stream == self._callers_stream else "a side stream"

    def _refuse_access(self, action: Action, writes: bool, earlier: Action, wrote: bool) -> NoReturn:
        self._refuse(
            f"A wait is missing: {self._name(action)} {'writes' if writes else 'reads'} memory that "
            f"{self._name(earlier)} may still be {'writing' if wrote else 'reading'}.",
            ("Written at" if writes else "Read at", action.stack),
            ("Not waited for:", earlier.stack),
        )

    def _refuse_reuse(self, action: Action, leftover: _Leftover) -> NoReturn:
        self._refuse(
            f"A wait is missing: memory is freed while {self._name(leftover.action)} may still use it, "
            f"and may be given to a new tensor that {self._name(action)} writes.",
            ("Written at", action.stack),
            ("Not waited for:", leftover.action.stack),
            ("Freed at", leftover.freed_at),
        )

    def _refuse(self, finding: str, *places: tuple[str, Stack]) -> NoReturn:
        raise MissingWait("\n".join([finding, *(f"{label} {self._quote(stack)}" for label, stack in places)]))

    def _quote(self, stack: Stack) -> str:
        if not stack:
            return "the code that calls the step"
        callers = f" (called from line {', '.join(map(str, stack[1:3]))})" if stack[1:] else ""
        return self._lines.quote(stack[0]) + callers
