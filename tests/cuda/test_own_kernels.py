"""What an LLM is told about the kit is so."""

import re

import pytest
import torch

from agent.llm.edits import apply_reply
from agent.llm.templates import Templates
from flatstep.files.rank_files import CONSTANTS_BEGIN, CONSTANTS_END, RankFiles
from flatten.kit import kit_files

SOURCE = f"""import torch

{CONSTANTS_BEGIN}
RANK = 0
{CONSTANTS_END}


def step(x, scales):
    return (x * scales[:, None]).bfloat16()
"""
CALL = "```python\ndef step(x, scales):\n    return scale_rows(x, scales)\n```\n"


@pytest.fixture
def told():
    return Templates(None).render("kit_cuda.md.jinja", cuda_flags="")


@pytest.fixture
def patched(told):
    example = "\n".join(re.findall(r"```(?:cuda|python)\n.*?```", told, re.S))
    return apply_reply(RankFiles("m", (SOURCE,), {}), f"Idea: a kernel\n{example}\n{CALL}")


def test_the_prompts_example_applies_and_runs_even_on_a_misaligned_input(card, patched):
    values, scales = torch.randn(4097, device=card.device).bfloat16(), torch.randn(4, device=card.device)
    for x in (values[:-1].view(4, 1024), values[1:].view(4, 1024)):
        assert torch.equal(card.load(patched.text).step(x, scales), card.load(SOURCE).step(x, scales))
    with pytest.raises(ValueError, match="Input 0 of scale_rows"):
        card.load(patched.text).step(x.float(), scales)
    with pytest.raises(ValueError, match="multiple of 16"):
        card.load(patched.text.replace("threads=128", "threads=128, reduces=True")).step(x, scales)


def test_a_kernel_is_replaced_by_name_and_a_failed_build_names_its_line(card, patched):
    broken = apply_reply(patched, "```cuda\nKERNEL(128) scale_rows(const bf16* x) {\n  nothing(x);\n}\n```")
    assert broken.text.count("KERNEL(") == 1
    with pytest.raises(RuntimeError, match=r'source\(5\): error: identifier "nothing"'):
        card.load(broken.text)


def test_the_kit_has_each_name_that_the_prompt_lists(told):
    listing = re.sub(r"//.*", "", re.search(r"```cpp\n(.*?)```", told, re.S)[1])
    header = kit_files("m", "cuda")["m_kit.h"].decode().partition("#else")[0]
    assert set(re.findall(r"(\w+)[(<]", listing)) <= set(re.findall(r"\w+", header))
