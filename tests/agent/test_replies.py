"""Several replies at once, in the loop and through `flatstep ask`."""

import json
import shutil
import signal
import threading
from types import SimpleNamespace

import pytest

from agent import FlatstepError, Optimizer
from agent.asking import ask
from agent.attempts.history import promoted_files
from agent.commands.report.page import page
from agent.commands.report.status import standings
from agent.llm.edits import apply_reply
from agent.log.events import Received
from agent.log.run_lock import lock_run
from agent.log.run_log import RunLog
from agent.proposing.inbox import Inbox
from agent.replay import replay
from flatstep.files.machines import Machines
from flatten.kit import kit_files
from tests.agent.patches import FILE, RIGHT, WRONG, patch
from tests.agent.scripted_gate import judging_by_script
from tests.candidates import SLEEP
from tests.commands import run, wait_until
from tests.llm_server import Partial, Status, Together, prompt_of, scripted_server

MILLION = 1_000_000
SHORTER = patch("sleep less", SLEEP, "    time.sleep(0.01)\n")
# As a whole definition, it would bring the sleep back if it were applied to the newer file.
NEGATED = "Idea: negate the loss\n```python\n{}```\n"
TYPO = patch("a typo", "    return loss, grads\n", "    return loss, grads)\n")


def kernel(idea, language, code):
    return f"Idea: {idea}\n```{language}\n{code}\n```\n"


def ask_quietly(folder, **flags):
    return ask(folder, flags, print, print, lambda _: None)


@pytest.fixture(scope="module")
def batched(template, pools, real_gate, tmp_path_factory):
    """A run that asked five times at once. One request failed, and the first reply was promoted."""
    root, received = shutil.copytree(template, tmp_path_factory.mktemp("batched") / "root"), []
    step = "@torch.no_grad()\ndef step(" + (root / FILE).read_text().rpartition("def step(")[2]

    def in_turn(number, reply):
        return lambda: wait_until(lambda: len(received) == number) or reply

    def on_event(event):
        received.extend([event] if isinstance(event, Received) else [])

    replies = [RIGHT, NEGATED.format(step.replace("return loss", "return -loss")), SHORTER, RIGHT]
    script = Together(Status(401), *(in_turn(*each) for each in enumerate(replies)))
    with scripted_server(script) as (address, requests), pools.lent(), judging_by_script(real_gate):
        flags = {"llm": "anthropic:m", "base_url": address, "price": (0, MILLION), "promote_runs": 1, "budget": 5}
        with Optimizer("cpu", root=root, rewrites=False, replies=8, on_event=on_event, **flags) as optimizer:
            optimizer.step()
            wait_until(lambda: len(received) == 4)
            after_a_step = optimizer.log.summary()
            with pytest.raises(FlatstepError, match="Check the key"):
                optimizer.run()
    return SimpleNamespace(root=root, log=optimizer.log, requests=requests, after_a_step=after_a_step)


@pytest.fixture
def folder(batched, tmp_path):
    """A copy of that run, away from its workload."""
    return shutil.copytree(batched.log.folder, tmp_path / "elsewhere")


def test_the_requests_fit_the_budget_and_differ_only_in_their_last_part(batched):
    parts = [[block["text"] for block in each["messages"][0]["content"]] for each in batched.requests]
    assert len(parts) == len({last for *_, last in parts}) == 5
    assert len({(rules, file) for rules, file, _ in parts}) == 1
    assert "This is request 2 of 5" in batched.log.read(1, "prompt.md")


def test_a_step_makes_one_attempt_and_counts_every_reply(batched):
    summary = batched.after_a_step
    assert (len(summary["attempts"]), len(summary["waiting"]), summary["usage"]["cost"]) == (1, 3, 28)
    assert RunLog.open(batched.log.folder).summary()["usage"]["cost"] == 28


