"""Start each gather one turn early, and wait for each reduction one turn late. The packing stays as it is."""

import ast
import math
import re

from agent.compiler.program import Program
from agent.rewrites import NotApplicable

_STATE = '''\
GATHER_ORDER = []  # the first call of step notes it, and later calls look ahead in it
in_flight = {}


def started(collective):
    """Run a generator up to its wait. Running it on gives its result."""
    next(collective, None)
    return collective'''

_WRAPPERS = {
    "gather": '''\
def gather(shards, shapes, groups):
    """Finish this gather, which the last one has started, and start the next."""
    turn = in_flight["turn"] = in_flight.get("turn", -1) + 1
    if turn == len(GATHER_ORDER):
        GATHER_ORDER.append(shapes)
    assert GATHER_ORDER[turn] == shapes
    collective = in_flight.pop("gather", None) or started(gathering(shards, shapes, groups))
    if turn + 1 < len(GATHER_ORDER):
        in_flight["gather"] = started(gathering(shards, GATHER_ORDER[turn + 1], groups))
    return next(collective, {})''',
    "reduce": """\
def reduce(grads, shapes, groups):
    finish_reduction()
    in_flight["reduce"] = started(reducing(grads, shapes, groups))


def finish_reduction():
    if "reduce" in in_flight:
        next(in_flight.pop("reduce"), None)""",
}
_GENERATORS = {"gather": "gathering", "reduce": "reducing"}
_COLLECTIVE = re.compile(r"^    (dist\.(?:all_gather_\w+|reduce_scatter_\w+|all_reduce)\(.*)\)$", re.M)


def rewrite(program: Program) -> str:
    namespace, step = program.namespace, program.definitions.get("step")
    if "UNITS" not in namespace:
        raise NotApplicable("the file has no fsdp")
    elements = sum(math.prod(shape) for shapes in namespace["UNITS"].values() for shape in shapes.values())
    limit = re.search(r"shapes.values\(\)\)\) >= ([\d_]+):", program.source)  # as bucket_reductions writes it
    is_one_gather = any(len(run) == len(namespace["UNITS"]) for run in namespace.get("GATHER_BUCKETS", {}).values())
    if len(namespace["UNITS"]) == 1 or (is_one_gather and limit and elements < int(limit[1])):
        raise NotApplicable("a step has one gather and one reduction, so there is nothing to overlap")
    nodes = {name: program.definitions[name] for name in _GENERATORS if name in program.definitions}
    texts = {name: text for name, node in nodes.items() if (text := _as_generator(program.text_of(node), name))}
    is_taken = not {"in_flight", "started", *_GENERATORS.values()}.isdisjoint(namespace)
    if not (texts and step and isinstance(step.body[-1], ast.Return)) or is_taken or "async_op" in program.source:
        raise NotApplicable("its collectives are no longer as they were flattened")

    program.insert_before(nodes[next(iter(texts))], _STATE)
    for name, text in texts.items():
        program.replace(nodes[name], f"{text}\n\n\n{_WRAPPERS[name]}")
    first, last = step.body[0], step.body[-1]
    program.replace(first, f"    in_flight.clear()\n{program.text_of(first)}")
    if "reduce" in texts:
        program.replace(last, f"    finish_reduction()\n{program.text_of(last)}")
    return program.render()


def _as_generator(text: str, name: str) -> str | None:
    """The function, pausing between the start of its first collective and the wait for it."""
    text, count = _COLLECTIVE.subn(r"    work = \1, async_op=True)\n    yield\n    work.wait()", text, count=1)
    text = re.sub(r"^    return (?=\S)", "    yield ", text.replace("        return {}", "        return"), flags=re.M)
    return text.replace(f"def {name}(", f"def {_GENERATORS[name]}(", 1) if count else None
