"""A workload alive on one rank, stepped eagerly or through a rank file. It runs in a worker."""

from collections.abc import Callable
from contextlib import nullcontext
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from flatten.config.settings import Settings
from flatten.config.target import Target
from flatten.eager import batches, parallel, sharding
from flatten.eager.conditions import current_conditions, fix_conditions
from flatten.eager.digest import Digester, rng_states
from flatten.eager.materialize import materialize, parameters_on_meta
from flatten.eager.mesh import Mesh
from flatten.ir.layout import Layout
from flatten.jobs.inputs import Inputs
from flatten.jobs.peak import measure_peak_tflops
from flatten.jobs.python_random import line_that_draws, python_random_state
from flatten.models.build import build_workload
from flatten.runtime.flat_step import FlatStep, import_rank_file
from flatten.store.manifest import Manifest
from flatten.store.rank_files import manifest_name, rank_file_name


class Job:
    """What every worker job starts from: fixed conditions, the mesh, and the workload under tp and ep."""

    def __init__(self, target: str, settings: dict[str, Any], model: str, dry_run: bool = False) -> None:
        """In a dry run this process is rank 0 of a group whose collectives do nothing."""
        self.settings, parsed = Settings(**settings), Target.parse(target)
        fix_conditions(self.settings.threads)
        if dry_run:
            import_module("torch.testing._internal.distributed.fake_pg")
            dist.destroy_process_group()
            dist.init_process_group("fake", rank=0, world_size=parsed.world_size, store=dist.HashStore())
        self.mesh = Mesh(parsed)
        with parameters_on_meta() if dry_run else nullcontext():
            self.workload = build_workload(model, self.settings, parsed)
        parallel.apply_plans(self.workload, self.mesh)
        parallel.apply_checkpointing(self.workload, self.settings)

    def conditions(self) -> dict[str, Any]:
        return current_conditions(self.mesh.device)

    def measure_peak_tflops(self, dtype: str) -> float:
        return measure_peak_tflops(self.mesh, getattr(torch, dtype))


class Rank(Job):
    """Steps eagerly until `load` is called."""

    def __init__(self, key: int, **job: Any) -> None:
        super().__init__(**job)
        self.before_sharding()
        parallel.apply_data_parallel(self.workload, self.mesh, self.settings)
        materialize(self.workload, self.mesh.device)
        self.inputs = Inputs(self.workload, self.mesh)
        self.digest = Digester(key, self.mesh.device)
        self.step: Callable[..., torch.Tensor] = self._eager_step
        self.loss = torch.zeros(())
        self.module: ModuleType | None = None
        self._params = dict(self.workload.model.named_parameters())

    def before_sharding(self) -> None:
        """For subclasses. The plans and checkpointing have been applied."""

    def load(self, folder: str, name: str) -> str:
        """Step through this rank's file from now on. Returns the hash of the code that was loaded."""
        if self.mesh.dense:
            # fully_shard has no more to do here, and its pointers would keep weights alive after they have moved.
            for part in map(sharding.local, self._params.values()):
                storage, part.data = part.untyped_storage(), part.data.clone()
                storage.resize_(0)
        self.file = Path(folder, rank_file_name(name, dist.get_rank()))
        code = self.file.read_bytes()
        self.module = import_rank_file(self.file, code)
        manifest = Manifest.read(Path(folder, manifest_name(name)))
        self.step = FlatStep(self.module.step, manifest, self.workload.model, self.mesh.groups)
        return sha256(code).hexdigest()

    def layouts(self) -> dict[str, dict[str, Any]]:
        model = self.workload.model
        return {
            "params": {name: Layout.of(sharding.local(param)) for name, param in model.named_parameters()},
            "buffers": {name: Layout.of(buffer) for name, buffer in model.named_buffers()},
            "splits": {name: split for name, x in model.named_parameters() if (split := sharding.describe_split(x))},
        }

    def prepare(self, seed: int, stress: str = "ordinary", keep_buffers: bool = False) -> None:
        if stress == "moved" and self.module is None and self.mesh.dense:
            stress = "ordinary"  # fully_shard keeps pointers of its own; the values are the same either way
        self.batch, self.loss_scale = self.inputs.draw(seed, stress, keep_buffers)

    def run(self) -> Any:
        self.loss = self.step(self.batch, loss_scale=self.loss_scale)

    def digests(self) -> dict[str, str]:
        """The layout and checksum of everything that a step returns or could have touched."""
        return {name: f"{Layout.of(tensor)} {self.digest(tensor)}" for name, tensor in self.results().items()}

    def sample(self, seed: int, keep_buffers: bool = False) -> dict[str, str]:
        self.prepare(seed, keep_buffers=keep_buffers)
        before = python_random_state()
        self.run()
        self._has_drawn = python_random_state() != before
        return self.digests()

    def has_drawn_in_python(self) -> bool:
        return self._has_drawn

    def line_that_draws(self) -> str:
        return line_that_draws(self.run)

    def outputs(self) -> dict[str, torch.Tensor]:
        found = {"loss": self.loss}
        for name, param in self._params.items():
            if param.grad is not None:
                found[f"gradient of {name}"] = sharding.local_grad(param, param.grad)
        return found

    def state(self) -> dict[str, torch.Tensor]:
        """The step's inputs, as they are now."""
        found = {f"parameter {name}": sharding.local(param).data for name, param in self._params.items()}
        found |= {f"buffer {name}": buffer for name, buffer in self.workload.model.named_buffers()}
        return found | {f"batch {name}": tensor for name, tensor in batches.tensors(self.batch).items()}

    def results(self) -> dict[str, torch.Tensor]:
        return self.outputs() | self.state() | rng_states(self.mesh.device)

    def unfit_as_reference(self) -> str | None:
        """Why matching the last `sample` would prove nothing."""
        outputs = self.outputs()
        for name, tensor in outputs.items():
            if not tensor.isfinite().all():
                return f"the {name} is not finite"
        if not any(tensor.any() for name, tensor in outputs.items() if name != "loss"):
            return "every gradient is zero"
        return None

    def _eager_step(self, batch: Any, loss_scale: float) -> torch.Tensor:
        loss = self.workload.loss(self.workload.model, batch)
        (loss if loss_scale == 1 else loss * loss_scale).backward()
        return loss.detach()
