"""`python -m flatten`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from flatstep.files.stored import StoredWorkload, only_target
from flatten.control import command_line as flags
from flatten.control.output import Output


@flags.grouped(workload=flags.WORKLOAD)
def flatten_command(
    *,
    target: flags.OptionalTargetFlag = None,
    workload: dict[str, Any],
    root: flags.RootFlag = Path(),
    restart: bool = typer.Option(False, "--restart", help="Move the optimized files to superseded/ and begin anew."),
    dry_run: bool = typer.Option(False, "--dry-run", help="Trace with no weights, and report size and memory."),
    as_json: flags.JsonFlag = False,
) -> None:
    """Trace a workload into one file per rank, check it against eager, and commit it."""
    from flatstep.files.rank_files import rank_file_name
    from flatten.control.baseline import flatten
    from flatten.control.session import Session

    output = Output(as_json)
    stored = StoredWorkload.select(target or only_target(root), root=root, **workload)
    if dry_run:
        from flatten.control import dry_run as dry

        with output:
            report = dry.dry_run(stored, output.say)
        output.say(str(report))
        output.result({"target": str(stored.target), "name": stored.name, **report.fields()})
        return
    with output, Session(stored, output.say, status=output.status) as session:
        commit = flatten(session, restart=restart)
    files = [str(stored.flattened / rank_file_name(stored.name, rank)) for rank in range(stored.target.world_size)]
    output.say(f"The baseline is {files[0]}, in commit {commit[:8]}")
    output.result({"target": str(stored.target), "name": stored.name, "files": files, "commit": commit})


def worker_command(
    rdzv_endpoint: Annotated[str, typer.Option(help=flags.ENDPOINT_HELP)],
    root: Annotated[Path, typer.Option(help="Where a relative path to a model's weights starts.")] = Path(),
) -> None:
    """Lend this machine to a command that was started with --nnodes. Both need the same FLATSTEP_SECRET."""
    from flatstep.files.machines import Machines
    from flatten.workers.lender import Lender

    Lender(Machines().updated(rdzv_endpoint=rdzv_endpoint), root.resolve(), Output(as_json=False).say).serve()
