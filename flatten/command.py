"""`python -m flatten`."""

from pathlib import Path
from typing import Any

import typer

from flatten import command_line as flags
from flatten.stored import StoredWorkload


@flags.grouped(workload=flags.WORKLOAD)
def flatten_command(
    target: flags.TargetFlag,
    workload: dict[str, Any],
    root: flags.RootFlag = Path(),
    restart: bool = typer.Option(False, "--restart", help="Move the optimized files to superseded/ and begin anew."),
    dry_run: bool = typer.Option(False, "--dry-run", help="Trace with no weights, and report size and memory."),
    as_json: flags.JsonFlag = False,
) -> None:
    """Trace a workload into one file per rank, check it against eager, and commit it."""
    from flatten.baseline import flatten
    from flatten.rank_files import rank_file_name
    from flatten.session import Session

    output = flags.Output(as_json)
    stored = StoredWorkload.select(target, root=root, **workload)
    if dry_run:
        from flatten import dry_run as dry

        report = dry.dry_run(stored, output.say)
        output.say(str(report))
        output.result({"target": str(stored.target), "name": stored.name, **report.fields()})
        return
    with Session(stored, output.say) as session:
        commit = flatten(session, restart=restart)
    files = [str(stored.flattened / rank_file_name(stored.name, rank)) for rank in range(stored.target.world_size)]
    output.say(f"The baseline is {files[0]}, in commit {commit[:8]}")
    output.result({"target": str(stored.target), "name": stored.name, "files": files, "commit": commit})
