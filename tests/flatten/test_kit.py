import pytest
import torch

from agent.templates import PROMPTS
from flatten.kit import header, kit_files
from flatten.kit.library import Library, parse_layouts

SOURCE = 'extern "C" void f(const float* x, float* y) { for (int i = 0; i < 6; ++i) y[i] = x[i] * x[i] + x[i]; }'


def test_a_kernel_keeps_atens_two_roundings_and_checks_its_inputs():
    kernel = Library(SOURCE).kernel("f", "f32[2, 3] -> f32[2, 3]")
    for x in torch.randn(50, 2, 3):
        assert torch.equal(kernel(x), x * x + x)
    for wrong in (torch.ones(3, 2).t(), torch.ones(3, 3), torch.ones(2, 3).double(), torch.ones(2, 3, device="meta")):
        with pytest.raises(ValueError, match="Input 0 of f is"):
            kernel(wrong)


def test_a_failed_build_gives_the_compilers_words():
    with pytest.raises(RuntimeError, match="no_such_name"):
        Library("int f() { return no_such_name; }")


def test_the_kit_learns_the_version_of_the_torch_that_loads_it():
    major, minor = map(int, torch.__version__.split(".")[:2])
    asks = Library(header() + 'extern "C" int asks(int a, int b) { return torch_is_at_least(a, b); }').cdll.asks
    assert [asks(major, minor + step) for step in (-1, 0, 1)] == [1, 1, 0]


def test_layouts_are_written_as_in_the_rank_files_comments():
    assert parse_layouts("bf16[2, 3] strides [1, 2], i64[], bool[1, 4]") == [
        (torch.bfloat16, (2, 3), (1, 2)),
        (torch.int64, (), ()),
        (torch.bool, (1, 4), (4, 1)),
    ]
    with pytest.raises(ValueError, match="Write layouts as"):
        parse_layouts("f32(2, 3)")


def test_the_prompts_example_runs(tmp_path):
    for name, data in kit_files("m").items():
        (tmp_path / name).write_bytes(data)
    example = (PROMPTS / "kit.md.jinja").read_text().split("```")[1].removeprefix("python")
    exec(example.replace("{{ kit_name }}", "m_kit.py"), namespace := {"__file__": tmp_path / "m_rank0.py"})
    x = torch.randn(8, 4).t()
    assert torch.equal(namespace["twice"](x), 2 * x)
