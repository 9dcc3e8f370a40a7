"""One run: two sides take the same draws in turn, and every call is both timed and checked."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bench.contestant import Call, Contestant, Draw
from bench.decision import Pair, Rule
from bench.gate.mismatch import explain_mismatch
from bench.result import Rejection
from flatten.control.launcher import new_seed
from flatten.control.proof import differing

_TURN_CALLS = 4
_HELD_CALLS = 3
_MOVE_EVERY = 16
_ANNOUNCED_WAIT_S = 10


@dataclass
class Run:
    reference: list[Call] = field(default_factory=list)
    challenger: list[Call] = field(default_factory=list)

    @property
    def pairs(self) -> list[Pair]:
        return [Pair(a.seconds, b.seconds) for a, b in zip(self.reference, self.challenger, strict=True)]


class Duel:
    def __init__(self, reference: Contestant, challenger: Contestant, take_turns: bool) -> None:
        """With `take_turns`, each side makes a block of calls and then frees its memory for the other."""
        self._reference, self._challenger, self._take_turns = reference, challenger, take_turns

    def warm_up(self, probes: Sequence[str]) -> None:
        """Untimed calls, on ordinary weights and on the `probes`."""
        for probe in ("ordinary", "ordinary", *probes):
            self._exchange([Draw(new_seed(), probe)], warming_up=True)

    def require_fresh_outputs(self) -> None:
        """Hold one call's outputs through later calls, as accumulating gradients does."""
        challenger = self._challenger
        self._reference.release()
        challenger.call(Draw(new_seed()))
        challenger.team.call("keep_outputs", challenger.limits.setup_s)
        for _ in range(_HELD_CALLS):
            challenger.call(Draw(new_seed()))
        for rank, names in enumerate(challenger.team.call("overwritten_outputs", challenger.limits.setup_s)):
            if names:
                raise Rejection(
                    "mismatch",
                    f"On rank {rank}, a later call overwrote the {names[0]} that an earlier call had returned. "
                    "Outputs must be new tensors; scratch buffers may be reused.",
                )
        challenger.release()  # so that the held outputs do not count towards the peak

    def time(self, rule: Rule, say: Callable[[str], None] | None) -> Run:
        run, pair_s = Run(), 0.0
        if not self._take_turns:
            self._exchange([Draw(new_seed())])  # the allocators fill again
        start = time.monotonic()
        while not run.reference or rule.wants_more(run.pairs, pair_s):
            is_first = not run.reference
            for challenger_first in random.sample([False, True], 2):
                count = _TURN_CALLS if self._take_turns else 1
                numbers = range(len(run.reference) + 1, len(run.reference) + 1 + count)
                draws = [Draw(new_seed(), "ordinary" if number % _MOVE_EVERY else "moved") for number in numbers]
                ours, theirs = self._exchange(draws, challenger_first=challenger_first)
                run.reference += ours
                run.challenger += theirs
            pair_s = (time.monotonic() - start) / len(run.reference)
            planned = rule.planned_pairs(pair_s)
            if say and is_first and planned * pair_s > _ANNOUNCED_WAIT_S:
                say(f"The step is slow, so a run takes only {planned} pairs, and about {planned * pair_s:.0f} s")
        return run

    def _exchange(
        self, draws: list[Draw], *, challenger_first: bool = False, warming_up: bool = False
    ) -> tuple[list[Call], list[Call]]:
        """Both sides' calls on `draws`, compared."""
        if self._take_turns and not warming_up:
            draws = [Draw(new_seed()), *draws]  # the first call of a turn pays for allocating
        calls: dict[Contestant, list[Call]] = {}
        for side in (self._reference, self._challenger)[:: -1 if challenger_first else 1]:
            calls[side] = [side.call(draw, warming_up=warming_up) for draw in draws]
            if self._take_turns:
                side.release()
        for draw, ours, theirs in zip(draws, calls[self._reference], calls[self._challenger], strict=True):
            if theirs.complaint:
                raise Rejection("mismatch", theirs.complaint)
            if differing(ours.digests, theirs.digests):
                feedback = explain_mismatch(self._reference, self._challenger, draw, ours.digests, theirs.digests)
                raise Rejection("mismatch", feedback)
            ours.digests = theirs.digests = []
        skipped = int(self._take_turns and not warming_up)
        return calls[self._reference][skipped:], calls[self._challenger][skipped:]
