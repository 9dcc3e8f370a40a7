"""Find the optimized files that a workload can inherit from, and the patches that made them."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from agent.attempts.history import promoted_files, runs_of
from agent.carrying.origins import origins
from agent.carrying.porting import outline
from agent.llm.edits import BadReply
from flatstep.errors import FlatstepError
from flatstep.files.manifest import Manifest, Origin
from flatstep.files.model_names import RECORDED
from flatstep.files.rank_files import (
    RankFiles,
    manifest_name,
    rank_file_name,
    read_source,
    split_header,
    support_names,
)
from flatstep.files.stored import settings_files
from flatten.control.baseline import superseded
from flatten.control.session import Session
from flatten.store.earlier_versions import committed_versions

Key = tuple[str, int]
"""What a patch is known by in any file that it has been carried to, and how many earlier ones there have that too."""

_OUTSIDE = "edits that were made outside the gate"
_UNJUDGED = Origin(key=_OUTSIDE, idea=_OUTSIDE, patches=1)
_LEAST_LIKENESS = 0.5


class _Version(NamedTuple):
    header: str
    source: str


@dataclass(frozen=True)
class Patch:
    """One change to a predecessor's file that no built-in rewrite made."""

    origin: Origin
    key: Key
    before: str
    after: str
    follows_rewrites: bool

    @property
    def idea(self) -> str:
        return idea_of(self.origin)


@dataclass(frozen=True)
class Predecessor:
    """Earlier optimized files. All code is rank 0's, and names today's kit."""

    origin: str
    """The folder under `superseded/`, or the other workload's name."""
    manifest: Manifest
    baseline: str
    patches: list[Patch]


def joined(parts: list[Origin]) -> Origin:
    """The origin of a candidate that holds all of these."""
    return parts[-1].model_copy(update={"patches": sum(each.patches for each in parts)})


def idea_of(origin: Origin) -> str:
    """The last patch's idea, and how many come along."""
    return f"with {origin.patches - 1} earlier: {origin.idea}" if origin.patches > 1 else origin.idea


def patches_in(files: RankFiles) -> dict[Key, int]:
    """The promotions that were no rewrites, each with how many patches it holds."""
    own = [each for each in origins(files.header, Manifest.of(files)) if each.patches]
    return {key: each.patches for key, each in zip(_keys(own), own, strict=True)}


def keys_held(promoted: dict[Key, int], found: list[Predecessor]) -> set[Key]:
    """The patches that were `promoted`, and those that came along, where their count leaves no doubt."""
    held = list(promoted.items())
    for key, count in held:
        for old in found:
            others = {each for each, _ in held} - {key}
            parts = [(patch.key, patch.origin.patches) for patch in _up_to(old, key) if patch.key not in others]
            if sum(each for _, each in parts) == count:
                held += [part for part in parts if part not in held]
    return {key for key, _ in held}


def to_offer(found: list[Predecessor], present: set[Key], baseline: str) -> Iterator[tuple[Predecessor, Patch]]:
    """Each patch that is not `present`, once. Those before one that is present have been tried already."""
    seen = set(present)
    for old in found:
        start = max((at for at, patch in enumerate(old.patches) if patch.key in present), default=0)
        for patch in (each for each in old.patches[start:] if each.key not in seen):
            # On another baseline, a part may hold where the whole does not.
            for source, part in [(old, patch)] if old.baseline == baseline else _taken_apart(old, patch, found):
                if part.key not in seen:
                    seen.add(part.key)
                    yield source, part


def _taken_apart(old: Predecessor, patch: Patch, found: list[Predecessor]) -> Iterator[tuple[Predecessor, Patch]]:
    """For patches that were promoted together: those of a predecessor that has them one by one, or else the whole."""
    for other in found:
        if (parts := _up_to(other, patch.key)) and parts[-1].origin.patches < patch.origin.patches:
            rest = [each for each in found if each is not old]
            for part in parts:
                yield from _taken_apart(other, part, rest)
            return
    yield old, patch


