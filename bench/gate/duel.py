"""One timing: two sides take the same draws in turn, and every call is both timed and checked."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from bench.decision import Pair, PromotionRule
from bench.gate.mismatch import differs_in_values_alone, explain_mismatch
from bench.gate.safety import INSPECTED, Sample
from bench.result import Rejection, Verdict
from bench.side import Call, Draw, Side, call_together
from flatstep.errors import some_of
from flatstep.files.results import differing
from flatstep.files.size import Point
from flatten.control.launcher import new_seed
from flatten.control.progress import counted, time_left
from flatten.control.session import Session
from flatten.ir.stresses import has_reached

_TURN_CALLS = 4
_HELD_CALLS = 3
_MOVE_EVERY = 16


class Unexplained(Rejection):
    """The candidate gave other bits, or died, on `draw`. A fault of memory may be the cause."""

    def __init__(self, verdict: Verdict, feedback: str, draw: Draw, is_own_text: bool = False) -> None:
        super().__init__(verdict, feedback, is_own_text)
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

    def __init__(self, reference: Side, candidate: Side, session: Session, take_turns: bool, is_costly: bool) -> None:
        """With `take_turns`, each side makes a block of calls and then frees its memory for the other."""
        self._can_overlap = session.can_overlap and not take_turns
        self.reference, self.candidate, self._take_turns = reference, candidate, take_turns
        self._status, self._is_costly = session.status, is_costly
        self.samples: list[Sample] = []
        """The untimed calls that an inspection repeats."""
        self.peak_bytes = {reference: 0, candidate: 0}
        """The most memory that any call has taken."""
        self.heaviest: Draw | None = None
        """The draw on which the candidate has taken that."""

    def warm_up(self, explains: bool = True) -> None:
        """Two untimed calls on ordinary inputs. Unless it `explains`, a mismatch comes with no feedback."""
        for draw in (Draw(new_seed(), may_skip=False), self._lean(Draw(new_seed()))):
            self._exchange([draw], warming_up=True, explains=explains)

    def try_stresses(self, stresses: Sequence[Sequence[Draw]]) -> None:
        """Untimed calls on each stress's draws, until one has reached the loss."""
        for draws in counted(self._status, "Checking rare inputs", stresses):
            for draw in draws:
                self._exchange([draw], warming_up=True)
                if len(draws) > 1 and has_reached(draw.stress, self.reference.team.call("last_loss")):
                    break
        if len(self.samples) > 2:  # two calls serve both poisons, so one ordinary call is enough now
            del self.samples[1]

    def try_draws(self, draws: Sequence[Draw], is_inspected: bool = False) -> None:
        """Untimed calls."""
        kept = len(self.samples)
        for draw in counted(self._status, "Checking sizes", draws) if len(draws) > 1 else draws:
            self._exchange([self._lean(draw) if len(draws) > 1 else draw], warming_up=True)
        if not is_inspected:
            del self.samples[kept:]

    def require_separate_calls(self) -> None:
        """Of a file with two halves: a script may do much between a forward and its backward."""
        candidate = self.candidate
        self.reference.release()
        expected = candidate.call(draw := self._lean(Draw(new_seed()))).digests
        candidate.team.cap_memory(None)  # two calls are under way at once
        found = candidate.team.call("disturbed_digests", candidate.allowance.setup_s, seed=draw.seed, part=draw.part)
        candidate.release()
        candidate.team.cap_memory(candidate.allowance.resident_bytes)
        if wrong := differing(expected, found):
            raise Rejection(
                "mismatch",
                f"The {some_of(list(wrong))} changed when other calls came between `forward` and `backward`. All that "
                "`backward` needs must be in `saved`, in new memory that it does not write to and no output shares. "
                "A gradient must be final by the end of the statement of `backward` that puts it into `grads`.",
            )

    def require_fresh_outputs(self) -> None:
        """Hold one call's outputs through later calls, as accumulating gradients does."""
        candidate = self.candidate
        self.reference.release()
        candidate.call(self._lean(Draw(new_seed())))
        candidate.team.call("keep_outputs", candidate.allowance.setup_s)
        for _ in range(_HELD_CALLS):
            candidate.call(self._lean(Draw(new_seed())))
        for rank, names in enumerate(candidate.team.call("overwritten_outputs", candidate.allowance.setup_s)):
            if names:
                raise Rejection(
                    "mismatch",
                    f"On rank {rank}, a later call overwrote the {names[0]} that an earlier call had returned. "
                    "Outputs must be new tensors; scratch buffers may be reused.",
                )
        candidate.release()  # so that the held outputs do not count towards the peak

    def time(
        self, rule: PromotionRule, mix: Sequence[Point | None], stage: str, most_pairs: float = math.inf
    ) -> Timing:
        """The timed calls take the sizes of the `mix` in turn."""
        timing, pair_s = Timing(sizes=len(mix)), 0.0
        for point in [] if self._take_turns or self._is_costly else mix:
            self._exchange([Draw(new_seed(), sizes=point)])  # untimed, so that the allocators' caches are full again
        start = time.monotonic()
        while not timing.reference or (len(timing.reference) < most_pairs and rule.wants_more(timing.pairs, pair_s)):
            for candidate_first in random.sample([False, True], 2):
                first = len(timing.reference)
                numbers = range(first, first + (_TURN_CALLS if self._take_turns else 1))
                draws = [_timed_draw(number, mix) for number in numbers]
                ours, theirs = self._exchange(draws, candidate_first=candidate_first)
                timing.reference += ours
                timing.candidate += theirs
                pair_s = (time.monotonic() - start) / len(timing.reference)
                left = min(rule.planned_pairs(pair_s), most_pairs) - len(timing.reference)
                self._status(stage + (time_left(left * pair_s) if left >= 0 else ", for longer because of noise"))
        return timing

    def _lean(self, draw: Draw) -> Draw:
        """A costly step leaves the optimizer out of a call that only the model's step can tell from others."""
        return draw._replace(part="model") if self._is_costly else draw

    def _exchange(
        self, draws: list[Draw], *, candidate_first: bool = False, warming_up: bool = False, explains: bool = True
    ) -> tuple[list[Call], list[Call]]:
        """Both sides' calls on `draws`, compared."""
        if self._take_turns and not warming_up:
            draws = [Draw(new_seed()), *draws]  # the first call of a turn pays for allocating
        sides = (self.candidate, self.reference) if candidate_first else (self.reference, self.candidate)
        calls: dict[Side, list[Call]] = {}
        # A cheap step would notice what its side's wait for the other does to the CPU's caches.
        if self._can_overlap and (warming_up or self._is_costly):
            together = [call_together(sides, draw, warming_up=warming_up, is_timed=not warming_up) for draw in draws]
            calls = dict(zip(sides, map(list, zip(*together, strict=True)), strict=True))
        for side in () if calls else sides:
            calls[side] = [side.call(draw, warming_up=warming_up) for draw in draws]
            if self._take_turns:
                side.release()
        for draw, ours, theirs in zip(draws, calls[self.reference], calls[self.candidate], strict=True):
            if theirs.peak_bytes > self.peak_bytes[self.candidate]:
                self.heaviest = draw
            for side, call in ((self.reference, ours), (self.candidate, theirs)):
                self.peak_bytes[side] = max(self.peak_bytes[side], call.peak_bytes)
            if theirs.complaint:
                raise Rejection("mismatch", theirs.complaint)
            if differing(ours.digests, theirs.digests):
                feedback = self._explain(draw, ours, theirs) if explains else ""
                raise Unexplained("mismatch", feedback, draw, differs_in_values_alone(ours.digests, theirs.digests))
            if warming_up and draw.stress in INSPECTED:
                self.samples.append(Sample(draw, ours.digests))
            ours.digests = theirs.digests = []
        skipped = int(self._take_turns and not warming_up)
        return calls[self.reference][skipped:], calls[self.candidate][skipped:]

    def _explain(self, draw: Draw, ours: Call, theirs: Call) -> str:
        self._status("Finding where the results first differ")
        return explain_mismatch(self.reference, self.candidate, draw, ours.digests, theirs.digests, self._can_overlap)


def _timed_draw(number: int, mix: Sequence[Point | None]) -> Draw:
    """`number` counts from 0."""
    return Draw(new_seed(), "ordinary" if (number + 1) % _MOVE_EVERY else "moved", sizes=mix[number % len(mix)])
