import email.utils
import subprocess
import sys
import time
from types import SimpleNamespace

import anyio
import psutil
import pytest
from openai.types.responses.response_usage import InputTokensDetails

from agent.choices.usage import Usage
from agent.llm.providers import anthropic_api, choose_llm, connect, openai_api, retrying
from agent.llm.providers.exchange import Request
from agent.llm.providers.retrying import Retrier
from flatstep.errors import FlatstepError
from flatten.store.redaction import redact_typed
from tests.commands import PROJECT, is_alive, wait_until
from tests.llm_server import Partial, Status, prompt_of, scripted_server


def complete(provider, *parts, effort="high", timeout_s=60, wasted=None):
    request = Request(parts, 5000, effort, timeout_s)
    on_waste = ([] if wasted is None else wasted).append
    return anyio.run(Retrier("m", provider, 4, print).ask, request, on_waste, lambda: None)


@pytest.fixture(params=["anthropic", "openai chat", "openai responses"])
def ask(request, monkeypatch):
    monkeypatch.setattr(retrying, "_BACKOFF", lambda _: 0)

    def ask(*script, **options):
        with scripted_server(*script) as (address, requests):
            provider = connect(f"{request.param.split()[0]}:some-model", address)
            if "responses" in request.param:
                provider.use_responses = True
            ask.requests, ask.wasted = requests, []
            return complete(provider, "the rules", "the file", "the history", wasted=ask.wasted, **options)

    ask.api = request.param
    return ask


def test_a_streamed_reply_is_joined_and_counted(ask):
    reply = ask("a whole reply")
    assert (reply.text, reply.problem) == ("a whole reply", None)
    assert reply.usage == Usage(input_tokens=11, output_tokens=7, cache_read_tokens=3)
    (request,) = ask.requests
    assert not {"temperature", "top_p", "stop"} & set(request)
    expected = {
        "anthropic": {"max_tokens": 5000, "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}},
        "openai chat": {"max_completion_tokens": 5000, "reasoning_effort": "high"},
        "openai responses": {"max_output_tokens": 5000, "reasoning": {"effort": "high"}, "store": False},
    }
    assert request == request | expected[ask.api] | {"model": "some-model", "stream": True}
    assert prompt_of(request) == "the rulesthe filethe history"


def marks(request):
    blocks = request.get("messages", request.get("input"))[0]["content"]
    return [block.get("cache_control") or block.get("prompt_cache_breakpoint") for block in blocks]


@pytest.mark.parametrize("ask", ["anthropic"], indirect=True)
def test_claude_caches_the_parts_that_stay_for_an_hour(ask):
    ask("reply")
    assert marks(ask.requests[0]) == [{"type": "ephemeral", "ttl": "1h"}] * 2 + [None]


@pytest.mark.parametrize("ask", ["openai responses"], indirect=True)
def test_openai_caches_the_parts_that_stay_unless_the_model_is_too_old(ask, capsys):
    rejected = Status(400, message="prompt_cache_options is not supported on this model")
    assert ask(rejected, rejected, "reply").text == "reply"
    first, _, last = ask.requests
    assert first["prompt_cache_options"] == {"mode": "explicit", "ttl": "12h"}
    assert marks(first) == [{"mode": "explicit"}] * 2 + [None]
    assert marks(last) == [None] * 3 and "prompt_cache_options" not in last
    assert first["prompt_cache_key"] == last["prompt_cache_key"]
    assert "does not take marks" in capsys.readouterr().out


def test_writes_to_a_long_cache_are_counted_apart():
    lifetimes = {"ephemeral_1h_input_tokens": 4, "ephemeral_5m_input_tokens": 1}
    claude = anthropic_api._usage({"input_tokens": 2, "cache_creation_input_tokens": 5, "cache_creation": lifetimes})
    lifetimes = {"ttl_12h_tokens": 4, "ttl_30m_tokens": 1}
    details = InputTokensDetails(cached_tokens=0, cache_write_tokens=5, cache_write_tokens_details=lifetimes)
    expected = Usage(input_tokens=7, cache_write_tokens=5, long_cache_write_tokens=4)
    assert claude == openai_api._usage(7, 0, details) == expected


@pytest.mark.parametrize("ask", ["anthropic"], indirect=True)
def test_an_effort_of_none_turns_thinking_off_or_else_down(ask, capsys):
    ask("reply", effort="none")
    assert ask.requests[0]["thinking"] == {"type": "disabled"} and "output_config" not in ask.requests[0]
    rejected = Status(400, message="thinking.type is not supported for this model")
    ask(rejected, rejected, "reply", effort="none")
    assert ask.requests[-1]["output_config"] == {"effort": "low"} and "thinking" not in ask.requests[-1]
    assert "cannot turn its thinking off" in capsys.readouterr().out


def test_no_effort_sends_none(ask):
    ask("reply", effort=None)
    assert not {"thinking", "output_config", "reasoning", "reasoning_effort"} & set(ask.requests[0])


def test_what_can_pass_is_tried_again_and_broken_streams_are_counted(ask):
    script = [Status(429, message="see your billing page"), Status(529), Partial("x" * 230, "broken")]
    assert ask(*script, Partial("half", "overloaded_error"), "done").text == "done"
    assert len(ask.requests) == 5 and len(ask.wasted) == 2
    assert ask.wasted[0].estimated and ask.wasted[0].input_tokens > 0 and ask.wasted[0].output_tokens >= 100


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (Status(401), "Check the key"),
        (Status(404), "404"),
        (Status(429, "insufficient_quota"), "no credit"),
        (Partial("half", "insufficient_quota"), "no credit"),
        (Partial("half", "invalid_request_error"), "scripted"),
        (Status(500, should_retry="false"), "500"),
        (Status(400, "cyber_policy"), r"refused the request \(cyber_policy"),
        (Partial("half", "bio_policy"), r"refused the request \(bio_policy"),
        (Partial("half", "misalignment_policy_violation"), "refused the request"),
        (Status(400, message="prompt is too long"), "--context-tokens"),
        (Status(429, message="Request too large for m on tokens per min"), "above your account's rate limit"),
    ],
)
def test_what_cannot_pass_stops_at_once(ask, failure, message):
    with pytest.raises(FlatstepError, match=f"(?s)gave no reply.*{message}"):
        ask(failure, "never asked for")
    assert len(ask.requests) == 1


