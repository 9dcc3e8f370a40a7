"""What a training step is made of."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from flatstep.errors import FlatstepError


@dataclass
class Workload:
    """A model, its batches and its loss.

    >>> Workload(
    ...     model=nn.Linear(8, 1),
    ...     batch=lambda generator: torch.randn(4, 8, generator=generator),
    ...     loss=lambda model, batch: model(batch).square().mean(),
    ... )
    """

    model: nn.Module
    batch: Callable[[torch.Generator], Any]
    """Draws one data-parallel rank's batch from a CPU generator: tensors in any tuples, lists and dicts."""
    loss: Callable[[Any, Any], torch.Tensor]
    """`loss(model, batch)`, a scalar."""
    blocks: Sequence[nn.Module] | None = None
    """The repeated layers: the units of folding, checkpointing and fsdp. Found by default."""
    tp_plan: Mapping[str, Any] | None = None
    """A plan for torch's `parallelize_module`. Targets with tp need one."""
    flops: float | None = None
    """The FLOPs of one data-parallel rank's step, for MFU. By default the traced ops are counted."""
    init: Callable[[str, torch.Tensor, torch.Generator], object] | None = None
    """For parameters and buffers on the meta device: `init(name, shard, generator)` fills one rank's part of one."""
    checkpoint: Callable[[], Mapping[str, torch.Tensor]] | None = None
    """For a model on the meta device: returns whole tensors by name, best memory-mapped. Each rank copies its part."""
    ep_plan: Mapping[str, Any] | None = None
    """As `tp_plan`, for targets with ep. The modules whose parameters it splits are the experts."""
    sizes: Mapping[str, Any] | None = None
    """The sizes that change from call to call, each with its range: `{"B": (1, 8), "T": (17, 256)}`."""

    def named_blocks(self) -> dict[str, nn.Module]:
        if self.blocks is None:
            return dict(find_blocks(self.model))
        names = {module: name for name, module in self.model.named_modules() if name}
        if any(block not in names for block in self.blocks):
            raise FlatstepError("Each of the Workload's blocks must be a submodule of its model.")
        return {names[block]: block for block in self.blocks}


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's parameters and buffers."""
    return dict([*model.named_parameters(), *model.named_buffers()])


def tied_parameters(model: nn.Module) -> dict[str, str]:
    """Each further name of a parameter, with its first."""
    first = {param: name for name, param in model.named_parameters()}
    everywhere = model.named_parameters(remove_duplicate=False)
    return {name: first[param] for name, param in everywhere if first[param] != name}


def set_parameter(model: nn.Module, name: str, param: nn.Parameter) -> None:
    owner, _, key = name.rpartition(".")
    setattr(model.get_submodule(owner), key, param)


def hf_loss(model: Any, batch: dict[str, torch.Tensor]) -> Any:
    """The loss of `hf:` workloads."""
    has_cache = "use_cache" in dir(model.config.get_text_config())  # a read would make its value one to be guarded
    return model(**batch, **({"use_cache": False} if has_cache else {})).loss


def under_autocast(loss: Callable[[Any, Any], torch.Tensor]) -> Callable[[Any, Any], torch.Tensor]:
    def cast_loss(model: nn.Module, batch: Any) -> torch.Tensor:
        with torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
            return loss(model, batch)

    return cast_loss


def find_blocks(module: nn.Module, prefix: str = "", may_be_lone: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """The members of each outermost container in which a class with parameters repeats.

    With `may_be_lone`, a container's only member counts too, as in a pipeline's stage.
    """
    children = list(module.named_children())
    # A ModuleDict with named members is a namespace, not a stack.
    is_numbered = isinstance(module, nn.ModuleDict) and all(name.isdigit() for name, _ in children)
    if is_numbered or isinstance(module, nn.ModuleList | nn.Sequential):
        members = [(name, child) for name, child in children if _can_be_block(child)]
        if may_be_lone and len(members) == 1:
            yield from ((prefix + name, child) for name, child in members)
            return
        classes = Counter(type(child) for _, child in members)
        repeated = {name: child for name, child in members if classes[type(child)] > 1}
        # Stages that all differ in size, as a ResNet's do, would not fold. The layers inside them do.
        sizes = {tuple(param.shape for param in child.parameters()) for child in repeated.values()}
        for name, child in repeated.items():
            inner = list(find_blocks(child, f"{prefix}{name}.")) if len(sizes) == len(repeated) else []
            yield from inner or [(prefix + name, child)]
        children = [(name, child) for name, child in children if name not in repeated]
    for name, child in children:
        yield from find_blocks(child, f"{prefix}{name}.", may_be_lone)


def _can_be_block(module: nn.Module) -> bool:
    is_layer = not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Embedding)
    return is_layer and next(module.parameters(), None) is not None
