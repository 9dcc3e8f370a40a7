"""`python -m flatten`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from flatstep.files.machines import Machines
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
    target = target or only_target(root)

    def one(chosen: dict[str, Any]) -> dict[str, Any]:
        stored = StoredWorkload.select(target, root=root, **chosen)
        with Output(as_json) as output:
            found = _dry_run(stored, output) if dry_run else _flatten(stored, output, restart)
        return {"target": str(stored.target), "name": stored.name, **found}

    flags.in_turn(target, root, workload, Output(as_json), one)


def _dry_run(stored: StoredWorkload, output: Output) -> dict[str, Any]:
    from flatten.control.dry_run import dry_run

    output.say(str(report := dry_run(stored, output.say)))
    return report.fields()


def _flatten(stored: StoredWorkload, output: Output, restart: bool) -> dict[str, Any]:
    from flatstep.files.rank_files import rank_file_name
    from flatten.control.baseline import flatten
    from flatten.control.session import Session

    with Session(stored, output.say, status=output.status) as session:
        commit = flatten(session, restart=restart)
    files = [str(stored.flattened / rank_file_name(stored.name, rank)) for rank in range(stored.target.world_size)]
    output.say(f"The baseline is {files[0]}, in commit {commit[:8]}")
    return {"files": files, "commit": commit}


def worker_command(
    rdzv_endpoint: Annotated[str, typer.Option(help=Machines.model_fields["rdzv_endpoint"].description)],
    root: Annotated[Path, typer.Option(help="Where a relative path to a model's weights starts.")] = Path(),
) -> None:
    """Lend this machine to a command that was started with --nnodes. Both need the same FLATSTEP_SECRET."""
    from flatten.workers.lender import Lender

    Lender(Machines().updated(rdzv_endpoint=rdzv_endpoint), root.resolve(), Output(as_json=False).say).serve()
