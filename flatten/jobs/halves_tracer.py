"""The worker job that traces a recorded workload: the model's outputs, and then a gradient for each use."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from flatstep.errors import FlatstepError, some_of
from flatstep.files.layout import Layout
from flatstep.files.manifest import Halves
from flatstep.files.uses import ARGUMENT, CAST, SEED, owner_of
from flatstep.training.witnessing.keys import inputs_by_name
from flatstep.workloads import sharding
from flatstep.workloads.casting import is_cached_by_autocast
from flatstep.workloads.recorded import Recorded, RecordedCall
from flatstep.workloads.uses import backward_by_use, cached_casts, find_uses
from flatstep.workloads.workload import named_tensors
from flatten.ir.trace import Basis, Trace
from flatten.jobs.idle_numbers import idle_numbers
from flatten.jobs.inputs import draw_batch
from flatten.jobs.tracer import Tracer
from flatten.tracing.opaque_calls import refusing_calls_of
from flatten.tracing.running_grads import hiding_the_tracer, noting_reads_of_grads
from flatten.tracing.stand_ins import StandIns
from flatten.tracing.taping import Taper


class HalvesTracer(Tracer):
    """It starts with an eager call, which shows what autocast casts and in which order autograd meets the uses."""

    def trace(self, basis: Basis, constants_file: str | None = None, seed: int = 0, **form: Any) -> dict[str, Any]:
        assert isinstance(self._workload.loss, RecordedCall)
        self._call, self._basis = self._workload.loss, basis
        has_shards = self._call.specs or any(map(sharding.is_sharded, self._workload.model.parameters()))
        self._is_parallel = bool(self._mesh.groups or has_shards)
        self._halves = self._observe(draw_batch(self._workload, self._mesh, seed, **form))
        with hiding_the_tracer():
            traced = super().trace(basis, constants_file, seed, **form)
        trace = Trace.model_validate(traced)
        self._halves.saved_outputs = _saved_outputs(trace)
        self._halves.compiled = {name: sorted(passed) for name, passed in self._compiled_calls.passed.items()}
        self._taped = self._why_no_tape(trace) or self._taper.result()
        del self._taper  # it holds the trace's tensors
        return traced

    def facts(self) -> dict[str, Any]:
        assert isinstance(self._workload, Recorded)
        update = self._workload.update and self._workload.update.model_dump()
        return super().facts() | {
            "halves": self._halves.model_dump(),
            "output_texts": self._output_texts,
            "update": update,
            "taped": self._taped,
        }

    def _observe(self, batch: dict[str, Tensor]) -> Halves:
        call, model = self._call, self._workload.model
        trainable = {name: param for name, param in model.named_parameters() if param.requires_grad}
        arguments = self._differentiable(batch := call.spread(batch))
        idle = (
            self._halves.idle_numbers
            if hasattr(self, "_halves")
            else idle_numbers(call, model, batch | arguments, self._mesh.device)
        )
        with call.casting():
            outputs = call.outputs(model, batch | arguments)
            casts = dict(cached_casts({name: x for name, x in trainable.items() if is_cached_by_autocast(x)}))
        self._output_texts = call.output_texts
        if (returned := [name for name in outputs if name not in call.left_behind]) != call.output_names:
            raise FlatstepError(
                f"The model returned {some_of(call.output_names, 8)} in your script, and here it returns "
                f"{some_of(returned, 8)}. So it depends on something outside itself that the script sets up."
            )
        for name, output in outputs.items():
            if output.requires_grad and (output.is_leaf or any(output is x for x in arguments.values())):
                raise FlatstepError(f"The model returns a parameter or an argument as `{name}`. Return a clone of it.")
        sources = trainable | casts | {ARGUMENT + name: x for name, x in arguments.items()}
        return Halves(
            call=call.texts,
            autocast=call.autocast,
            outputs=list(outputs),
            fixed_outputs=[name for name, output in outputs.items() if not output.requires_grad],
            saved_outputs=[],
            grad_outputs=call.grad_outputs,
            uses=list(find_uses(outputs.values(), sources)),
            idle_numbers=idle,
            method=call.method,
            can_pause=not self._mesh.groups,  # another node of autograd may wait for another rank
        )

    def _differentiable(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """They are no leaves, since autocast would cache the cast of one."""
        alias = torch.ops.aten.alias.default
        return {name: alias(batch[name].detach().requires_grad_()) for name in self._call.differentiable_arguments}

    def _inputs(self, stand_ins: StandIns) -> dict[str, dict[str, Tensor]]:
        def given(tensor: Tensor) -> Tensor:
            return stand_ins.of(tensor) if self._basis == "symbolic" else tensor  # a copy would lose odd strides

        def seed(name: str, layout: Layout) -> Tensor:
            one = torch.ones((), dtype=getattr(torch, layout.dtype), device=self._mesh.device)
            return given(self._batch.get(SEED + name, one))

        return {
            "batch": {name: given(x) for name, x in self._batch.items() if not name.startswith(SEED)},
            "grad_output": {name: seed(name, layout) for name, layout in self._call.grad_outputs.items()},
        }

    def _forward_and_backward(self, trainable: dict[str, Tensor], *inputs: dict[str, Tensor]) -> None:
        (batch, seeds), recorder = inputs, self._recorder
        arguments = self._differentiable(batch := self._call.spread(batch))
        sources = trainable | {ARGUMENT + name: x for name, x in arguments.items()}
        with self._call.casting():
            for key, cast in cached_casts(
                {owner_of(key): trainable[owner_of(key)] for key in self._halves.uses if CAST in key}
            ):
                recorder.tag_last(weight=key)
                sources[key] = cast
            model = self._workload.model
            given = sharding.locals_of(inputs_by_name(named_tensors(model), batch | arguments))
            self._taper = Taper(given, self._mesh.device)
            run = self._taper.run if self._basis == "real" and not self._is_parallel else operator.call
            with refusing_calls_of(self._call.arguments.functions):
                outputs = self._call.outputs(model, batch | arguments, run)
            self._taper.note_left_behind({name: x for name, x in outputs.items() if name in self._call.left_behind})
        uses = find_uses(outputs.values(), sources)
        if uses.keys() != set(self._halves.uses) or list(outputs) != self._halves.outputs:
            raise FlatstepError("The model's outputs, or the weights that it uses, change from call to call.")
        for name, output in outputs.items():
            recorder.mark(sharding.local(output), output=name)
        self._loss_dtype = next(iter(seeds.values())).dtype
        self._storages.update(seed.untyped_storage() for seed in seeds.values())
        recorder.backward = True
        seeded, grads = [outputs[name] for name in seeds], self._call.spread({SEED + k: x for k, x in seeds.items()})
        with noting_reads_of_grads(trainable.values()) as reads:
            backward_by_use(seeded, list(grads.values()), sources.values(), uses, self._finish_use)
        self._halves.reads_grads = bool(reads)

    def _finish_use(self, key: str, grad: Tensor) -> None:
        """Autograd may keep it as `.grad`, so it needs memory of its own."""
        grad = sharding.local(grad)
        if grad.layout != torch.strided:
            raise FlatstepError(f"{owner_of(key)} has a sparse gradient, and only dense ones can be flattened.")
        if grad.untyped_storage() in self._storages and not key.startswith(ARGUMENT):
            grad = grad.clone()
        self._storages.add(grad.untyped_storage())
        self._recorder.mark(grad, gradient=key)

    def _why_no_tape(self, trace: Trace) -> str | None:
        if self._is_parallel:
            return "It is split over several ranks."
        if self._halves.compiled:
            return "It calls a compiled function."
        if self._basis != "real" or any(node.is_check and not node.is_branch for node in trace.nodes):
            return "Its ops or its shapes depend on a tensor's values."
        if any(node.op == "_linalg_check_errors" for node in trace.nodes):
            return "Its linear algebra may raise an error, which its Python may catch."
        if any(isinstance(x, nn.MultiheadAttention) and not x.training for x in self._workload.model.modules()):
            return "It has a MultiheadAttention in eval mode, which takes other kernels when its calls are watched."
        return None


def _saved_outputs(trace: Trace) -> list[str]:
    def memory(value: int) -> int:
        base = trace.values[value].base
        return value if base is None else memory(base)

    read = {memory(value) for node in trace.nodes if node.backward for value in node.inputs}
    return [node.key for node in trace.nodes if node.kind == "output" and memory(node.inputs[0]) in read]