def predecessors(session: Session) -> list[Predecessor]:
    """Those with patches, the most similar first: the workload's superseded files, and other workloads of its model."""
    stored, baseline = session.stored, session.read(session.stored.flattened).sources[0]
    places = [(stored.name, folder) for folder in reversed(superseded(stored))]
    places += [(name, stored.optimized) for name in settings_files(stored.folder) if name != stored.name]
    logged = cache(partial(_logged_versions, session))
    found, others = list[Predecessor](), list[Predecessor]()
    for name, folder in places:
        if not (folder / rank_file_name(name, 0)).exists():
            continue
        try:
            manifest = Manifest.read(folder / manifest_name(name))
            models = {manifest.settings.model, stored.settings.model}
            if name == stored.name or len(models) == 1 or all(model.startswith(RECORDED) for model in models):
                each = _read(session, name, folder, manifest, baseline, partial(logged, name))
                if name == stored.name:
                    found.append(each)
                elif len(models) == 1 or _likeness(each.baseline, baseline)[0] >= _LEAST_LIKENESS:
                    others.append(each)
        except FlatstepError as problem:
            if name == stored.name:  # another workload's broken file is reported when that workload is used
                session.say(f"Nothing is carried over from {folder}. {problem}")
    # A workload that has gone its own way takes nothing more from the others.
    inherited = {patch.key for each in (*found, *others) for patch in each.patches}
    if inherited.issuperset(patches_in(session.read(stored.optimized))):
        found += others
    with_patches = [each for each in found if each.patches]
    return sorted(with_patches, key=lambda each: (*_likeness(each.baseline, baseline), len(each.patches)), reverse=True)


def _read(
    session: Session, name: str, folder: Path, manifest: Manifest, today: str, logged: Callable[[], dict[str, _Version]]
) -> Predecessor:
    """git has a commit for each promotion, unless its history was squashed or cut short. The runs fill such gaps."""
    stored, file = session.stored, rank_file_name(name, 0)
    versions, baseline = [_Version(*read_source(folder / file))], None
    for committed in committed_versions(session.repository.top, stored, name, folder):
        version = _Version(*split_header(committed.optimized))
        if not versions[0].header.endswith(version.header):
            break
        versions.insert(0, version)
        baseline = committed.baseline or baseline
        if committed.optimized == committed.baseline:
            break
    if baseline is None and folder == stored.optimized:
        baseline = read_source(stored.flattened / file)[1]
    filled = [versions.pop()]
    while filled[0].header or versions:
        header = filled[0].header
        is_next = versions and versions[-1].header in (header, header.partition("\n")[2])
        if not is_next and header in logged():
            filled.insert(0, logged()[header])
        elif versions:
            filled.insert(0, versions.pop())
        else:
            break
    if baseline is None:
        baseline = filled[0].source if len(filled) > 1 and not filled[0].header else today

    def renamed(source: str) -> str:
        for old, new in zip(support_names(name), support_names(stored.name), strict=True):
            source = source.replace(f'"{old}"', f'"{new}"').replace(f"'{old}'", f"'{new}'")
        return source

    chain = [_Version(header, renamed(source)) for header, source in (("", baseline), *filled)]
    origin = name if folder == stored.optimized else f"superseded/{folder.name}"
    return Predecessor(origin, manifest, chain[0].source, _patches(chain, manifest))


def _logged_versions(session: Session, name: str) -> dict[str, _Version]:
    """For the header that each promotion in `runs/` left, the file before that promotion."""
    found = {}
    for log in runs_of(replace(session.stored, name=name), None):
        with suppress(FlatstepError, BadReply, OSError):
            for before, after in pairwise(promoted_files(log)):
                found[after.header] = _version(before)
    return found


def _version(files: RankFiles) -> _Version:
    return _Version(files.header, files.sources[0])


def _patches(versions: list[_Version], manifest: Manifest) -> list[Patch]:
    patches, promoted, follows_rewrites = list[Patch](), list[Origin](), False
    for before, after in pairwise(versions):
        between = origins(after.header.removesuffix(before.header), manifest)
        own = [each for each in between if each.patches]
        promoted += own
        if between and not own:
            follows_rewrites = True
        elif before.source != after.source:
            origin = joined(own) if own else _UNJUDGED
            unjudged = [each.origin for each in patches if each.origin is _UNJUDGED]
            key = _keys(promoted if own else [*unjudged, origin])[-1]
            patches.append(Patch(origin, key, before.source, after.source, follows_rewrites))
    return patches


def _keys(promoted: list[Origin]) -> list[Key]:
    texts = [each.key for each in promoted]
    return [(text, texts[:at].count(text)) for at, text in enumerate(texts)]


def _up_to(old: Predecessor, key: Key) -> list[Patch]:
    keys = [patch.key for patch in old.patches]
    return old.patches[: keys.index(key) + 1] if key in keys else []


def _likeness(old: str, new: str) -> tuple[float, ...]:
    """The share of lines that two baselines have in common: apart from their numbers, and with them."""

    def shares() -> Iterator[float]:
        for spell in (outline, str):
            ours, theirs = (Counter(map(spell, text.split("\n"))) for text in (old, new))
            yield round(2 * (ours & theirs).total() / (ours + theirs).total(), 2)

    return tuple(shares())
