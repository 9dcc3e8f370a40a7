"""From paired times to a verdict. Pure functions of numbers, so that they can be tested on simulations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, median, stdev
from typing import Literal, NamedTuple

CONFIDENCE = 0.999
_WORKING_CONFIDENCE = 0.9  # enough to decide that more pairs would not change a timing
_STRICT_CONFIDENCE = 0.9999  # for a rule that looks again after each further timing, and so has more chances to err

_PLANNED_S, _PLANNED_PAIRS = 2.0, 60
_LONGEST_S, _MOST_PAIRS = 10.0, 400
_CLEAR_GAIN = 0.05
_STANDARD_ERRORS = 4
_FEWEST_PAIRS, _FEWEST_UNDER_NOISE = 4, 16
_OVERWHELMING = 1.5
_FEWEST_POOLED_PAIRS = 12  # fewer give no interval at CONFIDENCE


class Pair(NamedTuple):
    """The seconds that the two sides took on the same inputs."""

    reference_s: float
    candidate_s: float


class Median(NamedTuple):
    """A median, with the ends of its confidence interval."""

    value: float
    low: float
    high: float


def median_interval(values: Sequence[float], confidence: float = CONFIDENCE) -> Median:
    """The median with the sign test's interval, which assumes nothing about the noise's distribution."""
    ordered, dropped = sorted(values), _dropped_from_each_end(len(values), confidence)
    if dropped < 0:
        return Median(median(ordered), -math.inf, math.inf)
    return Median(median(ordered), ordered[dropped], ordered[-1 - dropped])


def speedup(pairs: Sequence[Pair], confidence: float = CONFIDENCE) -> Median:
    return Median(*map(math.exp, median_interval(_log_ratios(pairs), confidence)))


def confidence_for(pairs: int) -> float:
    """`CONFIDENCE`, or less where so few pairs give no such interval. For four, their whole range is the interval."""
    return CONFIDENCE if pairs >= _FEWEST_POOLED_PAIRS else min(_WORKING_CONFIDENCE, 1 - 2 / 2.0**pairs)


def noise(pairs: Sequence[Pair]) -> float:
    """The spread of one pair's ratio, as a fraction: a standard deviation that ignores outliers."""
    ratios = _log_ratios(pairs)
    centre = median(ratios)
    return 1.4826 * median(abs(ratio - centre) for ratio in ratios)


