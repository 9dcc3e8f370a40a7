"""The worker job that traces a workload's loss and gradients with `make_fx`."""

import contextlib
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils.checkpoint import CheckpointFunction, _CheckpointFrame

from flatstep.errors import FlatstepError
from flatstep.files.layout import Layout
from flatstep.files.room import COPIES, free_host_bytes, require_room
from flatstep.training.runtime.compiled_regions import serving
from flatstep.training.runtime.plain_tensors import name_of
from flatstep.workloads import batches, parallel, results, sharding, torch_versions
from flatstep.workloads.materialize import materialize
from flatstep.workloads.resizing import SizedBatches, is_uniform
from flatstep.workloads.source_lines import current_line, place_of
from flatstep.workloads.uses import copy_grad_dtype
from flatten.ir.trace import Basis, Packing, Trace
from flatten.jobs.allocator import avoid_page_faults
from flatten.jobs.inputs import draw_batch
from flatten.jobs.setup import Setup, plain_tensors_of
from flatten.tracing import examples, rebinding, remat, rng
from flatten.tracing.export import Exporter
from flatten.tracing.flop_counting import compute_dtype
from flatten.tracing.opaque_calls import CompiledCalls
from flatten.tracing.recorder import TraceWatcher
from flatten.tracing.scaffolding import drop_scaffolding
from flatten.tracing.stand_ins import StandIns


