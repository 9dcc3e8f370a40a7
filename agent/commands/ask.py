"""`flatstep ask`."""

import shlex
from typing import Any

from agent.commands.loop import LIMITS, LLM
from agent.commands.replay import RootFlag, RunArgument, open_run
from flatten.control import command_line as flags


@flags.grouped(asking=LLM, limits=LIMITS, sandboxing=flags.SANDBOX)
def ask_command(
    run: RunArgument,
    asking: dict[str, Any],
    limits: dict[str, Any],
    sandboxing: dict[str, Any],
    root: RootFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Ask for a run's next replies and compile them, with no GPU. The good ones wait for loop --resume."""
    from agent.asking import ask
    from agent.commands.display import Display

    folder = open_run(run, root).folder
    with Display(as_json) as display:
        log = ask(folder, asking | limits | sandboxing, display.say, display.status, display.on_event)
        display.totals(log)
        if log.waiting:
            display.say(f"On the run's own machine: flatstep loop --resume {shlex.quote(str(run))} --llm none")
    display.result(log.summary())
