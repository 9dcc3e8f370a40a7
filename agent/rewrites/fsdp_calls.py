"""What the two bucketing rewrites share: finding fsdp's functions, and changing how `step` calls them."""

import ast
import math
from itertools import pairwise

from agent.compiler.program import Program
from agent.rewrites import NotApplicable

# 32 MiB of float32. A collective needs about twice its bucket, which the least memory budget allows.
BUCKET_ELEMENTS = 8 << 20


def require_as_flattened(program: Program, most_elements: int, *texts: str) -> list[ast.FunctionDef]:
    """The functions with these texts. Only `step` may call them, and two neighbouring units must fit a bucket."""
    names = [node.name for node in ast.parse("\n".join(texts)).body if isinstance(node, ast.FunctionDef)]
    if not {"UNITS", names[0]} <= program.namespace.keys():
        raise NotApplicable("the file has no fsdp")
    nodes = [program.definitions.get(name) for name in names]
    step = program.definitions.get("step")
    inside = set(ast.walk(step)) if step else set()
    uses = {node for node in ast.walk(program.tree) if isinstance(node, ast.Name) and node.id in names}
    if not (step and uses <= inside) or [node and program.text_of(node) for node in nodes] != list(texts):
        raise NotApplicable(f"{names[0]} is no longer as it was flattened")
    sizes = [sum(map(math.prod, shapes.values())) for shapes in program.namespace["UNITS"].values()]
    if not any(a + b <= most_elements for a, b in pairwise(sizes)):
        raise NotApplicable("no two neighbouring units fit one bucket")
    return list(filter(None, nodes))


def calls_in_step(program: Program, function: str) -> list[ast.Expr]:
    """The statements that are one call of it. It may be called in no other way."""
    nodes = list(ast.walk(program.definitions["step"]))
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == function]
    statements = [node for node in nodes if isinstance(node, ast.Expr) and node.value in calls]
    if len(statements) < len(calls):
        raise NotApplicable(f"step no longer calls {function} as it was flattened")
    return statements


def pass_a_list(program: Program, function: str, name: str) -> None:
    """Have `step` make an empty list called `name`, and pass it as the last argument of `function`."""
    assignments = (node for node in ast.walk(program.definitions["step"]) if isinstance(node, ast.Assign))
    state = next((node for node in assignments if ast.unparse(node.targets[0]) == "(weights, saved, grads)"), None)
    if not state:
        raise NotApplicable(f"step no longer calls {function} as it was flattened")
    program.insert_after(state, f"{' ' * state.col_offset}{name} = []")
    for statement in calls_in_step(program, function):
        program.add_argument(statement, name)
