"""AdamW on a preset's parameters: the fused update beside torch's own, in turns.

The fused update stands for the implementation that torch takes by default on the device, and must have its bits.
`fused=True` has other bits.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median
from types import ModuleType

import torch
from racing import ratio_of_times, table_head

from agent.compiler.program import Program
from agent.rewrites import fuse_update
from flatstep.files.layout import Layout
from flatstep.files.model_names import default_settings
from flatstep.files.settings import Settings
from flatstep.files.target import Target
from flatstep.files.update import ParamGroup, Update
from flatstep.training.runtime.flat_step import import_rank_file
from flatstep.workloads.digest import Digester
from flatstep.workloads.materialize import parameters_on_meta
from flatstep.workloads.models.build import build_workload
from flatten import FlatstepError
from flatten.folding.update import print_update
from flatten.jobs.drawn_update import DrawnUpdate
from flatten.kit import kit_files

HEADINGS = "Parameters | Device | Fused update, ms | Over torch's loop | Over `foreach` | Over `fused=True`"
_WARM_UP, _ROUNDS = 2, 40


def update_of(model: str, dtype: str | None, device: torch.device) -> Update:
    settings = Settings.model_validate(
        {"model": model, **default_settings(model), **({"dtype": dtype} if dtype else {})}
    )
    with parameters_on_meta():
        params = dict(build_workload(model, settings, Target("cpu"), {}).model.named_parameters())
    layouts = {name: Layout.of(param) for name, param in params.items()}
    group = ParamGroup(params=layouts, flags=["decoupled_weight_decay", "weight_decay"])
    return Update(algorithm="AdamW", foreach=device.type == "cuda", groups=[group])


def fused_file(update: Update, device: torch.device, folder: Path) -> ModuleType:
    for name, data in kit_files("m", device.type).items():
        (folder / name).write_bytes(data)
    (folder / "m_manifest.json").write_text(json.dumps({"update": update.model_dump()}))
    source, path = f"import torch\n\n\n{print_update(update)}", folder / "m_rank0.py"
    program = Program(source, {}, vars(import_rank_file(path, source.encode())), device.type)
    return import_rank_file(path, fuse_update.rewrite(program).encode())


def row(model: str, device: torch.device, dtype: str | None = None) -> str:
    update, digest = update_of(model, dtype, device), Digester(0, device)
    sides = {
        "loop": DrawnUpdate(update.model_copy(update={"foreach": False}), device),
        "foreach": DrawnUpdate(update.model_copy(update={"foreach": True}), device),
        "fused": DrawnUpdate(update, device),
        "ours": DrawnUpdate(update, device),
    }
    with tempfile.TemporaryDirectory() as folder:
        sides["ours"].load(fused_file(update, device, Path(folder)))
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(_WARM_UP + _ROUNDS):
        for name in (list(sides) * 2)[number % len(sides) :][: len(sides)]:
            sides[name].draw(number)
            if name == "fused":
                _make_fused(sides[name].optimizer)
            start = _clock(device)
            sides[name].run()
            seconds[name] += [_clock(device) - start] if number >= _WARM_UP else []
        compared = (sides[name].tensors().values() for name in ("ours", "foreach" if update.foreach else "loop"))
        if number < _WARM_UP and any(digest(a) != digest(b) for a, b in zip(*compared, strict=True)):
            raise FlatstepError("The fused update differs from torch's.")
    count = sum(layout.extent for layout in update.layouts.values())
    cells = [
        f"`{model}`, {count / 1e6:.1f}M of {update.dtypes[0]}",
        device.type,
        f"{median(seconds['ours']) * 1e3:.2f}",
    ]
    return f"| {' | '.join([*cells, *(ratio_of_times(seconds[name], seconds['ours']) for name in list(sides)[:-1])])} |"


def _make_fused(optimizer: torch.optim.Optimizer) -> None:
    optimizer.param_groups[0].update(fused=True, foreach=None)
    for param, state in optimizer.state.items():
        state["step"] = state["step"].to(param.device)


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["llama3_tiny", "llama3_small"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", help="default: the preset's")
    parser.add_argument("--threads", type=int, default=1)
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    print(table_head(HEADINGS))
    for model in flags.models:
        print(row(model, torch.empty(0, device=flags.device).device, flags.dtype), flush=True)


if __name__ == "__main__":
    main()