def test_a_reply_is_judged_while_another_is_awaited_and_the_next_is_asked_for_meanwhile(root, scripted_gate):
    first_is_judged, third = threading.Event(), "Idea: the third"
    script = [Together(WRONG, lambda: first_is_judged.wait(120) and "Idea: the slow one"), third]
    with scripted_server(*script) as (address, requests):
        flags = {"llm": "anthropic:m", "base_url": address, "replies": 2, "rewrites": False}
        with Optimizer("cpu", root=root, **flags) as optimizer:
            judge = optimizer.gate.judge

            def judge_once_the_next_is_in(*files):
                wait_until(lambda: optimizer.log.waiting)
                first_is_judged.set()
                return judge(*files)

            optimizer.gate.judge = judge_once_the_next_is_in
            ideas = [each.idea for each in optimizer.run(budget=3)]
    assert ideas == ["negate the loss", "the third", "the slow one"] and len(requests) == 3
    assert "- negate the loss" in prompt_of(requests[2]) and "request 2 of 2" in prompt_of(requests[2])


def test_later_replies_are_merged_with_a_promotion(batched):
    first, merged, conflicting, same = batched.log.attempts
    assert first.promoted and merged.verdict == "mismatch"
    changes = [line for line in batched.log.patch(2).splitlines()[4:] if line[:1] in "+-"]
    assert changes == ["-    return loss, grads", "+    return -loss, grads"]
    assert conflicting.verdict == same.verdict == "bad_reply" and "all of its changes" in same.feedback
    for part in ("before the promotion of attempt 1", f"this line:\n{SLEEP}", "+    time.sleep(0.01)"):
        assert part in conflicting.feedback
    assert not list(batched.log.folder.glob("waiting/*"))


@pytest.mark.exhaustive
def test_the_run_replays(batched, warm):
    log = RunLog.open(batched.log.folder)
    replayed = list(replay(log, batched.root, log.choices.options, Machines(), print))
    assert [(each.result.verdict, each.divergence) for each in replayed] == [(x.verdict, None) for x in log.attempts]


def test_the_log_gives_the_promoted_file_and_the_standing(batched):
    assert list(promoted_files(RunLog.open(batched.log.folder)))[-1].text == (batched.root / FILE).read_text()
    assert standings(batched.root)[0].promotions == 1


def test_what_was_asked_elsewhere_is_judged_with_no_llm(batched, tmp_path, scripted_gate):
    root = shutil.copytree(batched.root, tmp_path / "root")
    (folder,) = root.glob("runs/*")
    wrong = patch("double the loss", "    return loss, grads\n", "    return 2 * loss, grads\n")
    with scripted_server(Together(wrong, TYPO)) as (address, requests):
        log = ask_quietly(folder, base_url=address, replies=2, budget=6)
    assert (root / FILE).read_text() in prompt_of(requests[0]) and "sleep less" in prompt_of(requests[0])
    assert requests[0]["messages"][0]["content"][0] == batched.requests[0]["messages"][0]["content"][0]
    assert (log.attempts[-1].verdict, [each.idea for each in log.waiting]) == ("refused", ["double the loss"])
    assert "double the loss" in page(log)
    assert log.attempts[-1].digest == apply_reply(list(promoted_files(log))[-1], log.patch(5)).digest
    assert ask_quietly(folder).summary()["stopped"] == "No reply was added. --budget 6 is spent."

    # As if the process had been killed between a reply's arrival and its line in the log.
    late = Received(reply=9, promotions=1, source="anthropic:m", idea="late", usage=log.usages[0])
    Inbox(log).folder(9).write("prompt.md", "")
    Inbox(log).folder(9).keep(late, "No patch.")
    with Optimizer.resume(folder, llm="none") as optimizer:
        with pytest.raises(FlatstepError, match="locked by another command"):
            ask_quietly(folder)
        assert [(x.number, x.verdict) for x in optimizer.run()] == [(6, "mismatch"), (7, "bad_reply")]
    assert optimizer.log.summary()["usage"]["cost"] == 49
    lock_run(folder).release()


def test_ctrl_c_loses_no_reply_that_has_arrived(folder, interruptible):
    def press(event):
        if isinstance(event, Received):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with (
        scripted_server(Together(TYPO, Partial("so far", "endless"))) as (address, _),
        pytest.raises(KeyboardInterrupt),
    ):
        ask(folder, {"base_url": address, "replies": 2, "budget": 50}, print, print, press)
    log = RunLog.open(folder)
    (waiting,) = log.waiting
    assert waiting.usage in log.usages[4:] and Inbox(log).folder(waiting.reply).read("reply.md") == TYPO
    assert len(list(folder.glob("waiting/*"))) == 1