@dataclass(frozen=True)
class PromotionRule:
    """Faster means: at least `min_speedup` in each of `timings` timings, and a pooled interval above 1.

    A gain that is small, or within the noise, takes twice as many timings. One that only noise has kept from
    passing gets up to four times as many, and must then clear a stricter interval.
    """

    timings: int = 3
    min_speedup: float = 1.01
    stops_early: bool = False
    """Whether a timing ends before its planned pairs if each of its pairs shows a vast gain, or each a vast loss."""

    def planned_pairs(self, pair_s: float) -> int:
        """The least that a timing takes, when one pair with its checks takes `pair_s`."""
        return max(self._fewest_pairs, min(_PLANNED_PAIRS, int(_PLANNED_S / pair_s)))

    def wants_more(self, pairs: Sequence[Pair], pair_s: float) -> bool:
        """Past its planned pairs, a timing goes on for as long as noise leaves its outcome open."""
        planned = self.planned_pairs(pair_s)
        if len(pairs) < planned:
            return not (self.stops_early and len(pairs) >= self._fewest_pairs and self._is_overwhelming(pairs))
        if len(pairs) >= max(_FEWEST_UNDER_NOISE, 2 * planned, min(_MOST_PAIRS, _LONGEST_S / pair_s)):
            return False
        gain = speedup(pairs, min(_WORKING_CONFIDENCE, confidence_for(len(pairs))))
        if gain.high >= self.min_speedup:
            return gain.low < self.min_speedup
        return gain.high < 1 / self.min_speedup and speedup(pairs).high >= 1  # a loss that is not yet proven

    def verdict(self, timings: Sequence[Sequence[Pair]]) -> Literal["faster", "inconclusive", "slower"] | None:
        """None while it takes another timing. One timing can rule a promotion out; only all of them can earn it."""
        pooled = speedup(_pooled(timings))
        if all(speedup(timing).value >= self.min_speedup for timing in timings):
            # A process can be a few percent luckier than its twin for life, most of all on a busy machine.
            # More pairs only make that luck look certain. More processes average it out.
            is_clear = all(speedup(each).value - 1 >= max(_CLEAR_GAIN, noise(each)) for each in timings[: self.timings])
            needed = self.timings if is_clear else 2 * self.timings
            if len(timings) < needed:
                return None
            if speedup(_pooled(timings[:needed])).low > 1:
                return "faster"
        if self._is_promising(timings):
            if self._is_proven_late(timings):
                return "faster"
            if len(timings) < 4 * self.timings:
                return None
        if pooled.high >= 1 or any(speedup(timing).value >= 1 / self.min_speedup for timing in timings):
            return "inconclusive"
        is_clear = 1 / pooled.value - 1 >= max(_CLEAR_GAIN, noise(timings[0]))
        return "slower" if is_clear or len(timings) >= self.timings else None  # the same luck can look like a loss

    def verdict_so_far(self, timings: Sequence[Sequence[Pair]]) -> Literal["faster", "inconclusive", "slower"]:
        """What the pairs show by themselves. It describes a measurement, and is too little for a promotion."""
        pairs = _pooled(timings)
        gain = speedup(pairs, confidence_for(max(len(pairs), _FEWEST_PAIRS)))
        return (
            "faster"
            if gain.low >= self.min_speedup
            else "slower"
            if gain.high < 1 / self.min_speedup
            else "inconclusive"
        )

    @property
    def _fewest_pairs(self) -> int:
        return max(_FEWEST_PAIRS, math.ceil(_FEWEST_POOLED_PAIRS / self.timings))

    def _is_overwhelming(self, pairs: Sequence[Pair]) -> bool:
        ratios = [pair.reference_s / pair.candidate_s for pair in pairs]
        return min(ratios) > max(_OVERWHELMING, self.min_speedup) or max(ratios) < 1 / _OVERWHELMING

    def _is_promising(self, timings: Sequence[Sequence[Pair]]) -> bool:
        """Whether noise could hide a clear gain in each timing that falls short."""
        gains_overall = speedup(_pooled(timings)).value >= self.min_speedup
        if not gains_overall and len(timings) >= self.timings:
            return False
        confidence = CONFIDENCE if gains_overall else _WORKING_CONFIDENCE
        short = [timing for timing in timings if speedup(timing).value < self.min_speedup]
        return all(speedup(each, confidence).high >= max(self.min_speedup, 1 + _CLEAR_GAIN) for each in short)

    def _is_proven_late(self, timings: Sequence[Sequence[Pair]]) -> bool:
        """Nothing is left out, so the timings that fell short still count against the candidate."""
        values = [speedup(timing).value for timing in timings]
        gains = [value >= self.min_speedup for value in values]
        if sum(gains) <= 2 * self.timings or not all(gains[-self.timings :]):
            return False
        # The pairs' interval cannot tell a gain from lucky processes. How much the timings differ can.
        logs = list(map(math.log, values))
        is_beyond_luck = fmean(logs) > _STANDARD_ERRORS * stdev(logs) / math.sqrt(len(logs))
        return is_beyond_luck and speedup(_pooled(timings), _STRICT_CONFIDENCE).low > 1


def is_unproven_gain(value: float | None, interval: tuple[float, float] | None) -> bool:
    """Whether a speed-up reads as a gain, although its interval allows for none."""
    return (value or 0) > 1 and (interval is None or interval[0] <= 1)


def _pooled(timings: Sequence[Sequence[Pair]]) -> list[Pair]:
    return [pair for timing in timings for pair in timing]


def _log_ratios(pairs: Sequence[Pair]) -> list[float]:
    return [math.log(pair.reference_s / pair.candidate_s) for pair in pairs]


@cache
def _dropped_from_each_end(count: int, confidence: float) -> int:
    """-1 if not even the whole range holds the median with that confidence."""
    dropped, tail = -1, 0
    while (tail := tail + math.comb(count, dropped + 1)) / 2**count <= (1 - confidence) / 2:
        dropped += 1
    return dropped
