"""A workload alive on one rank, stepped eagerly or through a rank file."""

import ast
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from flatstep.errors import FlatstepError
from flatstep.files.layer_loops import without_layers
from flatstep.files.layout import Layout
from flatstep.files.manifest import Manifest
from flatstep.files.rank_files import manifest_name, rank_file_name
from flatstep.files.results import LEFT_OUT
from flatstep.training.runtime.flat_step import FlatStep, import_rank_file
from flatstep.workloads import parallel, results, sharding
from flatstep.workloads.digest import Digester, rng_states
from flatstep.workloads.materialize import materialize
from flatstep.workloads.recorded import Recorded
from flatstep.workloads.step import eager_step
from flatten.ir.stresses import Aim, Part
from flatten.jobs.halves import WatchedHalves
from flatten.jobs.inputs import Inputs
from flatten.jobs.setup import Setup
from flatten.jobs.skipping import skip_layers


def give_weights(setup: Setup) -> None:
    """Shard the model under fsdp and dp, and put this rank's part of it on its device."""
    parallel.apply_data_parallel(setup.workload, setup.mesh, setup.settings)
    materialize(setup.workload, setup.mesh.device)


class Rank:
    """A model with its weights and the inputs of one call. It steps eagerly until `load` is called."""

    def __init__(self, setup: Setup, key: int, skipped: Sequence[str] = ()) -> None:
        """Digests that were made with the same `key` can be compared. Every step leaves out the `skipped` layers."""
        give_weights(setup)
        workload, self._mesh, self.model = setup.workload, setup.mesh, setup.workload.model
        self._is_recorded = isinstance(workload, Recorded)
        self._skipped, self._update = tuple(skipped), workload.update if isinstance(workload, Recorded) else None
        if skipped:
            skip_layers(workload, skipped)
        self.own_code = lambda: vars(self.model).get("forward") if isinstance(workload, Recorded) else workload.loss
        """Gives the function that may hold plain tensors, besides the model."""
        self.inputs = Inputs(workload, self._mesh, self._skipped)
        self.part: Part = "both"
        self.optimizer = self.inputs.optimizer
        self.digest = Digester(key, self._mesh.device)
        self.step: Callable[..., torch.Tensor] = lambda *inputs: eager_step(self.model, workload.loss, *inputs)
        self.loss = torch.zeros(())
        self.module: ModuleType | None = None
        self.halves: WatchedHalves | None = None
        self._found = workload.loss.found if isinstance(workload, Recorded) else {}
        self.params = self.inputs.params

    def load(self, folder: str, name: str) -> str:
        """Step through this rank's file from now on. Returns the hash of the code that was loaded."""
        if self._mesh.dense:
            # fully_shard has no more to do here, and its pointers would keep weights alive after they have moved.
            for part in map(sharding.local, self.model.parameters()):
                storage, part.data = part.untyped_storage(), part.data.clone()
                storage.resize_(0)
        self.file = Path(folder, rank_file_name(name, dist.get_rank()))
        code = self.file.read_bytes()
        parsed = partial(without_layers, code, self._skipped) if self._skipped else partial(ast.parse, code)
        self.module = import_rank_file(self.file, parsed() if self._skipped else code)
        manifest = Manifest.read(Path(folder, manifest_name(name)))
        if manifest.update != self._update:
            raise FlatstepError("The recording has another optimizer than these files were made for.")
        if self.optimizer:
            self.optimizer.load(self.module)
        self.halves = WatchedHalves(self.module, manifest, self._found, parsed) if manifest.halves else None
        self.step = FlatStep(self.halves or self.module.step, manifest, self.model, self._mesh.groups, self.own_code)
        return sha256(code).hexdigest()

    def prepare(
        self,
        seed: int,
        stress: str = "ordinary",
        keep_buffers: bool = False,
        aims: Sequence[Aim] = (),
        part: Part = "both",
        may_skip: bool = True,
        **form: Any,
    ) -> None:
        if stress == "moved" and self.module is None and self._mesh.dense:
            stress = "ordinary"  # fully_shard keeps pointers of its own; the values are the same either way
        self.part = part
        if self.halves:
            self.halves.may_skip = may_skip
        self.batch, self.loss_scale = self.inputs.draw(seed, stress, keep_buffers, aims, part, **form)

    def run(self) -> None:
        if self.part != "update":
            self.run_model()
        if self.optimizer and self.part != "model":
            self.optimizer.run()

    def run_model(self) -> None:
        self.loss = self.step(self.batch, self.loss_scale)

    def outputs(self) -> dict[str, torch.Tensor]:
        # What remains to be summed of a recorded model's gradient is left to its script.
        part = (lambda _, grad: sharding.local(grad)) if self._is_recorded else sharding.local_grad
        grads = {name: part(x, x.grad) for name, x in self.params.items() if x.grad is not None}
        return results.outputs(self.loss, grads) | {name: x for name, x in self._found.items() if x is not None}

    def state(self) -> dict[str, torch.Tensor]:
        """The step's inputs, as they are now."""
        return results.inputs(self.params, self.model, self.batch)

    def results(self) -> dict[str, torch.Tensor]:
        stepped = self.outputs() | self.state() if self.part != "update" else {}
        updated = self.optimizer.tensors() if self.optimizer and self.part != "model" else {}
        return stepped | updated | rng_states(self._mesh.device)

    def digests(self) -> dict[str, str]:
        """The layout and checksum of each result."""
        digests = {name: f"{Layout.of(tensor)} {self.digest(tensor)}" for name, tensor in self.results().items()}
        return digests | {name: LEFT_OUT for name, x in self._found.items() if x is None and self.part != "update"}