def test_no_more_is_asked_for_than_the_cost_leaves_room_for(folder):
    with scripted_server(Together("none", "none")) as (address, requests):
        log = ask_quietly(folder, base_url=address, replies=5, budget=50, max_cost=48)
    assert (len(requests), log.summary()["usage"]["cost"]) == (2, 42)


def test_until_a_reply_is_paid_for_each_may_take_the_whole_output_limit(folder):
    lines = (folder / "events.jsonl").read_text().splitlines(keepends=True)
    first = next(number for number, line in enumerate(lines) if '"event":"received"' in line)
    (folder / "events.jsonl").write_text("".join(lines[:first]))
    with scripted_server(Together("none", "none")) as (address, requests):
        ask_quietly(folder, base_url=address, max_cost=250, max_output_tokens=100)
    assert len(requests) == 2


@pytest.mark.parametrize(
    ("lost", "flags", "message"),
    [
        ('"event":"surveyed"', {"llm": "command:true"}, "lacks the facts about its machine"),
        ('"event":"judged","attempt":4', {"llm": "command:true"}, "in the middle of an attempt"),
        ("nothing", {"llm": "none"}, "no LLM to ask"),
    ],
)
def test_a_run_that_cannot_be_asked_for_is_left_as_it_is(folder, lost, flags, message):
    file = folder / "events.jsonl"
    file.write_text(before := "".join(line for line in file.read_text().splitlines(True) if lost not in line))
    with pytest.raises(FlatstepError, match=message):
        ask_quietly(folder, **flags)
    assert file.read_text() == before


def test_a_log_from_elsewhere_does_not_choose_the_server(folder):
    with pytest.raises(FlatstepError, match=r"made elsewhere.*give it again: --base-url http"):
        ask_quietly(folder)


def test_a_gpu_runs_replies_are_compiled_on_a_machine_with_no_gpu(folder, tmp_path, tmp_path_factory):
    file, private = folder / "events.jsonl", tmp_path_factory.mktemp("private") / "notes.h"
    file.write_text(file.read_text().replace('"target":"cpu"', '"target":"h100-sm90"'))
    for name, data in kit_files("stack", "cuda").items():
        (folder / "baseline/optimized_models" / name).write_bytes(data)
    private.write_text("#error the private words\n")
    replies = Together(
        kernel("good", "cuda", "KERNEL(32) twice(float* x) { x[threadIdx.x] *= 2; }"),
        kernel("good, with a rewrite", "cuda", "KERNEL(32) clear(float* x) { *x = 0; }") + "REWRITE: clean_up\n",
        kernel("misspelt", "cuda", "KERNEL(32) twice(float* x) { x[threadIndex.x] *= 2; }"),
        kernel("misspelt, with a rewrite", "cuda", "KERNEL(32) clear(float* x) { *y = 0; }") + "REWRITE: clean_up\n",
        kernel("include", "cuda", f'#include "{private}"\nKERNEL(32) clear(float* x) {{ *x = 0; }}'),
    )
    with scripted_server(replies) as (address, requests):
        flags = ["--replies", 5, "--budget", 10, "--base-url", address, "--json"]
        process = run("flatstep", "ask", folder.name, *flags, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "Ideas on a CPU" not in prompt_of(requests[0]) and "NVRTC" in prompt_of(requests[0])
    summary = json.loads(process.stdout)
    assert sorted(each["idea"] for each in summary["waiting"]) == ["good", "good, with a rewrite"]
    assert "loop --resume elsewhere --llm none" in process.stderr
    feedback = {each["idea"]: each["feedback"] for each in summary["attempts"] if each["verdict"] == "crash"}
    assert 'identifier "threadIndex" is undefined' in feedback["misspelt"]
    assert 'identifier "y" is undefined' in feedback["misspelt, with a rewrite"]
    assert "the private words" not in feedback["include"]
