"""One timing: two sides take the same draws in turn, and every call is both timed and checked."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bench.decision import Pair, PromotionRule
from bench.gate.mismatch import explain_mismatch
from bench.gate.safety import INSPECTED, Sample
from bench.result import Rejection, Verdict
from bench.side import Call, Draw, Side, call_together
from flatten.config.stresses import has_reached
from flatten.control.launcher import new_seed
from flatten.errors import some_of
from flatten.ir.results import differing
from flatten.ir.size import Point

_TURN_CALLS = 4
_HELD_CALLS = 3
_MOVE_EVERY = 16
_ANNOUNCED_WAIT_S = 10


class Unexplained(Rejection):
    """The candidate gave other bits, or died, on `draw`. A fault of memory may be the cause."""

    def __init__(self, verdict: Verdict, feedback: str, draw: Draw) -> None:
        super().__init__(verdict, feedback)
        self.draw = draw


@dataclass
class Timing:
    """The timed calls of two sides, from one set of fresh processes."""

    reference: list[Call] = field(default_factory=list)
    candidate: list[Call] = field(default_factory=list)
    sizes: int = 1
    """How many sizes the calls take in turn. The first is the typical one."""

    @property
    def pairs(self) -> list[Pair]:
        return [Pair(a.seconds, b.seconds) for a, b in zip(self.reference, self.candidate, strict=True)]


class Duel:
    """Has two sides step on the same draws, and compares each call's results."""

    def __init__(
        self, reference: Side, candidate: Side, take_turns: bool, mix: Sequence[Point] = (), on_cpu: bool = False
    ) -> None:
        """With `take_turns`, each side makes a block of calls and then frees its memory for the other.

        The timed calls take the sizes of the `mix` in turn.
        """
        self._can_overlap = on_cpu and not take_turns  # for calls that are not timed
        self._mix: Sequence[Point | None] = mix or [None]
        self._reference, self._candidate, self._take_turns = reference, candidate, take_turns
        self.samples: list[Sample] = []
        """The calls of the warm-up that an inspection repeats."""

    def warm_up(self, stresses: Sequence[Sequence[Draw]]) -> None:
        """Untimed calls, on ordinary inputs and on each stress's draws until one has reached the loss."""
        for draws in ([Draw(new_seed())], [Draw(new_seed())], *stresses):
            for draw in draws:
                self._exchange([draw], warming_up=True)
                if len(draws) > 1 and has_reached(draw.stress, self._reference.team.call("last_loss")):
                    break
        if len(self.samples) > 2:  # two calls serve both poisons, so one ordinary call is enough now
            del self.samples[0]

    def try_sizes(self, draws: Sequence[Draw], is_inspected: bool = False) -> None:
        """Untimed calls."""
        kept = len(self.samples)
        for draw in draws:
            self._exchange([draw], warming_up=True)
        if not is_inspected:
            del self.samples[kept:]

    def require_separate_calls(self) -> None:
        """Of a file with two halves: a script may do much between a forward and its backward."""
        candidate = self._candidate
        self._reference.release()
        expected = candidate.call(draw := Draw(new_seed())).digests
        candidate.team.cap_memory(None)  # two calls are under way at once
        found = candidate.team.call("disturbed_digests", candidate.allowance.setup_s, seed=draw.seed)
        candidate.release()
        candidate.team.cap_memory(candidate.allowance.resident_bytes)
        if wrong := differing(expected, found):
            raise Rejection(
                "mismatch",
                f"The {some_of(list(wrong))} changed when other calls came between `forward` and `backward`. All that "
                "`backward` needs must be in `saved`, in new memory that it does not write to and no output shares.",
            )

    def require_fresh_outputs(self) -> None:
        """Hold one call's outputs through later calls, as accumulating gradients does."""
        candidate = self._candidate
        self._reference.release()
        candidate.call(Draw(new_seed()))
        candidate.team.call("keep_outputs", candidate.allowance.setup_s)
        for _ in range(_HELD_CALLS):
            candidate.call(Draw(new_seed()))
        for rank, names in enumerate(candidate.team.call("overwritten_outputs", candidate.allowance.setup_s)):
            if names:
                raise Rejection(
                    "mismatch",
                    f"On rank {rank}, a later call overwrote the {names[0]} that an earlier call had returned. "
                    "Outputs must be new tensors; scratch buffers may be reused.",
                )
        candidate.release()  # so that the held outputs do not count towards the peak

    def time(self, rule: PromotionRule, say: Callable[[str], None] | None) -> Timing:
        timing, pair_s = Timing(sizes=len(self._mix)), 0.0
        for point in [] if self._take_turns else self._mix:
            self._exchange([Draw(new_seed(), sizes=point)])  # untimed, so that the allocators' caches are full again
        start = time.monotonic()
        while not timing.reference or rule.wants_more(timing.pairs, pair_s):
            is_first = not timing.reference
            for candidate_first in random.sample([False, True], 2):
                count = _TURN_CALLS if self._take_turns else 1
                numbers = range(len(timing.reference) + 1, len(timing.reference) + 1 + count)
                draws = [self._timed_draw(number) for number in numbers]
                ours, theirs = self._exchange(draws, candidate_first=candidate_first)
                timing.reference += ours
                timing.candidate += theirs
            pair_s = (time.monotonic() - start) / len(timing.reference)
            planned = rule.planned_pairs(pair_s)
            if say and is_first and planned * pair_s > _ANNOUNCED_WAIT_S:
                say(f"The step is slow, so a timing takes only {planned} pairs, and about {planned * pair_s:.0f} s")
        return timing

    def _timed_draw(self, number: int) -> Draw:
        """`number` counts from 1."""
        stress = "ordinary" if number % _MOVE_EVERY else "moved"
        return Draw(new_seed(), stress, sizes=self._mix[(number - 1) % len(self._mix)])

    def _exchange(
        self, draws: list[Draw], *, candidate_first: bool = False, warming_up: bool = False
    ) -> tuple[list[Call], list[Call]]:
        """Both sides' calls on `draws`, compared."""
        if self._take_turns and not warming_up:
            draws = [Draw(new_seed()), *draws]  # the first call of a turn pays for allocating
        calls: dict[Side, list[Call]] = {}
        sides = (self._reference, self._candidate)
        if warming_up and self._can_overlap:
            together = [call_together(sides, draw, warming_up=True) for draw in draws]
            calls = dict(zip(sides, map(list, zip(*together, strict=True)), strict=True))
        for side in () if calls else sides[:: -1 if candidate_first else 1]:
            calls[side] = [side.call(draw, warming_up=warming_up) for draw in draws]
            if self._take_turns:
                side.release()
        for draw, ours, theirs in zip(draws, calls[self._reference], calls[self._candidate], strict=True):
            if theirs.complaint:
                raise Rejection("mismatch", theirs.complaint)
            if differing(ours.digests, theirs.digests):
                feedback = explain_mismatch(self._reference, self._candidate, draw, ours.digests, theirs.digests)
                raise Unexplained("mismatch", feedback, draw)
            if warming_up and draw.stress in INSPECTED:
                self.samples.append(Sample(draw, ours.digests))
            ours.digests = theirs.digests = []
        skipped = int(self._take_turns and not warming_up)
        return calls[self._reference][skipped:], calls[self._candidate][skipped:]
