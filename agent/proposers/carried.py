"""Offer the patches that were promoted before the settings, the model or torch changed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from agent.attempts.history import History, before_and_after
from agent.carrying.candidates import Ground, Porter
from agent.carrying.porting import port
from agent.carrying.predecessors import (
    Patch,
    Predecessor,
    idea_of,
    joined,
    keys_held,
    patches_in,
    predecessors,
    to_offer,
)
from agent.llm.edits import BadReply
from agent.log.events import Carried, Carrying, Inherited
from agent.log.run_log import CARRIED, Attempt, RunLog
from agent.proposing.proposal import Context, Proposal, Proposer
from bench.result import BYTE_EQUAL
from flatstep.files.manifest import Manifest
from flatstep.files.rank_files import RankFiles
from flatten.control.session import Session

_AT_ONCE = "all"
_ALREADY = "The file has it already."


class _Item(NamedTuple):
    number: int
    old: Predecessor
    patch: Patch


class Carrier:
    """Proposes each inherited patch in turn, in a few forms, until one of them is byte-equal.

    An attempt's source lists the patches in it, as in `carried:2+3`. So the log says how far a run has come.
    """

    def __init__(self, session: Session, history: History, is_on: bool) -> None:
        self._session, self._history, self._is_on = session, history, is_on
        self._found: list[Predecessor] = []
        self._items: list[_Item] = []

    def plan(self, log: RunLog) -> None:
        """Log what is to be carried over. A resumed run keeps to its list."""
        if not self._is_on or (not log.carrying and self._history.has_carried()):
            return
        self._found = predecessors(self._session)
        if not log.carrying and (patches := list(self._missing())):
            log.append(Carrying(generation=self._history.generation, patches=patches))
        known = {(old.origin, patch.key): (old, patch) for old in self._found for patch in old.patches}
        for number, each in enumerate(log.carrying.patches if log.carrying else [], 1):
            if (each.origin, each.key) in known:
                self._items.append(_Item(number, *known[each.origin, each.key]))
            elif number not in log.carried:
                log.append(Carried(patch=number, idea=each.idea, held=False, reason=f"{each.origin} has it no more."))

    def before_rewrites(self) -> Proposer:
        """For the patches that were written for a file which no rewrite had touched."""
        return _Early(self)

    def propose(self, context: Context, is_early: bool = False) -> Proposal | None:
        self.conclude(context.log)
        for item in self._items:
            if item.number in context.log.carried:
                continue
            if item.patch.key in keys_held(patches_in(context.incumbent), self._found):
                _settle(context.log, item, True, _ALREADY)
                continue
            if is_early and item.patch.follows_rewrites:
                return None
            context.status(f"Porting patch {item.number}: {item.patch.idea}")
            if proposal := self._all_at_once(item, context, is_early) or self._one(item, context):
                return proposal
        return None

    def conclude(self, log: RunLog) -> None:
        """Log what the last attempt has decided, if it has."""
        last = log.attempts[-1] if log.attempts else None
        if not last or not last.is_carried or last.verdict not in BYTE_EQUAL:
            return
        parts = _parts(last)
        items = [item for item in self._items if str(item.number) in parts]
        if last.promoted:
            together = f" for patches {', '.join(str(item.number) for item in items)} together" if items[1:] else ""
            reason = f"{last.speedup:.3f}x{together}, in attempt {last.number}."
            for item in items:
                if not (item.number in log.carried and log.carried[item.number].held):
                    _settle(log, item, True, reason, last)
        elif items and _AT_ONCE not in parts and items[-1].number not in log.carried:
            reason = f"It is byte-equal, but {last.verdict} at {last.speedup:.3f}x, in attempt {last.number}."
            _settle(log, items[-1], False, reason, last)

    def _missing(self) -> Iterator[Inherited]:
        session = self._session
        present = keys_held(patches_in(session.read(session.stored.optimized)), self._found)
        baseline = session.read(session.stored.flattened).sources[0]
        return (
            Inherited(origin=old.origin, key=patch.key, idea=patch.idea)
            for old, patch in to_offer(self._found, present, baseline)
        )

    def _all_at_once(self, item: _Item, context: Context, is_early: bool) -> Proposal | None:
        """Where no shape has changed, everything is likely to hold, and one attempt can show that."""
        items = [each for each in self._items if each.old is item.old]
        if is_early and any(each.patch.follows_rewrites for each in items):
            return None
        if len(items) < 2 or item is not items[0] or _attempts(context.log, str(item.number)):
            return None
        tried = _attempts(context.log, _AT_ONCE, first=item.number)
        porter = self._porter(item, context)
        if item.old.manifest.batch != Manifest.of(context.incumbent).batch or any(
            each.verdict in BYTE_EQUAL for each in tried
        ):
            return None
        numbers = tuple(each.number for each in items)
        whole = numbers if self._may_replace(item, context) else None
        found = porter.candidates([each.patch for each in items], [Ground(context.incumbent.sources[0])], whole)
        for files, _ in found:
            if _is_new(files, tried):
                return _proposal(context, files, items, f"+{_AT_ONCE}")
        return None

    def _one(self, item: _Item, context: Context) -> Proposal | None:
        """The next form of this patch. When there is none, it is logged as not having held."""
        log, patch = context.log, item.patch
        lacking = [each for each in self._items[: self._items.index(item)] if each.old is item.old]
        lacking = [each for each in lacking if not log.carried[each.number].held]
        riders = [each for each in lacking if (attempt := _deciding(log, each)) and attempt.verdict in BYTE_EQUAL]
        may_replace = riders == lacking and self._may_replace(item, context)
        whole = tuple(each.number for each in riders) if may_replace else None
        tried, porter = _attempts(log, str(item.number)), self._porter(item, context)
        for files, along in porter.candidates([patch], _grounds(context, riders), whole):
            if _is_new(files, tried):
                return _proposal(context, files, [*(each for each in riders if each.number in along), item])
        if porter.changes_nothing:
            _settle(log, item, True, _ALREADY)
        elif tried:
            others = f", and {len(tried) - 1} more of its forms failed too" if tried[1:] else ""
            reason = f"Attempt {tried[0].number} ended as {tried[0].verdict}{others}. {tried[0].feedback}"
            _settle(log, item, False, reason, tried[0])
        else:
            without = "" if riders == lacking else " without the earlier patches that did not hold"
            _settle(log, item, False, f"It does not fit the file{without}. {porter.problem}")
        return None

    def _porter(self, item: _Item, context: Context) -> Porter:
        return Porter(item.old, self._session.read(self._session.stored.flattened).sources[0], context.incumbent)

    def _may_replace(self, item: _Item, context: Context) -> bool:
        """Whether the incumbent has no patch that this predecessor's file lacks."""
        return {patch.key for patch in item.old.patches}.issuperset(patches_in(context.incumbent))


