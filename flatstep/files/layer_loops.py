"""Find the loops over layers in a rank file, and cut them down to one layer of each kind.

A folded file has one function for each kind of layer. A fault in that function shows in any one layer as it does in
thirty, so most checks of a costly step make a *short* step, which leaves the other layers out.
"""

import ast
from collections.abc import Collection
from typing import NamedTuple

_LAYER = "layer"
_MOST_LAYERS = 10_000


class _LayerLoop(NamedTuple):
    node: ast.For
    turns: dict[str, int | str]
    """The value of the loop's variable for each layer's prefix, in the order in which the loop takes them."""
    head: list[ast.AST]
    """The nodes that only say which layers those are."""


def skippable_layers(source: str) -> tuple[str, ...]:
    """The prefixes of the layers that a short step leaves out.

    Each loop keeps its lowest layer, and a layer that the file names anywhere else stays too. Nothing can be left out
    of a file that may treat the layers of a loop differently, as by comparing a layer's prefix or its number.
    """
    try:
        tree = ast.parse(source)
    except SyntaxError:  # loading the file reports that
        return ()
    loops = _loops(tree)
    heads = {node for loop in loops for part in loop.head for node in ast.walk(part)}
    rest = [node for node in ast.walk(tree) if node not in heads]
    if not _treats_layers_alike(tree, loops, heads):
        return ()
    texts = [node.value for node in rest if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    lowest = {min(loop.turns, key=lambda prefix: (len(prefix), prefix)) for loop in loops}
    looped = dict.fromkeys(prefix for loop in loops for prefix in loop.turns if prefix not in lowest)
    return tuple(sorted(prefix for prefix in looped if not any(text.startswith(prefix) for text in texts)))


def without_layers(code: bytes, skipped: Collection[str]) -> ast.Module:
    """The file with loops that pass over the `skipped` layers. Every line keeps its number."""
    tree = ast.parse(code)
    for node, turns, _ in _loops(tree):
        kept: list[ast.expr] = [ast.Constant(value) for prefix, value in turns.items() if prefix not in skipped]
        node.iter = ast.copy_location(ast.List(kept, ast.Load()), node.iter)
    return ast.fix_missing_locations(tree)


def _loops(tree: ast.Module) -> list[_LayerLoop]:
    """The loops that have one of the two forms in which `flatten.folding.driver` prints them."""
    found = []
    for node in ast.walk(tree):
        turns: dict[str, int | str] = {}
        match node:
            case ast.For(ast.Name("layer"), ast.List(items)):
                turns = {x.value: x.value for x in items if isinstance(x, ast.Constant) and isinstance(x.value, str)}
                found += [_LayerLoop(node, turns, [node.iter])] if turns and len(turns) == len(items) else []
            case ast.For(
                ast.Name(index), numbers, [ast.Assign([ast.Name("layer")], ast.JoinedStr(parts)) as first, *_]
            ):
                if _uses_only(parts, index):
                    turns = {_filled(parts, number): number for number in _numbers(numbers)}
                found += [_LayerLoop(node, turns, [node.target, numbers, first])] if turns else []
    return found


def _numbers(node: ast.expr) -> range:
    """The numbers of a `range` that is written out, and none for any other expression."""
    found = range(0)
    match node:
        case ast.Call(ast.Name("reversed"), [inner]):
            found = _numbers(inner)[::-1]
        case ast.Call(ast.Name("range"), [ast.Constant(int(stop))]):
            found = range(stop)
        case ast.Call(ast.Name("range"), [ast.Constant(int(start)), ast.Constant(int(stop))]):
            found = range(start, stop)
    return found if found.stop <= _MOST_LAYERS else range(0)


def _uses_only(parts: list[ast.expr], index: str) -> bool:
    return {ast.unparse(part) for part in parts if not isinstance(part, ast.Constant)} == {f"{{{index}}}"}


def _filled(parts: list[ast.expr], number: int) -> str:
    return "".join(str(part.value if isinstance(part, ast.Constant) else number) for part in parts)


def _treats_layers_alike(tree: ast.Module, loops: list[_LayerLoop], heads: set[ast.AST]) -> bool:
    """Whether a layer's prefix only ever makes keys, and its number only ever makes its prefix."""
    for loop in loops:
        index = ast.unparse(loop.node.target)
        reads = (node for node in ast.walk(loop.node) if isinstance(node, ast.Name) and node not in heads)
        if index != _LAYER and any(node.id == index for node in reads):
            return False
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    parameters = {function.name: [each.arg for each in function.args.args] for function in functions}
    keys: list[ast.expr] = []
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(ast.Name("outputs"), key):
                keys += [part for part in ast.walk(key) if isinstance(part, ast.Name)]
            case ast.Subscript(slice=key) | ast.Call(ast.Attribute(attr="pop"), [key]):
                keys.append(key)
            case ast.Call(ast.Name(name), arguments) if name in parameters:
                given = zip(parameters[name], arguments, strict=False)
                keys += [argument for parameter, argument in given if parameter in (_LAYER, "unit")]
    harmless = {part for key in keys for part in _joined_parts(key)}
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    return all(node in harmless for node in names if node.id == _LAYER)


def _joined_parts(node: ast.expr) -> list[ast.expr]:
    """What a sum of texts or an f-string is made of."""
    match node:
        case ast.BinOp(left, ast.Add(), right):
            return [*_joined_parts(left), *_joined_parts(right)]
        case ast.JoinedStr(parts):
            return [part.value for part in parts if isinstance(part, ast.FormattedValue)]
    return [node]
