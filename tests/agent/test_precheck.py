from types import SimpleNamespace

import pytest

from agent import Optimizer
from agent.llm.edits import apply_reply
from agent.precheck.checker import Precheck
from agent.precheck.sources import kernel_sources
from bench.options import GateOptions
from bench.result import Rejection
from flatstep.files.rank_files import RankFiles
from flatstep.files.target import Target
from flatten.kit import kit_files, library_lines
from flatten.workers.pool import Pool, Sandbox
from tests.agent.patches import Scripted, patch
from tests.sandboxes import HAS_SANDBOX, needs_sandbox

LOAD = 'Cuda = runpy.run_path("m_kit.py")["CudaLibrary"]\n'


@pytest.mark.parametrize(
    ("code", "texts"),
    [
        ('A = "a"\nx = Cuda(A)\nA += "b"\ny = Cuda(A + "c")', ["a", "abc"]),
        ('A = "a"\nif RANK:\n    A = "b"\nx = Cuda(A)', []),
        ('A = "a {n}"\nA = A.format(n=1)\nx = Cuda(A)\ny = Cuda(f"{A}")', []),
        ('try:\n    x = Cuda("a")\nexcept RuntimeError:\n    x = None', []),
        ('class Cuda: ...\nx = Cuda("a")', []),
    ],
)
def test_only_a_source_that_is_sure_to_be_built_is_found(code, texts):
    assert [(each.device_type, each.text) for each in kernel_sources(LOAD + code)] == [("cuda", x) for x in texts]


@pytest.mark.exhaustive
def test_the_workers_of_a_gpu_target_compile_without_a_gpu():
    target, plain = Target.parse("h100-sm90_fsdp2"), RankFiles("m", ("def step(): ...\n",) * 2, kit_files("m", "cuda"))
    choices = SimpleNamespace(options=GateOptions(), conditions={})
    with Pool(target, threads=1) as pool:
        sandbox = Sandbox([[]], [], lambda _: []) if HAS_SANDBOX else None
        precheck = Precheck(target, choices, False, lambda: (pool, sandbox), pytest.fail)
        precheck.check(plain, apply_reply(plain, "```cuda\nKERNEL(32) clear(float* x) { *x = 0; }\n```"))
        with pytest.raises(Rejection, match='identifier "y" is undefined'):
            precheck.check(plain, apply_reply(plain, "```cuda\nKERNEL(32) clear(float* x) { *y = 0; }\n```"))


@needs_sandbox
def test_the_gate_gets_no_candidate_that_does_not_compile_and_builds_none_again(root, warm, monkeypatch):
    """The loop does this for a GPU. Here it is turned on for a CPU, whose kernels can be run."""

    def reply(source, check=""):
        loading = [
            line.replace('#include "kit.h"', "") for line in library_lines("K", "library", source, "stack_kit.py")
        ]
        return patch("a kernel", "import torch\n", "\n".join(["import torch", *loading[:4], check, *loading[4:], ""]))

    before_loading = (
        "import os\n"
        "cache = Path(os.environ['XDG_CACHE_HOME'], 'flatstep')\n"
        'raise ValueError(f\'built: {any(b"marked_kernel" in x.read_bytes() for x in cache.glob("*.so"))}\')'
    )
    replies = Scripted(reply("void f() { nothing(); }"), reply('extern "C" void marked_kernel() {}', before_loading))
    with Optimizer("cpu", root=root, proposer=replies, rewrites=False) as optimizer:
        session = optimizer._session
        optimizer._precheck.workers = lambda: (session.pool, session.sandbox)
        with monkeypatch.context() as patching:
            patching.setattr(optimizer.gate, "judge", lambda *_: pytest.fail("the gate was reached"))
            misspelt = optimizer.step()
        assert misspelt.verdict == "crash" and "nothing" in misspelt.feedback and "compiler failed" in misspelt.feedback
        assert "ValueError: built: True" in optimizer.step().feedback
