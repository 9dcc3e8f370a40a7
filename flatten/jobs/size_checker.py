"""The job that steps at given sizes, both eagerly and through rank files."""

from typing import Any

from flatstep.errors import FlatstepError
from flatstep.training.runtime.size_checks import surroundings_of
from flatstep.workloads.recorded import Recorded
from flatten.jobs.sampler import Sampler


class SizeChecker(Sampler):
    """It keeps the eager step when a file is loaded."""

    def __init__(self, key: int, **job: Any) -> None:
        super().__init__(key, **job)
        self._eager = self.rank.step
        self._typical_texts: dict[str, str] | None = None

    def sample_eagerly(self, **draw: Any) -> dict[str, str]:
        loaded, self.rank.step = self.rank.step, self._eager
        if self._typical_texts is None and isinstance(self.setup.workload, Recorded):
            self.sample(0, part="model")
            self._typical_texts = self._output_texts()
        digests = self.sample(**draw)
        self.rank.step = loaded
        if self._output_texts() != self._typical_texts:
            raise FlatstepError("The model returns other numbers or text than at the typical size.")
        return digests

    def surroundings(self) -> str:
        if isinstance(self.setup.workload, Recorded):
            self.sample_eagerly(seed=0, part="model")
        return surroundings_of(self.rank.model, self.setup.mesh.device, self._typical_texts)

    def _output_texts(self) -> dict[str, str] | None:
        return self.setup.workload.loss.output_texts if isinstance(self.setup.workload, Recorded) else None
