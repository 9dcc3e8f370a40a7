"""What becomes of the model's own Python in one flat call. It runs on placeholders, or else guards stand for it."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, NoReturn, Protocol

from torch import nn
from torch.nn.utils.stateless import _reparametrize_module

from flatstep.files.size import Point
from flatstep.training.attaching.binding import Binding, Tensors
from flatstep.training.attaching.forwarding import own_function
from flatstep.training.runtime.ledger import Eager, RanEagerly
from flatstep.training.witnessing.keys import inputs_by_name
from flatstep.training.witnessing.witness import Witness
from flatstep.workloads.left_behind import attributes_of, left_behind
from flatstep.workloads.parts import Parts, call_with
from flatstep.workloads.settings import all_settings, settings_in_force


class ModelPython(Protocol):
    """The part of a call that depends on whether the file has a tape."""

    def start(self, forward: Callable[[], Any]) -> None:
        """Raises `Eager` or `RanEagerly` unless the model would make the calls that the file was traced from."""

    def eager_outputs(self, weights: Tensors, arguments: Tensors, skipped: Collection[str] = ()) -> Tensors:
        """Compute the call as eager does, with these in place of some of its inputs. A tape can skip layers."""

    def can_repeat(self) -> bool:
        """Whether `eager_outputs` would still give this call's."""

    def give_up(self, reason: Eager) -> NoReturn:
        """Have the call be eager's after all. All that it has changed has been put back."""

    def placeholders(self) -> Tensors:
        """Those that the model holds for its outputs."""

    def finish(self, outputs: Tensors) -> tuple[Any, Tensors]:
        """What the model returns, and the tensors in that."""


class WitnessedPython:
    """It runs once, on placeholders."""

    def __init__(self, binding: Binding, weights: Tensors, arguments: Tensors, point: Point | None) -> None:
        assert binding.tape_at
        self._binding = binding
        self._witness = Witness(
            binding.tape_at(point), binding.model, inputs_by_name(weights, arguments), binding.device
        )

    def start(self, forward: Callable[[], Any]) -> None:
        witness, is_first = self._witness, self._binding.count_try()
        self._value = witness.run(forward)
        if witness.difference:  # in its first call, a model may fill a cache
            reason = Eager(witness.difference, kind=f"call {witness.agreed_calls}", is_planned=is_first)
            raise RanEagerly(reason, self._value)

    def eager_outputs(self, weights: Tensors, arguments: Tensors, skipped: Collection[str] = ()) -> Tensors:
        layers = [f"{block}." for block in self._binding.step.manifest.blocks]
        return self._witness.replay(inputs_by_name(weights, arguments), layers, skipped)

    def can_repeat(self) -> bool:
        return True

    def give_up(self, reason: Eager) -> NoReturn:
        self._witness.go_on_eagerly(str(reason))
        raise RanEagerly(reason, self._value)

    def placeholders(self) -> Tensors:
        return self._witness.held()

    def finish(self, outputs: Tensors) -> tuple[Any, Tensors]:
        value, self._value = self._value, None
        held = self._witness.fill(outputs)
        if not self._binding.outputs:
            self._binding.accept(Parts(value))
        return value, held


class SkippedPython:
    """It runs only when the call is computed eagerly. Guards hold all that it is known to read to what it was."""

    def __init__(self, binding: Binding) -> None:
        self._binding, self._settings, self._is_finished = binding, all_settings(), False

    def start(self, forward: Callable[[], Any]) -> None:
        # A value may be a cache that eager has yet to fill. The first call's check runs eager, and asks again.
        change, is_first = self._binding.guards.change(), self._binding.count_try()
        if change and (change.is_of_code or not is_first):
            raise Eager(change.text, kind=change.path)

    def eager_outputs(self, weights: Tensors, arguments: Tensors, skipped: Collection[str] = ()) -> Tensors:
        binding = self._binding
        with ExitStack() as stack:
            for rnn in (module for module in binding.model.modules() if isinstance(module, nn.RNNBase)):
                lists = {name: vars(rnn)[name] for name in ("_flat_weights", "_flat_weight_refs")}
                stack.callback(vars(rnn).update, lists)  # or it would hold on to the stand-ins
            stack.enter_context(_reparametrize_module(binding.model, dict(weights), tie_weights=True))
            # The script may have chosen these for the call alone.
            stack.enter_context(settings_in_force(self._settings))
            stack.enter_context(binding.step.in_traced_modes())
            before = attributes_of(binding.model)
            texts = Parts(filled := binding.arguments.filled(arguments)).texts
            parts = Parts(value := call_with(own_function(binding.model, binding.halves.method), filled))
            if Parts(filled).texts != texts:
                raise binding.trust.retire("The model adds to a container that it is passed, and it has no tape.")
            left = left_behind(binding.model, before, [*arguments.values(), *parts.tensors.values()])
        outputs = parts.tensors | {name: left[name] for name in binding.halves.outputs if name in left}
        if self._is_finished:
            return outputs
        if change := binding.guards.change():
            raise Eager(change.text, kind=change.path)
        if not binding.outputs:
            binding.accept(parts, value)
        if parts.texts_without_sizes != binding.output_texts:
            raise binding.trust.retire("The model's outputs hold numbers or text that change from call to call.")
        return outputs

    def can_repeat(self) -> bool:
        with self._binding.step.in_traced_modes():
            return self._binding.fits_the_model() and not self._binding.guards.change()

    def give_up(self, reason: Eager) -> NoReturn:
        raise reason.again()

    def placeholders(self) -> Tensors:
        return {}

    def finish(self, outputs: Tensors) -> tuple[Any, Tensors]:
        assert self._binding.outputs
        self._is_finished = True
        return self._binding.outputs.filled(outputs), outputs
