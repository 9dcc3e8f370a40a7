"""The two commands."""

from pathlib import Path
from typing import Annotated

import typer

from agent.commands.replay import RootFlag, RunArgument, open_run
from flatstep.files.writing import writing
from flatten.control import command_line as flags
from flatten.control.output import Output


def report_command(
    run: RunArgument,
    out: Annotated[Path | None, typer.Option(help="The page's file. Default: report.html in the run's folder.")] = None,
    root: RootFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Write a run as one HTML page that needs nothing else, and print its path. The run may still be going."""
    from agent.commands.report.page import page

    log, output = open_run(run, root), Output(as_json)
    file = (out or log.folder / "report.html").absolute()
    data = page(log).encode(errors="replace")
    with writing(file):
        file.write_bytes(data)
    output.say(str(file))
    output.result({"report": str(file)})


def status_command(root: flags.RootFlag = Path(), as_json: flags.JsonFlag = False) -> None:
    """List the workloads under targets/, with their speed-up and their MFU."""
    from agent.commands.report import status

    output, rows = Output(as_json), status.standings(root.expanduser().resolve())
    output.say(
        status.describe(rows)
        if rows
        else f"There is no workload in {root / 'targets'}. Try: flatstep loop --target cpu"
    )
    output.result({"targets": [row.model_dump() for row in rows]})
