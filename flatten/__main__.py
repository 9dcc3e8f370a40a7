from flatten.control.command import flatten_command
from flatten.control.command_line import run

run(flatten_command, "python -m flatten")
