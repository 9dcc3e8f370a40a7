"""Put reads and writes of the random state into the trace.

Checkpointing saves the state, and restores it to draw the same dropout masks again. Those calls are no
ops, and a trace without them has the right loss and wrong gradients.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx

from flatstep.errors import FlatstepError
from flatstep.workloads.source_lines import current_line

_MODULES = {"cpu": torch, "cuda": torch.cuda}
_ORIGINALS = {kind: (module.get_rng_state, module.set_rng_state) for kind, module in _MODULES.items()}


@torch.library.custom_op("flatstep::get_rng_state", mutates_args=(), device_types="cpu")
def _get_state(device_type: str, device: torch.device) -> torch.Tensor:
    state: torch.Tensor = _ORIGINALS[device_type][0]()
    return state


@torch.library.custom_op("flatstep::set_rng_state", mutates_args=())
def _set_state(state: torch.Tensor, device_type: str) -> None:
    _ORIGINALS[device_type][1](state)


_get_state.register_fake(lambda *_: torch.empty(0, dtype=torch.uint8))
_set_state.register_fake(lambda *_: None)


@contextmanager
def recording_random_state() -> Iterator[None]:
    def refuse(*_: Any) -> None:
        raise FlatstepError(f"{current_line()} seeds torch's generator inside the step, which a trace cannot hold.")

    with ExitStack() as stack:
        for kind, module in _MODULES.items():
            replacements: dict[str, Any] = {
                "get_rng_state": lambda *_, kind=kind, **__: _get_state(kind, torch.device("cpu")),
                "set_rng_state": lambda state, *_, kind=kind, **__: _set_state(state, kind),
                "manual_seed": refuse,
            }
            stack.enter_context(mock.patch.multiple(module, **replacements))
        yield


def template(node: fx.Node) -> str | None:
    """How a rank file spells this node, if it is one of the two ops."""
    module = "torch.cuda" if "cuda" in node.args else "torch"
    if node.target is torch.ops.flatstep.get_rng_state.default:
        return f"{module}.get_rng_state()"
    return f"{module}.set_rng_state({{v[0]}})" if node.target is torch.ops.flatstep.set_rng_state.default else None


def drop_if_nothing_is_drawn(graph: fx.Graph) -> None:
    if not any(map(_draws, graph.nodes)):
        for node in reversed(graph.nodes):
            if template(node) and not node.users:
                graph.erase_node(node)


def _draws(node: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    parameters = node.target._schema.arguments
    given = {each.name: each.default_value for each in parameters}
    given |= dict(zip(given, node.args, strict=False)) | node.kwargs
    return bool(given.get("dropout_p", True))  # attention has the tag even without dropout
