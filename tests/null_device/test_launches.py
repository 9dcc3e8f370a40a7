"""What torch's CUDA build launches, and what its host side refuses."""

import json
import tarfile

import torch

from bench.result import BYTE_EQUAL
from tests.commands import PROJECT, git


def test_a_kernel_can_be_the_first_cuda_work_of_autograds_thread(script):
    source = """
        import threading
        from flatten.kit.cuda_library import CudaLibrary

        library = CudaLibrary('extern "C" __global__ void twice(const float* x, float* y) { *y = 2 * *x; }')
        twice = library.kernel("twice", "f32[1] -> f32[1]", blocks=1, threads=1)

        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda _, x: twice(x))

            @staticmethod
            def backward(_, grad):
                assert threading.current_thread() is not threading.main_thread()
                return twice(grad)

        x = torch.ones(1, device="cuda", requires_grad=True)
        y, seed = Twice.apply(x), torch.ones_like(x)
        print(launches(lambda: torch.autograd.grad(y, x, seed))[0].name)
    """
    assert script(source) == "twice\n"


def test_a_saved_launch_is_repeated_in_a_process_of_its_own(script, tmp_path):
    """A script stands in for compute-sanitizer, and only starts that process."""
    (tool := tmp_path / "compute-sanitizer").write_text(
        '#!/bin/sh\n[ "$2" = memcheck ] || exit 0\nshift 8\nexec "$@"\n'
    )
    tool.chmod(0o700)
    source = """
        import os, pathlib, runpy
        from bench.worker.safety.cuda_sanitizer import Launches
        from flatten.kit import kit_files

        here = pathlib.Path.cwd()
        os.environ.update(PATH=f"{here}:{os.environ['PATH']}", XDG_CACHE_HOME=str(here))
        for name, data in kit_files("m", "cuda").items():
            (here / name).write_bytes(data)
        (saving := Launches(None)).take_over(kit := runpy.run_path(str(here / "m_kit.py")))
        library = kit["CudaLibrary"]('extern "C" __global__ void copy(long n, const float* x, float* y) { *y = *x; }')
        with saving.saving(here):
            library.kernel("copy", "N, f32[N] -> f32[N]", blocks=1, threads=1)(3, torch.ones(3, device="cuda"))
        print(launches(lambda: print(saving.sanitize()))[-1].name)
    """
    assert script(source).split() == ["{}", "copy"]


def test_the_table_of_sums_has_the_threads_and_widths_that_aten_launches(script):
    source = """
        import itertools, re
        from agent.compiler.cuda import orders

        lengths = (6, 17, 40, 64, 127, 128, 136, 576, 1024, 2048, 4096, 8160, 8192, 16384)
        cases = itertools.product((torch.float32, torch.bfloat16), (2, 7, 16, 33, 70, 512, 8192), lengths)
        for dtype, rows, length in cases:
            x = torch.empty(rows, length, dtype=dtype, device="cuda")
            for op in (torch.sum, torch.mean) if (order := orders.of_sum(rows, length, dtype.itemsize)) else ():
                ((grid, (lanes, height, _), name),) = launches(lambda: op(x, 1))
                threads = lanes * height if grid[0] == rows else lanes
                width = int(re.search(r"Li4ELi(\\d+)E", name)[1]) if length >= 128 else 1
                assert (threads, width, grid[1]) == (order.threads, order.width, 1), (dtype, rows, length)
                print(rows, length)
    """
    assert len(script(source).splitlines()) > 250


def test_torch_can_make_each_update_that_the_tests_for_a_card_ask_for(script):
    source = """
        from flatten.jobs.drawn_update import DrawnUpdate
        from tests.updates import update_of

        for dtypes in (["bfloat16"], ["float32"], ["bfloat16", "float32"], ["float16", "float32"]):
            update = update_of("AdamW", True, *dtypes, largest=9)
            side = DrawnUpdate(update, torch.device("cuda", 0))
            side.draw(0)
            side.run()
            print(len(side.tensors()))
    """
    assert script(source).split() == ["80", "80", "160", "160"]


def test_a_preset_goes_through_the_loop_and_trains_by_replaying_its_graph(on_device, tmp_path):
    git(tmp_path, "init")
    flags = ["--target", "h100-sm90", "--model", "llama3_tiny", "--dtype", "bfloat16", "--promote-runs", 1]
    summary = json.loads(on_device("-m", "flatstep", "loop", "--llm", "none", "--json", *flags, cwd=tmp_path))
    assert all(attempt["verdict"] in BYTE_EQUAL for attempt in summary["attempts"]), summary
    if not any(attempt["verdict"] == "faster" for attempt in summary["attempts"]):  # times mean nothing here
        git(tmp_path, "apply", *tmp_path.glob("runs/*/attempts/001/patch.diff"))
    launches = tmp_path / "launches.txt"
    on_device(PROJECT / "tests/cuda/training.py", "h100-sm90", cwd=tmp_path, NULL_DEVICE_LAUNCHES=str(launches))
    assert launches.read_text().count(" graph\n") > 12


def test_a_visit_begins_and_cuda_has_each_op_of_its_reference_data(on_device, tmp_path):
    printed = on_device(PROJECT / "benchmarks/card.py", "reference", "--after", tmp_path, cwd=tmp_path)
    assert "1 x NVIDIA H100" in printed and "== reference: passed" in printed
    with tarfile.open(tmp_path / "call-01.tar.gz") as archive:
        saved = torch.load(archive.extractfile("reference.pt"))
    assert not saved["errors"] and saved["results"]["unary_ops: silu torch.bfloat16"].shape == (65_536,)
