"""The worker job that compiles a kernel source. It builds no workload, and runs nothing of the candidate."""

import os
import runpy
from functools import partial

import torch

from flatten.kit.library import INCLUDE


class Builder:
    """Compiles with the kit that lies beside the rank files, so that loading them finds the result in the cache."""

    def __init__(self, kit: str, architecture: str, cpu_capability: str) -> None:
        """`architecture` and `cpu_capability` are those of the machine that will run the kernels."""
        self._kit, self._architecture, self._cpu_capability = runpy.run_path(kit), architecture, cpu_capability

    def build(self, device_type: str, text: str) -> dict[str, str]:
        """Gives the compiler's message as `error`, or as `unable` why this machine cannot tell."""
        if os.environ["LOCAL_RANK"] != "0":  # a machine's ranks share their cache
            return {}
        if device_type == "cuda" and self._architecture and "build_cubin" in self._kit:
            build = partial(self._kit["build_cubin"], architecture=self._architecture)
        elif device_type == "cpu" and torch.backends.cpu.get_cpu_capability() == self._cpu_capability:
            build = partial(self._kit["build"])
        else:
            return {"unable": "It is not for this kind of processor."}
        try:
            build(text)
        except RuntimeError as error:
            try:
                build(INCLUDE)
            except RuntimeError as problem:  # the compiler is missing, or does not know the architecture
                return {"unable": str(problem)}
            return {"error": str(error)}
        return {}
