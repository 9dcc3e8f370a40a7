"""Run a file's `backward` piece by piece, so that a block's gradients reach autograd before the next block begins."""

import ast
import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Backward = Callable[..., Iterator[dict[str, Tensor]]]
"""It takes the arguments of a file's `backward`, and gives each gradient once, in a dict with those of its piece."""


def at_once(file: ModuleType) -> Backward:
    """The whole of `backward` is one piece."""

    def backward(*arguments: Any) -> Iterator[dict[str, Tensor]]:
        yield file.backward(*arguments)

    return backward


def in_pieces(file: ModuleType, code: ast.Module) -> Backward:
    """A piece ends after each statement of `backward`, and takes all that is in `grads` by then.

    `code` is the file's, and is changed. A `backward` that is wrapped, or that makes `grads` otherwise, is one piece.
    """
    found = [node for node in code.body if isinstance(node, ast.FunctionDef) and node.name == "backward"]
    if not (found and _is_unwrapped(node := found[-1], file.backward)):
        return at_once(file)
    scope: Callable[[], Any] = nullcontext
    match node.body:
        case [ast.With([item], body)] if ast.unparse(item) == "torch._C._AutoDispatchBelowADInplaceOrView()":
            node.body, scope = body, torch._C._AutoDispatchBelowADInplaceOrView  # it is entered for each piece
    if "grads = {}" not in map(ast.unparse, node.body):
        return at_once(file)
    start = list(map(ast.unparse, node.body)).index("grads = {}") + 1
    node.body[start:] = _with_pauses(node.body[start:])
    made: dict[str, Any] = {}
    module = ast.fix_missing_locations(ast.Module([node], []))
    exec(compile(module, str(file.__file__), "exec", dont_inherit=True), vars(file), made)

    def backward(*arguments: Any) -> Iterator[dict[str, Tensor]]:
        statements = made["backward"](*arguments)
        try:
            while True:
                with scope():
                    while not (grads := next(statements)):
                        pass
                yield {key: grads.pop(key) for key in list(grads)}
        except StopIteration as end:
            yield end.value

    return backward


def _is_unwrapped(node: ast.FunctionDef, function: Any) -> bool:
    """Whether `function` is what `node` defines, with at most `torch.no_grad` around it."""
    line = None if node.decorator_list else node.lineno
    if list(map(ast.unparse, node.decorator_list)) == ["torch.no_grad()"]:
        function, line = getattr(function, "__wrapped__", None), node.decorator_list[0].lineno
    return inspect.isfunction(function) and function.__code__.co_firstlineno == line


def _with_pauses(body: list[ast.stmt]) -> list[ast.stmt]:
    """None stands inside `with` or `try`, whose settings would hold for other nodes of autograd meanwhile."""
    paused: list[ast.stmt] = []
    for statement in body:
        if isinstance(statement, ast.For | ast.If):
            statement.body, statement.orelse = _with_pauses(statement.body), _with_pauses(statement.orelse)
        paused += [statement, ast.copy_location(ast.Expr(ast.Yield(ast.Name("grads", ast.Load()))), statement)]
    return paused
