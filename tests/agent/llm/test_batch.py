"""Requests that run side by side, with no workload."""

import signal
import threading
from functools import partial

import psutil
import pytest

from agent.choices.limits import Limits
from agent.choices.options import LLMOptions
from agent.llm.batch import Batch
from agent.llm.providers import connect
from agent.llm.providers.cancelling import Cancelled
from agent.llm.providers.exchange import Reply, Request
from agent.llm.providers.retrying import Retrier
from flatstep.errors import FlatstepError
from tests.commands import is_alive, wait_until
from tests.llm_server import Partial, Status, Together, scripted_server

pytestmark = pytest.mark.usefixtures("interruptible")


def interrupted(provider, replies, is_under_way):
    """Asks for `replies`, and presses Ctrl-C. Returns when each request has ended."""
    batch, ended = Batch(), []

    def ask(reply):
        try:
            provider.ask(Request(("prompt",), 100, None, 3600, batch.cancellation), reply)
        finally:
            ended.append(reply)

    def press():
        wait_until(is_under_way)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        batch.run([*(partial(ask, reply) for reply in replies), press])
    wait_until(lambda: len(ended) == len(replies), 60)
    with pytest.raises(Cancelled), batch.turn():
        pytest.fail("a request could still write to the log")


@pytest.mark.parametrize("api", ["anthropic", "openai chat", "openai responses"])
def test_ctrl_c_hangs_up_on_streams_that_would_never_end(api):
    replies = [Reply(), Reply()]
    with scripted_server(*[Partial("so far", "endless")] * 2) as (address, _):
        provider = connect(f"{api.split()[0]}:m", address)
        if "responses" in api:
            provider.use_responses = True
        interrupted(provider, replies, lambda: all(reply.has_begun for reply in replies))


def test_ctrl_c_ends_the_children_of_every_command(tmp_path):
    def children():
        return [int(word) for word in (tmp_path / "pids").read_text().split()]

    (tmp_path / "pids").touch()
    provider = connect(f"command:sleep 600 & echo $! >> {tmp_path}/pids; wait", None)
    interrupted(provider, [Reply(), Reply()], lambda: len(children()) == 2)
    wait_until(lambda: not any(is_alive(each) for each in psutil.process_iter() if each.pid in children()), 60)


def test_a_setting_that_is_rejected_in_several_requests_gives_way_once():
    rejection, said = Status(400, message="ttl is not supported"), []
    with scripted_server(Together(*[rejection] * 3), *["a reply"] * 3) as (address, requests):
        retrier = Retrier("m", connect("anthropic:m", address), 0, said.append)
        asked = [Request(("rules", f"This is request {n} of 3"), 100, None, 60) for n in (1, 2, 3)]
        assert Batch().run([partial(retrier.ask, each, print, lambda: None) for each in asked]) == []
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
