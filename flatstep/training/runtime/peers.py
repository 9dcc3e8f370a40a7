"""The ranks that make a step together."""

import torch
import torch.distributed as dist


class Peers:
    """Lets them agree, since ranks that took different paths would wait for each other for ever."""

    def __init__(self, ranks: int) -> None:
        self.are_several = ranks > 1
        # On the host, so that no GPU waits for an answer.
        self._group = dist.new_group(backend="gloo") if self.are_several else None

    def on_any(self, *facts: bool) -> list[bool]:
        if not self.are_several:
            return list(facts)
        dist.all_reduce(counts := torch.tensor(facts, dtype=torch.int32, device="cpu"), group=self._group)
        return list(map(bool, counts.tolist()))
