"""`flatstep recipes`."""

from pathlib import Path
from typing import Annotated

from bench.compare.command import StepsFlag, WarmupFlag
from flatstep.errors import FlatstepError
from flatstep.files.presets import LAYERS
from flatstep.files.stored import StoredWorkload
from flatstep.files.target import Target
from flatten.control import command_line as flags
from flatten.control.output import Output

_SHAPES = {
    "cpu": ["64x64x64x2", "256x128x256x4", "512x256x256x8"],
    "cuda": ["16384x2048x1408x8", "16384x5120x8192x4", "16384x7168x2048x8"],
}


def recipes_command(
    target: flags.TargetFlag,
    model: Annotated[str, flags.workload_flag("grouped_mm, or moe_layer. Default: the first on one rank.")] = "",
    shape: Annotated[
        list[str] | None,
        flags.workload_flag("MxKxNxG: rows, input width, output or FFN width, groups. May be repeated."),
    ] = None,
    threads: flags.ThreadsFlag = None,
    warmup: WarmupFlag = 3,
    steps: StepsFlag = 10,
    root: flags.RootFlag = Path(),
    as_json: flags.JsonFlag = False,
) -> None:
    """Time a grouped matmul or an MoE layer, forward and backward, in bf16 and in fp8_rowwise."""
    from bench.recipes import timing
    from flatten.control.launcher import new_pool

    output, parsed = Output(as_json), Target.parse(target)
    model = model.strip().lower() or ("grouped_mm" if parsed.world_size == 1 else "moe_layer")
    if model not in LAYERS:
        raise FlatstepError(f"Recipes are compared on {' and '.join(LAYERS)}, and not on {model}.")
    workloads = [
        StoredWorkload.select(target, root=root, model=model, shape=each, threads=threads)
        for each in shape or _SHAPES[parsed.device_type]
    ]
    with output, new_pool(workloads[0], timing.PRELOADS, output.say) as pool:
        rows = [timing.measure(each, pool, output.say, warmup, steps) for each in workloads]
    output.say(f"\n{model} on {parsed}, forward and backward\n{timing.describe(rows)}")
    output.result(
        {"target": str(parsed), "model": model, "recipe": timing.RECIPE, "shapes": [row.model_dump() for row in rows]}
    )
