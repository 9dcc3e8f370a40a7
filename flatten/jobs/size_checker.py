"""The job that steps at given sizes, both eagerly and through rank files."""

from typing import Any

from flatten.jobs.sampler import Sampler
from flatten.runtime.size_checks import surroundings_of


class SizeChecker(Sampler):
    """It keeps the eager step when a file is loaded."""

    def __init__(self, key: int, **job: Any) -> None:
        super().__init__(key, **job)
        self._eager = self.rank.step

    def sample_eagerly(self, **draw: Any) -> dict[str, str]:
        loaded, self.rank.step = self.rank.step, self._eager
        digests = self.sample(**draw)
        self.rank.step = loaded
        return digests

    def surroundings(self) -> str:
        return surroundings_of(self.rank.model, self.setup.mesh.device)
