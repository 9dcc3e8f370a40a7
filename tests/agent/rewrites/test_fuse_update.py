import pytest
import torch

from agent.compiler.program import Program
from agent.rewrites import NotApplicable, fuse_update
from flatstep.training.runtime.flat_step import import_rank_file
from flatten.kit import kit_files
from tests.updates import ALL_OPTIONS, CPU, baseline, differences, update_of


@pytest.fixture
def load(tmp_path):
    for name, data in kit_files("m").items():
        (tmp_path / name).write_bytes(data)
    return lambda source: import_rank_file(tmp_path / "m_rank0.py", source.encode())


@pytest.fixture
def fuse(load):
    return lambda source: fuse_update.rewrite(Program(source, {}, vars(load(source)), "cpu"))


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("algorithm", ALL_OPTIONS)
def test_the_baseline_is_torchs_optimizer(tmp_path, load, algorithm, foreach, dtype):
    update = update_of(algorithm, foreach, dtype, largest=99)
    assert not differences(update, load(baseline(update, tmp_path)), CPU, ordinary=2)


@pytest.mark.parametrize(
    ("algorithm", "foreach", "dtypes"),
    [
        ("Adam", False, ["float32"]),
        ("SGD", True, ["float32"]),
        ("AdamW", True, ["bfloat16", "float32"]),
        pytest.param("AdamW", False, ["bfloat16"], marks=pytest.mark.exhaustive),
        pytest.param("SGD", False, ["float32"], marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_the_kernels_give_torchs_bits_with_every_option(tmp_path, load, fuse, two_threads, algorithm, foreach, dtypes):
    update = update_of(algorithm, foreach, *dtypes)
    source = fuse(baseline(update, tmp_path))
    assert "addcdiv_" not in source and ".add" not in source
    assert not differences(update, load(source), CPU)
    with pytest.raises(NotApplicable, match="no longer as it was flattened"):
        fuse(source)


@pytest.mark.parametrize(
    ("algorithm", "dtype", "reason"), [("AdamW", "float64", "no kernel for"), ("SGD", "bfloat16", "element's place")]
)
def test_what_has_no_formula_is_left_alone(tmp_path, fuse, algorithm, dtype, reason):
    with pytest.raises(NotApplicable, match=reason):
        fuse(baseline(update_of(algorithm, False, dtype), tmp_path))


@pytest.mark.parametrize(
    ("right", "wrong", "stress"),
    [
        ("first.lerp_(grad, 1 - beta1)", "first.lerp_(grad, min(1 - beta1, 0.4))", "update-odd"),
        ('group["step"][n].add_(1).item()', '(group["step"][n].add_(1), group["step"][0])[1].item()', "update-odd"),
        ("second.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)", "{}.clamp_(min=2e-38)", "update-tiny"),
        ("second.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)", "{}.clamp_(max=3e38)", "update-inf"),
        ("first.lerp_(grad, 1 - beta1)", "{}.clamp_(max=1e17) if grad.isfinite().all() else {}", "update-vast"),
        ("first.lerp_(grad, 1 - beta1)", "{}.nan_to_num_(0, torch.inf, -torch.inf)", "update-nan"),
    ],
)
def test_a_shortcut_that_is_right_on_ordinary_steps_is_found_by_a_stress(tmp_path, load, right, wrong, stress):
    update = update_of("AdamW", False, "float32", largest=99)
    source = baseline(update, tmp_path)
    assert source.count(right) == 1
    found = {each for each, _ in differences(update, load(source.replace(right, wrong.replace("{}", right))), CPU)}
    assert stress in found and "ordinary" not in found
