"""Make the optimizer's update one pass over memory."""

import ast
import json
import struct
from pathlib import Path
from types import ModuleType

import torch

from agent.compiler import NotApplicable
from agent.compiler.cpu.backend import Cpu
from agent.compiler.cuda.backend import Cuda
from agent.compiler.kernels import Kernels
from agent.compiler.program import Program
from agent.compiler.updates import entries, formulas, loops
from flatstep.files.layout import Layout
from flatstep.files.rank_files import manifest_beside
from flatstep.files.update import ParamGroup, Update
from flatstep.workloads.digest import Digester
from flatten.folding.update import print_group_update
from flatten.ir.stresses import UPDATE_STRESSES
from flatten.jobs.drawn_update import DrawnUpdate

# Of the probe's tensors. They end in each way that a vector can, and one has several chunks.
_SIZES = (1, 2, 3, 4, 13, 14, 15, 64, 2 * loops.CHUNK + 37)


def rewrite(program: Program) -> str:
    update, device_type = _flattened_update(program), program.device_type
    if reason := formulas.why_not(update, device_type):
        raise NotApplicable(reason)
    kernels = Kernels(program, device_type)
    name = kernels.new_name("update_all")
    if not _has_torchs_bits(_shrunk(update), device_type, kernels, name):
        raise NotApplicable("its kernel does not give the bits of torch's own update here")

    program.replace(
        program.definitions["update"], f"{_head(program)}\n{entries.update_body(update, device_type, name)}"
    )
    if "struct" not in program.namespace:
        first = next(node for node in program.tree.body if isinstance(node, ast.Import | ast.ImportFrom))
        program.insert_after(first, "import struct")
    signature, launch = entries.update_binding(update, device_type)
    binding = (name, signature, *(f"{key}={value}" for key, value in launch.items()))
    kernels.add([_source(update, device_type, name)], {name: binding})
    return program.render()


def _flattened_update(program: Program) -> Update:
    manifest = manifest_beside(Path(program.namespace["__file__"]))
    facts = json.loads(manifest.read_bytes()).get("update") if "update" in program.definitions else None
    if not facts:
        raise NotApplicable("no optimizer was attached")
    update = Update.model_validate(facts)
    if print_group_update(update) not in program.source:
        raise NotApplicable("the optimizer's code is no longer as it was flattened")
    return update


def _source(update: Update, device_type: str, kernel: str) -> str:
    return f"{formulas.formulas(update, device_type)}\n\n{loops.update_kernel(update, device_type, kernel)}"


def _head(program: Program) -> str:
    """The first line of the file's `update`, and its docstring."""
    node = program.definitions["update"]
    kept = (node.body[0].end_lineno or 0) - node.lineno + 1 if ast.get_docstring(node) else 1
    return "\n".join(program.text_of(node).split("\n")[:kept])


def _shrunk(update: Update) -> Update:
    """The same options on few and small tensors. The gate then checks the real ones."""
    by_flags = {tuple(group.flags): group for group in update.groups}
    layouts = [Layout(dtype, (size,), (1,)) for dtype in update.dtypes for size in _SIZES]
    groups = [
        ParamGroup(params={f"{number}.{n}": layout for n, layout in enumerate(layouts)}, flags=list(flags))
        for number, flags in enumerate(by_flags)
    ]
    return update.model_copy(update={"groups": groups})


def _has_torchs_bits(update: Update, device_type: str, kernels: Kernels, name: str) -> bool:
    signature, launch = entries.update_binding(update, device_type)
    file = ModuleType("trial")
    vars(file).update(torch=torch, struct=struct)
    vars(file)[name] = kernels.trial([_source(update, device_type, name)]).kernel(name, signature, **launch)
    exec(f"def update(groups):\n{entries.update_body(update, device_type, name)}", vars(file))
    device = Cpu.device if device_type == "cpu" else torch.empty(0, device=Cuda.device).device
    eager, fused, digest = DrawnUpdate(update, device), DrawnUpdate(update, device), Digester(0, device)
    fused.load(file)

    def outcome(side: DrawnUpdate, seed: int, stress: str) -> list[str]:
        side.draw(seed, stress)
        side.run()
        return list(map(digest, side.tensors().values()))

    draws = enumerate(["ordinary"] * 4 + list(UPDATE_STRESSES))
    return all(outcome(eager, *draw) == outcome(fused, *draw) for draw in draws)
