from bench.command import bench_command
from flatten.command_line import run

run(bench_command, "python -m bench")
