"""What one team's sandbox holds on one machine, whichever way it is made."""

from dataclasses import dataclass
from pathlib import Path

from flatten.jobs.sandbox.build_cache import BuildCache
from flatten.workers.torchrun import EXCHANGE, STAGED

_GPU_DEVICES = ("nvidia*", "gdrdrv", "kfd", "dri", "dxg")


@dataclass(frozen=True)
class BoxPlan:
    """`needed` and `granted` are as in `view.mounts`."""

    scratch: Path
    needed: list[str]
    granted: list[str]
    on_gpu: bool
    is_spread: bool

    @property
    def exchange(self) -> Path:
        return self.scratch / EXCHANGE

    def readable(self, cache: BuildCache) -> tuple[list[Path], list[Path]]:
        """All that is needed, and all that is granted."""
        return [Path.cwd(), *map(Path, self.needed)], [self.scratch / STAGED, cache.shelf, *map(Path, self.granted)]

    def devices(self, folder: Path = Path("/dev")) -> list[Path]:
        patterns = (*_GPU_DEVICES, *(["infiniband"] if self.is_spread else [])) if self.on_gpu else ()
        return [device for pattern in patterns for device in sorted(folder.glob(pattern))]
