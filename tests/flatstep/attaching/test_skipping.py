"""A forward pass that leaves rows out has eager's bits on every input, and so has each output that is read late."""

import io
import math
import pickle
import shutil
from functools import partial

import pytest
import torch
import transformers

import flatstep
from agent.rewrites import NotApplicable
from flatstep.training.attaching.binding import Binding
from flatstep.training.attaching.unread import Unread
from tests import row_models as rows
from tests.hf_models import CONFIGS
from tests.row_models import LENGTH, PADDING, Transformer, batch, padded, skip_rows

pytestmark = pytest.mark.slow

WARM = 4
"""The next three calls have no check."""


def plain(model):
    model(*batch())["loss"].backward()


def training(odd=plain, make=Transformer, usual=plain, steps=WARM + 3):
    """The step after the warm ones is `odd`, and what that returns is kept until the end."""

    def train(prepare):
        model, kept = prepare(make()), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(steps):
            optimizer.zero_grad()
            kept += [(odd if step == WARM else usual)(model), [x.grad for x in model.parameters()]]
            optimizer.step()
        return model, kept

    return train


@pytest.fixture(scope="module")
def made(outcome, open_session, tmp_path_factory):
    root, threads = tmp_path_factory.mktemp("rows"), torch.get_num_threads()
    torch.set_num_threads(1)
    outcome(training(), root)
    torch.set_num_threads(threads)
    with open_session("cpu", root) as session:
        skip_rows(session)
    return root


@pytest.fixture
def root(made, tmp_path):
    return shutil.copytree(made, tmp_path / "root")


@pytest.fixture
def calls(monkeypatch):
    """Each call of a file's forward half: whether it left rows out, or "refused"."""
    seen, forward = [], Binding._forward

    def noted(*arguments, **flags):
        seen.append("refused")
        outputs, saved = forward(*arguments, **flags)
        seen[-1] = saved["rows"]._is_skipping
        return outputs, saved

    monkeypatch.setattr(Binding, "_forward", noted)
    return seen


@pytest.fixture
def same(outcome, root, calls):
    """Holds a script to eager. Returns the `calls` from the odd step on."""

    def same(odd, eager_calls=0, **options):
        train = training(odd, **options)
        found, counts = outcome(train, root)
        assert found == outcome(train)[0] and counts.eager == eager_calls
        assert calls[:WARM] == [True] * WARM
        return calls[WARM:]

    return same


def only(*places):
    chosen = torch.zeros(3, LENGTH, dtype=torch.bool)
    for place in places:
        chosen[place] = True
    return chosen


BATCHES = {
    "padding on the left": (padded().flip(1), None),
    "a label whose query sees no key": (padded().flip(1), padded().flip(1)),
    "holes": (torch.arange(3 * LENGTH).view(3, -1) % 4 != 2, None),
    "a text of padding alone": (padded() & ~only(1), None),
    "a label on padding": (padded(), only((2, 7))),
    "no live row": (padded(), only()),
    "one live row": (padded(), only((1, 1))),
    "three live rows": (padded(), only((0, 3))),
}


@pytest.mark.parametrize("name", BATCHES)
def test_any_mask_and_labels_have_eagers_bits(same, name):

    def odd(model):
        loss = model(*batch(*BATCHES[name]))["loss"]
        loss.backward()
        return loss.nan_to_num()

    assert same(odd) == [True] * 3


def test_a_batch_with_nothing_to_leave_out_has_all_its_outputs(recorded, calls):
    def step(model, mask=None):
        model(*batch(mask))["loss"].backward()

    recorded(training(partial(step, mask=~only()), partial(Transformer, rows.first_token), step))
    assert calls == [True] * WARM + [False, True, True]


def spoiling(name, place, value):
    def odd(model):
        weight = model.get_parameter(name).data
        before = weight.clone()
        weight[place] = value
        plain(model)
        weight.copy_(before)
        found = [(x.grad.isnan(), x.grad.nan_to_num()) for x in model.parameters()]
        model.zero_grad()
        return found

    return odd


@pytest.mark.parametrize("value", [math.inf, math.nan, 3e38, -1e19])
@pytest.mark.parametrize(("name", "place"), [("table.weight", PADDING), ("blocks.1.mlp.1.weight", (3, 5))])
def test_a_step_whose_dead_rows_might_not_be_finite_runs_in_full_from_the_same_random_state(same, name, place, value):
    assert same(spoiling(name, place, value)) == ["refused", False, False, False]


