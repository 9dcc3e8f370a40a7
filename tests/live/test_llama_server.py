import json

import anyio
import pytest

from agent.llm.providers import connect
from agent.llm.providers.exchange import Reply, Request
from tests.commands import call, snapshot, workload


@pytest.fixture(params=["anthropic", "openai"])
def llm(request, llama_server):
    return f"{request.param}:smollm2", f"{llama_server}/v1"


def ask(llm, question, max_output_tokens):
    reply = Reply()
    anyio.run(connect(*llm).ask, Request(("You answer briefly. ", question), max_output_tokens, None, 120), reply)
    return reply


def test_a_reply_is_streamed_and_counted(llm):
    reply = ask(llm, "What is the capital of France?", 200)
    assert "Paris" in reply.text and reply.problem is None and len(list(filter(None, reply.pieces))) > 1
    assert 20 < reply.usage.input_tokens < 100 and 1 < reply.usage.output_tokens < 200
    again = ask(llm, "What is the capital of France?", 200).usage
    assert again.input_tokens == reply.usage.input_tokens and again.cache_read_tokens > 0


def test_a_cut_off_is_named(llm):
    reply = ask(llm, "Tell a long story about a lighthouse.", 5)
    assert "cut off" in reply.problem and reply.usage.output_tokens == 5


def test_an_overflow_stops_the_run_and_a_useless_reply_costs_one_attempt(llm, warm, tmp_path):
    flags = ["--model", workload("stack"), "--llm", llm[0], "--base-url", llm[1], "--no-rewrites", "--budget", 1]
    stopped = call("agent.loop", "--target", "cpu", *flags, "--price", "1,2", "--promote-runs", 1, cwd=tmp_path)
    assert stopped.returncode == 2 and "does not fit the model's context" in stopped.stderr
    assert "trying again" not in stopped.stdout

    (folder,), before = (tmp_path / "runs").iterdir(), snapshot(tmp_path / "targets")
    for name, text in [("rules", "What is the capital"), ("file", " of France"), ("history", "?")]:
        (tmp_path / f"{name}.md.jinja").write_text(text)
    resumed = call("agent.loop", "--resume", folder, "--prompts", tmp_path, "--json", cwd=tmp_path)
    assert resumed.returncode == 0, resumed.stderr
    (attempt,) = json.loads(resumed.stdout)["attempts"]
    assert attempt["verdict"] == "bad_reply" and "no patch" in attempt["feedback"]
    usage = attempt["usage"]
    assert usage["cost"] == pytest.approx((usage["input_tokens"] + 2 * usage["output_tokens"]) / 1e6)
    assert not usage["estimated"] and snapshot(tmp_path / "targets") == before
