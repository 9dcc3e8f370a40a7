"""Where torch keeps the hooks of a model."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

ACCUMULATION = "accumulation hook"
"""One that runs when a gradient is added to `.grad`, which no trace includes."""
OF_MODULES = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


def _asks(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
    output.requires_grad_(True)


def tables(model: nn.Module, is_inside: bool = False) -> Iterator[tuple[str, dict[int, Any]]]:
    """Each table that holds hooks, with words for its place. `is_inside` keeps only those of the inner modules."""
    return ((place, table) for place, table in _all_tables(model, is_inside) if table)


def that_count(registered: list[Any]) -> list[Any]:
    """Some trainers add one more copy of a hook at each step. One that only asks for a gradient does that once."""
    found = [hook for hook in registered if not is_of_target(hook)]
    return [hook for at, hook in enumerate(found) if not (at and _only_asks(hook) and _only_asks(found[at - 1]))]


def _only_asks(hook: object) -> bool:
    if not isinstance(hook, FunctionType):
        return False
    ours, theirs = ((x.co_code, x.co_names, x.co_consts, x.co_argcount) for x in (_asks.__code__, hook.__code__))
    return ours == theirs


def is_of_target(hook: object) -> bool:
    """Those of fully_shard and tp are part of the target, whose layout of the weights is checked."""
    return str(getattr(hook, "__module__", "")).startswith(("torch.distributed.fsdp", "torch.distributed.tensor"))


def _all_tables(model: nn.Module, is_inside: bool) -> Iterator[tuple[str, dict[int, Any] | None]]:
    modules = list(model.named_modules(prefix="model"))[is_inside:]
    for key in OF_MODULES:
        kind = key.replace("_", " ")[:-1]
        yield f"{kind} of every module", getattr(nn.modules.module, f"_global_{key}")
        yield from ((f"{kind} of {name}", table) for name, module in modules if (table := getattr(module, f"_{key}")))
    for name, param in () if is_inside else model.named_parameters(prefix="model"):
        yield f"gradient hook of {name}", param._backward_hooks
        yield f"{ACCUMULATION} of {name}", param._post_accumulate_grad_hooks
        if param.requires_grad and type(param) is nn.Parameter:
            yield f"{ACCUMULATION} of the autograd node of {name}", _on_accumulator(param)


def _on_accumulator(param: Tensor) -> dict[int, Any] | None:
    """Libraries for data parallelism hook in here. Only the handle of a further hook leads to their table."""
    node = get_gradient_edge(param).node
    with node.register_hook(lambda *_: None) as handle:
        table: dict[int, Any] | None = handle.hooks_dict_ref()
    return table
