"""Run a model's Python on placeholders, and hold its torch calls to the tape."""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flatstep.files.size import Point
from flatstep.files.tape import Key, Tape, TapedCall
from flatstep.training.witnessing.keys import (
    MADE,
    Keys,
    Untapeable,
    beside,
    describe,
    key_of_return,
    make_call,
    texts_in,
    value_of,
)
from flatstep.training.witnessing.placeholders import (
    QUERIES,
    QUERIES_OF_INPUTS,
    Misled,
    Placeholder,
    asks_again_for_a_gradient,
    become,
    placeholder,
)
from flatstep.training.witnessing.scopes import back_in, watching_for_detours
from flatstep.training.witnessing.shortening import shortened
from flatstep.workloads.digest import rng_states, set_rng_states
from flatstep.workloads.parts import Opaque, Parts
from flatstep.workloads.settings import Settings, all_settings, put_in_force, settings_in_force
from flatstep.workloads.source_lines import current_line

_REMEMBERED_SIZES = 256

_Agreed = tuple[Callable[..., Any], TapedCall, Settings]


class SizedTape(NamedTuple):
    """A tape at one size, on one device."""

    descriptions: list[tuple[Any, ...]]
    variants: list[list[TapedCall]]


def tapes_by_size(tape: Tape, device: torch.device) -> Callable[[Point | None], SizedTape]:
    @lru_cache(_REMEMBERED_SIZES)
    def at(*sizes: tuple[str, int]) -> SizedTape:
        tensors, variants = tape.at(dict(sizes))
        descriptions = [
            (shape, strides, getattr(torch, dtype.removeprefix("torch.")), devices[kind], requires_grad == "True")
            for shape, strides, dtype, kind, requires_grad in tensors
        ]
        return SizedTape(descriptions, variants)

    devices = {"cpu": torch.device("cpu"), "meta": torch.device("meta"), device.type: device}
    return lambda point: at(*(point or {}).items())


