"""A CUDA graph's ways on the host: a replay runs no Python, and reads and writes the addresses of the capture."""

import ctypes

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tests.emulation import streams


def _at_its_address(x):
    """The same memory, in a tensor that does not keep it alive."""
    storage = x.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


class Graph:
    def __init__(self):
        self.launches, self.pool = [], []

    def capture_begin(self):
        self._on_its_stream = streams.stream(streams.Stream(is_side=False))
        self._on_its_stream.__enter__()

    def capture_end(self):
        self._on_its_stream.__exit__(None, None, None)

    def replay(self):
        with torch._C._DisableTorchDispatch():
            for func, args, kwargs, result in self.launches:
                result.copy_(func(*args, **kwargs))


class Capture(TorchDispatchMode):
    """As on a card, the captured ops do not run: their results hold NaNs until the first replay."""

    def __init__(self, graph, **_):
        super().__init__()
        self._graph = graph

    def __enter__(self):
        streams.synchronize()
        self._graph.capture_begin()
        return super().__enter__()

    def __exit__(self, kind, *rest):
        super().__exit__(kind, *rest)
        self._graph.capture_end()
        if streams.unjoined() and not kind:
            raise RuntimeError("capturing stream has unjoined work")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if "out" not in kwargs:
            self._graph.pool.append(memory := bytearray(b"\xff" * result.nbytes))
            with torch._C._DisableTorchDispatch():
                result = torch.frombuffer(memory, dtype=result.dtype).as_strided(result.shape, result.stride())
        with torch._C._DisableTorchDispatch():
            launch = func, *pytree.tree_map_only(torch.Tensor, _at_its_address, (args, kwargs, result))
        streams.current_stream().later(lambda: self._graph.launches.append(launch))  # a side stream's, at its join
        return result
