"""Name what is wrong with a stored file that was cut short, merged badly or written by a later flatstep."""

import ast
from pathlib import Path

from flatstep.errors import FlatstepError
from flatstep.files.conflicts import require_no_conflict
from flatstep.files.rank_files import FORMAT


def how_to_restore(path: Path) -> str:
    return f"Restore it with: git checkout HEAD -- {path}"


def require_format(path: Path, found: object, newest: int) -> None:
    if found is None:
        raise FlatstepError(f"{path} does not state its format. {how_to_restore(path)}")
    if found not in range(1, newest + 1):
        raise FlatstepError(f"{path} has format {found}; this flatstep reads up to {newest}.")


def require_whole_rank_file(path: Path) -> None:
    advice = how_to_restore(path)
    require_no_conflict(path, data := path.read_bytes())
    try:
        statements = ast.parse(data, path).body
    except (SyntaxError, ValueError) as error:
        raise FlatstepError(f"{path} is cut short or damaged: {error}. {advice}") from None
    stated, has_step = None, False
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name("FORMAT")], ast.Constant(number)):
                stated = number
            case ast.FunctionDef("step"):
                has_step = any(isinstance(node, ast.Return) for node in ast.walk(statement))
            case _:
                has_step |= any(_binds_step(node) for node in ast.walk(statement))
    if stated is not None:
        require_format(path, stated, FORMAT)
    if not has_step:
        raise FlatstepError(f"{path} is cut short: it has no step that returns a result. {advice}")


def _binds_step(node: ast.AST) -> bool:
    is_assigned = isinstance(node, ast.Name) and node.id == "step" and isinstance(node.ctx, ast.Store)
    return is_assigned or (isinstance(node, ast.FunctionDef) and node.name == "step")
