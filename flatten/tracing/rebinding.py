"""Buffers that a model updates by assignment, as in `self.average = 0.9 * self.average + x`.

A rank file cannot assign to a module. It copies the new value into the buffer, and the ops that read
the old value read a copy of it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import fx, nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from flatstep.errors import FlatstepError
from flatstep.files.layout import Layout
from flatstep.workloads.source_lines import current_line
from flatten.tracing.export import PLACE
from flatten.tracing.recorder import TraceWatcher


@contextmanager
def marking_assignments(model: nn.Module, recorder: TraceWatcher) -> Iterator[None]:
    prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    layouts = {name: str(Layout.of(buffer)) for name, buffer in model.named_buffers()}

    def mark(module: nn.Module, key: str, value: torch.Tensor | None) -> None:
        if module not in prefixes or value is module._buffers.get(key):  # `+=` assigns what is there
            return
        name, layout = prefixes[module] + key, None if value is None else str(Layout.of(value))
        if value is None or layouts.get(name) != layout:
            raise FlatstepError(
                f"{current_line()} sets the buffer {name} to {layout}, and it was {layouts.get(name)}. "
                "A buffer must keep its dtype and shape through a step."
            )
        if value.untyped_storage() is not module.get_buffer(key).untyped_storage():
            recorder.require_own_memory(value)
        recorder.written.add(f"buffer {name}")
        recorder.mark(value, assigns=name)

    with register_module_buffer_registration_hook(mark):
        yield


def turn_into_copies(graph: fx.Graph, buffers: Mapping[str, fx.Node]) -> None:
    positions = {node: number for number, node in enumerate(graph.nodes)}
    marks = [node for node in graph.nodes if "assigns" in node.meta]
    for name in dict.fromkeys(mark.meta["assigns"] for mark in marks):
        buffer = buffers[name]
        if buffer.users:
            first = min([*buffer.users, *(m for m in marks if m.meta["assigns"] == name)], key=positions.__getitem__)
            with graph.inserting_before(first):
                old = graph.call_function(torch.ops.aten.clone.default, (buffer,))
            old.meta = {key: first.meta[key] for key in PLACE} | {"val": buffer.meta["val"]}
            positions[old] = positions[first]
            buffer.replace_all_uses_with(old, lambda user, old=old: user is not old)  # type: ignore[misc]
    for mark in marks:
        mark.target, mark.args = torch.ops.aten.copy_.default, (buffers[mark.meta["assigns"]], mark.args[0])
