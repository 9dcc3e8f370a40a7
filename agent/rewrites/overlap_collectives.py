"""Start each gather one turn early, and wait for each reduction one turn late. The packing stays as it is."""

import ast
import math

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
_COLLECTIVES = ("all_gather_", "reduce_scatter_", "all_reduce")


def rewrite(program: Program) -> str:
    namespace, step = program.namespace, program.definitions.get("step")
    if "UNITS" not in namespace:
        raise NotApplicable("the file has no fsdp")
    if len(namespace["UNITS"]) == 1 or _is_one_bucket(program):
        raise NotApplicable("a step has one gather and one reduction, so there is nothing to overlap")
    functions = (program.definitions[name] for name in _GENERATORS if name in program.definitions)
    collectives = {node: found for node in functions if (found := _first_collective(node))}
    is_taken = not {"in_flight", "started", *_GENERATORS.values()}.isdisjoint(namespace)
    is_taken |= any(isinstance(node, ast.keyword) and node.arg == "async_op" for node in ast.walk(program.tree))
    if not (collectives and step and isinstance(step.body[-1], ast.Return)) or is_taken:
        raise NotApplicable("its collectives are no longer as they were flattened")

    program.insert_before(next(iter(collectives)), _STATE)
    for node, collective in collectives.items():
        _make_generator(program, node, collective)
        program.insert_after(node, f"\n\n{_WRAPPERS[node.name]}")
    first, last = step.body[0], step.body[-1]
    program.replace(first, f"    in_flight.clear()\n{program.text_of(first)}")
    if any(node.name == "reduce" for node in collectives):
        program.replace(last, f"    finish_reduction()\n{program.text_of(last)}")
    return program.render()


def _is_one_bucket(program: Program) -> bool:
    """Whether the two bucketing rewrites have left one gather and one reduction."""
    units, reduce_grads = program.namespace["UNITS"], program.definitions.get("reduce_grads")
    elements = sum(math.prod(shape) for shapes in units.values() for shape in shapes.values())
    for node in ast.walk(reduce_grads) if reduce_grads else ():
        match node:
            case ast.Compare(_, [ast.GtE()], [ast.Constant(int(most_elements))]) if elements < most_elements:
                return any(len(bucket) == len(units) for bucket in program.namespace.get("GATHER_BUCKETS", {}).values())
    return False


def _first_collective(function: ast.FunctionDef) -> ast.Expr | None:
    for statement in function.body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("dist"), name))) if name.startswith(_COLLECTIVES):
                return statement
    return None


def _make_generator(program: Program, function: ast.FunctionDef, collective: ast.Expr) -> None:
    """Let it pause between the start of the collective and the wait for it, and yield its result."""
    program.rename(function, _GENERATORS[function.name])
    program.add_argument(collective, "async_op=True", before="work = ")
    program.insert_after(collective, "    yield\n    work.wait()")
    for node in ast.walk(function):
        if isinstance(node, ast.Return) and node.value:
            as_yield = program.text_of(node).replace("return", "yield", 1)
            program.replace(node, as_yield if node in function.body else f"{' ' * node.col_offset}return")
