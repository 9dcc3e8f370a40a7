"""The `flatstep` command."""

from agent.commands.ask import ask_command
from agent.commands.bench import bench_command, try_command
from agent.commands.loop import loop_command
from agent.commands.replay import replay_command
from agent.commands.report.command import report_command, status_command
from agent.commands.skill import skill_command
from bench.compare.command import compare_command
from bench.recipes.command import recipes_command
from bench.sweep.command import sweep_command
from flatten.control.command import flatten_command, worker_command
from flatten.control.command_line import run

_ABOUT = """Make a PyTorch training step faster without changing one bit of its result.

Add `model = flatstep.attach(model, optimizer)` to your script. Then:

\b
  python train.py   trains as before, and records a workload
  flatstep loop     makes the step faster
  python train.py   trains faster, to the same weights

--version prints the version.
"""


def main() -> None:
    commands = {
        "loop": loop_command,
        "ask": ask_command,
        "flatten": flatten_command,
        "bench": bench_command,
        "try": try_command,
        "skill": skill_command,
        "replay": replay_command,
        "compare": compare_command,
        "sweep": sweep_command,
        "recipes": recipes_command,
        "status": status_command,
        "report": report_command,
        "worker": worker_command,
    }
    run(commands, "flatstep", _ABOUT)