class Tracer:
    """Traces the model under tp, ep and checkpointing. `fully_shard`'s hooks do not trace, so the step is
    traced on gathered weights, and folding puts the gathers and reductions around each block."""

    def __init__(self, **job: Any) -> None:
        avoid_page_faults()
        self.setup = Setup(**job)
        self._workload, self._mesh = self.setup.workload, self.setup.mesh

    def first_basis(self) -> Basis:
        return "weightless" if self._is_on_meta() else "real"

    def trace(self, basis: Basis, constants_file: str | None = None, seed: int = 0, **form: Any) -> dict[str, Any]:
        model = self._workload.model
        if not any(param.requires_grad for param in model.parameters()):
            raise FlatstepError("The model has no parameter that requires a gradient.")
        if basis == "real" and self._is_on_meta():
            needed = COPIES * sum(sharding.local(param).nbytes for param in model.parameters())
            require_room(self._mesh.target, needed, self.free_bytes(), "the whole weights that a real trace takes")
            materialize(self._workload, self._mesh.device)
        self._batch = draw_batch(self._workload, self._mesh, seed, **form)
        if not batches.tensors(self._batch):
            raise FlatstepError("The batch has no tensors. Give them alone, or in tuples, lists and dicts.")
        self._require_traceable()
        stand_ins = StandIns(basis, self._mesh.device)
        params = {
            name: stand_ins.of(sharding.local(param), is_parameter=True, dtype=self._gather_dtype())
            for name, param in model.named_parameters()
        }
        buffers = {name: stand_ins.of(buffer) for name, buffer in model.named_buffers()}
        inputs = self._inputs(stand_ins)
        blocks, experts = (
            self._workload.named_blocks(),
            parallel.expert_modules(self._workload, self._mesh),
        )
        units = [*blocks.values(), *experts.values()] if self._mesh.dense else []
        self._recorder = TraceWatcher(blocks, units, results.named(params, buffers, inputs["batch"]))
        with examples.shared_by_layout():
            module = make_fx(
                lambda *tensors: self._step(*tensors),
                tracing_mode="fake" if basis == "symbolic" else "real",
                _allow_non_fake_inputs=True,
                _error_on_data_dependent_ops=False,
            )(params, buffers, *inputs.values())

        placeholders = module.graph.find_nodes(op="placeholder")
        rebinding.turn_into_copies(module.graph, dict(zip(buffers, placeholders[len(params) :], strict=False)))
        rng.drop_if_nothing_is_drawn(module.graph)
        drop_scaffolding(module.graph)
        places = cache(partial(plain_tensors_of, self._workload))
        names = {"weight": [*params, *buffers], **inputs}
        exporter = Exporter(module, self._mesh.groups, names, lambda tensor: name_of(tensor, places()))
        trace, self._plain_tensors = exporter.export(self._recorder.regions), list(exporter.plain_tensors)
        if constants_file and exporter.large_constants and dist.get_rank() == 0:
            torch.save(exporter.large_constants, Path(constants_file))
        self._add_packings(trace, params)
        return trace.model_dump()

    def facts(self) -> dict[str, Any]:
        """Of the last trace, for the manifest."""
        model, counted = self._workload.model, self._recorder.flops_by_dtype
        return {
            "conditions": self.setup.conditions(),
            "flops_per_rank": self._workload.flops / self._mesh.target.tp if self._workload.flops else counted.total(),
            "compute_dtype": str(compute_dtype(counted, self._loss_dtype)).removeprefix("torch."),
            "loss_dtype": str(self._loss_dtype).removeprefix("torch."),
            "batch": {name: Layout.of(tensor) for name, tensor in batches.tensors(self._batch).items()},
            "batch_constants": batches.constants(self._batch),
            "frozen": [name for name, param in model.named_parameters() if not param.requires_grad],
            "eval_modules": [name for name, module in model.named_modules() if not module.training],
            "blocks": list(self._workload.named_blocks()),
            "written": sorted(self._recorder.written),
            "plain_tensors": self._plain_tensors or None,
        }

    def wanted_sizes(self) -> dict[str, Any] | None:
        batch = self._workload.batch
        if not (isinstance(batch, SizedBatches) and batch.ranges):
            return None
        return {"ranges": batch.ranges, "typical": batch.typical, "seen": batch.seen}

    def masks(self) -> dict[str, bool]:
        """The tensors of the last batch that have only zeros and ones, and whether each has one value throughout."""
        tensors = batches.tensors(self._batch).items()
        return {name: is_uniform(x) for name, x in tensors if x.numel() > 1 and ((x == 0) | (x == 1)).all()}

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] if self._mesh.device.type == "cuda" else free_host_bytes()

    def _inputs(self, stand_ins: StandIns) -> dict[str, dict[str, Tensor]]:
        """What `_step` takes after the weights, by the kind of node."""
        return {"batch": {name: stand_ins.of(tensor) for name, tensor in batches.tensors(self._batch).items()}}

    def _require_traceable(self) -> None:
        model = self._workload.model
        given = results.named(dict(model.named_parameters()), dict(model.named_buffers()), batches.tensors(self._batch))
        for name, tensor in given.items():
            if tensor.layout != torch.strided:
                raise FlatstepError(f"The {name} is a sparse tensor, and only dense ones can be flattened.")
            for hook in (tensor._post_accumulate_grad_hooks or {}).values():
                raise FlatstepError(
                    f"The {name} has a hook{place_of(hook)} that runs after its gradient is accumulated, "
                    "which is outside the step. Do its work after the step."
                )

    def _is_on_meta(self) -> bool:
        return any(param.is_meta for param in self._workload.model.parameters())

    def _gather_dtype(self) -> str | None:
        """Under mixed precision the step computes on cast copies of the shards."""
        settings = self.setup.settings
        return settings.dtype if settings.mixed_precision and settings.dtype != "float32" else None

    def _add_packings(self, trace: Trace, params: dict[str, Tensor]) -> None:
        if self._mesh.dense is None:
            return
        target, cast = self._mesh.target, self._gather_dtype()
        alike: dict[str, Any] = {"cast": cast, "collectives": torch_versions.collective_names()}
        dense = Packing(shards=target.fsdp, replicas=target.mesh.get("dp", 1), **alike)
        shards, replicas = (target.expert_mesh.get(axis, 1) for axis in ("efsdp", "edp"))
        sparse = Packing(shards=shards, replicas=replicas, experts=True, divisor=target.data_ranks, **alike)
        experts = parallel.expert_modules(self._workload, self._mesh)
        for prefix, names in parallel.units(self._workload, self._mesh).items():
            packing = sparse if prefix[:-1] in experts else dense
            packing.units[prefix] = {name: str(tuple(params[name].shape)) for name in names}
            dtypes = {self._gradient_dtypes[name] for name in names if name in self._gradient_dtypes}
            packing.has_mixed_gradients |= cast is not None and len(dtypes) > 1
        trace.packings = [packing for packing in (dense, sparse) if packing.units]

    def _step(self, params: dict[str, Tensor], buffers: dict[str, Tensor], *inputs: dict[str, Tensor]) -> Tensor | None:
        model, recorder = self._workload.model, self._recorder
        torch.set_autocast_cache_enabled(True)  # make_fx turns it off, which changes how gradients are summed
        leaves = {
            name: sharding.like(param, params[name]).requires_grad_(param.requires_grad)
            for name, param in model.named_parameters()
        }
        hooks = {name: list((param._backward_hooks or {}).values()) for name, param in model.named_parameters()}
        trainable = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        for name, leaf in trainable.items():
            copy_grad_dtype(model.get_parameter(name), leaf)
            if self._gather_dtype():
                parallel.keep_gradient_unrounded(leaf)
        self._gradient_dtypes: dict[str, torch.dtype] = {}
        self._storages: set[Any] = set()
        self._compiled_calls = CompiledCalls(model)
        with contextlib.ExitStack() as stack:
            # The swap lasts through backward, where checkpointing reads the module's weights again.
            stack.enter_context(_reparametrize_module(model, leaves | buffers, tie_weights=True))
            stack.enter_context(torch_versions.checkpointing_as_in_eager())
            stack.enter_context(torch_versions.shape_propagation_untraced())
            stack.enter_context(torch_versions.broadcasting_of_unknown_sizes())
            stack.enter_context(mock.patch.object(CheckpointFunction, "apply", _refuse_reentrant))
            # It cannot tell that a recomputed size which depends on the data is the same. Eager still checks.
            stack.enter_context(mock.patch.object(_CheckpointFrame, "check_recomputed_tensors_match", lambda *_: None))
            stack.enter_context(self._compiled_calls.kept_whole())
            stack.enter_context(remat.answering_as_for_usual_sizes())
            stack.enter_context(rng.recording_random_state())
            stack.enter_context(rebinding.marking_assignments(model, recorder))
            stack.enter_context(recorder.recording())
            for name, leaf in trainable.items():
                for hook in hooks[name]:
                    stack.enter_context(leaf.register_hook(hook))
            return serving(model, self._forward_and_backward, trainable, *inputs)

    def _forward_and_backward(self, trainable: dict[str, Tensor], *inputs: dict[str, Tensor]) -> Tensor | None:
        recorder, tensors = self._recorder, iter(inputs[0].values())
        for name, leaf in trainable.items():
            leaf.register_hook(partial(self._finish_gradient, name, leaf))
        loss = self._workload.loss(self._workload.model, batches.map_tensors(lambda _: next(tensors), self._batch))
        if not isinstance(loss, Tensor) or sharding.is_sharded(loss) or loss.numel() != 1 or not loss.requires_grad:
            raise FlatstepError("The loss must be a plain scalar tensor that depends on the parameters.")
        self._loss_dtype = loss.dtype
        result = loss.detach()
        recorder.backward = True
        grad_loss = recorder.mark(result.new_ones(()), seed=True)
        self._storages.add(grad_loss.untyped_storage())
        seed = grad_loss.view(loss.shape) if loss.dim() else grad_loss
        torch.autograd.grad(loss, list(trainable.values()), seed, allow_unused=True)
        return result

    def _finish_gradient(self, name: str, leaf: Tensor, grad: Tensor | None) -> None:
        """Do what autograd does before it stores `.grad`: the parameter's strides, in memory of its own."""
        if grad is None:
            return
        if grad.layout != torch.strided:
            raise FlatstepError(f"{name} has a sparse gradient, and only dense ones can be flattened.")
        part, weight = sharding.local_grad(leaf, grad), sharding.local(leaf)
        self._gradient_dtypes[name], layout = part.dtype, Layout.of(part)
        if part.untyped_storage() in self._storages or str(layout) != str(layout._replace(strides=weight.stride())):
            part = part.new_empty_strided(weight.shape, weight.stride()).copy_(part)
        self._storages.add(part.untyped_storage())
        self._recorder.mark(part, gradient=name)


def _refuse_reentrant(*_: Any) -> None:
    raise FlatstepError(f"{current_line()} checkpoints with use_reentrant=True, which does not trace. Pass False.")
