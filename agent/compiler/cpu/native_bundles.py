"""Order a function's statements so that those which C++ can stand for come in long bundles."""

from collections.abc import Container
from dataclasses import dataclass, field

from agent.compiler.cpu.dropout import mask_draws
from agent.compiler.program import Function, Statement
from agent.compiler.views import Address

# A bundle's results are all made at its start and its scratch memory is kept, so this bounds what it adds to the peak.
_MOST_BYTES = 64 << 20
_MOST_STATEMENTS = 160


@dataclass
class Bundle:
    """Neighbouring statements that become one C++ function."""

    members: list[Statement] = field(default_factory=list)
    made: set[str] = field(default_factory=set)
    nbytes: int = 0


def schedule(function: Function, native: Container[Statement], views: dict[str, Address]) -> list[Statement | Bundle]:
    """A statement amid a bundle moves before it, or after it if it needs the bundle. A write ends the bundle.

    The draw of a dropout mask needs nothing, so it moves before the bundle, and draws keep their order.
    """
    draws = mask_draws(function)
    ordered: list[Statement | Bundle] = []
    bundle, later, waiting = Bundle(), list[Statement](), set[str]()

    def end_bundle() -> None:
        nonlocal bundle
        ordered.extend([bundle, *later] if bundle.members else later)
        bundle = Bundle()
        later.clear()
        waiting.clear()

    for statement in function.statements:
        if statement in native:
            nbytes = sum(function.layouts[name].nbytes for name in statement.writes)
            is_full = bundle.nbytes + nbytes > _MOST_BYTES or len(bundle.members) == _MOST_STATEMENTS
            if is_full or any(views.get(name, [name])[0] in waiting for name in statement.reads):
                end_bundle()
            bundle.members.append(statement)
            bundle.made.update(statement.writes)
            bundle.nbytes += nbytes
        elif statement not in draws and not _can_move(function, statement):
            end_bundle()
            ordered.append(statement)
        elif bundle.made.isdisjoint(statement.reads) and waiting.isdisjoint(statement.reads):
            ordered.append(statement)
        else:
            later.append(statement)
            waiting.update(statement.writes, {"grads", "saved"}.intersection(statement.reads))
    end_bundle()
    return ordered


def _can_move(function: Function, statement: Statement) -> bool:
    op = function.op(statement)
    return op.is_pure if op else not (function.may_write(statement) or statement.returns)
