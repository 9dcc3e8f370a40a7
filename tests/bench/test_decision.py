"""The decision rule, on simulated timings."""

import math
import random
from collections import Counter

import pytest

from bench.decision import Pair, PromotionRule, is_unproven_gain, median_interval, noise

RULE = PromotionRule()


def simulate(chance, gain, spread, pair_s=0.04, outliers=0.05, process_spread=0.003):
    """One judgement. Each run's processes have a bias of their own, and some calls are preempted."""

    def call():
        return math.exp(chance.gauss(0, spread / math.sqrt(2))) * (3 if chance.random() < outliers else 1)

    runs = []
    while not runs or RULE.verdict(runs) is None:
        pairs, bias = [], math.exp(chance.gauss(0, process_spread))
        while RULE.wants_more(pairs, pair_s):
            pairs += [Pair(gain * bias * call(), call()) for _ in range(2)]
        runs.append(pairs)
    return RULE.verdict(runs), runs


def verdicts(trials, **conditions):
    chance = random.Random(0)
    return Counter(simulate(chance, **conditions)[0] for _ in range(trials))


@pytest.mark.parametrize(("spread", "pair_s"), [(0.01, 0.04), (0.05, 0.04), (0.3, 0.04), (0.1, 4.0)])
def test_an_identical_file_is_neither_promoted_nor_called_slower(spread, pair_s):
    counts = verdicts(200, gain=1.0, spread=spread, pair_s=pair_s)
    assert counts["faster"] == 0 and counts["slower"] <= 2


def test_a_true_gain_of_3_percent_is_promoted():
    assert verdicts(100, gain=1.03, spread=0.05)["faster"] >= 95


def test_a_gain_below_the_threshold_is_inconclusive():
    assert verdicts(100, gain=1.003, spread=0.01)["inconclusive"] >= 99


def test_a_loss_is_slower_after_one_run():
    verdict, runs = simulate(random.Random(0), gain=0.8, spread=0.05)
    assert (verdict, len(runs)) == ("slower", 1)


def test_even_a_clear_gain_takes_every_run():
    verdict, runs = simulate(random.Random(0), gain=2.0, spread=0.01)
    assert (verdict, len(runs)) == ("faster", 3)


def test_one_run_below_the_threshold_rejects():
    fast, flat = [Pair(1.2, 1)] * 50, [Pair(1.009, 1)] * 50
    assert RULE.verdict([fast, fast]) is None
    assert RULE.verdict([fast, fast, flat]) == "inconclusive"


def test_a_small_gain_takes_twice_the_runs():
    small = [Pair(1.02, 1)] * 50
    assert [RULE.verdict([small] * count) for count in (3, 5, 6)] == [None, None, "faster"]


def test_a_small_loss_takes_every_run():
    small, flat = [Pair(0.98, 1)] * 50, [Pair(0.995, 1)] * 50
    assert [RULE.verdict(runs) for runs in ([small], [small] * 3, [small, flat])] == [None, "slower", "inconclusive"]


def test_the_luck_of_processes_is_no_gain_and_seldom_a_loss():
    counts = verdicts(1000, gain=1.0, spread=0.02, process_spread=0.012)
    assert counts["faster"] == 0 and counts["slower"] <= 15


def test_good_medians_are_not_enough_without_the_interval():
    scattered = [Pair(ratio, 1) for ratio in (0.5, 0.6, 0.7, 1.05, 1.05, 1.4, 1.5, 1.6)]
    assert [RULE.verdict([scattered] * count) for count in (6, 11, 12)] == [None, None, "inconclusive"]


def test_a_gain_on_a_busy_machine_is_measured_for_longer():
    assert verdicts(60, gain=1.08, spread=0.4, process_spread=0.03)["faster"] >= 45


def test_a_timing_that_noise_spoilt_is_made_up_for_by_more_than_a_promotion_takes():
    fast, spoilt = [Pair(1.2, 1)] * 50, [Pair(ratio, 1) for ratio in (0.5, 0.9, 1.0, 1.3, 1.6)] * 4
    assert [RULE.verdict([spoilt, *[fast] * count]) for count in range(8)] == [*[None] * 7, "faster"]
    assert RULE.verdict([spoilt, *[fast] * 6, spoilt, fast, fast]) is None, "the last three must all gain"
    lucky, unlucky = [Pair(1.02, 1)] * 50, [Pair(ratio, 1) for ratio in (0.5, 0.9, 0.95, 1.3, 1.6)] * 2
    assert RULE.verdict([unlucky] * 2 + [lucky] * 10) == "inconclusive", "the timings differ by more than they gain"
    assert RULE.verdict([spoilt] * 3) == "inconclusive"


@pytest.mark.parametrize(
    ("value", "interval", "expected"),
    [(1.17, (0.77, 1.78), True), (1.17, None, True), (1.17, (1.1, 1.2), False), (0.9, (0.77, 1.78), False)],
)
def test_a_gain_is_unproven_while_its_interval_allows_for_none(value, interval, expected):
    assert is_unproven_gain(value, interval) == expected


def test_noise_takes_more_pairs_and_a_slow_step_fewer():
    def pairs(**conditions):
        chance = random.Random(0)
        return sum(len(simulate(chance, gain=1.03, **conditions)[1][0]) for _ in range(20)) / 20

    assert pairs(spread=0.01, pair_s=4.0) < pairs(spread=0.01) < pairs(spread=0.15)


def test_the_interval_is_the_sign_tests():
    assert median_interval(range(1, 21), 0.95) == (10.5, 6, 15)
    assert median_interval(range(10)).low == -math.inf


def test_noise_is_a_standard_deviation_that_ignores_outliers():
    chance = random.Random(0)
    pairs = [Pair(math.exp(chance.gauss(0, 0.02)), 1) for _ in range(2000)] + [Pair(50, 1)] * 10
    assert noise(pairs) == pytest.approx(0.02, rel=0.1)
