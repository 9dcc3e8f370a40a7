"""`python -m bench`."""

from dataclasses import replace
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


@flags.grouped(workload=flags.WORKLOAD, gate_flags=GATE, sandboxing=flags.SANDBOX)
def bench_command(
    *,
    target: flags.OptionalTargetFlag = None,
    workload: dict[str, Any],
    gate_flags: dict[str, Any],
    sandboxing: dict[str, Any],
    candidate: Annotated[
        Path | None, typer.Option(help="An edited copy of rank 0's file, or a folder of rank files.")
    ] = None,
    promote: Annotated[bool, typer.Option("--promote", help="Commit the candidate if it passes.")] = False,
    idea: Annotated[str | None, typer.Option(help="What the candidate does, for its header line.")] = None,
    root: flags.RootFlag = Path(),
    as_json: flags.JsonFlag = False,
) -> None:
    """Judge a candidate against the optimized files. With no candidate, measure those against eager."""
    from bench import promotion
    from bench.gate import Gate, open_gate
    from bench.summary import describe_against, describe_gate
    from flatten.control.session import Session

    output = Output(as_json)
    options = GateOptions().updated(**gate_flags)
    stored = StoredWorkload.select(target or only_target(root), root=root, **workload, **sandboxing)
    if promote and candidate is None:
        raise FlatstepError("--promote needs a --candidate.")
    if candidate and candidate.is_dir() and candidate.resolve().name == "dry_runs":  # it has rank 0's file alone
        candidate = candidate / rank_file_name(stored.name, 0)
    sources = _read_candidate(candidate, stored) if candidate else None
    if isinstance(sources, str) and UNVERIFIED in sources:  # said here too, since the workload may never fit
        raise FlatstepError(f"{candidate} is from a dry run. It is unverified, and cannot be judged or promoted.")

    with output, Session(stored, output.say, preloads=Gate.PRELOADS, status=output.status) as session:
        gate, incumbent = open_gate(session, options), session.read(stored.optimized)
        output.say(describe_gate(gate))
        peak = {"peak_tflops": gate.survey.peak.tflops, "peak_source": gate.survey.peak.source}
        if candidate is None or sources is None:
            result, profile = gate.measure(incumbent), gate.profile(incumbent).text
            output.say(f"{profile}\n\n{stored}\n{describe_against('eager', 'optimized', result, gate)}")
            output.result(result.model_dump() | peak | {"profile": profile})
            return
        session.require_sandbox()
        output.say(f"Judging {candidate}")
        if isinstance(sources, tuple):
            files = replace(incumbent, sources=sources)
        elif incumbent.edits_constants(sources):
            raise FlatstepError(f"{candidate} has other rank constants than rank 0's file, which it must be a copy of.")
        else:
            files = incumbent.carry_over(sources)
        result, commit = gate.judge(incumbent, files), None
        figures = describe_against("incumbent", "candidate", result, gate) if result.speedup else result.feedback
        output.say(f"{result.verdict}\n{figures}")
        if promote and result.verdict == "faster":
            commit = promotion.promote(session, incumbent, gate.as_proven(files), result, idea or candidate.name)[1]
            output.say(f"Promoted in commit {commit[:8]}")
    output.result(result.model_dump() | peak | {"promoted": commit is not None, "commit": commit})
    raise typer.Exit(0 if result.verdict == "faster" else 1)


def _read_candidate(path: Path, stored: StoredWorkload) -> str | tuple[str, ...]:
    if path.is_dir():
        return RankFiles.read(path, stored.name, stored.target.world_size).sources
    return read_source(path)[1]
