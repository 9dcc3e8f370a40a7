"""Servers that differ from the providers' own, in the words that they use."""

import sys

import anyio
import pytest

from agent.choices.usage import Tariff, Usage
from agent.llm.providers import connect, retrying
from agent.llm.providers.exchange import MOST_CHARACTERS, TOO_LONG, Request
from agent.llm.providers.retrying import Retrier
from flatstep.errors import FlatstepError
from tests.llm_server import Events, Status, scripted_server


@pytest.fixture
def ask(monkeypatch):
    monkeypatch.setattr(retrying, "_BACKOFF", lambda _: 0)

    def ask(api, *script, path="", prompt="the file"):
        with scripted_server(*script) as (address, ask.requests):
            provider = connect(api if ":" in api else f"{api.split()[0]}:m", None if ":" in api else address + path)
            if "responses" in api:
                provider.use_responses = True
            request = Request(("the rules", prompt), 5000, "high", 60)
            return anyio.run(Retrier("m", provider, 2, print).ask, request, lambda _: None, lambda: None)

    return ask


def chat(content, reason="stop", prompt_tokens=11):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 1}
    return Events([{"choices": [{"index": 0, "delta": {"content": content}, "finish_reason": reason}], "usage": usage}])


@pytest.mark.parametrize("api", ["anthropic", "openai", "openai responses", "command:yes", "command:yes | tr -d '\\n'"])
def test_a_reply_beyond_the_limit_is_not_read(ask, api):
    reply = ask(api, "x" * (MOST_CHARACTERS + 1))
    assert (reply.text, reply.problem) == ("", TOO_LONG)


def test_a_reply_at_the_limit_is(ask):
    assert len(ask(f"command:{sys.executable} -c \"print('é' * {MOST_CHARACTERS - 1})\"").text) == MOST_CHARACTERS


def test_a_rejected_cache_lifetime_is_known_by_its_field(ask):
    rejected = Status(
        400, message="Invalid value: '12h'. Supported values are: '30m'.", param="prompt_cache_options.ttl"
    )
    assert ask("openai responses", rejected, "reply").text == "reply"
    assert ask.requests[1]["prompt_cache_options"] == {"mode": "explicit"}


def test_a_limit_that_the_context_cannot_hold_is_dropped(ask):
    rejected = Status(400, message="'max_tokens' or 'max_completion_tokens' is too large: 5000.")
    assert ask("openai", *[rejected] * 3, "reply").text == "reply"
    assert [sum("max_" in name for name in request) for request in ask.requests] == [2, 1, 1, 0]


def test_a_limit_above_the_models_own_is_named(ask):
    with pytest.raises(FlatstepError, match="--max-output-tokens"):
        ask("anthropic", Status(400, message="max_tokens: 5000 > 4096"))


def test_a_claude_without_adaptive_thinking_gets_a_budget(ask):
    assert ask("anthropic", Status(400, message="adaptive thinking is not supported on this model"), "a").text == "a"
    assert ask.requests[1]["thinking"] == {"type": "enabled", "budget_tokens": 2500}
    assert "output_config" not in ask.requests[1]


@pytest.mark.parametrize("ending", ["", "/chat/completions"])
def test_an_address_keeps_its_query(ask, ending):
    ask("openai", "reply", path=f"/openai/deployments/m{ending}?api-version=2024-10-21")
    assert ask.requests.paths == ["/openai/deployments/m/chat/completions?api-version=2024-10-21"]


@pytest.mark.parametrize(("read", "is_cut"), [(4096, True), (16384, True), (21000, False), (11, False)])
def test_a_prompt_whose_start_was_dropped_stops_the_run(ask, read, is_cut):
    reply = ask("openai", chat("reply", prompt_tokens=read), prompt="x = y\n" * 10_000)
    assert ("OLLAMA_CONTEXT_LENGTH" in (reply.last_words or "")) == bool(reply.problem) == is_cut


def test_half_a_reply_is_asked_for_again(ask):
    assert ask("openai", chat("half", "abort"), "whole").text == "whole"


def test_a_reply_may_come_in_parts(ask):
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "reply"}]
    assert ask("openai", chat(parts)).text == "reply"


def test_our_fault_in_the_middle_of_a_stream_is_not_tried_again(ask):
    with pytest.raises(FlatstepError, match="no such field"):
        ask("openai", Events([{"error": {"message": "no such field", "code": 400}}]), "never asked for")


def test_open_weights_on_another_server_have_no_published_price():
    assert Tariff("openai:gpt-oss-120b", is_hosted=False).cost(Usage(input_tokens=1000)) is None