def test_a_server_may_ask_for_another_try(ask):
    assert ask(Status(404, should_retry="true"), "done").text == "done"


def test_tries_are_limited(ask):
    with pytest.raises(FlatstepError, match="503"):
        ask(*[Status(503)] * 20)
    assert len(ask.requests) == 5


def test_keep_alives_do_not_hold_a_request_for_ever(ask):
    reply = ask(*[Partial("half", "endless")] * 5, timeout_s=1)
    assert (reply.text, reply.problem) == ("half", "The reply was cut off after --llm-timeout, 1 s.")


def test_a_garbled_stream_is_tried_again_unless_the_reply_was_whole(ask):
    assert ask(Partial("half", "garbled"), Partial("whole", "garbled at the end"), "again").text == "whole"


@pytest.mark.parametrize(
    "typed", ["OPENAI_API_KEY='{}' llm", "curl -H 'Authorization: Bearer {}'", "http://h/v1?api-key={}", "llm -k sk-{}"]
)
def test_a_key_that_is_typed_into_a_flag_is_told_by_its_form(typed):
    assert "dummy" not in redact_typed(typed.format("dummy-key-for-tests"))
    assert (
        redact_typed("API_KEY=$MY_OWN_KEY llm --max-tokens=12345678") == "API_KEY=$MY_OWN_KEY llm --max-tokens=12345678"
    )


@pytest.mark.parametrize(("header", "seconds"), [("7", 7), ("86400", 120), ("in an hour", 120), ("soon", -1)])
def test_retry_after_is_followed_up_to_a_cap(monkeypatch, header, seconds):
    monkeypatch.setattr(retrying, "_BACKOFF", lambda _: -1)
    header = email.utils.formatdate(time.time() + 3600, usegmt=True) if header == "in an hour" else header
    error = SimpleNamespace(response=SimpleNamespace(headers={"retry-after": header}))
    assert retrying._wait(SimpleNamespace(outcome=SimpleNamespace(exception=lambda: error))) == seconds


@pytest.mark.parametrize(("ending", "problem"), [("cut_off", "cut off"), ("refused", "refused")])
def test_a_cut_off_and_a_refusal_are_named(ask, ending, problem):
    assert problem in ask(Partial("half a rep", ending)).problem


def test_a_refusal_keeps_its_category(ask):
    reply = ask(Partial("", "refused"))
    assert reply.last_words
    assert ("(frontier_llm). Not this." if ask.api == "anthropic" else "(content_filter)") in reply.problem


def test_a_key_that_the_server_echoes_is_not_shown(ask, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-key-for-tests")
    with pytest.raises(FlatstepError, match=r"wrong key \[redacted\]"):
        ask(Status(401, message="wrong key dummy-key-for-tests"))


def test_the_default_follows_the_keys(monkeypatch):
    assert choose_llm(None, None)[0] == "none"
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    assert choose_llm(None, None) == ("openai:gpt-6.2-sol", "OPENAI_API_KEY is set")
    assert choose_llm("none", None)[0] == "none"
    assert choose_llm("anthropic:local", "http://127.0.0.1:1")[0] == "anthropic:local"


def test_a_command_reads_the_prompt_and_writes_the_reply():
    assert complete(connect("command:tr a-z A-Z", None), "é ", "abc").text == "é ABC"
    assert complete(connect("command:echo hi", None), "unread" * 100_000).text == "hi\n"
    with pytest.raises(FlatstepError, match=r"exited with 3\. sorry"):
        complete(connect("command:echo sorry >&2; exit 3", None), "")
    with pytest.raises(FlatstepError, match="took more than --llm-timeout"):
        complete(connect("command:sleep 600", None), "", timeout_s=0.1)


def test_a_command_ends_with_a_killed_controller(tmp_path):
    program = "from tests.agent.llm.test_providers import *; complete(connect(sys.argv[1], None), '')"
    command = f"command:sleep 600 & echo $! > {tmp_path}/pid; wait"
    with subprocess.Popen([sys.executable, "-c", program, command], cwd=PROJECT) as controller:
        wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        sleeper = psutil.Process(int((tmp_path / "pid").read_text()))
        controller.kill()
    wait_until(lambda: not is_alive(sleeper), 60)
