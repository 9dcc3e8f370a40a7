"""Leave the rows that the loss does not depend on out of the forward pass's products.

Those rows of each product's input are multiplied by 0, and the kit's matmul passes over rows of zeros. The file does
that only under `forward(weights, batch, may_skip=True)`; `flatstep.training.runtime.skipping` has the contract.
"""

import ast
import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from agent.compiler import NotApplicable
from agent.compiler.program import Function, Program, Statement
from agent.compiler.rows.graph import Node
from agent.compiler.rows.listing import Listing, SetNames
from agent.compiler.rows.plan import Mask, Place, Plan
from flatstep.files.manifest import Manifest
from flatstep.files.rank_files import kit_beside, manifest_beside
from flatten.kit.rows import blas_drops_minus_zero

_ROWS = "rows"
_START = "outputs, saved = ({}, {})"


def rewrite(program: Program) -> str:
    kit = _require_fit(program)
    plans = [Plan(program, is_second) for is_second in (False, True)[: 1 + ("model_branches" in program.namespace)]]
    if not any(plan.masks for plan in plans):
        raise NotApplicable("the loss reads every row, as far as it can tell")
    names, sets = SetNames(), [dict[str, list[Mask]]() for _ in plans]
    for place in dict.fromkeys(place for plan in plans for place in plan.masks):
        masks = {plan: plan.masks.get(place) for plan in plans if place[0] in plan.functions}
        if len({mask and mask.axes for mask in masks.values()}) == 1:
            name = names.of([mask for mask in masks.values() if mask])
            _zero_rows(program, place, next(filter(None, masks.values())), name)
            for plan, found in zip(plans, sets, strict=True):
                found.setdefault(name, []).extend(filter(None, [masks.get(plan)]))
    for node in {node.statement: node for plan in plans for node in plan.partial_outputs}.values():
        node.statement.set_code(f"{node.statement.left_side} = {_ROWS}.if_whole({node.statement.expression})")
    inputs = [value for plan in plans for value in plan.inputs]
    for value in {value.node.statement: value for value in inputs if value.later_writes}.values():
        statements, check = value.node.function.statements, Statement(f"{_ROWS}.require_small({value.name})")
        statements.insert(statements.index(value.node.statement) + 1, check)
    _check("require_small", ((x.node.function, x.name) for x in inputs if not x.later_writes))
    _check("require_small_gradients", (place for plan in plans if plan.masks for place in plan.gradients))
    if checks_zeros := not blas_drops_minus_zero():
        outputs, products = zip(*(plan.signed_zeros() for plan in plans if plan.masks), strict=True)
        _check("require_no_zeros", ((x.node.function, x.name) for x in chain(*outputs)))
        _check("require_no_underflow", ((x.function, _with_factors(x)) for x in chain(*products)))
    finders = [_finder(program, plan, found, names, checks_zeros) for plan, found in zip(plans, sets, strict=True)]
    _connect(program, finders, kit)
    return program.render()


def _require_fit(program: Program) -> str:
    """Returns the name of the file's kit."""
    file = Path(program.namespace["__file__"])
    if not (program.has_halves and Manifest.read(manifest_beside(file)).allows_skipping):
        raise NotApplicable("it is for an attached model that has a tape, writes to no buffer and needs no autocast")
    if "class Rows" not in (kit := file.with_name(kit_beside(file.name))).read_text("utf-8"):
        raise NotApplicable("its kit is an older one; flatten the workload again, with --restart")
    lines = [ast.unparse(each) for each in getattr(program.definitions.get("forward"), "body", ())]
    if _START not in lines or program.names.new(_ROWS) != _ROWS:
        raise NotApplicable("it leaves rows out already, or its `forward` has been rewritten")
    return kit.name