class Witness(TorchFunctionMode):
    """Watches one call of a model."""

    def __init__(self, tape: SizedTape, model: nn.Module, inputs: Mapping[str, Tensor], device: torch.device) -> None:
        super().__init__()
        self.difference = ""
        """How the call has parted from the tape. From there on it was eager."""
        self._tape, self._variant, self._model, self._device = tape, tape.variants[0], model, device
        self._keys, self._misleading = Keys(inputs, device), list[str]()
        # The device's alone, since a loader may use the host's meanwhile.
        self._random_states = dict([rng_states(device).popitem()])
        self._functions: list[Callable[..., Any]] = []
        """Each agreed call's. `_settings` runs beside it, since tuples would set off the garbage collector."""
        self._settings: list[Settings] = []
        self._placeholders: dict[str, weakref.ref[Placeholder]] = {}
        self._measured: set[str] = set()
        """The placeholders that Python has asked about."""
        self._free_values: dict[str, Any] = {}
        self._free_until = 0
        self._outputs: dict[str, Key] = {}

    @property
    def agreed_calls(self) -> int:
        return len(self._functions)

    def run(self, forward: Callable[[], Any]) -> Any:
        """What the model returns. Unless there is a `difference`, its tensors are placeholders still."""
        misuses = len(Placeholder.misuses)
        try:
            with watching_for_detours(self._part_before), self:
                value = forward()
        except Exception:
            if not (self._misleading or Placeholder.misuses[misuses:]):
                self.go_on_eagerly("The model has raised an error.")  # the script may catch it, and go on as in eager
                raise
        for reason in (*self._misleading, *Placeholder.misuses[misuses:]):  # the model may have caught the error
            raise Misled(reason)
        if not self.difference:
            self.go_on_eagerly(self._fault_at_the_end(value))
        return value

    def held(self) -> dict[str, Tensor]:
        """The outputs that Python still holds, by name."""
        return {name: tensor for name, key in self._outputs.items() if (tensor := self._find(key)) is not None}

    def fill(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Turn the placeholders that Python still holds into these outputs. Returns the model's own objects."""
        held = {name: tensor for name, tensor in self.held().items() if name in outputs}
        for name, tensor in held.items():
            if type(tensor) is Placeholder:
                become(tensor, outputs[name])
        self._placeholders, self._random_states, self._free_values = {}, {}, {}
        return held

    def replay(
        self, inputs: Mapping[str, Tensor], layers: Sequence[str] = (), skipped: Collection[str] = ()
    ) -> dict[str, Tensor]:
        """Make the calls for real, with these in place of some inputs. Returns the outputs by name.

        Of the `layers`, given by the prefixes of their weights, it leaves out those that are `skipped`.
        """
        calls, outputs = self._agreed(), self._outputs
        if skipped:
            kept, names = shortened(self._variant, layers, skipped)
            calls = [(function, kept[at], settings) for at, (function, _, settings) in enumerate(calls) if at in kept]
            outputs = {name: names.get(key, key) for name, key in outputs.items()}
        values = self._make_calls(calls, self._keys.values | dict(inputs), kept=set(outputs.values()))
        return {name: values[key] for name, key in outputs.items()}

    def go_on_eagerly(self, difference: str, may_have_seeded: bool = False) -> None:
        """Make the calls so far for real, so that each placeholder which Python still holds becomes eager's tensor."""
        if self.difference or not difference:
            return
        self.difference = difference
        seeded = self._changed_random_state()
        try:
            # Another thread may just have drawn, and then eager's own bits depend on luck.
            if seeded and not may_have_seeded and threading.active_count() == 1:
                raise Misled("The model has set the state of a generator of torch directly.")
            set_rng_states(self._random_states, self._device)
            with back_in(self._keys.scopes, self._device):
                self._make_calls(self._agreed(), dict(self._keys.values), kept=set())
        except Misled as problem:
            self._misleading.append(str(problem))
            raise
        set_rng_states(seeded, self._device)

    def _changed_random_state(self) -> dict[str, Tensor]:
        now = rng_states(self._device)
        return {name: now[name] for name, before in self._random_states.items() if not now[name].equal(before)}

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in QUERIES:
            if args and type(args[0]) is Placeholder:
                self._measured.add(args[0].on_tape)
        elif not (self.difference or (function in QUERIES_OF_INPUTS and type(args[0]) is not Placeholder)):
            if asks_again_for_a_gradient(function, args, kwargs):
                return args[0]
            try:
                key = self._keys.of_call(function, args, kwargs)
            except Untapeable as reason:
                self._part(str(reason))
            else:
                call = self._variant[len(self._functions)]
                if call.key != key and (call := self._in_another_variant(key) or call).key != key:
                    self._part(f"calls {describe(key)}, where it called {describe(call.key)} when it was flattened")
                elif call.role == "read":
                    return self._read(function, call)
                else:
                    return self._defer(function, call)
        return function(*args, **kwargs) if kwargs else function(*args)

    def _defer(self, function: Callable[..., Any], call: TapedCall) -> Any:
        self._agree(function)
        made = []  # they must live until they are returned
        for name, place in call.described:
            made.append(new := placeholder(name, self._tape.descriptions[place]))
            if name in self._placeholders:
                torch._C._swap_tensor_impl(self._find(name), new)
            else:
                self._placeholders[name] = weakref.ref(new)
        return self._find(call.result) if type(call.result) is str else value_of(call.result, self._find)

    def _agree(self, function: Callable[..., Any]) -> None:
        self._functions.append(function)
        self._settings.append(self._keys.settings)

    def _agreed(self) -> list[_Agreed]:
        return list(zip(self._functions, self._variant, self._settings, strict=False))

    def _read(self, function: Callable[..., Any], call: TapedCall) -> Any:
        """Python gets the true answer. The tape goes on only from the answer that it has."""
        values = self._free_values
        values |= {name: x for name, x in self._keys.values.items() if name not in values}
        with settings_in_force(all_settings()):
            for earlier, (key, role, result, _), settings in self._agreed()[self._free_until :]:
                if role == "free":
                    put_in_force(settings)
                    values.update(beside(result, make_call(earlier, key, values.__getitem__)))
        self._free_until = len(self._functions)
        answer = make_call(function, call.key, values.__getitem__)
        result = self._keys.of(answer)
        if call.result == result or (call := self._in_another_variant(call.key, result) or call).result == result:
            self._agree(function)
        else:
            self._part(f"gets {answer} from {call.key[0]}, and got {call.result} when it was flattened")
        return answer

    def _in_another_variant(self, key: Key, *result: Key) -> TapedCall | None:
        """The next call of a variant that fits all so far. The witness then follows that one."""
        so_far = self._variant[: len(self._functions)]
        for variant in self._tape.variants:
            if variant is not self._variant and variant[: len(so_far)] == so_far:
                call = variant[len(so_far)]
                if call.key == key and result in ((), (call.result,)):
                    self._variant = variant
                    return call
        return None

    def _fault_at_the_end(self, value: Any) -> str:
        try:
            self._outputs = {name: self._keys.of(x) for name, x in Parts(value, also=Placeholder).tensors.items()}
        except (Opaque, Untapeable):
            return "The model returns other things than when it was flattened."
        key, call = key_of_return(self._outputs), self._variant[len(self._functions)]
        if key != call.key and (call := self._in_another_variant(key) or call).key != key:
            return f"The model ends with {describe(key)}, where it had {describe(call.key)} when it was flattened."
        self._outputs |= dict(call.result)
        if self._changed_random_state():
            return "The model has set the random state."
        returned = set(self._outputs.values())
        if kept := [name for name, held in self._placeholders.items() if held() is not None and name not in returned]:
            maker = next(call.key[0] for call in self._variant if kept[-1] in dict(call.described))
            return f"The model keeps a result of {maker} that the rank file does not give."
        return ""

    def _make_calls(self, agreed: list[_Agreed], values: dict[str, Any], kept: set[str]) -> dict[str, Any]:
        """As in eager, a result lives for as long as a later call needs it, unless it is to be `kept`."""
        calls = [each for each in agreed if each[1].role != "read"]
        last_uses = {name: at for at, (_, call, _) in enumerate(calls) for name in texts_in((call.key, call.result))}
        with settings_in_force(all_settings()):
            in_force = None
            for at, (function, call, settings) in enumerate(calls):
                if settings is not in_force:
                    put_in_force(in_force := settings)
                for name, result in beside(call.result, make_call(function, call.key, values.__getitem__)):
                    values[name] = self._in_place_of(name, result, call, values) if self.difference else result
                self._require_as_told(call, values)
                for name in texts_in((call.key, call.result)):
                    if name.startswith(MADE) and last_uses[name] == at and name not in kept:
                        values.pop(name, None)
        return values

    def _in_place_of(self, name: str, result: Tensor, call: TapedCall, values: dict[str, Any]) -> Tensor:
        """The placeholder itself, as the real result, if Python still holds it."""
        held = self._placeholders[name]() if name in self._placeholders else None
        if type(held) is not Placeholder:
            return result
        if held._use_count() > 1:  # type: ignore[attr-defined]
            raise Misled("The model has handed one of its tensors to torch.func or to an extension.")
        if any(result is values.get(each) for each in texts_in(call.key)):  # at this size, the call has had no work
            result = result.view_as(result)
        become(held, result)
        return held

    def _require_as_told(self, call: TapedCall, values: Mapping[str, Any]) -> None:
        for name, place in call.described:
            if name in self._measured and values[name].shape != self._tape.descriptions[place][0]:
                raise Misled(f"At these sizes, the result of {call.key[0]} has another shape than flattening foresaw.")

    def _find(self, name: str) -> Any:
        return self._placeholders[name]() if name[0] == MADE else self._keys.values[name]

    def _part(self, what: str, may_have_seeded: bool = False) -> None:
        if not self.difference:
            self.go_on_eagerly(f"{_running_module(self._model)} ({current_line()}) {what}.", may_have_seeded)

    def _part_before(self, what: str) -> None:
        """`torch.manual_seed` has seeded the GPUs by the time that it comes to the CPU's generator."""
        self._part(what, may_have_seeded=True)


def _running_module(model: nn.Module) -> str:
    paths = {id(module): name for name, module in model.named_modules(prefix="model")}
    codes = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "_call_impl")
    return next(filter(None, (paths.get(id(frame.f_locals.get("self"))) for frame in codes)), "model")
