"""What every job in a worker starts from."""

from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from flatstep.files.settings import Settings
from flatstep.files.target import Target
from flatstep.training.runtime.plain_tensors import Place, places_in
from flatstep.workloads import batches, parallel
from flatstep.workloads.conditions import adopt_conditions, current_conditions, fix_conditions
from flatstep.workloads.materialize import parameters_on_meta
from flatstep.workloads.mesh import Mesh
from flatstep.workloads.models.build import build_workload
from flatstep.workloads.models.own_imports import keep_own_imports
from flatstep.workloads.recorded import Recorded
from flatstep.workloads.workload import Workload
from flatten.jobs.peak import measure_peak_tflops
from flatten.jobs.sandbox.sealing import seal_now


def plain_tensors_of(workload: Workload) -> dict[str, Place]:
    is_inside = isinstance(workload, Recorded)
    return places_in(workload.model, vars(workload.model).get("forward") if is_inside else workload.loss, is_inside)


class Setup:
    """The fixed conditions, the mesh, and the workload under tp, ep and checkpointing."""

    def __init__(self, target: str, settings: dict[str, Any], model: str, dry_run: bool = False) -> None:
        """In a dry run this process is rank 0 of a group whose collectives do nothing."""
        self.settings, parsed = Settings(**settings), Target.parse(target)
        fix_conditions(self.settings.threads)
        if dry_run:
            import_module("torch.testing._internal.distributed.fake_pg")
            dist.destroy_process_group()
            dist.init_process_group("fake", rank=0, world_size=parsed.world_size, store=dist.HashStore())
        self.mesh = Mesh(parsed)
        seal_now(list(self.mesh.groups.values()))
        with parameters_on_meta() if dry_run else nullcontext():
            self.workload = build_workload(model, self.settings, parsed, self.mesh.groups)
        if isinstance(self.workload, Recorded):
            adopt_conditions(self.workload.conditions)
            self.mesh.dense = None  # the model is split already, and any `fully_shard` stays its script's
            return
        if (file := model.rpartition(":")[0]).endswith(".py"):
            keep_own_imports(Path(file).parent)
        parallel.apply_plans(self.workload, self.mesh)
        parallel.apply_checkpointing(self.workload, self.settings)

    def conditions(self) -> dict[str, Any]:
        return current_conditions(self.mesh.device)

    def measure_peak_tflops(self, dtype: str) -> float:
        return measure_peak_tflops(self.mesh, getattr(torch, dtype))

    def tokens_in(self, batch: Any) -> int | None:
        """Over all ranks. None where a batch is not made of tokens."""
        ids = (each for each in batches.tensors(batch).values() if each.dim() > 1 and not each.is_floating_point())
        stated = (self.settings.seq_len or 0) * (self.settings.batch_size or 0)
        return next((each.numel() for each in ids), stated) * self.mesh.target.data_ranks or None