@dataclass
class _Early:
    carrier: Carrier

    def propose(self, context: Context) -> Proposal | None:
        return self.carrier.propose(context, is_early=True)


def _grounds(context: Context, riders: list[_Item]) -> list[Ground]:
    """A patch may build on one that was too slow by itself. And small gains add up, so those come along anyway."""
    log, plain = context.log, Ground(context.incumbent.sources[0])
    ridden, is_gain = plain, True
    for rider in reversed(riders):
        if rider.number not in ridden.riders and (attempt := _deciding(log, rider)):
            with suppress(BadReply):
                source = port(ridden.source, *before_and_after(log, attempt.number))
                ridden = Ground(source, (*ridden.riders, *map(int, _parts(attempt))))
                is_gain &= attempt.is_near_miss
    if ridden is plain:
        return [plain]
    return [ridden, plain] if is_gain else [plain, ridden]


def _parts(attempt: Attempt) -> list[str]:
    return attempt.source.removeprefix(CARRIED).split("+")


def _attempts(log: RunLog, last: str, first: int | None = None) -> list[Attempt]:
    """The carried attempts whose source ends in `last`, and starts with `first` if that is given."""
    ending = (each for each in log.attempts if each.is_carried and _parts(each)[-1] == last)
    return [each for each in ending if first is None or _parts(each)[0] == str(first)]


def _is_new(files: RankFiles, tried: list[Attempt]) -> bool:
    return all(each.digest != files.digest for each in tried)


def _deciding(log: RunLog, item: _Item) -> Attempt | None:
    number = log.carried[item.number].attempt
    return log.attempts[number - 1] if number else None


def _proposal(context: Context, files: RankFiles, items: list[_Item], mark: str = "") -> Proposal:
    source = CARRIED + "+".join(str(item.number) for item in items) + mark
    origin = joined([item.patch.origin for item in items])
    return Proposal(context.incumbent.diff(files), source, idea_of(origin), origin=origin)


def _settle(log: RunLog, item: _Item, held: bool, reason: str, attempt: Attempt | None = None) -> None:
    before, after = (RankFiles(log.started.name, (source,), {}) for source in (item.patch.before, item.patch.after))
    diff, number = "" if held else before.diff(after), attempt.number if attempt else None
    log.append(Carried(patch=item.number, idea=item.patch.idea, held=held, reason=reason, attempt=number, diff=diff))
