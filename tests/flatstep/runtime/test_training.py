from pathlib import Path

import pytest
import torch

from flatten import FlatstepError, load_step, load_workload
from flatten.control.baseline import flatten
from tests import hf_models
from tests.commands import PROJECT, python, workload

EXAMPLE = PROJECT / "examples/train_on_text.py"


@pytest.mark.slow
@pytest.mark.parametrize(("target", "ranks"), [("cpu", 1), ("cpu_fsdp2", 2)])
def test_the_example_ends_with_eagers_weights(open_session, tmp_path, target, ranks):
    with open_session(target, tmp_path, seq_len=16) as session:
        flatten(session)
    assert "are byte-equal" in python(EXAMPLE, "--target", target, "--steps", "5", ranks=ranks, cwd=tmp_path)


@pytest.mark.slow
def test_a_model_that_the_user_has_sharded(open_session, tmp_path):
    for target in ("cpu", "cpu_fsdp2", "cpu_tp2"):
        with open_session(target, tmp_path, model=workload("stack")) as session:
            flatten(session)
    with pytest.raises(FlatstepError, match="has 2 ranks, and this program has 1"):
        load_step("cpu_tp2", load_workload("cpu_tp2", root=tmp_path).model, root=tmp_path)
    assert python(Path(__file__).with_name("sharded_training.py"), ranks=2, cwd=tmp_path).count("passed") == 2


@pytest.mark.parametrize("name", ["padded", "lora"])
def test_a_batch_without_padding_does_not_end_a_hugging_face_run(open_session, tmp_path, name):
    with open_session("cpu", tmp_path, model=f"{hf_models.__file__}:{name}") as session:
        flatten(session)

    def train(is_loaded):
        work, losses = load_workload("cpu", root=tmp_path), []
        step = load_step("cpu", work.model, root=tmp_path)
        for call in range(1, 8):
            batch = work.batch(torch.manual_seed(call))
            if call == 3:
                batch["attention_mask"].fill_(1)
            if call == 6 and name == "lora":
                work.model.base_model.model.model.layers[0].self_attn.q_proj.set_scale("default", 3)
            losses.append(step(batch) if is_loaded else work.loss(work.model, batch))
            if not is_loaded:
                losses[-1].backward()
        grads = [param.grad for param in work.model.parameters() if param.requires_grad]
        return [tensor.detach().numpy().tobytes() for tensor in (*losses, *grads, torch.get_rng_state())]

    with pytest.warns(UserWarning, match="Such calls run eagerly") as caught:
        assert train(is_loaded=True) == train(is_loaded=False)
    assert len(caught) == (2 if name == "lora" else 1)
