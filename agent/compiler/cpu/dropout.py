"""Set a dropout's draw apart from its arithmetic.

On a CPU, dropout is `mask = empty_like(x).bernoulli_(p).div_(p)` and then `x * mask`. The draw need not wait for `x`,
and the kit can make it faster, from torch's own generator. The rest can join a kernel.
"""

from collections.abc import Iterator
from dataclasses import replace

from agent.compiler.program import Function, Statement

_FEWEST_ELEMENTS = 2048


def separate_draws(function: Function) -> None:
    """Give each mask a tensor that is made from no other, and divide it out of place."""
    users = function.users()
    for empty, draw in _draws(function, "empty_like"):
        layout = function.layouts[empty.writes[0]]
        arguments = f'{list(layout.shape)}, {list(layout.strides)}, dtype=torch.{layout.dtype}, device="cpu"'
        empty.set_code(f"{empty.target} = torch.empty_strided({arguments})")
        readers = users[draw.writes[0]]
        op = function.op(readers[0]) if len(readers) == 1 and readers[0].target else None
        if op and op.name == "div_" and op.source == draw.target and isinstance(op.args[1], int | float):
            readers[0].set_code(f"{readers[0].target} = {replace(op, name='div').code()}")


def mask_draws(function: Function) -> set[Statement]:
    """The statements that make and draw such masks. They touch no other tensor."""
    return {statement for pair in _draws(function, "empty_strided") for statement in pair}


def large_draws(function: Function) -> Iterator[tuple[Statement, str, float]]:
    """The draws that are worth a copy of the generator's state, each with its mask and its chance."""
    for empty, draw in _draws(function, "empty_strided"):
        op, layout = function.op(draw), function.layouts[empty.writes[0]]
        is_large = layout.dtype == "float32" and layout.extent >= _FEWEST_ELEMENTS
        if op and is_large and len(op.args) == 2 and not op.kwargs and isinstance(op.args[1], float):
            yield draw, empty.writes[0], op.args[1]


def _draws(function: Function, maker: str) -> Iterator[tuple[Statement, Statement]]:
    """Each call of `maker` whose tensor is only filled by `bernoulli_`, with that draw."""
    users = function.users()
    for statement in function.statements:
        op, name = function.op(statement), statement.target
        if not (op and op.name == maker and name in function.layouts and len(users[name]) == 1):
            continue
        (user,) = users[name]
        draw = function.op(user)
        is_draw = draw and draw.name == "bernoulli_" and draw.source == name and user.target
        if is_draw and [read for read in user.reads if read in function.layouts] == [name]:
            yield statement, user
