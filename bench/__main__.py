"""`python -m bench` is `flatstep bench`. That logs into a run, so it lies in `agent`, which nothing else here knows."""

from importlib import import_module

from flatten.control.command_line import run

run(import_module("agent.commands.bench").bench_command, "python -m bench")
