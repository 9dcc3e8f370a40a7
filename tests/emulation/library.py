"""Stand-ins for the kit's `CudaLibrary`. Both first compile their source for sm_90, with the real NVRTC."""

import ctypes
import subprocess
from pathlib import Path
from unittest import mock

import torch

import flatten.kit
from flatstep.files.layout import Layout
from flatten.kit.library import cached, parse_arguments, parse_layouts

_THREADS = Path(__file__).with_name("threads.h").read_text()
_FORMATS = (Path(flatten.kit.__file__).parent / "cuda/formats.h").read_text()
_COMPILE = (
    "g++ -std=c++17 -O1 -shared -fPIC -march=native -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE -w "
    "-fsanitize=kernel-address,alignment --param=asan-instrumentation-with-call-threshold=0 "
    "-fno-gnu-unique -Wl,-Bsymbolic -x c++ -"  # so that each library has its own shared memory
)

addressed = {}
"""The end of each tensor whose address has been taken since the last launch, by that address."""


def noting_addresses():
    """Within this, a kernel may also reach the tensors whose addresses the file has put into a table."""

    def data_ptr(tensor, original=torch.Tensor.data_ptr):
        addressed[begin] = (begin := original(tensor)) + Layout.of(tensor).nbytes
        return begin

    return mock.patch.object(torch.Tensor, "data_ptr", data_ptr)


def _layouts(side):
    return [Layout(str(dtype).removeprefix("torch."), *rest) for dtype, *rest in parse_layouts(side)]


def _nbytes(layout, point):
    dtype, *numbers = layout
    shape, strides = ([eval(str(n), dict(point)) for n in each] for each in numbers)
    return Layout(str(dtype).removeprefix("torch."), shape, strides).nbytes


def _build_for_host(source):
    def make(path):
        result = subprocess.run([*_COMPILE.split(), "-o", path], input=source, capture_output=True, text=True)
        assert not result.returncode, result.stderr[:4000]

    return cached([source, _COMPILE], ".host", make)


def on_the_host(kit):
    """Runs the kernels on CPU tensors. `kit` is the kit's namespace, whose own `kernel` does the launching."""

    class HostLibrary(kit["CudaLibrary"]):
        device_type = "cpu"

        def __init__(self, source):
            kit["build_cubin"](source, "sm_90a")
            self._driver = ctypes.CDLL(_build_for_host(_THREADS + kit["with_header"](source).replace(_FORMATS, "")))
            self._module = ctypes.c_void_p(self._driver._handle)

        def kernel(self, name, signature, **launch):
            arguments = [each for side in signature.split("->") for each in parse_arguments(side)]
            call = super().kernel(name, signature, **launch)

            def checked(*inputs):
                point = {each: x for each, x in zip(arguments, inputs, strict=False) if isinstance(each, str)}
                sizes = [0 if isinstance(each, str) else _nbytes(each, point) for each in arguments]
                self._driver.set_tensor_sizes((ctypes.c_long * len(sizes))(*sizes), len(sizes))
                spans = (ctypes.c_void_p * (2 * len(addressed)))(*(x for span in addressed.items() for x in span))
                self._driver.set_spans(spans, len(addressed))
                addressed.clear()
                return call(*inputs)

            return checked

    return HostLibrary


def on_fakes(kit):
    """Runs nothing: a kernel checks its inputs' layouts and makes its outputs."""

    class FakeLibrary:
        def __init__(self, source):
            self._cubin = kit["build_cubin"](source, "sm_90a").read_bytes()

        def kernel(self, name, signature, **_):
            assert f".text.{name}\0".encode() in self._cubin
            inputs, outputs = signature.split("->")

            def call(*tensors):
                assert list(map(Layout.of, tensors)) == _layouts(inputs), name
                made = [torch.empty_strided(*rest, dtype=dtype) for dtype, *rest in parse_layouts(outputs)]
                return made[0] if len(made) == 1 else made

            return call

    return FakeLibrary
