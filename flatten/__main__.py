from flatten.command import flatten_command
from flatten.command_line import run

run(flatten_command, "python -m flatten")
