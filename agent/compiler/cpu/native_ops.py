"""Find the statements that C++ can stand for: calls of the file's kernels, and ops whose routine passes its probe."""

import ast
from collections.abc import Iterator
from string import Template
from typing import NamedTuple

from agent.compiler.cpu.backend import Cpu
from agent.compiler.cpu.masked_probe import MaskedProbe
from agent.compiler.cpu.numerics import C_TYPES
from agent.compiler.cpu.rounded_probe import RoundedProbe
from agent.compiler.cpu.routines import candidates
from agent.compiler.cpu.routines.products import unless_dense
from agent.compiler.cpu.stopwatch import seconds
from agent.compiler.findings import first_difference
from agent.compiler.kernels import Kernels, function_signature
from agent.compiler.probing import Probe
from agent.compiler.program import Function, Program, Statement

# Staying in C++ saves more than this, since a call of ATen ends a bundle.
_ALLOWANCE_S = 10e-6
_CLEARLY_SLOWER = 1.05
_LARGE_PRODUCT = 1 << 17  # results


class _Form(NamedTuple):
    """An op apart from the names of its tensors. Ops of one form share a probe."""

    op: str
    bodies: tuple[str, ...]
    reserve: str | None
    """For when the bodies have ATen's bits, and are slower on the probe's numbers."""
    dtype: str
    inputs: int
    results: int
    signature: str
    sizes: tuple[str, ...]


def native_code(program: Program, kernels: Kernels) -> dict[Statement, str]:
    """Each such statement's C++, in which `$name` is a tensor's address."""
    found: dict[Statement, str] = {}
    users: dict[_Form, dict[Statement, list[str]]] = {}
    probes: dict[_Form, Probe] = {}
    header = kernels.header()
    for function in program.functions:
        layouts = function.layouts
        found |= _kernel_calls(function, kernels, "#define TIMED(" in header)
        for statement in function.statements:
            op = function.op(statement)
            bodies = candidates(op, statement.results, layouts, header) if op and op.is_pure else []
            if not (op and bodies):
                continue
            inputs, results = [name for name in dict.fromkeys(statement.reads) if name in layouts], statement.writes
            dtype = layouts[results[0]].dtype
            if dtype == "bfloat16" and not RoundedProbe.can_tell([layouts[name] for name in results]):
                continue
            reserve = None
            if _is_large_product(function, statement):  # staying in C++ is worth nothing here, so the BLAS is not tried
                bodies, reserve = bodies[:1], unless_dense(bodies[0], header)
            blanks = {name: f"$x{n}" for n, name in enumerate([*inputs, *results])}
            signature = function_signature(function, inputs, results)
            bodies = [Template(body).substitute(blanks) for body in bodies]
            reserve, sizes = reserve and Template(reserve).substitute(blanks), tuple(function.sizes.names)
            form = _Form(op.name, tuple(bodies), reserve, dtype, len(inputs), len(results), signature, sizes)
            users.setdefault(form, {})[statement] = list(blanks)
            if form not in probes:
                probes[form] = _probe(program, function, statement, inputs)
    for form, body in _choose(probes, kernels, program.notes):
        for statement, names in users[form].items():
            found[statement] = Template(body).substitute({f"x{n}": f"${name}" for n, name in enumerate(names)})
    return found


def _is_large_product(function: Function, statement: Statement) -> bool:
    op, result = function.op(statement), function.layouts[statement.writes[0]]
    return bool(op and op.name in ("mm", "addmm") and result.dtype == "float32" and result.extent > _LARGE_PRODUCT)


def _probe(program: Program, function: Function, statement: Statement, inputs: list[str]) -> Probe:
    op, results = function.op(statement), statement.writes
    mask = ((op and op.by_name()) or {}).get("attn_mask")
    kind = RoundedProbe if function.layouts[results[0]].dtype == "bfloat16" else MaskedProbe if mask else Probe
    # The typical size and the smallest do for a product, since the kit makes a trial of its own at every size.
    points = function.sizes.probed[: 2 if _is_large_product(function, statement) else None]
    probe = kind.of([statement], inputs, results, function.layouts, program.namespace, Cpu.device, points)
    if mask and isinstance(probe, MaskedProbe):
        # ATen turns a mask of booleans into one with -inf. Any other is a bias, which hides nothing.
        probe.mask_place, probe.starts_hidden = inputs.index(mask.name), 'float("-inf")' in program.source
    return probe


def _binds_all_results(statement: Statement) -> bool:
    return bool(statement.results) and all(statement.results)


def _kernel_calls(function: Function, kernels: Kernels, can_time: bool) -> Iterator[tuple[Statement, str]]:
    for statement in filter(_binds_all_results, function.statements):
        match statement.node:
            case ast.Assign(_, ast.Call(ast.Name(kernel), arguments, [])) if kernel in kernels.bound:
                names = [*map(ast.unparse, arguments), *statement.writes]
                if all(name in function.layouts or name in function.sizes.names for name in names):
                    passed = (f"${name}" if name in function.layouts else name for name in names)
                    symbol = kernels.bound[kernel]
                    # A timed call hides what the kit times inside it.
                    callee = f"TIMED({symbol})" if can_time and symbol.startswith("fused_") else symbol
                    yield statement, f"{callee}({', '.join(passed)});"


def _choose(probes: dict[_Form, Probe], kernels: Kernels, notes: list[str]) -> Iterator[tuple[_Form, str]]:
    """The best body of each form that has one with ATen's bits, and not slower than ATen. `notes` get the others."""
    symbols, sources = {}, list[str]()
    for form in probes:
        pointers = [f"{C_TYPES[form.dtype]}* x{n}" for n in range(form.inputs + form.results)]
        takes = [*(f"const {each}" for each in pointers[: form.inputs]), *(f"long {name}" for name in form.sizes)]
        parameters = ", ".join([*takes, *pointers[form.inputs :]])
        for body in form.bodies:
            symbols[form, body] = f"trial_{len(sources)}"
            sources.append(f'extern "C" void {symbols[form, body]}({parameters}) {{ {body.replace("$", "")} }}')
    library = kernels.trial(sources) if sources else None
    for form, probe in probes.items():
        assert library
        bodies = {library.kernel(symbols[form, body], form.signature): body for body in form.bodies}
        if hasattr(library, "set_patience"):  # an older kit, which would leave the first products to the BLAS
            library.set_patience(0)
        name = f"{form.op} of {form.signature.partition('->')[0].strip()}"
        if not (matching := probe.matching(list(bodies))):
            notes.append(f"Left {name} to ATen: {first_difference(probe, next(iter(bodies)))}")
            continue
        aten_s, *times = seconds([probe.aten, *matching], next(probe.draws()))
        fastest_s = min(*times, aten_s + _ALLOWANCE_S)
        good = (kernel for kernel, s in zip(matching, times, strict=True) if s <= _CLEARLY_SLOWER * fastest_s)
        if kernel := next(good, None):
            yield form, bodies[kernel]
        elif form.reserve:
            yield form, form.reserve
        else:
            notes.append(f"Left {name} to ATen, which takes {aten_s * 1e6:,.0f} us against {min(times) * 1e6:,.0f}")
