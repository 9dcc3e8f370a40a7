"""`python -m agent.loop`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from agent.choices.limits import Limits
from agent.choices.options import LLMOptions
from agent.commands.bench import GATE
from agent.commands.replay import NoBenchFlag, RootFlag, open_run, replay_run
from flatstep.errors import FlatstepError
from flatstep.files.stored import StoredWorkload, each_workload, only_target
from flatten.control import command_line as flags
from flatten.control.model_flags import FIRST, flag, flags_of
from flatten.control.output import Output

if TYPE_CHECKING:
    from agent.commands.display import Display
    from agent.log.run_log import RunLog
    from agent.optimizer import Optimizer


_LLM_HELP = "anthropic:MODEL, openai:MODEL, command:CMD or none. Default: by the key that is set."

LLM = {
    "llm": Annotated[str | None, flag(_LLM_HELP, FIRST)],
    "base_url": Annotated[str | None, flag("Another server for the provider. It needs no key.", "LLM")],
    **flags_of(LLMOptions, "LLM"),
}
LIMITS = flags_of(Limits, "Loop", first=("budget", "max_cost", "max_time"))


@flags.grouped(workload=flags.WORKLOAD, gate=GATE, asking=LLM, limits=LIMITS, sandboxing=flags.SANDBOX)
def loop_command(
    *,
    asking: dict[str, Any],
    limits: dict[str, Any],
    target: flags.OptionalTargetFlag = None,
    workload: dict[str, Any],
    gate: dict[str, Any],
    sandboxing: dict[str, Any],
    root: RootFlag = None,
    show_prompt: Annotated[
        bool, flag("Print the next prompt and its tokens. No LLM is called.", "LLM", "--show-prompt")
    ] = False,
    no_rewrites: Annotated[bool, flag("Skip the built-in rewrites.", "Loop", "--no-rewrites")] = False,
    no_carry: Annotated[bool, flag("Do not offer the patches of earlier files.", "Loop", "--no-carry")] = False,
    resume: Annotated[Path | None, flag("Go on with runs/ID.", "Loop")] = None,
    replay: Annotated[Path | None, flag("Judge the patches of runs/ID again, with no LLM.", "Loop")] = None,
    no_bench: NoBenchFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Make a step faster: propose a patch, judge it, and commit it or feed it back. Flattens first if need be.

    After a script has recorded its workloads, it needs no flag, and takes each in turn.
    """
    from agent.commands.display import Display
    from agent.optimizer import Optimizer

    if resume and replay:
        raise FlatstepError("Give only one of --resume and --replay.")
    if not (target or resume or replay):
        target = only_target(root or Path())
    if (no_bench and not replay) or (show_prompt and replay):
        raise FlatstepError("--no-bench goes with --replay, and --show-prompt does not.")
    log = open_run(run, root) if (run := resume or replay) else None
    if log:
        _require_same_workload(log, target, workload)
    if replay:
        return replay_run(replay, no_bench, root, gate | workload | sandboxing, as_json)

    keywords = asking | limits | gate | sandboxing
    keywords |= ({"root": root} if root else {}) | ({"rewrites": False} if no_rewrites else {})
    keywords |= {"carry": False} if no_carry else {}
    if show_prompt:
        return _show_prompt(
            log.started.target if log else str(target), log, keywords | ({} if log else workload), as_json
        )

    def one(chosen: dict[str, Any]) -> dict[str, Any]:
        with Display(as_json) as display:
            given: dict[str, Any] = keywords | {
                "say": display.say,
                "status": display.status,
                "on_event": display.on_event,
            }
            with (
                Optimizer.resume(log.folder, **given) if log else Optimizer(str(target), **given, **chosen) as optimizer
            ):
                return _run(optimizer, display, sandboxing)

    if log:
        return Output(as_json).result(one({}))
    if "max_cost" in keywords:
        keywords["max_cost"] /= len(each_workload(str(target), root or Path(), workload))
    flags.in_turn(str(target), root or Path(), workload, Output(as_json), one)


def _run(optimizer: "Optimizer", display: "Display", sandboxing: dict[str, Any]) -> dict[str, Any]:
    from bench.summary import describe_against

    log = optimizer.log
    display.say(f"Logging to {log.folder}")
    try:
        optimizer.run()
        result = optimizer.measure()
    except (KeyboardInterrupt, FlatstepError):
        display.totals(log)
        again = [f"--sandbox={sandboxing['sandbox']}"] if "sandbox" in sandboxing else []  # the log does not keep them
        again += [f"--sandbox-read={path}" for path in sandboxing.get("sandbox_read", ())]
        display.say(f"Stopped. To go on: python -m agent.loop --resume {shlex.join([str(log.folder), *again])}")
        raise
    display.totals(log)
    display.say(f"Measured afresh against eager:\n{describe_against('eager', 'optimized', result, optimizer.gate)}")
    return result.model_dump() | log.summary()


def _show_prompt(target: str, log: "RunLog | None", keywords: dict[str, Any], as_json: bool) -> None:
    """Only the prompt goes to stdout, so that it can be piped."""
    from agent.choosing import resumed_keywords
    from agent.commands.show_prompt import next_prompt

    keywords, aside = resumed_keywords(log, keywords) if log else keywords, Output(as_json=True)
    keywords = {key: value for key, value in keywords.items() if key not in ("rewrites", "carry")}
    names = ("root", *flags.WORKLOAD, *flags.SANDBOX)
    workload: dict[str, Any] = {"root": "."} | {name: keywords.pop(name) for name in names if name in keywords}
    with aside:
        prompt = next_prompt(StoredWorkload.select(target, **workload), log, keywords, aside.say, aside.status)
    if as_json:
        aside.result({"prompt": prompt.text, "estimated_tokens": prompt.tokens})
    else:
        print(prompt.text, end="", flush=True)
    aside.say(f"About {prompt.tokens:,} tokens, estimated from {len(prompt.text):,} characters")


def _require_same_workload(log: "RunLog", target: str | None, workload: dict[str, Any]) -> None:
    from flatstep.files.target import Target

    logged = log.started.settings.model_dump() | {"name": log.started.name, "target": log.started.target}
    for key, value in (workload | {"target": target and str(Target.parse(target))}).items():
        if key in logged and value is not None and _spelt(value) != _spelt(logged[key]):
            raise FlatstepError(f"{log.folder} has {key} {logged[key]}, and a run's workload cannot be changed.")


def _spelt(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
