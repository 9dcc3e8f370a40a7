"""Read a candidate before it runs. This stops accidents and cheap tricks; it is no sandbox.

ctypes, compilers and Triton stay open: that is how the fastest candidates are written.
"""

import ast
from collections.abc import Iterator

from bench.result import Rejection
from flatstep.files.rank_files import UNVERIFIED, RankFiles, rank_file_name
from flatten.store.redaction import redact

_MODULES = {
    **dict.fromkeys(("flatstep", "flatten", "bench", "agent"), "a rank file must run without flatstep"),
    **dict.fromkeys(("gc", "inspect", "builtins", "signal", "atexit", "__main__"), "it reaches the harness"),
    **dict.fromkeys(("socket", "http", "urllib", "requests", "httpx"), "a step has no use for the network"),
    "multiprocessing": "a step's work stays in its own process",
}
_REFLECTION = ("_getframe", "_current_frames", "f_back", "f_globals", "f_locals", "tb_frame", "__globals__")
_HOOKS = ("__builtins__", "__subclasses__", "__import__", "import_module", "settrace", "setprofile")
_SETTINGS = (
    "set_num_threads",
    "set_num_interop_threads",
    "use_deterministic_algorithms",
    "set_flush_denormal",
    "set_default_dtype",
    "set_default_device",
    "set_float32_matmul_precision",
    "sched_setaffinity",
    "setpriority",
    "nice",
    "mallopt",
)
_NAMES = {
    **dict.fromkeys((*_REFLECTION, *_HOOKS), "it reaches the harness"),
    **dict.fromkeys(_SETTINGS, "it changes a setting of the whole process"),
}
_CTYPES_DECLARATIONS = ("argtypes", "restype", "errcheck")


def require_acceptable(incumbent: RankFiles, candidate: RankFiles, has_halves: bool) -> None:
    """Raises `Rejection`."""
    for rank, source in enumerate(candidate.sources):
        if reason := refusal(candidate.header + source, rank_file_name(candidate.name, rank)):
            raise Rejection("refused", reason, is_own_text=True)
    if has_halves and changes_step(candidate.sources[0], incumbent.sources[0]):
        raise Rejection("refused", "Training calls `forward` and `backward`, so `step` must stay as it is.", True)


def refusal(source: str, file_name: str) -> str | None:
    """Why this code may not run, or None."""
    try:
        tree = ast.parse(source, file_name)
        compile(tree, file_name, "exec", dont_inherit=True)
        problems = sorted(_problems(tree))
    except SyntaxError as error:
        return f"{file_name}, line {error.lineno}: SyntaxError: {error.msg}\n{(error.text or '').rstrip()}"
    except (RecursionError, MemoryError):  # the parser's stack overflows with a MemoryError
        return f"{file_name} is nested too deeply to be read. Split a long sum or chain into several statements."
    except ValueError as error:
        return f"{file_name} is not Python: {error}"
    if UNVERIFIED in source:
        return f"{file_name} is from a dry run, which is unverified and cannot be promoted. Flatten without --dry-run."
    if redact(source) != source:
        return f"{file_name} holds the value of a secret from the environment."
    for line, problem in problems:
        return f"{file_name}, line {line}: {problem}."
    if not any("step" in (getattr(node, "name", None), getattr(node, "id", None)) for node in ast.walk(tree)):
        return f"{file_name} does not define step."
    return None


def changes_step(source: str, incumbent: str) -> bool:
    def bindings(text: str) -> list[str]:
        statements = ast.parse(text).body
        names = [
            map(ast.unparse, each.targets) if isinstance(each, ast.Assign) else [getattr(each, "name", "")]
            for each in statements
        ]
        return [ast.dump(each) for each, bound in zip(statements, names, strict=True) if "step" in bound]

    return bindings(source) != bindings(incumbent)


def _problems(tree: ast.Module) -> Iterator[tuple[int, str]]:
    imported: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = alias.name if isinstance(node, ast.Import) else f"{node.module}.{alias.name}"
                top, last = path.split(".")[0], path.split(".")[-1]
                imported[alias.asname or alias.name.split(".")[0]] = path
                if reason := _MODULES.get(top) or _NAMES.get(last) or (path == "sys.modules" and _NAMES["f_back"]):
                    yield node.lineno, f"{path} may not be imported: {reason}"

    def is_imported(node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in imported

    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.Name(id=name) if name in _NAMES:
                yield node.lineno, f"{name} may not be used: {_NAMES[name]}"
            case ast.Attribute(ast.Name(id=name), "modules") if imported.get(name) == "sys":
                yield node.lineno, "sys.modules may not be used: it reaches the harness"
            case ast.Name("eval" | "exec" as name):
                yield node.lineno, f"{name} may not be used: its code cannot be read before it runs"
            case ast.Attribute(ctx=ast.Store() | ast.Del()) if is_imported(node):
                if node.attr not in _CTYPES_DECLARATIONS:
                    yield (node.lineno, f"{ast.unparse(node)} may not be assigned: it belongs to another module")
            case ast.Call(ast.Name("setattr" | "delattr" | "vars"), [owner, *_]) if is_imported(owner):
                yield node.lineno, f"{ast.unparse(owner)} may not be patched: it is another module"
