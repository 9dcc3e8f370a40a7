"""The command line of the loop. The loop itself is `agent.optimizer`."""

from agent.commands.loop import loop_command
from flatten.control.command_line import run

if __name__ == "__main__":
    run(loop_command, "python -m agent.loop")
