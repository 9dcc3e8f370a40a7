"""`python -m agent.loop`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agent.commands.replay import NoBenchFlag, RootFlag, open_run, replay_run
from bench.command import GATE
from flatstep.errors import FlatstepError
from flatstep.files.stored import StoredWorkload, only_target
from flatten.control import command_line as flags
from flatten.control.output import Output

if TYPE_CHECKING:
    from agent.commands.display import Display
    from agent.log.run_log import RunLog
    from agent.optimizer import Optimizer


def _loop_flag(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Loop", show_default=False)


def _llm_flag(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="LLM", show_default=False)


LLM = {
    "llm": Annotated[
        str | None, _llm_flag("anthropic:MODEL, openai:MODEL, command:CMD or none. Default: by the key that is set.")
    ],
    "base_url": Annotated[str | None, _llm_flag("Another server for the provider. It needs no key.")],
    "replies": Annotated[int | None, _llm_flag("How many to ask for at once. Each is an attempt. Default: 1.")],
    "effort": Annotated[str | None, _llm_flag("Reasoning, from none to max. Default: high; on other servers, theirs.")],
    "max_output_tokens": Annotated[int | None, _llm_flag("For a reply with its reasoning. Default: 64000.")],
    "context_tokens": Annotated[int | None, _llm_flag("The model's context, to which the prompt is cut.")],
    "price": Annotated[str | None, _llm_flag("Dollars for a million tokens: INPUT,OUTPUT or INPUT,OUTPUT,CACHED.")],
    "retries": Annotated[int | None, _llm_flag("More tries after a failure that can pass. Default: 10.")],
    "llm_timeout": Annotated[float | None, _llm_flag("Seconds for one whole reply. Default: 3600.")],
    "hint": Annotated[list[str] | None, _llm_flag("Your own words, added to the prompt. May be repeated.")],
    "prompts": Annotated[Path | None, _llm_flag("A folder whose files replace those of prompts/.")],
}
LIMITS = {
    "budget": Annotated[int | None, _loop_flag("The LLM's attempts; with none, the rewrites'. Default: 10.")],
    "max_cost": Annotated[float | None, _loop_flag("Dollars for the whole run.")],
    "max_time": Annotated[str | None, _loop_flag("Start no attempt after this long: seconds, 90m or 8h.")],
    "patience": Annotated[int | None, _loop_flag("Stop after this many attempts in a row with no promotion.")],
}


@flags.grouped(workload=flags.WORKLOAD, gate=GATE, asking=LLM, limits=LIMITS, sandboxing=flags.SANDBOX)
def loop_command(
    *,
    target: flags.OptionalTargetFlag = None,
    workload: dict[str, Any],
    gate: dict[str, Any],
    asking: dict[str, Any],
    limits: dict[str, Any],
    sandboxing: dict[str, Any],
    root: RootFlag = None,
    show_prompt: Annotated[
        bool, _llm_flag("Print the next prompt and its tokens. No LLM is called.", "--show-prompt")
    ] = False,
    no_rewrites: Annotated[bool, _loop_flag("Skip the built-in rewrites.", "--no-rewrites")] = False,
    no_carry: Annotated[bool, _loop_flag("Do not offer the patches of earlier files.", "--no-carry")] = False,
    resume: Annotated[Path | None, _loop_flag("Go on with runs/ID.")] = None,
    replay: Annotated[Path | None, _loop_flag("Judge the patches of runs/ID again, with no LLM.")] = None,
    no_bench: NoBenchFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Make a step faster: propose a patch, judge it, and commit it or feed it back. Flattens first if need be."""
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

    keywords = asking | limits | gate | sandboxing | ({} if log else workload)
    keywords |= ({"root": root} if root else {}) | ({"rewrites": False} if no_rewrites else {})
    keywords |= {"carry": False} if no_carry else {}
    if show_prompt:
        return _show_prompt(log.started.target if log else str(target), log, keywords, as_json)
    with Display(as_json) as display:
        keywords |= {"say": display.say, "status": display.status, "on_event": display.on_event}
        with Optimizer.resume(log.folder, **keywords) if log else Optimizer(str(target), **keywords) as optimizer:
            summary = _run(optimizer, display, sandboxing)
    display.result(summary)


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
