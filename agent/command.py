"""`python -m agent.loop`, and `flatstep replay`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bench import command as gate_flags
from flatten import command_line as flags
from flatten.errors import FlatstepError

if TYPE_CHECKING:
    from agent.display import Display
    from agent.optimizer import Optimizer


def _loop_flag(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Loop", show_default=False, **more)


RootFlag = Annotated[Path | None, flags.workload_flag(flags.ROOT_HELP)]


def loop_command(
    target: Annotated[str | None, flags.workload_flag(flags.TARGET_HELP)] = None,
    model: flags.ModelFlag = None,
    name: flags.NameFlag = None,
    seq_len: flags.SeqLenFlag = None,
    batch_size: flags.BatchSizeFlag = None,
    dtype: flags.DtypeFlag = None,
    ac: flags.AcFlag = None,
    threads: flags.ThreadsFlag = None,
    root: RootFlag = None,
    llm: Annotated[
        str | None, _loop_flag("anthropic:MODEL, openai:MODEL, command:CMD or none. Default: by the key that is set.")
    ] = None,
    base_url: Annotated[str | None, _loop_flag("Another server for the provider. It needs no key.")] = None,
    budget: Annotated[
        int | None, _loop_flag("The LLM's attempts; with none, the rewrites'. Default: 10.", min=0)
    ] = None,
    no_rewrites: Annotated[bool, _loop_flag("Skip the built-in rewrites.", "--no-rewrites")] = False,
    resume: Annotated[Path | None, _loop_flag("Go on with runs/ID.")] = None,
    replay: Annotated[Path | None, _loop_flag("Judge the patches of runs/ID again, with no LLM.")] = None,
    promote_runs: gate_flags.PromoteRunsFlag = None,
    min_speedup: gate_flags.MinSpeedupFlag = None,
    timeout: gate_flags.TimeoutFlag = None,
    setup_timeout: gate_flags.SetupTimeoutFlag = None,
    max_memory: gate_flags.MaxMemoryFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Make a step faster: propose a patch, judge it, and commit it or feed it back. Flattens first if need be."""
    from agent.display import Display
    from agent.optimizer import Optimizer

    workload: dict[str, Any] = {"model": model, "name": name, "seq_len": seq_len, "batch_size": batch_size}
    workload |= {"dtype": dtype, "ac": ac, "threads": threads}
    gate: dict[str, Any] = {"promote_runs": promote_runs, "min_speedup": min_speedup, "timeout": timeout}
    gate |= {"setup_timeout": setup_timeout, "max_memory": max_memory}
    if (resume and replay) or not (target or resume or replay):
        raise FlatstepError("Give --target to start a run, or one of --resume and --replay. --help lists the flags.")
    if run := resume or replay:
        _require_same_workload(_run_folder(run, root), target, workload)
    if replay:
        return _replay(replay, root, gate, as_json)

    with Display(as_json) as display:
        keywords: dict[str, Any] = {"llm": llm, "base_url": base_url, **gate}
        keywords |= {"say": display.say, "status": display.status, "on_event": display.on_event}
        keywords |= {"rewrites": False} if no_rewrites else {}
        if resume:
            optimizer = Optimizer.resume(_run_folder(resume, root), root=root, **keywords)
        else:
            optimizer = Optimizer(str(target), root=root or ".", **keywords | workload)
        with optimizer:
            summary = _run(optimizer, budget, display)
    display.result(summary)


def replay_command(
    run: Annotated[Path, typer.Argument(help="The run's folder, runs/ID.")],
    root: RootFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Judge a run's patches again, with no LLM. Your branch is left alone."""
    _replay(run, root, {}, as_json)


def _run(optimizer: "Optimizer", budget: int | None, display: "Display") -> dict[str, Any]:
    from agent.events import Budgeted
    from agent.optimizer import DEFAULT_BUDGET
    from bench.summary import describe_against

    log = optimizer.log
    if budget is None:
        budget = next((each.budget for each in reversed(log.events) if isinstance(each, Budgeted)), DEFAULT_BUDGET)
    display.say(f"Logging to {log.folder}")
    try:
        optimizer.run(max(budget - optimizer.spent, 0))
        result = optimizer.measure()
    except (KeyboardInterrupt, FlatstepError):
        display.say(f"Stopped. To go on: python -m agent.loop --resume {log.folder}")
        raise
    promotions = sum(attempt.promoted for attempt in log.attempts)
    display.say(f"\n{promotions} of {len(log.attempts)} attempts promoted. Measured afresh against eager:")
    display.say(describe_against("eager", "optimized", result, optimizer.gate))
    fields = ("number", "source", "idea", "verdict", "promoted", "speedup", "mfu", "commit", "feedback")
    attempts = [{field: getattr(attempt, field) for field in fields} for attempt in log.attempts]
    return result.model_dump() | {"run": str(log.folder), "promotions": promotions, "attempts": attempts}


def _replay(run: Path, root: Path | None, gate: dict[str, Any], as_json: bool) -> None:
    from agent.display import Display
    from agent.replay import Diverged, replay
    from agent.run_log import RunLog

    log = RunLog.open(_run_folder(run, root))
    root = root or (log.folder.parents[1] if log.folder.parent.name == "runs" else Path())
    rows, divergences = [], []
    with Display(as_json) as display:
        display.say(f"Replaying {len(log.attempts)} attempts on {log.started.name}, with no LLM")
        try:
            for each in replay(log, root, log.choices.options.updated(**gate), display.say):
                old = each.attempt
                was = f"{old.verdict} {old.speedup:.3f}x" if old.speedup else old.verdict
                display.attempt(old.number, each.result, f"{old.idea} (was {was}{', promoted' * old.promoted})")
                rows.append({"number": old.number, "logged": old.result.model_dump(), **each.result.model_dump()})
                divergences += [f"Attempt {old.number}: {each.divergence}"] if each.divergence else []
        except Diverged as divergence:
            divergences.append(str(divergence))
        display.say(
            "\n".join(["The replay diverged.", *divergences]) if divergences else "The replay agrees with the log."
        )
    display.result(
        {"run": str(log.folder), "diverged": bool(divergences), "divergences": divergences, "attempts": rows}
    )
    raise typer.Exit(1 if divergences else 0)


def _run_folder(run: Path, root: Path | None) -> Path:
    """As typed, or else under the root."""
    places = [run, (root or Path()) / run, (root or Path()) / "runs" / run]
    return next((place for place in places if place.exists()), run)


def _require_same_workload(run: Path, target: str | None, workload: dict[str, Any]) -> None:
    from agent.run_log import RunLog
    from flatten.target import Target

    started = RunLog.open(run).started
    logged = started.settings.model_dump() | {"name": started.name, "target": started.target}
    for key, value in (workload | {"target": target and str(Target.parse(target))}).items():
        if value not in (None, logged[key]):
            raise FlatstepError(f"{run} has {key} {logged[key]}, and a run's workload cannot be changed.")
