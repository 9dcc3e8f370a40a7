"""What the two bucketing rewrites share: finding fsdp's functions, and changing how `step` calls them."""

import ast
import math
import re
from itertools import pairwise

from agent.compiler.program import Program
from agent.rewrites import NotApplicable

# 32 MiB of float32. A collective needs about twice its bucket, which the least memory budget allows.
BUCKET_ELEMENTS = 8 << 20


def require_as_flattened(program: Program, most_elements: int, *texts: str) -> list[ast.FunctionDef]:
    """The functions with these texts. Only `step` may call them, and two neighbouring units must fit a bucket."""
    names = [text.removeprefix("def ").partition("(")[0] for text in texts]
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


def pass_a_list(step_text: str, function: str, name: str) -> str:
    """Have `step` make an empty list called `name`, and pass it as the last argument of `function`."""
    calls = list(re.finditer(rf"^( +){function}\(.*, groups\)$", step_text, re.M))
    state = re.search(r"^( +)weights, saved, grads = .*$", step_text, re.M)
    if not state or len(calls) != step_text.count(f"{function}("):
        raise NotApplicable(f"step no longer calls {function} as it was flattened")
    text = re.sub(rf"^( +{function}\(.*, groups)\)$", rf"\1, {name})", step_text, flags=re.M)
    return text.replace(state[0], f"{state[0]}\n{state[1]}{name} = []", 1)
