"""`flatstep replay`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flatten.control import command_line as flags

if TYPE_CHECKING:
    from agent.commands.display import Display
    from agent.log.run_log import RunLog

RunArgument = Annotated[Path, typer.Argument(help="The run's folder, runs/ID.")]
RootFlag = Annotated[Path | None, flags.workload_flag(flags.ROOT_HELP)]
NoBenchFlag = Annotated[bool, typer.Option("--no-bench", help="In a replay, only show the run. No code of it runs.")]


@flags.grouped(sandboxing=flags.SANDBOX)
def replay_command(
    run: RunArgument,
    sandboxing: dict[str, Any],
    no_bench: NoBenchFlag = False,
    root: RootFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Judge a run's patches again, with no LLM. Your branch is left alone."""
    replay_run(run, no_bench, root, sandboxing, as_json)


def open_run(run: Path, root: Path | None) -> "RunLog":
    """As typed, or else under the root."""
    from agent.log.run_log import RunLog

    places = [run, (root or Path()) / run, (root or Path()) / "runs" / run]
    found = next((place for place in places if place.exists()), run)
    return RunLog.open(found.parent if found.name == "events.jsonl" else found)


def replay_run(run: Path, no_bench: bool, root: Path | None, given: dict[str, Any], as_json: bool) -> None:
    from agent.commands.display import Display

    log = open_run(run, root)
    with Display(as_json) as display:
        fields = _show(log, display) if no_bench else _judge_again(log, root, given, display)
    display.result(fields)
    raise typer.Exit(1 if fields.get("diverged") else 0)


def _show(log: "RunLog", display: "Display") -> dict[str, Any]:
    from agent.log.events import Measured

    started = log.started
    display.say(f"{started.name} on {started.target}, {started.time:%Y-%m-%d %H:%M} UTC. LLM: {started.llm}")
    for event in log.events:
        display.on_event(event)
    display.totals(log)
    if closing := [each.result for each in log.events if isinstance(each, Measured) and each.when == "closing"]:
        display.say(f"Against eager, as logged: {closing[-1].feedback}")
    return log.summary()


def _judge_again(log: "RunLog", root: Path | None, given: dict[str, Any], display: "Display") -> dict[str, Any]:
    from agent.replay import Diverged, Retried, replay
    from flatstep.files.machines import Machines

    root = root or (log.folder.parents[1] if log.folder.parent.name == "runs" else Path())
    options, rows, trials, divergences = log.choices.options.taking(dict(given)), [], [], []
    display.say(f"Replaying {len(log.attempts)} attempts on {log.started.name}, with no LLM")
    try:
        for each in replay(log, root, options, Machines().taking(dict(given)), display.say, display.status):
            if isinstance(each, Retried):
                trial = each.trial
                display.trial(trial.trial, each.result, f"(was {trial.result.verdict}) {trial.idea}")
                trials.append({"number": trial.trial, "logged": trial.result.model_dump(), **each.result.model_dump()})
                continue
            old = each.attempt
            was = f"{old.verdict} {old.speedup:.3f}x, {old.result.step_time_ms:.2f} ms" if old.speedup else old.verdict
            display.attempt(old.number, each.result, f"(was {was}{', promoted' if old.promoted else ''}) {old.idea}")
            rows.append({"number": old.number, "logged": old.result.model_dump(), **each.result.model_dump()})
            divergences += [f"Attempt {old.number}: {each.divergence}"] if each.divergence else []
    except Diverged as divergence:
        divergences.append(str(divergence))
    display.say("\n".join(["The replay diverged.", *divergences]) if divergences else "The replay agrees with the log.")
    outcome = {"run": str(log.folder), "diverged": bool(divergences), "divergences": divergences}
    return outcome | {"attempts": rows, "trials": trials}
