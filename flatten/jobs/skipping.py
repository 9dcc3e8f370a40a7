"""Make the eager model leave out the layers that a rank file's short step does; see `flatstep.files.layer_loops`."""

from collections.abc import Collection
from typing import Any

from flatstep.workloads.workload import Workload


def skip_layers(workload: Workload, skipped: Collection[str]) -> None:
    """From now on, each of these blocks returns what the block before it has returned.

    That suits a model whose blocks pass their outputs on. For any other, the short steps of eager and of a file
    differ, so a caller first compares them on ordinary inputs.
    """
    last: list[Any] = [None]

    def keep_output(_block: Any, _arguments: Any, output: Any) -> None:
        last[0] = output

    for name, block in workload.named_blocks().items():
        if f"{name}." in skipped:
            block.forward = lambda *_, **__: last[0]
        else:
            block.register_forward_hook(keep_output)
