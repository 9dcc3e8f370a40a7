"""`flatstep bench` and `flatstep try`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from bench.options import GateOptions
from flatstep.errors import FlatstepError
from flatstep.files.rank_files import UNVERIFIED, RankFiles, rank_file_name, read_source
from flatstep.files.stored import StoredWorkload, only_target
from flatten.control import command_line as flags
from flatten.control.model_flags import flags_of
from flatten.control.output import Output

GATE = flags_of(GateOptions, "Gate")

_KEEP_WARM_S = 600
_MOST_BYTES = 32 << 20
_KEEP_WARM_HELP = "Seconds for which the workers wait for the next command. 0 ends them with this one."

CandidateFlag = Annotated[Path | None, typer.Option(help="An edited copy of rank 0's file, or a folder of rank files.")]
IdeaFlag = Annotated[str | None, typer.Option(help="What the candidate does, for the log and its header line.")]
KeepWarmFlag = Annotated[int, typer.Option(help=_KEEP_WARM_HELP, min=0, max=86400, envvar="FLATSTEP_KEEP_WARM")]


@flags.grouped(workload=flags.WORKLOAD, gate_flags=GATE, sandboxing=flags.SANDBOX)
def bench_command(
    *,
    target: flags.OptionalTargetFlag = None,
    workload: dict[str, Any],
    gate_flags: dict[str, Any],
    sandboxing: dict[str, Any],
    candidate: CandidateFlag = None,
    promote: Annotated[bool, typer.Option("--promote", help="Commit the candidate if it passes.")] = False,
    idea: IdeaFlag = None,
    keep_warm: KeepWarmFlag = _KEEP_WARM_S,
    root: flags.RootFlag = Path(),
    as_json: flags.JsonFlag = False,
) -> None:
    """Judge a candidate against the optimized files. With no candidate, measure those against eager."""
    options = GateOptions().updated(**gate_flags)
    stored = StoredWorkload.select(target or only_target(root), root=root, **workload, **sandboxing)
    if candidate:
        order = {"do": "promote" if promote else "judge", "candidate": _read_candidate(candidate, stored)}
        return _send(stored, options, order | {"idea": idea or candidate.name}, keep_warm, as_json)
    if promote:
        raise FlatstepError("--promote needs a --candidate.")
    _measure(stored, options, Output(as_json))


@flags.grouped(workload=flags.WORKLOAD, gate_flags=GATE, sandboxing=flags.SANDBOX)
def try_command(
    *,
    target: flags.OptionalTargetFlag = None,
    workload: dict[str, Any],
    gate_flags: dict[str, Any],
    sandboxing: dict[str, Any],
    candidate: CandidateFlag = None,
    snippet: Annotated[Path | None, typer.Option(help="Python to run beside the step's tensors.")] = None,
    brief: Annotated[
        bool, typer.Option("--brief", help="Print the workload's rules, its kit and its profile.")
    ] = False,
    idea: IdeaFlag = None,
    keep_warm: KeepWarmFlag = _KEEP_WARM_S,
    root: flags.RootFlag = Path(),
    as_json: flags.JsonFlag = False,
) -> None:
    """Try a candidate for a few calls, or run a snippet, in the sandbox and on stand-in data. Nothing is promoted."""
    named = candidate or snippet
    if brief == bool(named):
        raise FlatstepError("Give --candidate, --snippet or both, or else --brief.")
    options = GateOptions().updated(**gate_flags)
    stored = StoredWorkload.select(target or only_target(root), root=root, **workload, **sandboxing)
    order: dict[str, Any] = {"do": "try", "idea": idea or named.name} if named else {"do": "brief"}
    order |= {"candidate": candidate and _read_candidate(candidate, stored), "snippet": snippet and _read(snippet)}
    _send(stored, options, order, keep_warm, as_json)


def _send(stored: StoredWorkload, options: GateOptions, order: dict[str, Any], keep_warm_s: int, as_json: bool) -> None:
    """Of a trial, only the outcome goes to stdout, so that it can be piped."""
    from agent.desk.orders import Order, Setting
    from agent.desk.reaching import carry_out

    output = Output(as_json)
    with Output(as_json or order["do"] in ("try", "brief")) as aside:
        answer = carry_out(Setting.of(stored, options), Order(**order), keep_warm_s, aside.say, aside.status)
    output.say(answer.text)
    output.result(answer.fields)
    raise typer.Exit(answer.status)


def _measure(stored: StoredWorkload, options: GateOptions, output: Output) -> None:
    from bench.gate import Gate, open_gate
    from bench.summary import describe_against, describe_gate
    from flatten.control.session import Session

    with output, Session(stored, output.say, preloads=Gate.PRELOADS, status=output.status) as session:
        gate, incumbent = open_gate(session, options), session.read(stored.optimized)
        output.say(describe_gate(gate))
        result, profile = gate.measure(incumbent), gate.profile(incumbent).text
        output.say(f"{profile}\n\n{stored}\n{describe_against('eager', 'optimized', result, gate)}")
    peak = {"peak_tflops": gate.survey.peak.tflops, "peak_source": gate.survey.peak.source}
    output.result(result.model_dump() | peak | {"profile": profile})


def _read_candidate(path: Path, stored: StoredWorkload) -> str | tuple[str, ...]:
    if path.is_dir() and path.resolve().name == "dry_runs":  # it has rank 0's file alone
        path = path / rank_file_name(stored.name, 0)
    if path.is_dir():
        return RankFiles.read(path, stored.name, stored.target.world_size).sources
    if UNVERIFIED in (source := _read(path)):  # said here too, since the workload may never fit
        raise FlatstepError(f"{path} is from a dry run. It is unverified, and cannot be judged or promoted.")
    return source


def _read(path: Path) -> str:
    if path.is_file() and path.stat().st_size > _MOST_BYTES:
        raise FlatstepError(f"{path} has more than {_MOST_BYTES >> 20} MiB, so it was not read.")
    return read_source(path)[1]
