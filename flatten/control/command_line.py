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
from flatten.control.output import Output


def workload_flag(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Workload", show_default=False)


TARGET_HELP = "Hardware and parallelism, such as cpu, cpu_tp2_fsdp4 or h100-sm90_tp2_fsdp4."
ENDPOINT_HELP = "HOST:PORT of the controller's machine, where torchrun meets. The next port is used too."
ROOT_HELP = "The folder that holds targets/ and runs/. Default: this one."

TargetFlag = Annotated[str, workload_flag(TARGET_HELP)]
OptionalTargetFlag = Annotated[str | None, workload_flag(f"{TARGET_HELP} Default: the only one that there is.")]
ThreadsFlag = Annotated[int | None, workload_flag("Threads per rank. Default: 1.")]
RootFlag = Annotated[Path, workload_flag(ROOT_HELP)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]


WORKLOAD = {
    "model": Annotated[str | None, workload_flag("A preset, hf:ID_OR_FOLDER or file.py:function.")],
    "name": Annotated[str | None, workload_flag("The workload's name. Default: taken from the model.")],
    "seq_len": Annotated[int | None, workload_flag("Tokens in a sequence.")],
    "batch_size": Annotated[int | None, workload_flag("Sequences per data-parallel rank.")],
    "sizes": Annotated[str | None, workload_flag("Ranges of the sizes that change, as in B=1..8,T=17..256.")],
    "dtype": Annotated[str | None, workload_flag("float32 or bfloat16.")],
    "ac": Annotated[str | None, workload_flag("Activation checkpointing: none, selective or full.")],
    "threads": ThreadsFlag,
    "recipe": Annotated[str | None, workload_flag("Of grouped_mm and moe_layer: bf16 or fp8_rowwise.")],
    "shape": Annotated[str | None, workload_flag("Of grouped_mm and moe_layer: MxKxNxG.")],
    "nnodes": Annotated[
        int | None, workload_flag("Machines to spread the ranks over. The others run flatstep worker.")
    ],
    "rdzv_endpoint": Annotated[str | None, workload_flag(ENDPOINT_HELP)],
}


def _sandbox_flag(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Sandbox", show_default=False)


SANDBOX = {
    "sandbox": Annotated[
        str | None, _sandbox_flag("Default: auto, which confines patches. on confines the workload too.", "auto|on|off")
    ],
    "sandbox_read": Annotated[
        list[str] | None, _sandbox_flag("A file or folder that the workload must read. May be repeated.", "PATH")
    ],
}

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
