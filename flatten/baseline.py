"""Flatten a workload: trace it, write the rank files, prove them against eager, and commit them."""

import itertools
from dataclasses import replace
from pathlib import Path

from flatten import kit
from flatten.errors import FlatstepError, some_of
from flatten.folding.file import print_rank_files
from flatten.manifest import Manifest
from flatten.rank_files import RankFiles, constants_name, kit_name, manifest_name, rank_file_name
from flatten.session import Session, new_seed
from flatten.settings import settings_text
from flatten.trace import Trace
from flatten.workers.team import TeamFailure

_CHECKS = 4

Digests = list[dict[str, str]]


def ensure_baseline(session: Session) -> None:
    """Flatten, unless the optimized files are there and were traced with these settings."""
    stored = session.stored
    if not _has_files(session, stored.optimized) or _changed_settings(session):
        flatten(session)
    elif not session.repository.has_commits:  # the files were copied here, and a worktree needs a commit
        paths = [stored.settings_file, *_own_files(session, stored.flattened), *_own_files(session, stored.optimized)]
        session.repository.commit({path: path.read_bytes() for path in paths if path.exists()}, f"Add {stored}")


def flatten(session: Session, *, restart: bool = False) -> str:
    """Write and commit the baseline, and return the commit. Nothing is written unless it equals eager.

    Optimized files are kept. With `restart` they move to `superseded/` and the baseline takes their place.
    """
    stored = session.stored
    keep = has_own_work(session)
    if keep and not restart and (changes := _changed_settings(session)):
        raise FlatstepError(
            f"The optimized files of {stored} were made with other settings ({'; '.join(changes)}). "
            "Give the new settings a --name of their own, or move the old files to superseded/ by passing the "
            f"settings to: {stored.flatten_command('--restart')}"
        )
    files = _trace_and_check(session)
    text = settings_text(stored.settings, stored.settings_file)
    contents: dict[Path, bytes | None] = {stored.settings_file: text.encode()}
    replaced = [stored.flattened] if keep and not restart else [stored.flattened, stored.optimized]
    for folder in replaced:
        contents |= {folder / constants_name(stored.name): None, **files.contents(folder)}
    if keep and restart:
        attic = _unused(stored.folder / "superseded" / stored.name)
        contents |= {attic / path.name: path.read_bytes() for path in _own_files(session, stored.optimized)}
        session.say(f"Moved the earlier optimized files to {attic}")
    elif keep:
        session.say("Kept the optimized files as they are")
    return session.repository.commit(contents, f"Flatten {stored}")


def differing(expected: Digests, found: Digests) -> dict[str, list[int]]:
    """The ranks on which each result differs."""
    ranks: dict[str, list[int]] = {}
    for rank, (ours, theirs) in enumerate(zip(expected, found, strict=True)):
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                ranks.setdefault(name, []).append(rank)
    return ranks


def _trace_and_check(session: Session) -> RankFiles:
    stored, name = session.stored, session.stored.name
    seeds = [new_seed() for _ in range(_CHECKS)]
    # One team at a time: eager and the trace may not fit the device together.
    with session.start_rank() as eager:
        session.say(f"Flattening {stored.settings.model} as {stored}: running it eagerly")
        layouts = eager.call("layouts")[0]
        expected = [eager.call("sample", seed=seed) for seed in seeds]
        if reason := next(filter(None, eager.call("unfit_as_reference")), None):
            raise FlatstepError(f"{stored} cannot serve as a reference: on its own inputs {reason}.")

    session.say("Tracing forward and backward")
    constants = session.pool.scratch / constants_name(name)
    constants.unlink(missing_ok=True)
    with session.start("flatten.tracing.tracer:Tracer") as tracer:
        traced = tracer.call("trace", constants_file=str(constants))
    manifest = Manifest(target=str(stored.target), settings=stored.settings, **layouts, **traced[0]["facts"])
    support = {manifest_name(name): manifest.text().encode(), kit_name(name): Path(kit.__file__).read_bytes()}
    if constants.exists():
        support[constants.name] = constants.read_bytes()
    traces = [Trace.model_validate(each["trace"]) for each in traced]
    files = RankFiles(name, print_rank_files(traces, name, str(stored.target)), support)

    try:
        with session.staged(files) as folder, session.start_rank() as flat:
            flat.call("load", folder=str(folder), name=name)
            found = [flat.call("sample", seed=seed) for seed in seeds]
    except TeamFailure as failure:
        raise FlatstepError(f"The trace of {stored} fails on new inputs, so it was not kept.\n{failure}") from None
    for seed, ours, theirs in zip(seeds, expected, found, strict=True):
        if wrong := differing(ours, theirs):
            raise _explain(session, seed, ours, wrong)
    ops = sum(node.kind in ("op", "view") for node in traces[0].nodes)
    size = f"{ops} ops in {len(files.sources[0]) / 1000:.0f} kB"
    session.say(f"Flattened to {size}, byte-equal to eager on {_CHECKS} new sets of weights and inputs")
    return _keep_measured_peak(session, files, manifest)


def _explain(session: Session, seed: int, expected: Digests, wrong: dict[str, list[int]]) -> FlatstepError:
    with session.start_rank() as eager:
        unstable = differing(expected, eager.call("sample", seed=seed))
    listed = some_of(list(unstable or wrong))
    if unstable:
        return FlatstepError(
            f"{session.stored} does not repeat itself: two eager runs from one seed differ in {listed}. "
            "Draw batches from the generator that is passed in, and keep state in buffers."
        )
    return FlatstepError(f"The trace of {session.stored} differs from eager in {listed}, so it was not kept.")


def _keep_measured_peak(session: Session, files: RankFiles, manifest: Manifest) -> RankFiles:
    """Where nothing else has changed, keep the stored peak, so that MFU figures stay comparable."""
    path = session.stored.flattened / manifest_name(files.name)
    try:
        earlier = Manifest.read(path)
    except FlatstepError:
        return files
    if earlier != manifest.model_copy(update={"measured_peak_tflops": earlier.measured_peak_tflops}):
        return files
    return replace(files, support=files.support | {path.name: path.read_bytes()})


def _own_files(session: Session, folder: Path) -> list[Path]:
    name = session.stored.name
    names = [rank_file_name(name, rank) for rank in range(session.stored.target.world_size)]
    names += [manifest_name(name), kit_name(name), constants_name(name)]
    return [folder / file for file in names if (folder / file).exists()]


def _has_files(session: Session, folder: Path) -> bool:
    return any(path.name != kit_name(session.stored.name) for path in _own_files(session, folder))


def has_own_work(session: Session) -> bool:
    """Whether the optimized files are anything but a copy of the baseline."""
    baseline = {path.name: path.read_bytes() for path in _own_files(session, session.stored.flattened)}
    optimized = _own_files(session, session.stored.optimized)
    return any(baseline.get(path.name) != path.read_bytes() for path in optimized)


def _changed_settings(session: Session) -> list[str]:
    return session.manifest(session.stored.optimized).settings.differences(session.stored.settings)


def _unused(stem: Path) -> Path:
    paths = (stem.with_name(f"{stem.name}_{number}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
