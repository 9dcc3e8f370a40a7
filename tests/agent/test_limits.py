import pytest

from agent import Exhausted, FlatstepError, Optimizer, Usage
from agent.choices.limits import Limits
from agent.choices.options import LLMOptions
from agent.choices.usage import Tariff, total
from agent.llm.providers import choose_llm
from tests.agent.patches import WRONG
from tests.llm_server import Partial, Status, scripted_server

MILLION = 1_000_000


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1.5h", 5400), ("7H 30min", 27000), ("2 days", 172800)])
def test_times_as_people_write_them(text, seconds):
    assert Limits().updated(max_time=text).max_time == seconds


def test_cached_tokens_cost_less():
    usage = Usage(
        input_tokens=3 * MILLION, cache_read_tokens=MILLION, cache_write_tokens=MILLION, output_tokens=MILLION
    )
    assert Tariff("openai:m", LLMOptions().updated(price="$4, $20, $0.5").price).cost(usage) == 4 + 0.5 + 5 + 20
    published = Tariff("anthropic:claude-haiku-4-5")
    assert published.cost(usage) == pytest.approx(1 + 0.1 + 1.25 + 5) and published.context_tokens == 200_000


@pytest.mark.parametrize(("llm", "dollars"), [("anthropic:claude-opus-5-5", 8), ("openai:gpt-6.1-terra", 2)])
def test_a_write_to_a_long_cache_costs_its_published_price(llm, dollars):
    usage = Usage(input_tokens=1000, cache_write_tokens=1000, long_cache_write_tokens=1000)
    assert Tariff(llm).cost(usage) == pytest.approx(dollars / 1000)


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
def test_each_default_model_has_a_price_and_a_context(provider):
    tariff = Tariff(choose_llm(provider, None, needs_key=False)[0])
    assert tariff.required_cost(Usage(input_tokens=1000)) > 0 and tariff.context_tokens


def test_a_refusal_is_logged_with_its_cost_and_not_asked_again(root, scripted_gate):
    with (
        scripted_server(Partial("", "refused"), "never asked for") as (address, requests),
        Optimizer("cpu", root=root, llm="anthropic:m", base_url=address, rewrites=False, price=(0, MILLION)) as loop,
        pytest.raises(FlatstepError, match=r"refused to answer \(frontier_llm\)"),
    ):
        loop.run(budget=5)
    (attempt,) = loop.log.attempts
    assert (len(requests), attempt.verdict, attempt.usage.cost) == (1, "bad_reply", 7)
    assert "frontier_llm" in attempt.feedback


def test_an_unknown_price_is_never_zero(tmp_path):
    assert Tariff("openai:my-local-model").cost(Usage(input_tokens=5)) is None
    assert total([Usage(cost=1), Usage()]).cost is None
    with pytest.raises(FlatstepError, match="Give --price"):
        Optimizer("cpu", root=tmp_path, llm="command:true", max_cost=5)
    assert not list(tmp_path.iterdir())


def test_each_limit_ends_the_run_and_every_request_is_paid_for(root, scripted_gate):
    script = [Status(503), "no patch", Partial("", "broken"), "none here", WRONG, "nor here", "never asked for"]
    with (
        scripted_server(*script) as (address, requests),
        Optimizer("cpu", root=root, llm="openai:m", base_url=address, rewrites=False, price=(0, MILLION)) as optimizer,
    ):

        def run(**limits):
            return [each.verdict for each in optimizer.run(**limits)], optimizer.log.summary()["stopped"]

        assert run(budget=1) == (["bad_reply"], "--budget 1 is spent.")
        assert run(max_cost=27) == (
            ["bad_reply"],
            "--max-cost 27: $21.00 is spent, and the next reply would take about $7.00.",
        )
        assert run(patience=3)[0] == ["mismatch"]
        assert run(max_time=0.001) == ([], "--max-time of 0.001 s has passed.")
        assert optimizer.step().usage == Usage(input_tokens=11, cache_read_tokens=3, output_tokens=7, cost=7)
        assert (len(requests), len(optimizer.log.usages), optimizer.log.summary()["usage"]["cost"]) == (6, 5, 35)


def test_a_prompt_that_costs_more_than_the_cap_is_not_sent(root, scripted_gate):
    optimizer = Optimizer("cpu", root=root, llm="command:false", rewrites=False, price="1000,1", max_cost=1)
    with optimizer, pytest.raises(Exhausted, match=r"\$0.00 is spent"):
        optimizer.step()
