"""Requests that run side by side, with no workload."""

from functools import partial

import psutil
import pytest

from agent.choices.limits import Limits
from agent.choices.options import LLMOptions
from agent.llm.providers import connect
from agent.llm.providers.exchange import Request
from agent.llm.providers.retrying import Retrier
from agent.llm.under_way import UnderWay
from flatstep.errors import FlatstepError
from tests.commands import is_alive, wait_until
from tests.llm_server import Partial, Status, Together, scripted_server


def started(provider, count, on_waste=print, say=print):
    under_way, retrier = UnderWay(), Retrier("m", provider, 0, say)
    for number in range(1, count + 1):
        request = Request(("rules", f"This is request {number} of {count}"), 100, None, 3600)
        under_way.start(partial(retrier.ask, request, on_waste, lambda: None))
    return under_way


@pytest.mark.parametrize("api", ["anthropic", "openai chat", "openai responses"])
def test_streams_that_would_never_end_are_hung_up_on_and_counted(api):
    replies, wasted = [], []
    with scripted_server(*[Partial("so far", "endless")] * 2) as (address, _):
        provider = connect(f"{api.split()[0]}:m", address)
        provider.use_responses, ask = "responses" in api, provider.ask
        provider.ask = lambda request, reply: replies.append(reply) or ask(request, reply)
        under_way = started(provider, 2, wasted.append)
        wait_until(lambda: [reply.text for reply in replies] == ["so far"] * 2)
        under_way.cancel()
    assert len(wasted) == 2 and not under_way


def test_the_children_of_every_command_end_with_its_request(tmp_path):
    def children():
        return [int(word) for word in (tmp_path / "pids").read_text().split()]

    (tmp_path / "pids").touch()
    under_way = started(connect(f"command:sleep 600 & echo $! >> {tmp_path}/pids; wait", None), 2)
    wait_until(lambda: len(children()) == 2)
    under_way.cancel()
    wait_until(lambda: not any(is_alive(each) for each in psutil.process_iter() if each.pid in children()), 60)


def test_a_setting_that_is_rejected_in_several_requests_gives_way_once():
    rejection, said = Status(400, message="ttl is not supported"), []
    with scripted_server(Together(*[rejection] * 3), *["a reply"] * 3) as (address, requests):
        under_way = started(connect("anthropic:m", address), 3, say=said.append)
        while under_way:
            assert under_way.collect(waits=True) == []
    assert [each["messages"][0]["content"][0]["cache_control"] for each in requests[3:]] == [{"type": "ephemeral"}] * 3
    assert len(said) == 1


def test_the_budget_and_the_patience_bound_a_batch():
    assert Limits(budget=10).attempts_left(spent=7, since_promotion=7, most=8) == 3
    assert Limits(budget=10, patience=4).attempts_left(spent=3, since_promotion=2, most=8) == 2
    assert Limits().attempts_left(spent=99, since_promotion=99, most=8) == 8


@pytest.mark.parametrize("count", [0, 65, "many"])
def test_a_bad_number_of_replies_is_refused(count):
    with pytest.raises(FlatstepError, match="Bad --replies"):
        LLMOptions().updated(replies=count)
