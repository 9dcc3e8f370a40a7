"""Make clipping's product and the optimizer's update one pass over memory, and unscaling and the norms another."""

import ast
import json
import struct
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from agent.compiler import NotApplicable
from agent.compiler.cpu.backend import Cpu
from agent.compiler.cuda.backend import Cuda
from agent.compiler.kernels import Kernels
from agent.compiler.program import Program
from agent.compiler.updates import entries, formulas, loops
from flatten.config.stresses import UPDATE_STRESSES
from flatten.eager.digest import Digester
from flatten.folding.update import print_entries
from flatten.ir.layout import Layout
from flatten.jobs.drawn_update import DrawnUpdate
from flatten.store.rank_files import manifest_beside
from flatten.store.update import Group, Update

# Of the probe's tensors. They end in each way that a vector can, and one has several chunks.
_SIZES = (1, 2, 3, 4, 13, 14, 15, 64, 2 * loops.CHUNK + 37)


class _Entry(NamedTuple):
    """A function of the file as it will be, and the kernel that it calls."""

    name: str
    source: str
    body: str
    kernel: str
    signature: str
    launch: dict[str, int]


def rewrite(program: Program) -> str:
    update, device_type = _flattened_update(program), program.device_type
    if reason := formulas.why_not(update, device_type):
        raise NotApplicable(reason)
    kernels, small = Kernels(program, device_type), _shrunk(update)
    names = kernels.new_name("update_all"), kernels.new_name("measure_all")
    trials = _entries(small, device_type, names)
    library = kernels.trial(entry.source for entry in trials)
    while not _has_torchs_bits(program, library, small, trials):
        if trials.pop().name == "update":
            raise NotApplicable("its kernel does not give the bits of torch's own update here")
        program.notes.append(
            "Dropped the kernel for the gradients' norms: with it, the results had other bits than torch's"
        )

    chosen = _entries(update, device_type, names)[: len(trials)]
    for entry in chosen:
        program.replace(program.definitions[entry.name], _definition(program, entry))
    if "struct" not in program.namespace:
        first = next(node for node in program.tree.body if isinstance(node, ast.Import | ast.ImportFrom))
        program.insert_after(first, "import struct")
    bindings = {x.kernel: (x.kernel, x.signature, *(f"{k}={v}" for k, v in x.launch.items())) for x in chosen}
    kernels.add([entry.source for entry in chosen], bindings)
    return program.render()


def _flattened_update(program: Program) -> Update:
    manifest = manifest_beside(Path(program.namespace["__file__"]))
    facts = json.loads(manifest.read_bytes()).get("update") if "update" in program.definitions else None
    if not facts:
        raise NotApplicable("no optimizer was attached")
    update = Update.model_validate(facts)
    if not all(text in program.source for text in print_entries(update)):
        raise NotApplicable("the optimizer's code is no longer as it was flattened")
    return update


def _entries(update: Update, device_type: str, kernels: tuple[str, str]) -> list[_Entry]:
    source = f"{formulas.formulas(update, device_type)}\n\n{loops.update_kernel(update, device_type, kernels[0])}"
    body = entries.update_body(update, device_type, kernels[0])
    found = [_Entry("update", source, body, kernels[0], *entries.update_binding(update, device_type))]
    if update.clips and device_type == "cpu" and update.dtypes == ["float32"]:
        source, body = loops.MEASURE_ON_A_CPU.format(name=kernels[1]), entries.measure_body(kernels[1])
        found.append(_Entry("measure", source, body, kernels[1], entries.measure_signature(update), {}))
    return found


def _definition(program: Program, entry: _Entry) -> str:
    """With the first line and the docstring that it has."""
    node = program.definitions[entry.name]
    kept = (node.body[0].end_lineno or 0) - node.lineno + 1 if ast.get_docstring(node) else 1
    return "\n".join([*program.text_of(node).split("\n")[:kept], entry.body])


def _shrunk(update: Update) -> Update:
    """The same options on few and small tensors. The gate then checks the real ones."""
    by_flags = {tuple(group.flags): group for group in update.groups}
    layouts = [Layout(dtype, (size,), (1,)) for dtype in update.dtypes for size in _SIZES]
    groups = [
        Group(params={f"{number}.{n}": layout for n, layout in enumerate(layouts)}, flags=list(flags))
        for number, flags in enumerate(by_flags)
    ]
    return update.model_copy(update={"groups": groups})


def _has_torchs_bits(program: Program, library: Any, update: Update, chosen: list[_Entry]) -> bool:
    file = ModuleType("trial")
    vars(file).update(torch=torch, struct=struct, measure=program.namespace.get("measure"))
    for entry in chosen:
        vars(file)[entry.kernel] = library.kernel(entry.kernel, entry.signature, **entry.launch)
        exec(_definition(program, entry), vars(file))
    device = Cpu.device if program.device_type == "cpu" else torch.empty(0, device=Cuda.device).device
    eager, fused, digest = DrawnUpdate(update, device), DrawnUpdate(update, device), Digester(0, device)
    fused.load(file)

    def outcome(side: DrawnUpdate, seed: int, stress: str) -> list[str]:
        side.draw(seed, stress)
        side.run()
        return list(map(digest, side.results().values()))

    draws = enumerate(["ordinary"] * 4 + list(UPDATE_STRESSES))
    return all(outcome(eager, *draw) == outcome(fused, *draw) for draw in draws)
