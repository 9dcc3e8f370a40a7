from bench.command import bench_command
from flatten.control.command_line import run

run(bench_command, "python -m bench")
