"""One call through a file's two halves, behind a node of autograd."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from flatstep.files.layout import Layout
from flatstep.files.results import OUTPUT
from flatstep.files.size import Point
from flatstep.files.uses import ARGUMENT
from flatstep.training.attaching.beginning import Beginning, Failure, copy_of, has_changed
from flatstep.training.attaching.binding import Binding, Tensors, has_hooks
from flatstep.training.attaching.block_mesh import ELSEWHERE, Ballot, eager_elsewhere
from flatstep.training.attaching.chain import Chain
from flatstep.training.attaching.check import Check
from flatstep.training.attaching.eager_graph import EagerGraph, edge_of, stand_in
from flatstep.training.attaching.entangled import Outputs, Relations
from flatstep.training.attaching.model_python import ModelPython, SkippedPython, WitnessedPython
from flatstep.training.attaching.unread import LateOutputs
from flatstep.training.runtime.ledger import Eager
from flatstep.training.runtime.trust import Ticket
from flatstep.training.witnessing.placeholders import become
from flatstep.workloads.casting import casting
from flatstep.workloads.parts import is_plain
from flatstep.workloads.settings import all_settings, settings_in_force
from flatstep.workloads.sharding import local, locals_of, specs_of, spread
from flatstep.workloads.uses import cached_casts

_NOTHING = torch.empty(0, device="cpu")
"""For an output that has been left out, and that nothing holds."""
_CHANGED_IN_PLACE = "one of the variables needed for gradient computation has been modified by an inplace operation"
_ADDS_TO_GRADS = "The model adds to `.grad` by itself, and a gradient is there from an earlier call."
_TWICE = "Trying to backward through the graph a second time. Specify retain_graph=True the first time."
_PERHAPS_TWICE = "A second backward pass goes through a call, and the first had no retain_graph=True."


class FlatCall:
    """The file computes the call, unless it is checked. An unusual backward pass takes eager's own graph."""

    def __init__(self, binding: Binding, weights: Tensors, arguments: Tensors, point: Point | None) -> None:
        """`point` has the call's named sizes. Raises `Eager` if the file is known to differ there."""
        self._binding, self._weights, self._arguments = binding, weights, arguments
        self._tensors = binding.step.tensors()
        self._ticket = binding.trust.ticket()
        self._ticket.note_size(point, arguments)
        self._may_skip, self._settings = binding.skipping.takes_next_call(), all_settings()
        self._grad_outputs = binding.grad_outputs(point)
        self._python: ModelPython = (
            WitnessedPython(binding, self._tensors, arguments, point) if binding.tape_at else SkippedPython(binding)
        )
        self._graph: EagerGraph | None = None
        self._spent: set[str] = set()
        """The outputs whose graph a backward pass without `retain_graph` has freed, in whole or in part."""
        self._begin(self._ticket.is_due)
        self._saved: Any = None
        self._entry, self._is_flat = binding.ledger.entry(), True
        self._grounding = ""
        """Why eager's outputs have taken the place of the call's own, if they have."""

    def _begin(self, is_checked: bool) -> None:
        self._check = Check(self._binding, self._ticket, self._may_skip) if is_checked else None
        self._beginning = Beginning(self._binding, self._tensors, self._arguments, is_checked)

    def forward(self, model_forward: Callable[[], Any], ballot: Ballot) -> Any:
        """What the model returns. Raises `Eager` with all as it was before, or else `RanEagerly`."""
        binding = self._binding
        if self._adds_to_grads():
            raise Eager(_ADDS_TO_GRADS, kind="grads")
        self._python.start(model_forward)
        reason, self._chain = None, Chain(binding.device)
        try:
            casts = binding.casts(self._tensors)
            self._weights |= {key: local(cast).detach() for key, cast in casts.items()}
            if self._check and self._passes_short_check(self._check.ticket):
                self._check = None
            if not self._check:
                self._require_no_idle_hooks()
            if ballot.cast(binding.checksum, bool(self._check)) and not self._check:
                self._begin(is_checked=True)
            with binding.on_all_ranks(may_fail=bool(self._check) or binding.has_guards):
                outputs = self._checked_forward(self._check) if self._check else self._flat_forward()
        except Exception as error:
            reason = binding.reason_for(error)
        if reason:  # only here has the error let go of the failed attempt's tensors
            self._graph = None
            self._beginning.state.rewind()
            self._python.give_up(reason)
        unread = {name: x for name, x in self._python.placeholders().items() if name not in outputs}
        outputs |= {name: torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape) for name, x in unread.items()}
        # A view that is made inside a Function could not be written to.
        outputs = {name: outputs.get(name, _NOTHING).detach() for name in binding.halves.outputs}
        self._beginning.note_outputs(outputs)
        sources = binding.sources(self._tensors | casts, self._arguments)
        self._casts = binding.casts_among(sources)
        *results, _ = _Node.apply(self, outputs, self.outputs.anchor, self._chain.link(binding.groups, sources))
        tied = dict(zip(outputs, results, strict=True))
        if unread:
            LateOutputs(self, {name: tied.pop(name) for name in unread}, unread)
        value, held = self._python.finish(tied)
        self.hand_out(held)
        return value

    def hand_out(self, outputs: Mapping[str, Tensor]) -> None:
        self.outputs.hand_out(outputs)

    def keep_weights(self, most_bytes: int) -> bool:
        return self._beginning.keep_weights(most_bytes)

    def outputs_in_full(self, is_read: bool) -> Tensors:
        is_awaited = self._saved is not None
        if is_read:  # all ends if this fails, so the memory can be freed first
            self._saved = None
        reason = "The script reads an output that a flat call has left out."
        outputs, saved = self._forward_in_full(reason, self._binding.stop if is_read else Eager)
        self._saved = saved if is_awaited else None
        return outputs

    def _forward_in_full(self, reason: str, fail: Failure) -> tuple[Tensors, Any]:
        """This may happen in the midst of any call of torch."""
        beginning = self._beginning
        self._binding.skipping.count_waste()
        with _plainly(), beginning.again(reason, fail, uses_kept_weights=True), settings_in_force(self._settings):
            outputs, saved = self._binding.forward(self._weights | beginning.kept_weights, beginning.first_batch())
            beginning.require_same(outputs, reason, fail)
        return outputs, saved

    def _passes_short_check(self, ticket: Ticket) -> bool:
        binding, beginning = self._binding, self._beginning
        if not (ticket.may_be_short and binding.short_check and binding.trust.has_room()):
            return False
        eager, flags = partial(self._eager_forward, self._arguments), {"may_skip": True} if self._may_skip else {}
        inputs = self._weights, beginning.batch
        return binding.short_check.passes(ticket, eager, inputs, flags, self._grad_outputs, beginning.state)

    def _flat_forward(self) -> Tensors:
        self.outputs = Outputs(self._binding.relations, self._ground)
        outputs, self._saved = self._binding.forward(
            self._weights, self._beginning.batch, self._beginning.state if self._may_skip else None
        )
        return outputs

    def _checked_forward(self, check: Check) -> Tensors:
        """The script gets eager's results. The file has its turn once the backward pass has shown its seeds."""
        binding = self._binding
        outputs = self._build_graph(self._arguments)
        assert self._graph
        if (list(outputs), list(self._graph.uses)) != (binding.halves.outputs, binding.halves.uses):
            check.ticket.require_none(["its outputs or the weights that it uses"])
        binding.require_compiled_functions()
        inputs = [*self._tensors.values(), *self._arguments.values()]
        binding.relations = Relations.of(outputs, self._graph, inputs, self._grad_outputs)
        binding.output_specs = specs_of(outputs)
        # To follow what the script does with these, one rank alone might have to compute the call again.
        shared = binding.relations.aliases if binding.peers.are_several else ()
        for name in (*shared, *filter(binding.relations.is_entangled, binding.output_specs)):
            raise binding.trust.retire(f"The output `{name}` shares its memory or its history, on several ranks.")
        self._require_no_idle_hooks()
        self.outputs = Outputs(binding.relations, self._ground)
        self._follow(outputs)
        check.note_forward(outputs, self._beginning.state)
        return locals_of(outputs)

    def _adds_to_grads(self) -> bool:
        return self._binding.halves.reads_grads and any(x.grad is not None for x in self._tensors.values())

    def _require_no_idle_hooks(self) -> None:
        """Autograd would call such a hook with None, where eager does not call it."""
        for name in self._binding.relations.idle_weights:
            if name in self._tensors and self._tensors[name]._backward_hooks:
                raise Eager(f"The parameter {name} has a hook, and gets no gradient.", kind="idle hooks")

    def backward(self, node: Any, grads: tuple[Tensor | None, ...]) -> None:
        """Start the pass that gives the chain the gradient of each use."""
        binding = self._binding
        seeds = {name: grad for name, grad in zip(binding.halves.outputs, grads, strict=True) if grad is not None}
        if not (seeds or (self._graph and self._graph.waiting)):
            return
        self._require_usable(seeds)
        LateOutputs.settle_with_backward(at_once=lambda: has_hooks(self._tensors))
        pieces: Iterator[Tensors] = iter(())
        reason = self._unlike_the_recording(seeds)
        if binding.peers.on_any(bool(reason))[0]:
            self._count_as_eager(reason or eager_elsewhere())
            ready = self._eager_backward(node, seeds, reason or ELSEWHERE)
        elif self._graph:
            ready = self._checked_backward(node, seeds)
        else:
            pieces = self._guarded_backward(node, seeds, dict(self._saved) if _keeps_graph() else self._saved)
            is_hooked = has_hooks(self._tensors | self._arguments)  # a hook may write to what a later piece reads
            ready = {key: grad for piece in pieces for key, grad in piece.items()} if is_hooked else {}
        self._chain.start(ready, pieces, self.outputs.relations.active_uses)
        if not (_keeps_graph() or self.outputs.observers.asked):
            self._spent.update(*(self.outputs.relations.connected[name] for name in seeds))
            self._saved = None

    @property
    def is_spent(self) -> bool:
        return self._spent >= self.outputs.relations.connected.keys()

    def _require_usable(self, seeds: Tensors) -> None:
        if not self._spent.isdisjoint(seeds):
            raise RuntimeError(_TWICE)
        if self._grounding:
            raise self._binding.stop(f"{self._grounding} It had used an output of that call before.")
        if name := self.outputs.written_unseen(seeds):
            raise self._binding.stop(f"The script has written to the model's output `{name}`, which shares its memory.")

    def _unlike_the_recording(self, seeds: Tensors) -> str | None:
        recorded = self._grad_outputs
        if observed := self.outputs.observed():
            return f"The script wants the gradient of the output `{observed[0]}`, which the model goes on to use."
        if torch.is_grad_enabled() or (self._graph and self._graph.waiting):
            return "The backward pass has create_graph=True."
        if self._adds_to_grads():
            return _ADDS_TO_GRADS
        if torch.is_autocast_enabled(self._binding.device.type):
            return "The backward pass runs under autocast."
        if not all(map(is_plain, (parts := locals_of(seeds)).values())):
            return "The script sends gradients that are batched, sparse or lazily negated."
        if not self._check and specs_of(seeds) != self._binding.seed_specs:
            return "The script sends gradients that are split over the ranks in another way than before."
        layouts = {name: Layout.of(x) for name, x in parts.items()}
        if layouts != recorded and _texts(layouts) != _texts(recorded):
            found, was = (
                ", ".join(f"`{name}` ({layout})" for name, layout in each.items()) for each in (layouts, recorded)
            )
            return f"The script sends gradients into {found}, and sent them into {was} when it was recorded."
        return "The script makes a backward pass for each of several outputs." if self._spent else None

    def _guarded_backward(self, node: Any, seeds: Tensors, saved: Any) -> Iterator[Tensors]:
        """What has been written to since is left out. As in eager, that is an error only if it is needed."""
        binding, beginning, changed = self._binding, self._beginning, self._beginning.changed()
        before = beginning.snapshot() if binding.has_guards else None  # an `expect` line may fail only now
        weights, batch = ({k: x for k, x in xs.items() if k not in changed} for xs in (self._weights, beginning.batch))
        try:
            if written := next((name for name in changed if name.startswith(OUTPUT)), None):
                raise KeyError(written)
            if binding.peers.are_several:
                with binding.on_all_ranks(binding.has_guards):
                    pieces = list(binding.backward(weights, batch, saved, seeds, self._grad_outputs))
                yield from pieces
                return
            with suppress(*[OverflowError] if self._may_skip else []):
                yield from binding.backward(weights, batch, saved, seeds, self._grad_outputs)
                return
            saved.clear()
            saved = self._forward_in_full("A gradient is too large for rows to be left out.", binding.stop)[1]
            yield from binding.backward(weights, batch, saved, seeds, self._grad_outputs)
            return
        except Exception as error:
            if changed and isinstance(error, KeyError):
                raise RuntimeError(f"{_CHANGED_IN_PLACE}: {error.args[0]}") from None
            if not before or (binding.peers.are_several and not isinstance(error, Eager)):
                raise
            reason = f"The flat backward pass has stopped: {str(error).rstrip('.')}."
        saved = self._saved = None
        before.rewind()
        self._count_as_eager(reason)
        yield self._eager_backward(node, seeds, reason)

    def _checked_backward(self, node: Any, seeds: Tensors) -> Tensors:
        """Eager's gradients, whether or not the file's are equal to them."""
        check, self._check = self._check, None
        if not check:
            return self._eager_backward(node, seeds)
        binding, beginning = self._binding, self._beginning
        if binding.peers.on_any(bool(beginning.changed() - beginning.copies.keys()))[0]:
            binding.count_setback("The model changes between forward and backward, so it cannot be checked.")
            return self._eager_backward(node, seeds)
        copies, before = {name: copy_of(local(seed)) for name, seed in seeds.items()}, beginning.snapshot()
        uses, batch = self._eager_backward(node, seeds), beginning.first_batch()
        binding.seed_specs, binding.use_specs = specs_of(seeds), specs_of(uses)
        try:
            check.compare(self._weights, batch, copies, uses, self._grad_outputs, before, beginning.snapshot())
        except Eager as reason:
            self._count_as_eager(reason)
        return uses

    def _eager_backward(self, node: Any, seeds: Tensors, reason: str = "") -> Tensors:
        if not self._graph:
            outputs = self._repeat_eagerly(self._build_graph, reason)
            self._saved = None
            self._follow(outputs)
            del outputs
        assert self._graph
        graph, observers = self._graph, self.outputs.observers
        observers.totals.clear()
        if not torch.is_grad_enabled():
            with graph.lending_grads(self._tensors if self._binding.halves.reads_grads else {}):
                uses = graph.backward(seeds, retain_graph=_keeps_graph() or bool(observers.asked))
        else:
            uses = self._differentiable_backward(graph, node, seeds)
        self.outputs.retain()
        return uses

    def _differentiable_backward(self, graph: EagerGraph, node: Any, seeds: Tensors) -> Tensors:
        """Under `create_graph=True`."""
        if self._binding.device.type == "cuda":  # there autograd numbers, and so orders, new nodes on another thread
            raise self._binding.stop("The backward pass has create_graph=True, on a GPU.")
        token, *saved = node.saved_tensors
        own = {name: stand_in(seed, is_leaf=True) if seed.requires_grad else seed for name, seed in seeds.items()}
        uses, totals = graph.backward(own, retain_graph=True), self.outputs.observers.totals
        outer = self._tensors | self._casts | {ARGUMENT + name: x for name, x in self._arguments.items()}
        ties = {edge_of(source): outer[name] for name, source in graph.sources.items()}
        ties |= {edge_of(own[name]): seed for name, seed in seeds.items() if seed.requires_grad}
        for name, output in zip(self._binding.halves.saved_outputs, saved, strict=True):
            ties |= {graph.edges[name][:2]: output} if name in graph.edges else {}
        stop = self._binding.stop
        tied = graph.tie(uses | {OUTPUT + name: total for name, total in totals.items()}, ties, token, stop)
        totals |= {name: tied.pop(OUTPUT + name) for name in totals}
        return tied

    def _ground(self, reason: str) -> None:
        """Give the script eager's own outputs in place of those that it holds."""
        self._count_as_eager(reason)
        self._binding.trust.retire(reason)
        held, self._grounding = self.outputs.held(), reason
        self.outputs.release()
        with casting(self._binding.device.type, self._binding.halves.autocast):
            outputs = self._repeat_eagerly(partial(self._python.eager_outputs, {}), reason)
        for name, output in held.items():
            if output is not outputs[name] and output.equal(outputs[name]):  # or the script has written to it
                self.outputs.hand_over_hooks(name, output, outputs[name])
                become(output, outputs[name])

    def _build_graph(self, arguments: Tensors) -> Tensors:
        """Returns its outputs."""
        self._binding.release_memory()
        outputs, self._graph = self._eager_forward(arguments)
        return outputs

    def _eager_forward(self, arguments: Tensors, skipped: Collection[str] = ()) -> tuple[Tensors, EagerGraph]:
        """Eager's outputs and its own graph, on stand-ins."""
        binding = self._binding
        params = {name: stand_in(x, is_leaf=True) for name, x in self._tensors.items() if x.requires_grad}
        needing = {name: stand_in(x, is_leaf=False) for name, x in arguments.items() if x.requires_grad}
        with torch.enable_grad(), casting(binding.device.type, binding.halves.autocast):
            outputs = self._python.eager_outputs(params, arguments | needing, skipped)
            casts = dict(cached_casts({name: params[name] for name in binding.cast_weights}))
        for name in (name for name, param in params.items() if param.data_ptr() != self._tensors[name].data_ptr()):
            self._tensors[name].data = params[name].data  # the model has assigned to its `.data`
        return outputs, EagerGraph(outputs, params | casts | {ARGUMENT + name: x for name, x in needing.items()})

    def _follow(self, eager_outputs: Tensors) -> None:
        for name in self.outputs.relations.inner:
            self.outputs.observers.follow(name, eager_outputs[name])

    def _repeat_eagerly(self, compute: Callable[[Tensors], Tensors], reason: str) -> Tensors:
        """`compute` gets the arguments as they were, and returns the outputs."""
        beginning, stop = self._beginning, self._binding.stop
        if not self._python.can_repeat():
            raise has_changed(reason, stop)
        with beginning.again(reason, stop):
            outputs = compute(beginning.arguments())
        beginning.require_same(outputs, reason, stop)
        return outputs

    def _count_as_eager(self, reason: Eager | str) -> None:
        """Such a call costs more than eager's, so a file that keeps needing that is given up."""
        if self._is_flat:
            self._is_flat = False
            self._binding.ledger.recount_as_eager(self._entry, Eager(reason) if isinstance(reason, str) else reason)
            if isinstance(reason, str):
                self._binding.count_setback(reason)