@pytest.mark.parametrize(("scale", "is_repeated"), [(3e38, True), (math.inf, True), (-0.0, False), (2.0**40, False)])
def test_so_does_one_whose_gradients_could_overflow_with_them(same, scale, is_repeated):
    def odd(model):
        (model(*batch())["loss"] * scale).backward()
        found = [(x.grad.isnan(), x.grad.nan_to_num()) for x in model.parameters()]
        model.zero_grad()
        return found

    assert same(odd) == ([True, False, False, False] if is_repeated else [True] * 3)


@pytest.mark.parametrize("scale", [1e-38, 1e-42, 1e-44])
def test_gradients_that_underflow_keep_the_signs_of_their_zeros(same, scale):
    assert same(lambda model: (model(*batch())["loss"] * scale).backward())[0]


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def written_to(tensor):
    with torch.no_grad():
        return tensor.mul_(2)


def under(mode):
    def read(tensor):
        with mode():
            return tensor.sum(-1).clone()

    return read


READS = {
    "a method": lambda x: x.argmax(-1),
    "a list of arguments": lambda x: torch.cat([x, x]),
    "data": lambda x: x.data,
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "save": saved_and_loaded,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "a write": written_to,
    "no torch function": lambda x: torch.asarray(x, copy=True, requires_grad=False),
    "a script function": torch.jit.CompilationUnit("def twice(x):\n  return x * 2\n").twice,
    "inference mode": under(torch.inference_mode),
    "autocast": under(partial(torch.autocast, "cpu")),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("when", ["before backward", "after backward"])
def test_an_output_that_is_read_has_eagers_bits_in_every_row(same, name, when):
    def odd(model):
        outputs = model(*batch())
        torch.rand(3)
        early = READS[name](outputs["logits"]) if when == "before backward" else None
        outputs["loss"].backward()
        return READS[name](outputs["logits"]) if early is None else early, outputs["logits"]

    assert same(odd) == [True, False, False, False]


def test_its_layout_is_known_without_computing_it(same):
    def odd(model):
        loss, logits = model(*batch()).values()
        assert (logits.shape, logits.size(1), logits.dtype, logits.requires_grad) == ((3, 9, 40), 9, torch.float, True)
        assert logits.stride() == (360, 40, 1) and isinstance(logits, torch.Tensor)
        del logits
        loss.backward()

    assert same(odd) == [True] * 3


@pytest.mark.parametrize("has_backward", [True, False])
def test_one_that_is_held_through_the_optimizers_step_is_computed_before_that(same, has_backward):
    def odd(model):
        tokens, mask, labels = batch()
        outputs = model(tokens, mask, labels)
        outputs["loss"].backward() if has_backward else plain(model)
        tokens.zero_()
        assert type(outputs["logits"]) is not Unread
        return outputs

    assert same(odd)[:2] == [True, False]


def test_a_hook_that_steps_a_weight_comes_after_that_too(same):
    def odd(model):
        hook = model.head.bias.register_post_accumulate_grad_hook(lambda x: (x.data.sub_(x.grad), None)[1])
        outputs = model(*batch())
        outputs["loss"].backward()
        hook.remove()
        return outputs

    assert same(odd) == [True, False, False, False]


@pytest.mark.filterwarnings("ignore:.*Such calls run eagerly")
@pytest.mark.parametrize("use", ["a hook", "retain_grad", "a second loss", "a script function"])
def test_whatever_sees_the_gradient_of_a_dead_row_gets_eagers(same, use):
    def odd(model):
        (loss, logits), seen = model(*batch()).values(), []
        if use == "a hook":
            logits.register_hook(seen.append)
        elif use == "retain_grad":
            logits.retain_grad()
        else:
            loss = loss + (logits if use == "a second loss" else READS[use](logits)).square().mean()
        loss.backward()
        return seen, logits.grad if use == "retain_grad" else None

    assert same(odd, eager_calls=1)[:2] == [True, False]


def test_a_script_that_always_reads_them_seldom_pays_for_that(outcome, root, calls):
    def step(model):
        loss, logits = model(*batch()).values()
        loss.backward()
        return logits.argmax(-1)

    train = training(step, usual=step, steps=120)
    assert outcome(train, root)[0] == outcome(train)[0]
    assert len(calls) <= 124


def test_an_output_that_can_no_longer_be_computed_is_an_error_only_if_it_is_read(root):
    model = flatstep.attach(Transformer(), root=root)
    for _ in range(WARM):
        plain(model)
    logits = model(*batch())["logits"]
    model.load_state_dict(Transformer().state_dict())
    plain(model)
    with pytest.raises(flatstep.FlatstepError, match=r"reads an output that a flat call has left out.*has changed"):
        logits.sum()


@pytest.fixture
def recorded(outcome, open_session, tmp_path, calls):
    """Records, rewrites, and holds the result to eager. Returns the file's text."""

    def recorded(train):
        expected, _ = outcome(train, tmp_path)
        with open_session("cpu", tmp_path) as session:
            text = skip_rows(session)
        found, counts = outcome(train, tmp_path)
        assert found == expected and not counts.eager
        return text

    return recorded


def test_small_trained_weights_are_kept_so_that_a_held_output_costs_nothing_until_it_is_read(recorded, calls):
    def make():
        model = Transformer().requires_grad_(False)
        model.blocks[1].out.requires_grad_()
        return model

    def holding(model):
        outputs = model(*batch())
        outputs["loss"].backward()
        return outputs

    recorded(training(holding, make, holding))
    assert calls[:7] == [True] * 7 and calls[7:] == [False] * 4


@pytest.mark.parametrize("end", [rows.first_token, rows.last_token, rows.mean_of_tokens])
def test_a_classifier_leaves_its_padding_out_and_gives_all_its_outputs(recorded, calls, end):
    def step(model):
        loss, logits = model(*batch()).values()
        loss.backward()
        return logits

    assert "if_whole" not in recorded(training(step, partial(Transformer, end, rows.by_hand), step))
    assert calls == [True] * 7


def test_an_output_whose_view_is_an_output_too_is_never_left_out(recorded, calls):
    recorded(training(make=partial(Transformer, rows.with_a_view)))
    assert calls == [True] + [False] * 7


@pytest.mark.parametrize("options", [{"attention": rows.softly_masked}, {"heads": 2}])
def test_where_a_dead_row_could_still_show_in_attention_only_the_head_leaves_it_out(recorded, options):
    """With two heads, the scale of the scores is no power of two."""
    text = recorded(training(make=partial(Transformer, **options)))
    assert 'rows.of("read"' in text and 'rows.of("live"' not in text


def test_a_model_that_reads_every_row_is_left_alone(recorded):
    with pytest.raises(NotApplicable, match="the loss reads every row"):
        recorded(training(make=partial(Transformer, rows.mean_of_all)))


def test_so_is_one_whose_input_gets_a_gradient(recorded):
    def step(model):
        model(torch.randn(3, LENGTH, rows.WIDTH).requires_grad_() * 2, *batch()[1:])["loss"].backward()

    with pytest.raises(NotApplicable, match="the gradient of batch:0 would show"):
        recorded(training(step, usual=step))


_DECODER = CONFIGS["llama"] | {"head_dim": 4, "pad_token_id": PADDING}
ARCHITECTURES = {
    "llama": ("CausalLM", _DECODER),
    "bert": ("MaskedLM", CONFIGS["bert"]),
    "t5": ("Seq2SeqLM", CONFIGS["t5"] | {"num_layers": 2, "decoder_start_token_id": PADDING}),
    "gpt2": ("CausalLM", CONFIGS["gpt2"]),
    "qwen2": ("SequenceClassification", _DECODER),
    "qwen3": ("CausalLM", _DECODER),
    "gemma3_text": ("CausalLM", _DECODER | {"sliding_window": 3, "query_pre_attn_scalar": 4}),
    "phi3": ("CausalLM", _DECODER),
    "gpt_neox": ("CausalLM", CONFIGS["bert"] | {"rotary_pct": 0.5}),
    "opt": ("CausalLM", CONFIGS["bert"] | {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    "roberta": ("TokenClassification", CONFIGS["bert"] | {"num_labels": rows.TOKENS}),
    "distilbert": ("SequenceClassification", {"dim": 16, "n_heads": 4, "n_layers": 2, "hidden_dim": 24}),
    "modernbert": ("MaskedLM", CONFIGS["bert"] | {"pad_token_id": PADDING, "global_attn_every_n_layers": 1}),
    "bart": ("Seq2SeqLM", {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "vocab_size": 51}),
}


@pytest.mark.parametrize(
    "kind", [x if n < 3 else pytest.param(x, marks=pytest.mark.exhaustive) for n, x in enumerate(ARCHITECTURES)]
)
def test_the_layers_of_transformers_leave_rows_out(recorded, calls, kind):
    task, sizes = ARCHITECTURES[kind]
    auto = getattr(transformers, f"AutoModelFor{task}")

    def step(model):
        tokens, mask, labels = batch(padded().flip(1) if torch.rand(()) < 0.5 and task == "CausalLM" else None)
        labels = torch.randint(2, (3,)) if task == "SequenceClassification" else labels
        model(input_ids=tokens, attention_mask=mask, labels=labels).loss.backward()

    text = recorded(training(step, lambda: auto.from_config(transformers.AutoConfig.for_model(kind, **sizes)), step))
    assert calls == [True] * 7 and 'rows.of("live"' in text and (kind != "llama" or text.count("for i in") == 2)
