"""The ways in which a predecessor's patches might fit today's file, the likeliest first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from agent.carrying.numbers import READINGS, Reading, Renumbering
from agent.carrying.porting import port
from agent.carrying.predecessors import Patch, Predecessor
from agent.llm.edits import BadReply
from flatten.store.manifest import Manifest
from flatten.store.rank_files import RankFiles


class Ground(NamedTuple):
    """A file that a patch may be merged into: the incumbent, or that with `riders`."""

    source: str
    riders: tuple[int, ...] = ()
    """The numbers of earlier patches that are byte-equal, and have gained too little alone."""


class Porter:
    """Ports the patches of one predecessor to one incumbent."""

    def __init__(self, old: Predecessor, baseline: str, manifest: Manifest, incumbent: RankFiles) -> None:
        self._old, self._baseline, self._incumbent = old, baseline, incumbent
        self.numbers = Renumbering(old.baseline, baseline, (old.manifest, manifest))
        self._renumbered = cache(self.numbers.apply)
        self.problem: BadReply | None = None
        """Why the likeliest way did not merge."""
        self.changes_nothing = False

    def candidates(
        self, patches: Sequence[Patch], grounds: list[Ground], whole: tuple[int, ...] | None
    ) -> Iterator[tuple[RankFiles, tuple[int, ...]]]:
        """Each with its riders.

        Unless `whole` is None, the old file as the patches left it is a candidate too, and those are its riders.
        """
        for ground in grounds:
            self.numbers.learn_places(patches[0].before, ground.source)
        seen = set[str]()
        for source, riders in self._sources(patches, grounds, whole):
            files = self._with_own_constants(source)
            if files.digest == self._incumbent.digest:
                self.changes_nothing = not seen
                return
            if files.digest not in seen:
                seen.add(files.digest)
                yield files, riders

    def _sources(
        self, patches: Sequence[Patch], grounds: list[Ground], whole: tuple[int, ...] | None
    ) -> Iterator[Ground]:
        merged = [each for ground in grounds if (each := self._merged(patches, ground, READINGS[0]))]
        yield from merged
        fitting = [ground for ground in grounds if any(ground.riders == each.riders for each in merged)]
        for reading in self.numbers.readings[1:]:
            yield from filter(None, [self._merged(patches, (fitting or grounds)[0], reading)])
        for reading in self.numbers.readings:
            # The old file has the old rewrites' kernels in it, on which the patches may build.
            if whole is not None and (source := self._whole(patches[-1], reading)):
                yield Ground(source, whole)
            if not fitting:
                yield from filter(None, [self._merged(patches, grounds[0], reading, by_function=True)])

    def _merged(
        self, patches: Sequence[Patch], ground: Ground, reading: Reading, by_function: bool = False
    ) -> Ground | None:
        source = ground.source
        try:
            for patch in patches:
                before, after = (self._renumbered(each, reading) for each in (patch.before, patch.after))
                source = port(source, before, after, by_function=by_function)
        except BadReply as problem:
            self.problem = problem if reading is READINGS[0] and not by_function else self.problem
            return None
        return Ground(source, ground.riders)

    def _whole(self, patch: Patch, reading: Reading) -> str | None:
        before, after = (self._renumbered(source, reading) for source in (self._old.baseline, patch.after))
        try:
            return port(self._baseline, before, after, by_function=True)
        except BadReply:
            return None

    def _with_own_constants(self, source: str) -> RankFiles:
        """`carry_over` gives each rank but the first its own constants, so rank 0 is put in a second time."""
        doubled = replace(self._incumbent, sources=(source, *self._incumbent.sources))
        return replace(doubled, sources=doubled.carry_over(source).sources[1:])
