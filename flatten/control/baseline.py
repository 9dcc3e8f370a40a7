"""Flatten a workload and commit its baseline, without ever losing optimized files."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

from flatstep.errors import FlatstepError
from flatstep.files.damage import require_whole_rank_file
from flatstep.files.manifest import Manifest
from flatstep.files.rank_files import RankFiles, constants_name, manifest_name, rank_file_name, support_names
from flatstep.files.settings import settings_text
from flatstep.files.stored import StoredWorkload
from flatten.control.proof import proven_files
from flatten.control.session import Session
from flatten.kit import kit_files


def ensure_baseline(session: Session, *, may_restart: bool = False) -> None:
    """Flatten, unless the optimized files are there and were traced with these settings.

    With `may_restart`, optimized files of other settings move to `superseded/`. Otherwise they are an error.
    """
    stored = session.stored
    for path in (*stored.flattened.glob(f"{stored.name}_rank*.py"), *stored.optimized.glob(f"{stored.name}_rank*.py")):
        require_whole_rank_file(path)
    if not _has_files(session, stored.optimized):
        flatten(session)
    elif changes := _changed_settings(session):
        if may_restart:
            session.say(f"The settings have changed ({'; '.join(changes)}), so {stored} is flattened again")
        flatten(session, restart=may_restart)
    elif not session.repository.has_commits:  # the files were copied here, and a worktree needs a commit
        paths = [stored.settings_file, *_own_files(session, stored.flattened), *_own_files(session, stored.optimized)]
        session.repository.commit({path: path.read_bytes() for path in paths if path.exists()}, f"Add {stored}")


def flatten(session: Session, *, restart: bool = False) -> str:
    """Write and commit the baseline, and return the commit. Nothing is written unless it equals eager.

    Optimized files are kept. With `restart` they move to `superseded/` and the baseline takes their place.
    """
    stored = session.stored
    if has_own_work(session) and not restart and (changes := _changed_settings(session)):
        raise FlatstepError(
            f"The optimized files of {stored} were made with other settings ({'; '.join(changes)}). "
            "`flatstep loop` with the new settings carries their patches over. Or give those settings a --name of "
            "their own, or move the old files to superseded/ by passing the settings to: "
            f"{stored.flatten_command('--restart')}"
        )
    return _commit(session, _keep_measured_peak(session, *proven_files(session)), restart)


def restart_if_changed(session: Session, finding: str, gives_other_bits: bool) -> bool:
    """For optimized files that have failed against eager. Returns whether they were moved to `superseded/`.

    They stay if the model and the conditions are as they were, and the fault may be an edit that is still under way
    or something that this machine lacks, such as a compiler.
    """
    stored = session.stored
    session.say(finding.partition("\n")[0])
    files, manifest = proven_files(session)
    earlier = session.manifest(stored.optimized)
    facts = ("conditions", "params", "buffers", "batch", "frozen", "update")
    is_same = files.sources == session.read(stored.flattened).sources
    is_same &= all(getattr(manifest, fact) == getattr(earlier, fact) for fact in facts)
    if is_same and (not gives_other_bits or session.repository.has_changes(_own_files(session, stored.optimized))):
        return False
    _commit(session, _keep_measured_peak(session, files, manifest), restart=True)
    return True


def superseded(stored: StoredWorkload) -> list[Path]:
    """The folders of the workload's earlier optimized files, the oldest first."""
    pattern = re.compile(rf"{re.escape(stored.name)}_(\d+)")
    found = ((pattern.fullmatch(folder.name), folder) for folder in stored.folder.glob("superseded/*/"))
    return [folder for _, folder in sorted((int(match[1]), folder) for match, folder in found if match)]


def generation_of(stored: StoredWorkload) -> str:
    """Changes whenever the workload starts anew, even from a baseline that it has had before."""
    return f"{len(superseded(stored))}-{RankFiles.read(stored.flattened, stored.name, 1).digest}"


def _commit(session: Session, files: RankFiles, restart: bool) -> str:
    stored, keep = session.stored, has_own_work(session)
    earlier = _own_files(session, stored.flattened)
    if keep and restart and earlier and session.repository.has_changes(earlier):
        # Carrying patches over needs the baseline that they were written for.
        paths = [*earlier, *_own_files(session, stored.optimized)]
        session.repository.commit({path: path.read_bytes() for path in paths}, f"Add {stored}")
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
    session.has_flattened = True
    return session.repository.commit(contents, f"Flatten {stored}")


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
    names += support_names(name)
    return [folder / file for file in names if (folder / file).exists()]


def _has_files(session: Session, folder: Path) -> bool:
    return any(path.name not in kit_files(session.stored.name) for path in _own_files(session, folder))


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
