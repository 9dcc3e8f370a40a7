"""A workload opened for work: its hardware checked, its lock held, its repository and its workers at hand."""

import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from flatten.hardware import require_hardware
from flatten.manifest import Manifest
from flatten.models.presets import PRESETS
from flatten.models.spec import HF, locate_model
from flatten.rank_files import RankFiles, manifest_name
from flatten.repository import Repository
from flatten.room import COPIES, free_host_bytes, require_room
from flatten.stored import StoredWorkload
from flatten.workers.pool import Pool
from flatten.workers.team import Team

Say = Callable[[str], None]

PRELOADS = ("torch._dynamo", "flatten.tracing.tracer")
HF_PRELOADS = ("transformers.modeling_utils", "transformers.models.auto.modeling_auto", "flatten.models.hf")


def new_seed() -> int:
    """Drawn from the system, so that no candidate can have been written for it."""
    return secrets.randbits(48)


class Session:
    def __init__(
        self,
        stored: StoredWorkload,
        say: Say,
        preloads: tuple[str, ...] = (),
        *,
        own_repository: bool = False,
        pool: Pool | None = None,
    ) -> None:
        """Workers import `preloads` before they fork. A `pool` that is given outlives the session."""
        self.stored, self.say = stored, say
        target, settings = stored.target, stored.settings
        self._model = locate_model(settings.model, stored.root, target)
        require_hardware(target)
        if self._model in PRESETS and target.device_type == "cpu":  # the workers would say so too, but later
            itemsize = 2 if settings.dtype == "bfloat16" and not settings.mixed_precision else 4
            rank_bytes = PRESETS[self._model].config.parameters * itemsize // (target.tp * max(target.fsdp, target.ep))
            require_room(target, COPIES * rank_bytes, free_host_bytes())
        self.repository = Repository(stored.root, say, own_repository)
        self.repository.require_ready(say)
        self._digest_key = new_seed()
        preloads += PRELOADS + (HF_PRELOADS if self._model.startswith(HF) else ())
        with ExitStack() as stack:
            stack.enter_context(self.repository.lock(stored))
            self.pool = pool or stack.enter_context(Pool(target, settings.threads, preloads))
            self._resources: ExitStack | None = stack.pop_all()

    def close(self) -> None:
        resources, self._resources = self._resources, None
        if resources:
            resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_closed(self) -> bool:
        return self._resources is None

    def start(self, job: str, **arguments: Any) -> Team:
        """Fork a team and build `job`, a subclass of `flatten.rank.Job` given as `module:Class`, on each rank."""
        if not self.pool.is_warm:
            count = self.stored.target.world_size
            self.say(f"Starting torchrun with {count} rank{'s' * (count > 1)}")
        team = self.pool.fork()
        settings = self.stored.settings.model_dump()
        team.call("start", job=job, target=str(self.stored.target), settings=settings, model=self._model, **arguments)
        return team

    def start_rank(self, job: str = "flatten.rank:Rank", **arguments: Any) -> Team:
        """Start a subclass of `Rank`. The digests of all teams started here can be compared."""
        return self.start(job, key=self._digest_key, **arguments)

    @contextmanager
    def staged(self, files: RankFiles) -> Iterator[Path]:
        """A private folder that holds `files`, for workers to load."""
        with tempfile.TemporaryDirectory(dir=self.pool.scratch) as folder:
            yield files.write(Path(folder))

    def read(self, folder: Path) -> RankFiles:
        return RankFiles.read(folder, self.stored.name, self.stored.target.world_size)

    def manifest(self, folder: Path) -> Manifest:
        return Manifest.read(folder / manifest_name(self.stored.name))
