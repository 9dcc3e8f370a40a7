import pytest

from agent.providers import Reply, choose_llm, connect
from flatten.errors import FlatstepError
from tests.llm_server import Partial, Status, scripted_server


@pytest.fixture(params=["anthropic", "openai chat", "openai responses"])
def ask(request, monkeypatch):
    monkeypatch.setattr("agent.providers.retrying._BACKOFF", lambda _: 0)

    def ask(*script):
        with scripted_server(*script) as (address, requests):
            provider = connect(f"{request.param.split()[0]}:some-model", address, print)
            if "responses" in request.param:
                provider.use_responses = True
            ask.requests = requests
            return provider.complete("the prompt")

    return ask


def test_a_streamed_reply_is_joined_and_counted(ask):
    assert ask("a whole reply") == Reply("a whole reply", None, 11, 7)
    (request,) = ask.requests
    assert request["model"] == "some-model" and "the prompt" in str(request)
    assert not {"temperature", "top_p", "stop"} & set(request) and not request.get("store")


def test_what_can_pass_is_tried_again(ask):
    assert (
        ask(
            Status(429, message="see your billing page"),
            Status(529),
            Status(500),
            Partial("half a rep", "broken"),
            "done",
        ).text
        == "done"
    )
    assert len(ask.requests) == 5


@pytest.mark.parametrize("status", [Status(401), Status(400), Status(404), Status(429, "insufficient_quota")])
def test_what_cannot_pass_stops_at_once(ask, status):
    with pytest.raises(FlatstepError, match=f"gave no reply.*{status.code}"):
        ask(status, "never asked for")
    assert len(ask.requests) == 1


def test_tries_are_limited(ask):
    with pytest.raises(FlatstepError, match="503"):
        ask(*[Status(503)] * 20)
    assert len(ask.requests) == 8


def test_a_cut_off_is_named(ask):
    assert "cut off" in ask(Partial("half a rep", "cut_off")).problem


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
    assert connect("command:tr a-z A-Z", None, print).complete("é abc").text == "é ABC"
    assert connect("command:echo hi", None, print).complete("unread" * 100_000).text == "hi\n"
    with pytest.raises(FlatstepError, match=r"exited with 3\. sorry"):
        connect("command:echo sorry >&2; exit 3", None, print).complete("")
