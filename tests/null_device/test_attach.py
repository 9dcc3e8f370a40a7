"""A script is recorded, optimized and trained under CUDA's autocast. Only the path that it takes means anything."""

import json

import pytest

from bench.result import BYTE_EQUAL
from tests.commands import PROJECT, git

FLAGS = ["--device", "cuda", "--dtype", "bfloat16", "--dropout", "0.1", "--layers", "2", "--width", "64"]
TRAIN = [PROJECT / "examples/train_gpt.py", *FLAGS, "--steps", "10"]
TRAINING = f"""
        import json, os, flatstep, train_gpt
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        training = train_gpt.Training(train_gpt.parse({FLAGS}), flatstep.attach)
"""


@pytest.fixture(scope="module")
def optimized(on_device, tmp_path_factory):
    """The folder of a script that has been through the loop."""
    root = tmp_path_factory.mktemp("script")
    git(root, "init")
    assert "flat=0, eager=10" in on_device(*TRAIN, cwd=root)
    summary = json.loads(on_device("-m", "flatstep", "loop", "--llm", "none", "--promote-runs", 1, "--json", cwd=root))
    assert all(attempt["verdict"] in BYTE_EQUAL for attempt in summary["attempts"]), summary
    if not any(attempt["verdict"] == "faster" for attempt in summary["attempts"]):  # times mean nothing here
        git(root, "apply", *root.glob("runs/*/attempts/001/patch.diff"))
    return root


def test_every_call_under_autocast_is_flat(on_device, optimized):
    *_, model, optimizer, _ = on_device(*TRAIN, cwd=optimized).splitlines()
    assert "flat=10, eager=0" in model and "flat=9, eager=1" in optimizer


def test_a_flat_call_launches_the_fused_kernels_and_does_not_fill_their_outputs_first(script, optimized):
    source = """
        for _ in range(4):  # the next calls that are checked are the eighth and the sixteenth
            training.step()
        for fills in (True, False):
            torch.utils.deterministic.fill_uninitialized_memory = fills
            print(json.dumps([each.name for each in launches(training.step)]))
            assert torch.utils.deterministic.fill_uninitialized_memory == fills
    """
    filling, plain = map(json.loads, script(TRAINING + source, cwd=optimized).splitlines())
    for kind in ("fused_", "cross_entropy", "update_all"):
        assert any(name.startswith(kind) for name in plain), kind

    def fills_before_kernels(names):
        is_ours = [name.startswith(("fused_", "cross_entropy")) for name in names]
        return sum("FillFunctor" in name and ours for name, ours in zip(names, is_ours[1:], strict=False))

    assert fills_before_kernels(filling) == fills_before_kernels(plain)


def test_warn_only_does_not_pass_for_deterministic(script, optimized):
    source = """
        torch.backends.cuda.enable_cudnn_sdp(False)  # eager would take it, and the null device has none
        for warn_only in (True, False):
            torch.use_deterministic_algorithms(True, warn_only=warn_only)
            training.step()
        counts = flatstep.counts(training.model)
        print(json.dumps([counts.flat, counts.reasons]))
    """
    flat, reasons = json.loads(script(TRAINING + source, cwd=optimized))
    assert flat == 1 and list(reasons.values()) == [1] and "without warn_only=True" in next(iter(reasons))
