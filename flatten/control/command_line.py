"""What all commands share: the workload's flags, the two output streams, and the exit statuses."""

import functools
import inspect
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from flatstep.errors import FlatstepError
from flatstep.files.machines import Machines
from flatstep.files.settings import Settings
from flatstep.files.stored import each_workload
from flatten.control.model_flags import flag, flags_of
from flatten.control.output import Output


def workload_flag(text: str, *names: str) -> Any:
    return flag(text, "Workload", *names)


TARGET_HELP = "Hardware and parallelism, such as cpu, cpu_tp2_fsdp4 or h100-sm90_tp2_fsdp4."
ROOT_HELP = "The folder that holds targets/ and runs/. Default: this one."

TargetFlag = Annotated[str, workload_flag(TARGET_HELP)]
OptionalTargetFlag = Annotated[str | None, workload_flag(f"{TARGET_HELP} Default: the only one that there is.")]
ThreadsFlag = Annotated[int | None, workload_flag(str(Settings.model_fields["threads"].description))]
RootFlag = Annotated[Path, workload_flag(ROOT_HELP)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]


WORKLOAD = {
    "name": Annotated[str | None, workload_flag("The workload's name. Default: taken from the model.")],
    **flags_of(Settings, "Workload", "model seq_len batch_size sizes dtype ac threads recipe shape"),
    **flags_of(Machines, "Machines", "nnodes rdzv_endpoint"),
}
SANDBOX = flags_of(Machines, "Sandbox", "sandbox sandbox_read")

Command = Callable[..., None]


def grouped(**groups: dict[str, Any]) -> Callable[[Command], Command]:
    """Each parameter that is named here stands for a table of flags, and gets a dict of those that were given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def flat(**given: Any) -> None:
            tables = {name: {flag: given.pop(flag) for flag in table} for name, table in groups.items()}
            command(
                **given, **{name: {k: v for k, v in each.items() if v is not None} for name, each in tables.items()}
            )

        parameters = []
        for each in inspect.signature(command).parameters.values():
            each = each.replace(kind=each.KEYWORD_ONLY)
            table = groups.get(each.name, {})
            parameters += [each.replace(name=k, annotation=v, default=None) for k, v in table.items()] or [each]
        flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        flat.__annotations__ = {each.name: each.annotation for each in parameters}
        return flat

    return decorate


def in_turn(
    target: str,
    root: Path,
    workload: dict[str, Any],
    output: Output,
    command: Callable[[dict[str, Any]], dict[str, Any]],
) -> None:
    """Run `command` on each workload that the flags mean, and print its result. A failure stops only that one."""
    if len(choices := each_workload(target, root, workload)) == 1:
        return output.result(command(workload))
    results, failures = [], []
    for choice in choices:
        try:
            results.append(command(choice))
        except FlatstepError as error:
            failures.append(f"{choice['name']}: {error}")
            output.say(f"{choice['name']} has failed, and the cause follows at the end.")
    if failures:
        raise FlatstepError("\n".join(failures))
    output.result({"workloads": results})


def run(commands: Callable[..., None] | dict[str, Any], program: str, about: str = "") -> NoReturn:
    """Run one command, or one of several by name, and exit."""
    app = typer.Typer(help=about or None, add_completion=False, pretty_exceptions_enable=False)
    for name, command in commands.items() if isinstance(commands, dict) else [(program, commands)]:
        app.command(name)(command)
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind as for Ctrl-C, which exits with 130
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name=program)
    except (FlatstepError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        Output("--json" in sys.argv).result({"error": str(error)})
        sys.exit(2)
    except SystemExit as ending:
        if ending.code == 2:  # the parser has said what is wrong
            Output("--json" in sys.argv).result({"error": "Bad command line; stderr says why."})
        raise
    sys.exit(0)
