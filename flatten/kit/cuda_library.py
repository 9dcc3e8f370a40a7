"""Build CUDA C++ through NVRTC, which comes with torch, and launch its kernels on tensors.

library = CudaLibrary('extern "C" __global__ void twice(const float* x, float* y) { ... }')
twice = library.kernel("twice", "f32[4, 8] -> f32[4, 8]", blocks=1, threads=32)
y = twice(x)
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flatten.kit.library import cached, checked_call, count_tensors, parse_arguments, with_header

# These flags must change no result. Division and square roots are exact, and denormals are kept, by default.
CUDA_FLAGS = "--std=c++17 --fmad=false --generate-line-info"
_ALIGNMENT = 16
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


@functools.cache
def nvrtc() -> ctypes.CDLL:
    """The one of torch's own CUDA version, so that expf and the like are the ones that ATen was built with."""
    import torch

    name = f"libnvrtc.so.{(torch.version.cuda or '[0-9]*').partition('.')[0]}"
    in_wheel = next((path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}")), None)
    try:
        for builtins in in_wheel.parent.glob("libnvrtc-builtins.so.*") if in_wheel else ():
            ctypes.CDLL(str(builtins))  # NVRTC asks for it by name, and the wheel's folder is not searched
        return ctypes.CDLL(str(in_wheel or name))
    except OSError as error:
        raise RuntimeError(f"This rank file has CUDA kernels, and NVRTC does not load: {error}") from None


def build_cubin(source: str, architecture: str) -> Path:
    """The machine code of `source` for an architecture such as sm_90. It needs no GPU."""
    source, compiler = with_header(source), nvrtc()
    options = [each.encode() for each in (*CUDA_FLAGS.split(), f"--gpu-architecture={architecture}")]
    major, minor = ctypes.c_int(), ctypes.c_int()
    compiler.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))

    def make(path: Path) -> None:
        program = ctypes.c_void_p()

        def fetch(what: str) -> bytes:
            size = ctypes.c_size_t()
            compiler[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
            compiler[f"nvrtcGet{what}"](program, data := ctypes.create_string_buffer(size.value))
            return data.raw

        compiler.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"source", 0, None, None)
        try:
            if compiler.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
                log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise RuntimeError(f"The CUDA compiler failed:\n{log[:4000]}")
            path.write_bytes(fetch("CUBIN"))
        finally:
            compiler.nvrtcDestroyProgram(ctypes.byref(program))

    return cached([source, CUDA_FLAGS, architecture, f"{major.value}.{minor.value}"], ".cubin", make)


class CudaLibrary:
    """Kernels for the current GPU. They run on torch's current stream, so a CUDA graph can capture them."""

    device_type = "cuda"

    def __init__(self, source: str) -> None:
        import torch

        major, minor = torch.cuda.get_device_capability()
        cubin = build_cubin(source, f"sm_{major}{minor}{'a' if major == 9 else ''}")  # wgmma is only in sm_90a
        torch.cuda.synchronize()  # so that this thread has the GPU's context
        self._driver, self._module = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self._context = ctypes.c_void_p()
        self._check(self._driver.cuCtxGetCurrent(ctypes.byref(self._context)), "Finding the GPU's context")
        self._check(self._driver.cuModuleLoadData(ctypes.byref(self._module), cubin.read_bytes()), "Loading kernels")

    def kernel(
        self, name: str, signature: str, blocks: int | str, threads: int, shared_bytes: int = 0, reduces: bool = False
    ) -> Callable[..., Any]:
        """Wrap `__global__ void name(input pointers..., output pointers...)`, as `Library.kernel` does.

        Each pointer is a multiple of 16, since an input that lies elsewhere is copied. But ATen's order of summing
        depends on the address, so a kernel that `reduces` refuses such floats. With named sizes, `blocks` may be a
        formula, such as "(B * T + 3) // 4".
        """
        import torch

        self._give_thread_a_context()
        function = ctypes.c_void_p()
        self._check(self._driver.cuModuleGetFunction(ctypes.byref(function), self._module, name.encode()), name)
        if shared_bytes:
            self._check(self._driver.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes), name)
        count = count_tensors(signature)
        values = (ctypes.c_void_p * count)()
        parameters = (ctypes.c_void_p * count)(*(ctypes.addressof(values) + 8 * n for n in range(count)))
        launch_kernel = self._driver.cuLaunchKernel
        names = (x if isinstance(x, str) else f"_{n}" for n, x in enumerate(parse_arguments(signature.split("->")[0])))
        blocks_for = eval(f"lambda {', '.join([*names, '*_outputs'])}: {blocks}")

        def launch(*pointers: int) -> None:
            self._give_thread_a_context()
            values[:] = list(pointers)
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            grid = blocks_for(*pointers)
            if status := launch_kernel(function, grid, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, None):
                self._check(status, name)

        def aligned(x: Any) -> Any:
            if reduces and x.is_floating_point():
                raise ValueError(f"An input of {name} does not start at a multiple of {_ALIGNMENT} bytes")
            extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
            return x.as_strided((extent,), (1,)).clone()

        return checked_call(name, signature, self.device_type, launch, (_ALIGNMENT, aligned))

    def _give_thread_a_context(self) -> None:
        """A thread has none until its first CUDA work. On autograd's thread, that may be one of these kernels."""
        self._driver.cuCtxGetCurrent(ctypes.byref(current := ctypes.c_void_p()))
        if not current:
            self._check(self._driver.cuCtxSetCurrent(self._context), "Entering the GPU's context")

    def _check(self, status: int, what: str) -> None:
        if status:
            self._driver.cuGetErrorName(status, ctypes.byref(text := ctypes.c_char_p()))
            raise RuntimeError(f"{what} failed with {(text.value or b'an unknown CUDA error').decode()}")
