"""The workload of `gpu_speedups.py` that is no preset."""

from dataclasses import replace

from flatten import Workload
from flatten.config.presets import PRESETS
from flatten.models.llama import llama_workload


def llama3_8b_4_layers(seq_len: int, batch_size: int) -> Workload:
    return llama_workload(replace(PRESETS["llama3_8b"].config, layers=4), seq_len, batch_size)
