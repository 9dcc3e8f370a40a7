"""The ways in which a predecessor's patches might fit today's file, the likeliest first."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from agent.carrying.porting import port
from agent.carrying.predecessors import Patch, Predecessor
from agent.llm.edits import BadReply
from flatstep.files.rank_files import RankFiles


class Ground(NamedTuple):
    """A file that a patch may be merged into: the incumbent, or that with `riders`."""

    source: str
    riders: tuple[int, ...] = ()
    """The numbers of earlier patches that are byte-equal, and have gained too little alone."""


class Porter:
    """Ports the patches of one predecessor to one incumbent."""

    def __init__(self, old: Predecessor, baseline: str, incumbent: RankFiles) -> None:
        self._old, self._baseline, self._incumbent = old, baseline, incumbent
        self.problem: BadReply | None = None
        """Why the likeliest way did not merge."""
        self.changes_nothing = False

    def candidates(
        self, patches: Sequence[Patch], grounds: list[Ground], whole: tuple[int, ...] | None
    ) -> Iterator[tuple[RankFiles, tuple[int, ...]]]:
        """Each with its riders.

        Unless `whole` is None, the old file as the patches left it is a candidate too, and those are its riders.
        """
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
        merged = [each for ground in grounds if (each := self._merged(patches, ground))]
        yield from merged
        if whole is not None:  # the old file has the old rewrites' kernels in it, on which the patches may build
            with suppress(BadReply):
                yield Ground(port(self._baseline, self._old.baseline, patches[-1].after, by_function=True), whole)
        if not merged and (by_function := self._merged(patches, grounds[0], by_function=True)):
            yield by_function

    def _merged(self, patches: Sequence[Patch], ground: Ground, by_function: bool = False) -> Ground | None:
        source = ground.source
        try:
            for patch in patches:
                source = port(source, patch.before, patch.after, by_function=by_function)
        except BadReply as problem:
            self.problem = self.problem if by_function else problem
            return None
        return Ground(source, ground.riders)

    def _with_own_constants(self, source: str) -> RankFiles:
        """`carry_over` gives each rank but the first its own constants, so rank 0 is put in a second time."""
        doubled = replace(self._incumbent, sources=(source, *self._incumbent.sources))
        return replace(doubled, sources=doubled.carry_over(source).sources[1:])
