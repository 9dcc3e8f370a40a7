"""Outputs that depend on each other in eager, though one node of autograd makes them all in a flat call.

An *inner* output is one that the model goes on to use, as it uses the logits for its loss. Its hooks must see the
gradient from inside too. An *aliased* output shares its memory, so a write to it changes another tensor's history.
An output that the script has never sent a gradient into must not have its hooks called with None.
Until its backward pass such an output has the class `Entangled`, which lets the call learn of these things in time.
"""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from flatstep.files.uses import owner_of
from flatstep.training.attaching.eager_graph import EagerGraph, edge_of
from flatstep.training.runtime.hooks import is_of_target
from flatstep.workloads.sharding import local, locals_of
from flatstep.workloads.uses import graph_nodes

_WRITING = {f"__i{op}__" for op in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")} | {"__setitem__"}


@dataclass(frozen=True)
class Relations:
    """How a model's outputs depend on each other, by their names."""

    inner: frozenset[str]
    aliases: dict[str, list[str | None]]
    """The other outputs in the same memory. None is a weight or an argument."""
    connected: dict[str, set[str]]
    """For each output that requires a gradient, those with which it shares a node of eager's graph, itself included."""
    seeded: frozenset[str]
    """Those that the file's backward pass starts from."""
    active_uses: frozenset[str]
    """The keys of the uses that get a gradient from that pass."""
    idle_weights: list[str]
    """The weights and arguments that the model uses, and that get none."""

    @classmethod
    def of(
        cls, outputs: Mapping[str, Tensor], graph: EagerGraph, inputs: Iterable[Tensor], seeded: Iterable[str]
    ) -> "Relations":
        """From eager's outputs and their graph."""
        edges, sources = graph.edges, {edge_of(source)[0] for source in graph.sources.values()}
        nodes = [node for node in graph_nodes((x.node for x in edges.values()), until=sources) if node not in sources]
        used = {edge for node in nodes for edge in node.next_functions}
        ahead: dict[Any, set[str]] = defaultdict(set)
        for name, edge in edges.items():
            ahead[edge.node].add(name)
        for node in nodes:
            for following, _ in node.next_functions:
                ahead[following] |= ahead[node]
        groups, seeded = {frozenset(ahead[node]) for node in nodes}, frozenset(seeded)
        active = frozenset(key for key, use in graph.uses.items() if ahead[use.node] & seeded)
        outputs = locals_of(outputs)
        sharers: dict[Any, list[str | None]] = defaultdict(list, {local(x).untyped_storage(): [None] for x in inputs})
        for name, output in outputs.items():
            sharers[output.untyped_storage()].append(name)
        others = {name: [x for x in sharers[output.untyped_storage()] if x != name] for name, output in outputs.items()}
        return cls(
            inner=frozenset(name for name, edge in edges.items() if edge[:2] in used),
            aliases={name: names for name, names in others.items() if names},
            connected={name: {name}.union(*(each for each in groups if name in each)) for name in edges},
            seeded=seeded,
            active_uses=active,
            idle_weights=sorted(set(map(owner_of, graph.uses)) - set(map(owner_of, active))),
        )

    def is_entangled(self, name: str) -> bool:
        return name in self.connected and (name in self.inner or name in self.aliases or name not in self.seeded)


class Observers:
    """What the script wants of the whole gradients of one call's inner outputs. Only an eager graph has those."""

    def __init__(self) -> None:
        self.hooks: dict[str, OrderedDict[int, Any]] = defaultdict(OrderedDict)
        self.asked: set[str] = set()
        """By a call of `torch.autograd.grad` that is under way."""
        self.retaining: set[str] = set()
        self.totals: dict[str, Tensor] = {}
        """The gradients of those that are asked for or retained, in the present pass."""

    def names(self) -> list[str]:
        return sorted({*self.asked, *self.retaining, *(name for name, hooks in self.hooks.items() if hooks)})

    def follow(self, name: str, eager_output: Tensor) -> None:
        eager_output.register_hook(partial(self._run_hooks, name))

    def _run_hooks(self, name: str, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        for hook in list(self.hooks[name].values()):
            grad = grad if (changed := hook(grad)) is None else changed
        if name in self.asked or name in self.retaining:
            self.totals[name] = grad
        return grad


class Outputs:
    """The outputs of one flat call, for as long as the script holds them."""

    def __init__(self, relations: Relations, ground: Callable[[str], None]) -> None:
        """`ground` puts eager's own tensors in their place, and gets the reason."""
        self.relations, self.observers, self._ground = relations, Observers(), weakref.WeakMethod(ground)
        self.anchor = torch.empty(0, requires_grad=True)
        """An input of the call's node. Asking for its gradient makes autograd run that node."""
        self._held: dict[str, weakref.ref[Tensor]] = {}
        self._versions: dict[str, tuple[Tensor, int]] = {}
        self._retained: dict[str, Tensor] = {}

    def hand_out(self, outputs: Mapping[str, Tensor]) -> None:
        relations = self.relations
        self._held |= {name: weakref.ref(output) for name, output in outputs.items()}
        for name, output in outputs.items():
            if name in relations.aliases and not output.is_inference():
                self._versions[name] = output.detach(), output._version
            if output.requires_grad and relations.is_entangled(name):
                output.__class__ = Entangled

    def held(self) -> dict[str, Tensor]:
        return {name: output for name, held in self._held.items() if (output := held()) is not None}

    def name_of(self, output: Tensor) -> str:
        return next((name for name, held in self.held().items() if held is output), "")

    def observed(self) -> list[str]:
        """The inner outputs whose whole gradient the script wants in the backward pass that has begun."""
        inner = ((name, x) for name, x in self.held().items() if name in self.relations.inner)
        with torch._C.DisableTorchFunctionSubclass():
            self.observers.retaining = {name for name, output in inner if output.retains_grad}
        return self.observers.names()

    def retain(self) -> None:
        """Autograd has given the outputs that retain their gradient only the part of it that came from the script."""
        held, totals = self.held(), self.observers.totals
        for name in self.observers.retaining & totals.keys():
            before, grad = self._retained.get(name), totals[name]
            held[name].grad = self._retained[name] = grad.clone() if before is None else before + grad

    def is_entangled_in_memory(self, name: str) -> bool:
        """Whether a write to this output would show in a tensor that the script has."""
        return any(other is None or other in self.held() for other in self.relations.aliases.get(name, ()))

    def written_unseen(self, seeded: Iterable[str]) -> str | None:
        """An output that was written to through a view or the like, while another in its memory gets a gradient."""
        written = (name for name, (alias, version) in self._versions.items() if alias._version != version)
        return next((name for name in written if not set(seeded).isdisjoint(self.relations.aliases[name])), None)

    def before_writing(self, name: str) -> None:
        if self.is_entangled_in_memory(name) and (ground := self._ground()):
            ground(f"The script writes to the model's output `{name}`, which shares its memory.")

    def hand_over_hooks(self, name: str, output: Tensor, eager_output: Tensor) -> None:
        """For an output that eager's is about to replace."""
        for hook in (*(output._backward_hooks or {}).values(), *self.observers.hooks[name].values()):
            eager_output.register_hook(hook)
        if output.retains_grad:
            eager_output.retain_grad()

    def release(self) -> None:
        for output in filter(lambda x: type(x) is Entangled, self.held().values()):
            output.__class__ = Tensor


class Entangled(Tensor):
    """An ordinary tensor in all that it does."""

    acts_plainly = True

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given: list[Tensor] = [x for x in tree_leaves((args, kwargs)) if type(x) is cls]
        for output in given:
            output.__class__ = Tensor  # so that a copy, a pickle or a print shows nothing of this class
        try:
            with torch._C.DisableTorchFunctionSubclass() if not given else nullcontext():
                return _call(function, args, kwargs, given)
        finally:
            for output in filter(_outputs_of, given):
                output.__class__ = cls


def _outputs_of(output: Tensor) -> Outputs | None:
    """Those of the flat call that has made it, if its backward pass is still to come."""
    return getattr(getattr(output.grad_fn, "call", None), "outputs", None)


def _call(function: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
    owners = {id(x): (outputs, outputs.name_of(x)) for x in given if (outputs := _outputs_of(x))}
    inner = {key: (outputs, name) for key, (outputs, name) in owners.items() if name in outputs.relations.inner}
    # The hook of fully_shard needs only to run before the backward pass.
    if function is Tensor.register_hook and id(args[0]) in inner and not is_of_target(args[1]):
        outputs, name = inner[id(args[0])]
        handle = RemovableHandle(hooks := outputs.observers.hooks[name])
        hooks[handle.id] = args[1]
        return handle
    if function is Tensor.register_hook and not is_of_target(args[1]):  # eager would not call it with no gradient
        return args[0].register_hook(lambda grad, hook=args[1]: None if grad is None else hook(grad))
    if function is torch.autograd.grad and any(id(x) in inner for x in args[1]):
        return _gradients(args[0], args[1], [inner.get(id(x)) for x in args[1]], kwargs)
    label = getattr(function, "__name__", "")
    is_in_place = kwargs.get("inplace") or label in _WRITING or (label.endswith("_") and not label.endswith("__"))
    for target in tree_leaves([kwargs.get("out"), args[:1] if is_in_place else ()]):
        if id(target) in owners:
            outputs, name = owners[id(target)]
            outputs.before_writing(name)
    return function(*args, **kwargs)


def _gradients(roots: Any, inputs: Any, inner: list[tuple[Outputs, str] | None], options: dict[str, Any]) -> Any:
    """`torch.autograd.grad`, where some of the `inputs` are inner outputs."""
    asked = [each[0].anchor if each else given for given, each in zip(inputs, inner, strict=True)]
    for outputs, name in filter(None, inner):
        outputs.observers.asked.add(name)
        outputs.observers.totals.pop(name, None)
    try:
        lenient: Any = options | {"allow_unused": True, "materialize_grads": False}
        found = torch.autograd.grad(roots, asked, **lenient)
    finally:
        for outputs, _ in filter(None, inner):
            outputs.observers.asked.clear()
    grads = [each[0].observers.totals.get(each[1]) if each else x for x, each in zip(found, inner, strict=True)]
    if options.get("materialize_grads"):
        return tuple(torch.zeros_like(given) if x is None else x for x, given in zip(grads, inputs, strict=True))
    if not options.get("allow_unused") and any(grad is None for grad in grads):
        raise RuntimeError("One of the differentiated Tensors appears to not have been used in the graph.")
    return tuple(grads)
