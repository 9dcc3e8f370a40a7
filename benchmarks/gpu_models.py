"""The workload of `gpu_speedups.py` that is no preset."""

from dataclasses import replace

from flatstep.files.presets import PRESETS
from flatstep.workloads.models.llama import llama_workload
from flatten import Workload


def llama3_8b_4_layers(seq_len: int, batch_size: int) -> Workload:
    return llama_workload(replace(PRESETS["llama3_8b"].config, layers=4), seq_len, batch_size)
