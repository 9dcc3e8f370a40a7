"""One call through a file's two halves, behind one node of autograd."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from operator import attrgetter, ne
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends, sdpa_kernel

from flatten.attaching.binding import Binding, Tensors
from flatten.attaching.ledger import Eager
from flatten.attaching.rerun import Rerun
from flatten.config.room import says_out_of_memory
from flatten.eager.conditions import without_filling
from flatten.eager.digest import Digester, rng_states
from flatten.eager.parts import Parts
from flatten.errors import FlatstepError, some_of
from flatten.ir.layout import Layout
from flatten.ir.results import OUTPUT, differing, gradient_of
from flatten.ir.size import Point
from flatten.runtime.rewind import Snapshot
from flatten.runtime.schedule import current_settings

_VERSION = attrgetter("_version")
_CHANGED_IN_PLACE = "one of the variables needed for gradient computation has been modified by an inplace operation"
_TWICE = "Trying to backward through the graph a second time. Specify retain_graph=True the first time."


class FlatCall:
    """Its backward pass is flat if the script's gradients are like the recorded ones. Otherwise it reruns eagerly."""

    def __init__(self, binding: Binding, weights: Tensors, batch: Tensors, point: Point | None) -> None:
        """`point` has the call's named sizes. Raises `Eager` if the file is known to differ there."""
        self._binding, self._weights, self._arguments = binding, weights, batch
        self._settings = current_settings()
        self._backends = _backends_under(self._settings, torch._C._get_math_sdp_enabled())
        self._case = binding.size_checks.case(point, batch, self._settings) if binding.size_checks and point else None
        if self._case and (problem := self._case.problem):
            raise Eager(problem, kind="size")
        self._grad_outputs = binding.grad_outputs(point)
        self._is_checked = binding.schedule.count_call() or bool(self._case and self._case.is_new)
        self._is_counted = True

    def forward(self) -> Any:
        binding, tensors = self._binding, self._binding.step.tensors()
        self._batch = {name: tensor.detach() for name, tensor in self._arguments.items()}
        self._start = self._snapshot()
        try:
            expected = self._eager_forward() if self._is_checked else None
            casts = binding.casts(tensors)
            self._weights |= {key: cast.detach() for key, cast in casts.items()}
            with torch._C._DisableAutocast():
                outputs, self._saved = without_filling(binding.file.forward, self._weights, self._batch)
            if expected:
                self._require_equal(expected, self._digests(outputs, OUTPUT) | self._state())
        except Exception as error:
            self._start.rewind()
            if isinstance(error, Eager):
                raise
            raise Eager(f"The flat call has stopped: {str(error).rstrip('.')}.", kind="values") from None
        # A view that is made inside a Function could not be written to.
        outputs = {name: outputs[name].detach() for name in binding.halves.outputs}
        self._watched = tensors | self._batch | {OUTPUT + x: outputs[x].detach() for x in binding.halves.saved_outputs}
        for name in binding.written:
            self._watched.pop(name, None)
        self._versions = list(map(_VERSION, self._watched.values()))
        tied = _Node.apply(self, outputs, *binding.sources(tensors | casts, self._arguments))
        assert binding.outputs
        return binding.outputs.filled(dict(zip(outputs, tied, strict=True)))

    @property
    def fixed_outputs(self) -> list[str]:
        return self._binding.halves.fixed_outputs

    def backward(self, grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        """The gradient of each use."""
        halves = self._binding.halves
        seeds = {name: grad for name, grad in zip(halves.outputs, grads, strict=True) if grad is not None}
        changed, versions = [], list(map(_VERSION, self._watched.values()))
        if versions != self._versions:
            changed = [name for name, *both in zip(self._watched, versions, self._versions, strict=True) if ne(*both)]
        if not seeds:
            uses: Tensors = {}
        elif reason := self._unlike_the_recording(seeds):
            uses = self._detour(seeds, reason, changed)
        else:
            uses = self._guarded_backward(seeds, changed)
        return list(map(uses.get, halves.uses))

    def _guarded_backward(self, seeds: Tensors, changed: list[str]) -> Tensors:
        """A file that has `expect` lines may find only now that it does not hold."""
        before = self._snapshot() if self._is_checked or hasattr(self._binding.file, "expect") else None
        try:
            uses = self._flat_backward(seeds, changed)
        except Exception as error:
            if changed or not before:
                raise
            before.rewind()
            return self._detour(seeds, f"The flat backward pass has stopped: {str(error).rstrip('.')}.", changed)
        if before and self._is_checked and not changed and self._can_rerun():
            return self._checked(uses, seeds, before)
        return self._left_unchecked(uses) if self._is_checked else uses

    def _left_unchecked(self, uses: Tensors) -> Tensors:
        """The check stays due, which costs time."""
        self._binding.count_setback("The model changes between forward and backward, so its calls cannot be checked.")
        return uses

    def _flat_backward(self, seeds: Tensors, changed: list[str]) -> Tensors:
        """What has been written to since is left out. As in eager, that is an error only if it is needed."""
        weights, batch, binding = self._weights, self._batch, self._binding
        if changed:
            weights, batch = ({name: x for name, x in each.items() if name not in changed} for each in (weights, batch))
        for name, (_, shape, strides) in self._grad_outputs.items():
            seeds[name] = seeds[name].as_strided(shape, strides)  # they may differ where a size is 1
        saved = dict(self._saved) if _keeps_graph() else self._saved
        try:
            for name in (name for name in changed if name.startswith(OUTPUT)):
                raise KeyError(name)
            uses: Tensors = without_filling(binding.file.backward, weights, batch, saved, seeds)
        except KeyError as error:
            raise RuntimeError(f"{_CHANGED_IN_PLACE}: {error.args[0]}") if changed else error from None
        return uses

    def _checked(self, uses: Tensors, seeds: Tensors, before: Snapshot) -> Tensors:
        """Eager's gradients, whether or not these are equal to them."""
        found, after = self._digests(uses, gradient_of("")) | self._state(), self._snapshot()
        try:
            with self._rerun(before) as (rerun, outputs):
                if self._digests(outputs, OUTPUT) != self._output_digests:  # a weight has been written through `.data`
                    after.rewind()
                    return self._left_unchecked(uses)
                uses.clear()
                uses = rerun.backward(outputs, seeds)
        except Exception as error:
            if not (uses and says_out_of_memory(repr(error))):  # without the flat gradients, it was eager's own need
                raise
            after.rewind()
            self._binding.schedule.settle(self._settings)
            self._binding.ledger.warn("A check of the backward pass does not fit in memory, so it is skipped.")
            if self._case:
                self._case.note_no_room()
            return uses
        try:
            self._require_equal(self._digests(uses, gradient_of("")) | self._state(), found)
            self._binding.schedule.settle(self._settings)
            if self._case:
                self._case.note_pass(uses.values())
        except Eager as reason:
            self._count_as_eager(reason)
        return uses

    def _unlike_the_recording(self, seeds: Tensors) -> str | None:
        recorded, kind = self._grad_outputs, self._binding.device.type
        if torch.is_grad_enabled():
            return "The backward pass has create_graph=True, so this one call's gradients may be rounded otherwise."
        if torch.is_autocast_enabled(kind):
            return "The backward pass runs under autocast."
        layouts = {name: Layout.of(x) for name, x in seeds.items()}
        if layouts != recorded and _texts(layouts) != _texts(recorded):
            found, was = (
                ", ".join(f"`{name}` ({layout})" for name, layout in each.items()) for each in (layouts, recorded)
            )
            return f"The script sends gradients into {found}, and sent them into {was} when it was recorded."
        return None

    def _detour(self, seeds: Tensors, reason: str, changed: list[str]) -> Tensors:
        """It costs a second forward pass, so a file that keeps needing it is given up."""
        binding = self._binding
        if changed or not self._can_rerun():
            raise FlatstepError(
                f"{reason} The call cannot be repeated eagerly, since the model has changed. Set FLATSTEP=off."
            )
        self._count_as_eager(Eager(reason))
        binding.count_setback(reason)
        if torch.is_grad_enabled():
            binding.retired = reason
        with self._rerun(self._snapshot(), stays_tied=torch.is_grad_enabled()) as (rerun, outputs):
            return rerun.backward(outputs, seeds)

    def _eager_forward(self) -> dict[str, str]:
        """Its digests. The state is put back."""
        binding = self._binding
        with Rerun(binding, self._arguments) as rerun:
            parts = Parts(value := rerun.forward())
            uses = list(rerun.uses(parts.tensors))
        self._output_digests = self._digests(parts.tensors, OUTPUT)
        expected = self._output_digests | self._state()
        self._start.rewind()
        if change := binding.guards.change():
            raise Eager(change.text, kind=change.path)
        if uses != binding.halves.uses:  # the node would have no place for some of eager's gradients
            raise self._difference("the weights that it uses")
        if not binding.outputs:
            binding.accept(value, parts)
        if parts.texts_without_sizes != binding.output_texts:
            binding.retired = "The model's outputs hold numbers or text that change from call to call."
            raise Eager(binding.retired)
        return expected

    @contextmanager
    def _rerun(self, then: Snapshot, stays_tied: bool = False) -> Iterator[tuple[Rerun, Tensors]]:
        """The eager forward pass as it would have been, with the state left as `then` has it."""
        with Rerun(self._binding, self._arguments, stays_tied) as rerun:
            self._start.rewind()
            with sdpa_kernel(self._backends):  # a script may choose them for the forward pass alone
                outputs = Parts(rerun.forward()).tensors
            then.rewind()
            yield rerun, outputs

    def _can_rerun(self) -> bool:
        try:
            self._binding.step.weights()
        except FlatstepError:
            return False
        with sdpa_kernel(self._backends):
            return current_settings() == self._settings and not self._binding.guards.change()

    def _require_equal(self, expected: dict[str, str], found: dict[str, str]) -> None:
        if wrong := list(differing([expected], [found])):
            raise self._difference(some_of(wrong))

    def _difference(self, wrong: str) -> Eager:
        if self._case and self._case.takes_the_blame(wrong):
            return Eager(str(self._case.problem), kind="size")
        if self._case:
            self._case.distrust_all()
        return Eager(self._binding.retire_for(wrong))

    def _count_as_eager(self, reason: Eager) -> None:
        if self._is_counted:
            self._is_counted = False
            self._binding.ledger.recount_as_eager(reason)

    def _snapshot(self) -> Snapshot:
        """A changed model may write to more buffers than the traced one, so a check takes them all."""
        binding, manifest = self._binding, self._binding.step.manifest
        buffers = [f"buffer {name}" for name in manifest.buffers] if self._is_checked else []
        return Snapshot(binding.model, self._batch, [*(manifest.written or ()), *buffers], binding.device)

    def _state(self) -> dict[str, str]:
        return self._digests(self._start.current() | rng_states(self._binding.device), "")

    def _digests(self, tensors: Mapping[str, Tensor], prefix: str) -> dict[str, str]:
        digest = Digester(0, self._binding.device)
        return {prefix + name: f"{Layout.of(tensor)} {digest(tensor)}" for name, tensor in tensors.items()}


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: FlatCall, outputs: Tensors, *_sources: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[name] for name in call.fixed_outputs))
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if (call := ctx.call) is None:
            raise RuntimeError(_TWICE)
        if not _keeps_graph():
            ctx.call = None
        return None, None, *call.backward(grads)


@cache
def _backends_under(*_settings: object) -> list[SDPBackend]:
    """Of attention. Asking takes long enough to show in a small step."""
    return _cur_sdpa_kernel_backends()  # type: ignore[no-any-return]


def _texts(layouts: Mapping[str, Layout]) -> dict[str, str]:
    """These leave out the strides of dimensions of size 1."""
    return {name: str(layout) for name, layout in layouts.items()}


def _keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())
