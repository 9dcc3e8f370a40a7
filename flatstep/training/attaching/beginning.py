"""How things stood when a flat call began: what it takes to notice a later write, and to compute the call again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter

import torch
from torch import Tensor

from flatstep.files.layout import Layout
from flatstep.files.results import OUTPUT
from flatstep.training.attaching.binding import Binding, Tensors
from flatstep.training.runtime.rewind import Snapshot
from flatstep.workloads.parts import laid_out
from flatstep.workloads.sharding import like, local

Failure = Callable[[str], Exception]
"""It makes the error for a call that cannot be computed again, from the reason why that was wanted."""

_VERSION = attrgetter("_version")


class Beginning:
    """The inputs and the random state of one call."""

    def __init__(self, binding: Binding, tensors: Tensors, arguments: Tensors, is_checked: bool) -> None:
        """`tensors` are the model's own parameters and buffers."""
        self._binding, self._tensors, self._arguments = binding, tensors, arguments
        self.batch = _detached(arguments)
        self._changed_names = binding.changed_by_a_call(is_checked)
        self.state = self.snapshot()
        self.kept_weights: Tensors = {}
        """Copies, for outputs that may be read after the optimizer's step."""

    def snapshot(self) -> Snapshot:
        """Of all that a call may change, as it is now."""
        return Snapshot(self._binding.model, self.batch, self._changed_names, self._binding.device)

    def note_outputs(self, outputs: Tensors) -> None:
        """From here on, it notices a write."""
        binding = self._binding
        saved = {OUTPUT + name: outputs[name] for name in binding.halves.saved_outputs}
        inputs = (self._tensors | self.batch | saved).items()
        self._watched = {name: x for name, x in inputs if not (name in binding.written or x.is_inference())}
        self._versions = list(map(_VERSION, self._watched.values()))
        data = (name for name, x in self._arguments.items() if not (x.requires_grad or name in binding.written))
        self.copies = {name: copy_of(self.batch[name]) for name in data}  # a script may refill its buffers
        self._samples = {name: _sample(outputs[name]).clone() for name in binding.halves.grad_outputs}

    def changed(self) -> set[str]:
        """The inputs, and the outputs that the backward pass reads, which have been written to since."""
        versions = list(map(_VERSION, self._watched.values()))
        if versions == self._versions:
            return set()
        return {name for name, now, then in zip(self._watched, versions, self._versions, strict=True) if now != then}

    def arguments(self) -> Tensors:
        """As they were."""
        refilled = {name: copy for name, copy in self.copies.items() if not copy.equal(self.batch[name])}
        return self._arguments | {name: like(self._arguments[name], copy) for name, copy in refilled.items()}

    def first_batch(self) -> Tensors:
        """The same, as a file takes them."""
        return _detached(self.arguments())

    def keep_weights(self, most_bytes: int) -> bool:
        """Copy the weights that training will change, unless they are larger than this."""
        trained = {name: x for name, x in self._tensors.items() if x.requires_grad}
        if sum(x.nbytes for x in trained.values()) > most_bytes or not self.changed().isdisjoint(trained):
            return False
        self.kept_weights = {name: x.detach().clone() for name, x in trained.items()}
        return True

    @contextmanager
    def again(self, reason: str, fail: Failure, uses_kept_weights: bool = False) -> Iterator[None]:
        """Within this, the call can be computed again."""
        copied = self.copies.keys() | (self.kept_weights if uses_kept_weights else ())
        if (self.changed() - copied) & (self._tensors | self.batch).keys():
            raise has_changed(reason, fail)
        now = self.snapshot()
        self.state.rewind()
        try:
            with torch.enable_grad(), _outside_vmap():
                yield
        finally:
            now.rewind()

    def require_same(self, repeated: Tensors, reason: str, fail: Failure) -> None:
        """A write through `.data` leaves no other sign."""
        for name, sample in self._samples.items():
            if not torch.allclose(_sample(local(repeated[name]).detach()), sample, rtol=0, atol=0, equal_nan=True):
                raise fail(f"{reason} That needs the call again, and it now gives another `{name}`.")


def has_changed(reason: str, fail: Failure) -> Exception:
    return fail(f"{reason} That needs the call again, and the model has changed since.")


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_contiguous() else laid_out(Layout.of(tensor), tensor)


def _detached(tensors: Tensors) -> Tensors:
    return {name: local(tensor).detach() for name, tensor in tensors.items()}


def _sample(output: Tensor) -> Tensor:
    """Its last row."""
    return output[(-1,) * (output.dim() - 1)] if output.numel() else output


@contextmanager
def _outside_vmap() -> Iterator[None]:
    """A backward pass with `is_grads_batched=True` runs inside it, where nothing may be drawn."""
    levels = range(torch._C._vmapmode_increment_nesting() - 1)
    for _ in (0, *levels):
        torch._C._vmapmode_decrement_nesting()
    try:
        yield
    finally:
        for _ in levels:
            torch._C._vmapmode_increment_nesting()