class _Node(torch.autograd.Function):
    """Its last output is only a token, through which later nodes can lead back to this one."""

    @staticmethod
    def forward(ctx: Any, call: FlatCall, outputs: Tensors, _anchor: Tensor, _chain: Tensor) -> tuple[Tensor, ...]:
        halves, specs, token = call._binding.halves, call._binding.output_specs, torch.empty(0)
        tied = {name: spread(output.detach(), specs.get(name)) for name, output in outputs.items()}
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(tied[name] for name in halves.fixed_outputs))
        ctx.save_for_backward(token, *(tied[name] for name in halves.saved_outputs))
        return *tied.values(), token

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        seeded = {place for place, grad in enumerate(grads) if grad is not None}
        if (call := ctx.call) is None:
            raise RuntimeError(_TWICE) if seeded & ctx.wholly_freed else ctx.stop(_PERHAPS_TWICE)
        call.backward(ctx, grads[:-1])
        if call.is_spent:
            call.outputs.release()
            ctx.call, ctx.stop = None, call._binding.stop
            ctx.wholly_freed = seeded if torch.autograd._is_checkpoint_valid() else set()  # or it had `inputs`
        return None, None, None, call._chain.token


@contextmanager
def _plainly() -> Iterator[None]:
    """Without the modes that the script may have turned on."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode(False):
        yield


def _texts(layouts: Mapping[str, Layout]) -> dict[str, str]:
    """These leave out the strides of dimensions of size 1."""
    return {name: str(layout) for name, layout in layouts.items()}


def _keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())
