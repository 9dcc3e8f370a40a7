"""The probe of a routine that computes in float32 and rounds its results to bfloat16."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from agent.compiler.probing import Probe
from flatstep.files.layout import Layout

_FEWEST_RESULTS = 4096
_ENOUGH_RESULTS = 1 << 18


class RoundedProbe(Probe):
    """On ordinary values, a wrong order of adding may show in only one of 100,000 rounded results.

    So this makes more draws, and adds some in which the order decides most of a result.
    """

    @staticmethod
    def can_tell(results: Sequence[Layout]) -> bool:
        """Whether its draws give enough results."""
        return max(layout.extent for layout in results) >= _FEWEST_RESULTS

    def _tensors(self) -> Iterator[list[Tensor]]:
        yield from super()._tensors()
        generator = torch.Generator().manual_seed(1)

        def plain(magnitude: float = 1.0) -> list[Tensor]:
            return [self.draw(layout, generator, magnitude, 0.0) for layout in self._inputs]

        # A few large terms of one size swallow the small ones that they meet, and then often cancel.
        for share in (0.3, 0.1, 0.03):
            yield [
                x.copy_(torch.where(torch.rand(x.shape, generator=generator) < share, 4096 * x.sign(), x))
                for x in plain()
            ]
        yield plain(1e19)  # sums of products overflow in one order and not in another
        for _ in range(_ENOUGH_RESULTS // max(layout.extent for layout in self._results)):
            yield plain()
