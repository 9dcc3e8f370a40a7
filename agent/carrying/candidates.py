"""The ways in which a predecessor's patches might fit today's file, the likeliest first."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from agent.carrying.numbers import READINGS, Reading, Renumbering
from agent.carrying.porting import port
from agent.carrying.predecessors import Patch, Predecessor
from agent.llm.edits import BadReply
from flatten.store.manifest import Manifest
from flatten.store.rank_files import RankFiles


class Ported(NamedTuple):
    """A candidate."""

    files: RankFiles
    has_riders: bool


class Porter:
    """Ports the patches of one predecessor to one incumbent."""

    def __init__(self, old: Predecessor, baseline: str, manifest: Manifest, incumbent: RankFiles) -> None:
        self._old, self._baseline, self._incumbent = old, baseline, incumbent
        self.numbers = Renumbering(old.baseline, baseline, (old.manifest, manifest))
        self._renumbered = cache(self.numbers.apply)
        self.problem: BadReply | None = None
        """Why the likeliest way did not merge."""
        self.changes_nothing = False

    def candidates(self, patch: Patch, riders: list[Patch], may_replace: bool, with_riders: bool) -> Iterator[Ported]:
        """`riders` are earlier patches that the file lacks. They come along if `patch` needs them, or `with_riders`.

        With `may_replace`, the old file as `patch` left it may take the incumbent's place.
        """
        self.numbers.learn_places([*riders, patch][0].before, self._incumbent.sources[0])
        seen = set()
        for way in self._ways(patch, riders, may_replace, with_riders):
            try:
                source, has_riders = way()
            except BadReply as problem:
                self.problem = self.problem or problem
                continue
            files = self._with_own_constants(source)
            if files.digest == self._incumbent.digest:
                self.changes_nothing = not seen
                return
            if files.digest not in seen:
                seen.add(files.digest)
                yield Ported(files, has_riders)

    def _ways(
        self, patch: Patch, riders: list[Patch], may_replace: bool, with_riders: bool
    ) -> Iterator[Callable[[], tuple[str, bool]]]:
        def merged(reading: Reading, by_function: bool = False) -> tuple[str, bool]:
            try:
                if not with_riders:
                    return self._onto_incumbent([patch], reading, by_function), False
            except BadReply:
                if not riders:
                    raise
            return self._onto_incumbent([*riders, patch], reading, by_function), True

        def whole(reading: Reading) -> tuple[str, bool]:
            old = (self._renumbered(source, reading) for source in (self._old.baseline, patch.after))
            return port(self._baseline, *old, by_function=True), True

        yield from (partial(merged, reading) for reading in READINGS)
        for reading in READINGS:
            if may_replace:
                yield partial(whole, reading)
            yield partial(merged, reading, by_function=True)

    def _with_own_constants(self, source: str) -> RankFiles:
        """`carry_over` gives each rank but the first its own constants, so rank 0 is put in a second time."""
        doubled = replace(self._incumbent, sources=(source, *self._incumbent.sources))
        return replace(doubled, sources=doubled.carry_over(source).sources[1:])

    def _onto_incumbent(self, patches: list[Patch], reading: Reading, by_function: bool) -> str:
        source = self._incumbent.sources[0]
        for patch in patches:
            before, after = (self._renumbered(each, reading) for each in (patch.before, patch.after))
            source = port(source, before, after, by_function=by_function)
        return source
