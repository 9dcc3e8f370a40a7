"""The probe of attention with a mask."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from agent.compiler.probing import Probe


class MaskedProbe(Probe):
    """The kit skips the keys that a mask hides, so every other draw gets the mask of a causal model with padding."""

    mask_place = 0
    """Among the inputs."""
    starts_hidden = False
    """Whether the first draw, which is the one that is timed, gets such a mask."""

    def draws(self) -> Iterator[list[Any]]:
        return self._hiding(super().draws())

    def further_draws(self) -> Iterator[list[Any]]:
        return self._hiding(super().further_draws())

    def _hiding(self, draws: Iterator[list[Any]]) -> Iterator[list[Any]]:
        for number, arguments in enumerate(draws, self.starts_hidden):
            mask = arguments[self.mask_place]
            once = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
            (batches, _, queries, keys), places = once.shape, torch.arange(once.shape[-1])
            lengths = torch.linspace(keys, keys / 2, batches).view(-1, 1, 1, 1)
            is_hidden = (places >= lengths) | (places > torch.arange(keys - queries, keys).view(-1, 1))
            if number % 2:
                once.masked_fill_(is_hidden, -math.inf)
            yield arguments
