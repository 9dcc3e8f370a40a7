"""The worker job that traces a workload's loss and gradients with `make_fx`."""

import contextlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.stateless import _reparametrize_module

from flatten import batches, parallel, sharding
from flatten.errors import FlatstepError
from flatten.inputs import draw_batch
from flatten.manifest import Layout
from flatten.peak import measure_peak_tflops
from flatten.rank import Job
from flatten.tracing.export import Exporter
from flatten.tracing.recorder import Recorder


class Tracer(Job):
    """Traces the model under tp and checkpointing. `fully_shard`'s hooks do not trace, so the step is
    traced on gathered weights, and the folder puts the gathers and reductions around each block.

    A model with weights is traced on them, since libraries take other paths when they see fake tensors.
    A model on the meta device is traced on fake tensors, and no weight is allocated.
    """

    def trace(self, constants_file: str) -> dict[str, Any]:
        model, device = self.workload.model, self.mesh.device
        if not any(param.requires_grad for param in model.parameters()):
            raise FlatstepError("The model has no parameter that requires a gradient.")
        fake_mode = None
        if any(param.is_meta for param in model.parameters()):
            fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        # Under mixed precision the step computes on cast copies of the shards.
        gather_dtype = self.settings.dtype if self.settings.mixed_precision else None

        def stand_in(tensor: Tensor, dtype: str | None = None) -> Tensor:
            cast = getattr(torch, dtype) if dtype and tensor.is_floating_point() else tensor.dtype
            if fake_mode is None:
                return tensor.detach().to(device, cast)
            with fake_mode:
                return torch.empty_strided(tensor.shape, tensor.stride(), dtype=cast, device=device)

        self._batch = draw_batch(self.workload, self.mesh, seed=0)
        if not batches.tensors(self._batch):
            raise FlatstepError("The batch has no tensors. Give them alone, or in tuples, lists and dicts.")
        params = {name: stand_in(sharding.local(each), gather_dtype) for name, each in model.named_parameters()}
        buffers = {name: stand_in(buffer) for name, buffer in model.named_buffers()}
        batch = {name: stand_in(tensor) for name, tensor in batches.tensors(self._batch).items()}
        self._recorder = Recorder(self.workload.named_blocks(), shard_blocks="fsdp" in self.mesh.axes)
        graph = make_fx(
            lambda *tensors: self._step(*tensors),
            tracing_mode="real" if fake_mode is None else "fake",
            _allow_non_fake_inputs=True,
            _error_on_data_dependent_ops=False,
        )(params, buffers, batch)

        exporter = Exporter(graph, self.mesh.groups, weights=[*params, *buffers], batch=list(batch))
        trace = exporter.export(self._recorder.regions)
        if exporter.large_constants and dist.get_rank() == 0:
            torch.save(exporter.large_constants, Path(constants_file))
        if "fsdp" in self.mesh.axes:
            trace.gather_dtype = gather_dtype
            for prefix, names in parallel.fsdp_units(self.workload).items():
                trace.units[prefix] = {name: str(tuple(params[name].shape)) for name in names}

        counted = self._recorder.flops_by_dtype
        compute_dtype = counted.most_common(1)[0][0] if counted else self._loss_dtype
        flops = self.workload.flops / self.mesh.target.tp if self.workload.flops else counted.total()
        facts = {
            "conditions": self.conditions(),
            "flops_per_rank": flops,
            "measured_peak_tflops": measure_peak_tflops(self.mesh, compute_dtype),
            "compute_dtype": str(compute_dtype).removeprefix("torch."),
            "loss_dtype": str(self._loss_dtype).removeprefix("torch."),
            "batch": {name: Layout.of(tensor) for name, tensor in batch.items()},
            "batch_constants": batches.constants(self._batch),
            "frozen": [name for name, param in model.named_parameters() if not param.requires_grad],
            "eval_modules": [name for name, module in model.named_modules() if not module.training],
            "blocks": list(self.workload.named_blocks()),
        }
        return {"trace": trace.model_dump(), "facts": facts}

    def _step(self, params: dict[str, Tensor], buffers: dict[str, Tensor], batch: dict[str, Tensor]) -> Tensor:
        model, recorder = self.workload.model, self._recorder
        torch.set_autocast_cache_enabled(True)  # make_fx turns it off, which sums gradients otherwise
        tensors = iter(batch.values())
        traced_batch = batches.map_tensors(lambda _: next(tensors), self._batch)
        leaves = {
            name: sharding.like(param, params[name]).requires_grad_(param.requires_grad)
            for name, param in model.named_parameters()
        }
        trainable = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        self._storages: list[Any] = []
        with contextlib.ExitStack() as stack:
            # The swap lasts through backward, where checkpointing reads the module's weights again.
            stack.enter_context(_reparametrize_module(model, leaves | buffers, tie_weights=True))
            # Without this, selective checkpointing sees the tracer and saves everything.
            stack.enter_context(torch.compiler._non_strict_tracing_context())
            stack.enter_context(recorder.recording())
            for name, leaf in trainable.items():
                stack.enter_context(leaf.register_hook(partial(self._finish_gradient, name, leaf)))
            loss = self.workload.loss(model, traced_batch)
            if type(loss) is not type(next(iter(batch.values()))) or loss.numel() != 1 or not loss.requires_grad:
                raise FlatstepError("The loss must be a plain scalar tensor that depends on the parameters.")
            self._loss_dtype = loss.dtype
            result = loss.detach()
            recorder.backward = True
            grad_loss = torch.ones((), dtype=loss.dtype, device=self.mesh.device)
            recorder.mark_seed()
            self._storages.append(grad_loss.untyped_storage())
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
        shared = any(part.untyped_storage() is storage for storage in self._storages)
        if shared or str(Layout.of(part)) != str(Layout.of(weight)):
            part = part.new_empty_strided(weight.shape, weight.stride()).copy_(part)
        self._storages.append(part.untyped_storage())
        self._recorder.mark_gradient(name, part)