def _zero_rows(program: Program, place: Place, mask: Mask, set_name: str) -> None:
    (function, name), sizes = place, {axis.dim: axis.size for axis in mask.axes}
    layout, statements = function.layouts[name], function.statements
    shape = [sizes.get(dim, 1) for dim in range(len(layout.shape))]
    steps = {dim: math.prod(list(sizes.values())[at + 1 :]) for at, dim in enumerate(sizes)}
    strides = "" if list(sizes) == sorted(sizes) else f", {[steps.get(dim, 0) for dim in range(len(shape))]}"
    lookup = f'{_ROWS}.of("{set_name}", {shape}{strides})'
    factors = next((each.target for each in statements if each.code.endswith(f" = {lookup}")), None)
    if not factors:
        factors = program.names.new(set_name)
        start = next(at for at, each in enumerate(statements) if each.code)
        statements.insert(start, Statement(f"{factors} = {lookup}", f"f32{shape}"))
    made = max(at for at, each in enumerate(statements) if {name, factors}.intersection(each.writes))
    zeroed = program.names.new(f"{name}_{set_name}")
    for statement in statements[made + 1 :]:
        if not (statement.returns or "outputs" in statement.reads):
            statement.rename({name: zeroed})
    statements.insert(made + 1, Statement(f"{zeroed} = aten.mul.Tensor({name}, {factors})", str(layout)))
    function.released.add(zeroed)


def _check(method: str, places: Iterable[Place]) -> None:
    """At the end of each function, where it cuts no kernel in two and the tensors are still in the CPU's caches."""
    checked: dict[Function, dict[str, None]] = defaultdict(dict)
    for function, name in places:
        checked[function][name] = None
    for function, names in checked.items():
        end = len(function.statements) - function.statements[-1].returns
        function.statements.insert(end, Statement(f"{_ROWS}.{method}({', '.join(names)})"))


def _with_factors(product: Node) -> str:
    assert product.op
    return f"({', '.join([product.results[0].name, *(each.name for each in product.op.args)])})"


def _finder(
    program: Program, plan: Plan, sets: dict[str, list[Mask]], names: SetNames, checks_zeros: bool
) -> tuple[str, str]:
    """The call of the function that finds one variant's rows, and its definition."""
    if not any(sets.values()):
        return "Rows()", ""
    call = f"{program.names.new('live_rows')}({', '.join(['weights', 'batch', *program.sizes.names])})"
    about = '    """The rows that the loss depends on. Each product gets zeros for the others."""'
    body = Listing(plan, names, [*program.namespace, *program.sizes.names]).body(sets, checks_zeros)
    return f"{call} if may_skip else Rows()", "\n".join([f"def {call}:", about, *body])


def _connect(program: Program, finders: list[tuple[str, str]], kit: str) -> None:
    """Have the halves make the `Rows` of their variant, and hand them to each function that now needs them."""
    takers = {each.node.name for each in program.functions if any(_ROWS in x.reads for x in each.statements)}
    for name in takers:
        program.add_parameter(program.definitions[name], _ROWS)
    forward, backward = program.definitions["forward"], program.definitions["backward"]
    for node in (node for half in (forward, backward) for node in ast.walk(half)):
        match node:
            case ast.Assign(_, ast.Call(ast.Name(name))) | ast.Expr(ast.Call(ast.Name(name))) if name in takers:
                program.add_argument(node, _ROWS)
    start = [ast.unparse(each) for each in forward.body].index(_START)
    variants = [forward.body[start + len(finders)], *getattr(forward.body[start + 1], "body", [])[: len(finders) - 1]]
    for first, (call, _) in zip(variants, finders, strict=True):
        program.insert_line(first, f'saved["{_ROWS}"] = {_ROWS} = {call}')
    program.insert_line(backward.body[0], f'{_ROWS} = dict.pop(saved, "{_ROWS}")')
    program.add_parameter(forward, "may_skip=False")
    loading = f'Rows = runpy.run_path(str(Path(__file__).with_name("{kit}")))["Rows"]'
    loading = loading if "runpy" in program.namespace else f"import runpy\n\n{loading}"
    program.insert_before(forward, "\n\n\n".join([loading, *filter(None, (text for _, text in finders))]))
