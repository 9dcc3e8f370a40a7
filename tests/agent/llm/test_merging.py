import pytest

from agent.llm.edits import apply_reply
from agent.llm.edits.kernel_source import common_ground
from agent.llm.edits.merging import merge
from agent.precheck.sources import kernel_sources
from flatstep.files.rank_files import RankFiles

PLAIN = RankFiles("m", ("import torch\n\n\ndef f(x):\n    return x\n\n\ndef step(x):\n    return f(x)\n",), {})


def with_kernel(files, name):
    kernel = f"KERNEL(32) {name}(float* x) {{\n  *x = 1;\n}}"
    return apply_reply(files, f"```cuda\n{kernel}\n```\n```python\n{name} = library.kernel('{name}')\n```")


@pytest.mark.parametrize("base", [PLAIN, with_kernel(PLAIN, "old")], ids=["first kernels", "more kernels"])
def test_two_replies_that_each_add_a_kernel_share_one_library(base):
    first, second = (with_kernel(base, name).text for name in ("one", "two"))
    before = common_ground(base.text, first, second, "m_rank0.py", "cuda")
    merged = "\n".join(merge(first.splitlines(), before, second, "It"))
    (source,) = kernel_sources(merged)
    for name in ("one", "two"):
        assert f"{name}(float* x) {{\n  *x = 1;\n}}" in source.text and f"{name} = library.kernel" in merged
