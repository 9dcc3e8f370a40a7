"""Build the null device for the installed CUDA wheel of torch.

`python tests/null_device/build.py FOLDER` prints the variables under which any command runs on it.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

_SOURCE = Path(__file__).with_name("device.cpp")
_OF_CUDA = re.compile(r"\b(?:__cuda|cuda|cu|cublas|nccl)[A-Z]\w+")
_LOOKED_UP_BY_NAME = ("nvmlInit", "nvmlInit_v2", "cuFuncSetAttribute", "cuDeviceGet")


def _symbols(*arguments):
    return set(_OF_CUDA.findall(subprocess.run(["nm", *arguments], check=True, capture_output=True, text=True).stdout))


def build(folder):
    """Returns the variables that put a process on the device."""
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    # NVIDIA's wheel of the runtime lacks the headers in crt/. Triton, which comes with torch too, has them.
    includes = [f"-I{packages / each}" for each in ("nvidia/cu13/include", "triton/backends/nvidia/include")]
    subprocess.run(["g++", "-std=c++17", "-fPIC", "-c", *includes, _SOURCE, "-o", folder / "device.o"], check=True)
    wanted = _symbols("--dynamic", "--undefined-only", *packages.glob("torch/lib/*.so")) | set(_LOOKED_UP_BY_NAME)
    rest = sorted(wanted - _symbols("--defined-only", folder / "device.o"))
    (folder / "rest.cpp").write_text("".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in rest))
    library = folder / "libcuda.so.1"
    link = ["g++", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "device.o", "rest.cpp", "-o", library]
    subprocess.run(link, cwd=folder, check=True)
    (folder / "libnvidia-ml.so.1").symlink_to(library.name)
    return {"LD_PRELOAD": str(library), "LD_LIBRARY_PATH": str(folder), "CUDA_CACHE_DISABLE": "1"}


if __name__ == "__main__":
    (place := Path(sys.argv[1]).resolve()).mkdir()
    print(*(f"{name}={value}" for name, value in build(place).items()))
