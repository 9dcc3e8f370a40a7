"""A workload opened for work on its files: its lock held, and its repository and its workers at hand."""

from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path

from flatstep.errors import FlatstepError
from flatstep.files.layer_loops import skippable_layers
from flatstep.files.manifest import Manifest
from flatstep.files.presets import PRESETS
from flatstep.files.rank_files import RankFiles, manifest_name, rank_file_name
from flatstep.files.room import COPIES, free_host_bytes, require_room
from flatstep.files.stored import StoredWorkload
from flatten.control.launcher import Launcher, Say, ignore
from flatten.control.sandboxing import choose_sandbox, refusal, require_sandbox_here
from flatten.store.migration import conceal_values
from flatten.store.repository import Repository
from flatten.workers.pool import Pool, Sandbox


class Session(Launcher):
    """A launcher that also holds the workload's lock and its repository, and runs rank files in a sandbox."""

    def __init__(
        self,
        stored: StoredWorkload,
        say: Say,
        preloads: tuple[str, ...] = (),
        *,
        own_repository: bool = False,
        pool: Pool | None = None,
        project: Path | None = None,
        status: Say = ignore,
    ) -> None:
        """`project` is the user's root, where `stored` lies in a scratch folder."""
        self._own_repository, self._project = own_repository, project or stored.root
        self.has_flattened = False
        """Whether this session has made the baseline, and so has just proven it at the corners of its sizes."""
        super().__init__(stored, say, preloads, pool=pool, status=status)

    def lock(self) -> None:
        """Be the only writer of the workload again."""
        self._locked.enter_context(self.repository.lock(self.stored))

    def unlock(self) -> None:
        """Let other commands work on the files, while the workers stay up."""
        self._locked.close()

    def staged(self, files: RankFiles) -> AbstractContextManager[Path]:
        """A private folder that holds `files`, for workers to load."""
        return self.pool.shared({str(path): data for path, data in files.contents(Path()).items()})

    def read(self, folder: Path) -> RankFiles:
        return RankFiles.read(folder, self.stored.name, self.stored.target.world_size)

    def manifest(self, folder: Path) -> Manifest:
        return Manifest.read(folder / manifest_name(self.stored.name))

    def skippable_layers(self, folder: Path) -> tuple[str, ...]:
        """Those that the short step of the files in `folder` leaves out. A cheap step is always made whole."""
        return skippable_layers(self.read(folder).sources[0]) if self.manifest(folder).is_costly else ()

    @cached_property
    def sandbox(self) -> Sandbox | None:
        return self._choice if isinstance(self._choice, Sandbox) else None

    def require_sandbox(self) -> None:
        """Before any code runs that neither flatstep nor the user has vouched for. `--sandbox off` waives it."""
        if isinstance(self._choice, str):
            raise refusal(self._choice)

    @cached_property
    def _choice(self) -> Sandbox | str | None:
        """Made once, before the first job that could load a rank file."""
        project = [self._project, self.repository.top]
        skippable: tuple[str, ...] = ()
        with suppress(FlatstepError):  # there is no baseline yet
            skippable = self.skippable_layers(self.stored.flattened)
        return choose_sandbox(self, self._by_machine["model"], project, partial(_digests_for, self.stored), skippable)

    def _open(self, stack: ExitStack) -> None:
        target, settings = self.stored.target, self.stored.settings
        if self.stored.machines.sandbox == "on":
            require_sandbox_here()
        if self.model in PRESETS and target.device_type == "cpu":  # fail before the workers start
            itemsize = 2 if settings.dtype == "bfloat16" and not settings.mixed_precision else 4
            rank_bytes = PRESETS[self.model].config.parameters * itemsize // (target.tp * max(target.fsdp, target.ep))
            require_room(target, COPIES * rank_bytes, free_host_bytes() * self.stored.machines.nnodes)
        if self._own_repository:
            self.repository = Repository(self.stored.root, self.say, own=True)
        else:
            self.repository = Repository.of(self.stored, self.say)
        self.repository.require_ready(self.say)
        self._locked = stack.enter_context(ExitStack())
        self.lock()
        if not self._own_repository:
            conceal_values(self.stored, self.repository, self.say)


def _digests_for(stored: StoredWorkload, folder: Path) -> list[str]:
    """A candidate keeps most of the incumbent's kernels, so it may start from a copy of that cache.

    It is no method, since a session that referred to itself would keep its workers after it was dropped.
    """
    has_incumbent = (stored.optimized / rank_file_name(stored.name, 0)).exists()
    folders = (folder, *([stored.optimized] if has_incumbent else []))
    return [RankFiles.read(each, stored.name, stored.target.world_size).digest for each in folders]
