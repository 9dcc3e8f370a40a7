"""Run programs on the null device. That shows control flow on CUDA, and nothing of values or speed."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

from tests.commands import PROJECT
from tests.null_device.build import build


@pytest.fixture(scope="session")
def on_device(tmp_path_factory):
    """Runs Python with these arguments, and returns what it has printed. It must break none of the device's rules."""
    if not (torch.version.cuda or "").startswith("13."):
        pytest.skip(f"needs torch's wheel for CUDA 13, as make test-oldest has it, and this is {torch.__version__}")
    folder = tmp_path_factory.mktemp("null_device")
    variables = build(folder) | {"PYTHONPATH": os.pathsep.join(map(str, (PROJECT, PROJECT / "examples")))}

    def on_device(*arguments, cwd, **more):
        faults = cwd / "faults.txt"
        environment = os.environ | variables | {"NULL_DEVICE_FAULTS": str(faults), **more}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        assert not faults.exists(), faults.read_text()
        return done.stdout

    return on_device


@pytest.fixture
def script(on_device, tmp_path):
    """Runs source code on the device. In it, `launches(call)` lists the grid, block and name of each launch."""

    def script(source, cwd=tmp_path):
        source = f"import torch\nfrom tests.null_device.launches import launches\n{textwrap.dedent(source)}"
        source += "\nfrom flatstep.training.attaching.closing import let_autograd_finish\nlet_autograd_finish()"
        return on_device("-c", source, cwd=cwd, NULL_DEVICE_LAUNCHES=str(tmp_path / "launches.txt"))

    return script
