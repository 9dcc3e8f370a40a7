"""Worker jobs that look at what the product's own jobs do not report."""

import ctypes
import os
import time
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.file_baton import FileBaton

from flatstep.workloads import sharding
from flatten.jobs.sampler import Sampler


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = MallocInfo


def allocated_bytes():
    counts = mallinfo().counts
    return counts[4] + counts[7]  # mapped blocks, and the heap's


class PeakWatcher(TorchDispatchMode):
    peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.peak = max(self.peak, allocated_bytes())
        return result


class Inspector(Sampler):
    def allocated_peak(self):
        """The most that malloc has out after any op, weights included. Resident memory would be noisy."""
        self.sample(seed=0)
        self.rank.prepare(seed=1)
        before = allocated_bytes()
        with PeakWatcher() as watcher:
            self.rank.run()
        return watcher.peak - before + self.rank.inputs.own_bytes

    def gradient_norms(self, batches):
        """Of the mean loss over `batches` batches, from whole weights that are the same on any target."""
        model, generator = self.setup.workload.model, torch.Generator().manual_seed(0)
        for param in model.parameters():
            whole = torch.randn(param.shape, generator=generator) / 5
            sharding.local(param).data.copy_(sharding.own_part(param, whole))
        own = range(self.setup.mesh.data_rank, batches, self.setup.mesh.target.data_ranks)
        for seed in own:
            self.rank.step(self.setup.workload.batch(torch.Generator().manual_seed(seed)), 1 / len(own))
        grads = {name: param.grad for name, param in model.named_parameters()}
        return {name: float((g.full_tensor() if sharding.is_sharded(g) else g).norm()) for name, g in grads.items()}

    def weight_sums(self):
        params = self.setup.workload.model.named_parameters()
        return {name: float((p.full_tensor() if sharding.is_sharded(p) else p).double().sum()) for name, p in params}


class BadStarter:
    """Fails its first `failures` starts, which it counts in the file `tally`."""

    def __init__(self, fault, tally, failures, **_):
        with Path(tally).open("a") as file:
            file.write("x")
        self.count = len(Path(tally).read_text())
        if self.count > failures:
            return
        if fault == "die":
            os._exit(1)
        if fault == "hang":
            time.sleep(600)
        raise torch.distributed.DistNetworkError("the peer is gone") if fault == "network" else ValueError("mine")

    def starts(self):
        return self.count

    def begin_build(self, lock):
        self.baton = FileBaton(lock)
        return self.baton.try_acquire()
