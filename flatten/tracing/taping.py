"""Note each torch call that a model makes on real tensors."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from flatstep.files.tape import Key, Role, TapedCall
from flatstep.training.witnessing.keys import MADE, Keys, Untapeable, key_of_return
from flatstep.training.witnessing.placeholders import QUERIES, QUERIES_OF_INPUTS, asks_again_for_a_gradient
from flatstep.training.witnessing.scopes import watching_for_detours
from flatstep.workloads.parts import Parts, is_plain
from flatstep.workloads.source_lines import current_line

_SET_DATA = "Tensor.data="


class Taper(TorchFunctionMode):
    """Tapes one call of a model. It changes nothing of that call, even where the model can have no tape."""

    def __init__(self, inputs: Mapping[str, Tensor], device: torch.device) -> None:
        super().__init__()
        self._keys, self._device = Keys(inputs, device), device
        self._calls: list[TapedCall] = []
        self._made: dict[str, Key] = {}
        """The description of each result so far."""
        # The memory that a free call may not read: all that the weights, a draw or a gradient have a part in.
        self._bound = weakref.WeakSet(
            x.untyped_storage() for name, x in inputs.items() if x.requires_grad or name.startswith("model.")
        )
        self._input_memory = {x.untyped_storage() for x in inputs.values()}
        self._refusal = ""

    def run(self, forward: Callable[[], Any]) -> Any:
        """What the model returns."""
        with watching_for_detours(self._refuse), self:
            value = forward()
        try:
            key = key_of_return({name: self._keys.of(output) for name, output in Parts(value).tensors.items()})
            self._calls.append(TapedCall(key, "deferred", None, ()))
        except Untapeable as reason:
            self._refuse(str(reason))
        return value

    def note_left_behind(self, tensors: Mapping[str, Tensor]) -> None:
        """These are outputs too, though the model has not returned them."""
        if self._calls and not self._refusal:
            pairs = [(name, self._keys.of(tensor)) for name, tensor in tensors.items()]
            self._calls[-1] = self._calls[-1]._replace(result=pairs)

    def result(self) -> list[TapedCall] | str:
        """The calls, which describe their tensors in place. A text says why the model has no tape."""
        return self._refusal or self._calls

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._refusal or function in QUERIES or (function in QUERIES_OF_INPUTS and not self._is_made(args[0])):
            return function(*args, **kwargs)
        if asks_again_for_a_gradient(function, args, kwargs):
            return args[0]
        try:
            key = self._keys.of_call(function, args, kwargs)
        except Untapeable as reason:
            self._refuse(str(reason))
            return function(*args, **kwargs)
        given = _tensors_in([args, list(kwargs.values())])
        with torch._C.DisableTorchFunction():  # the tracer's own modes would make these questions slow
            before = [(x._version, _description(x)) for x in given]
            is_free = not any(x.requires_grad or x.untyped_storage() in self._bound for x in given)
            drawn = is_free and self._random_state()
        result = function(*args, **kwargs)
        try:
            with torch._C.DisableTorchFunction():
                written = [x for x, (version, _) in zip(given, before, strict=True) if x._version != version]
                changed = [x for x, (_, was) in zip(given, before, strict=True) if _description(x) != was]
                role = self._role(key[0], written, result, is_free and drawn == self._random_state())
                self._require_tapeable(key[0], role, result, written, changed)
                self._note(key, role, result, written, changed)
        except Untapeable as reason:
            self._refuse(str(reason))
        return result

    def _role(self, name: str, written: list[Tensor], result: Any, needs_only_the_batch: bool) -> Role:
        if name == _SET_DATA or any(x.untyped_storage() in self._input_memory for x in written):
            return "deferred"
        if written or _tensors_in([result]):
            return "free" if needs_only_the_batch else "deferred"
        if result is None or not needs_only_the_batch:
            raise Untapeable(f"calls {name}, which needs a tensor's real values or its place in the graph")
        return "read"

    def _require_tapeable(
        self, name: str, role: Role, result: Any, written: list[Tensor], changed: list[Tensor]
    ) -> None:
        if not all(map(self._is_made, changed)):
            raise Untapeable("changes the layout of one of its inputs, or whether that requires a gradient")
        if any(x.untyped_storage() is each.untyped_storage() for x in written for each in self._keys.found.values()):
            raise Untapeable("writes to a tensor that is no buffer")
        if not all(map(is_plain, _tensors_in([result]))):
            raise Untapeable("makes a tensor that is not plain and dense")
        items = result if isinstance(result, list | tuple) else [result]
        if role != "read" and not all(isinstance(item, Tensor | None) for item in items):
            raise Untapeable(f"gets more than tensors from {name}")

    def _note(self, key: Key, role: Role, result: Any, written: list[Tensor], changed: list[Tensor]) -> None:
        results, names, described = _tensors_in([result]), self._keys.names, []
        if role == "deferred":
            self._bound.update(x.untyped_storage() for x in (*results, *written))
        for tensor in (*results, *changed):
            if id(tensor) not in names and id(tensor) not in self._keys.found:
                names[id(tensor)] = f"{MADE}{len(self._made)}"
                weakref.finalize(tensor, names.pop, id(tensor))
            if self._is_made(tensor) and self._made.get(name := names[id(tensor)]) != (now := _description(tensor)):
                self._made[name] = now
                described.append((name, now))
        self._calls.append(TapedCall(key, role, self._keys.of(result), described))

    def _is_made(self, tensor: Tensor) -> bool:
        return self._keys.names.get(id(tensor), "").startswith(MADE)

    def _random_state(self) -> list[bytes]:
        generators = [torch.default_generator]
        generators += [torch.cuda.default_generators[self._device.index]] if self._device.type == "cuda" else []
        with _disable_current_modes():
            return [generator.get_state().numpy().tobytes() for generator in generators]

    def _refuse(self, what: str) -> None:
        self._refusal = self._refusal or f"At {current_line()}, it {what}."


def _description(tensor: Tensor) -> Key:
    strides = tensor.stride() if tensor.layout == torch.strided else ()
    return tuple(tensor.shape), strides, str(tensor.dtype), tensor.device.type, str(tensor.requires_grad)


def _tensors_in(items: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for item in items:
        found += [item] if isinstance(item, Tensor) else _tensors_in(item) if isinstance(item, list | tuple) else []
    return found
