"""A CUDA graph's ways on the host: a replay runs no Python, and reads and writes the addresses of the capture."""

import ctypes

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


def _at_its_address(x):
    """The same memory, in a tensor that does not keep it alive."""
    storage = x.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


class Graph:
    def __init__(self):
        self.launches, self.pool = [], []

    def replay(self):
        for func, args, kwargs, result in self.launches:
            result.copy_(func(*args, **kwargs))


class Capture(TorchDispatchMode):
    """As on a card, the captured ops do not run: their results hold NaNs until the first replay."""

    def __init__(self, graph, **_):
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        self._graph.pool.append(memory := bytearray(b"\xff" * result.nbytes))
        result = torch.frombuffer(memory, dtype=result.dtype).as_strided(result.shape, result.stride())
        launch = pytree.tree_map_only(torch.Tensor, _at_its_address, (args, kwargs or {}, result))
        self._graph.launches.append((func, *launch))
        return result
