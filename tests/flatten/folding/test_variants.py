"""A Qwen3 attends in one way on a padded batch, and in another on a full one."""

import ast
from collections import Counter
from unittest import mock

import pytest
import torch

from flatstep.files.settings import Settings
from flatten.folding.file import print_rank_files
from flatten.ir.trace import Node, Trace, Value, Variant
from flatten.jobs.tracer import Tracer
from tests.emulation.tracing import alone_in_a_group
from tests.hf_models import write_config

IS_FULL = Trace(
    values=[Value(hint="attention_mask", layout="i64[2, 8]"), Value(hint="all", layout="bool[]")],
    nodes=[
        Node(kind="batch", key="attention_mask", outputs=[0]),
        Node(kind="op", template="aten.all.default({v[0]})", inputs=[0], outputs=[1]),
    ],
    regions=[None],
    constants=[],
    loss=1,
)


def batch_of(real_tokens, length=8):
    tokens = torch.randint(51, (2, length))
    mask = torch.arange(length) < torch.tensor([[length], [real_tokens]])
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens}


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """The workload, its trace with both variants, and that of a longer padded batch."""
    model, traces = write_config(tmp_path_factory.mktemp("qwen3"), "qwen3"), []
    settings = Settings(model=model, seq_len=8, batch_size=2).model_dump()
    with alone_in_a_group(), mock.patch("flatten.jobs.setup.fix_conditions"):
        tracer = Tracer(target="cpu", settings=settings, model=model)
        for sizes in ((5, 8), (8, 8), (5, 11)):
            tracer.setup.workload.batch = lambda _, sizes=sizes: batch_of(*sizes)
            traces.append(Trace.model_validate(tracer.trace("real")))
    traces[0].second = Variant(condition=IS_FULL, when=True, trace=traces[1])
    return tracer.setup.workload, traces[0], traces[2]


def definitions(source):
    return {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}


def calls(node):
    return Counter(ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))


@pytest.mark.parametrize("real_tokens", [3, 8])
def test_each_variant_has_eagers_bits(traced, real_tokens):
    (workload, trace, _), batch, file = traced, batch_of(real_tokens), {}
    exec(print_rank_files([trace], "m", "cpu")[0], file)
    params = dict(workload.model.named_parameters())
    loss, grads = file["step"](params | dict(workload.model.named_buffers()), batch, torch.ones(()), {})
    expected = workload.loss(workload.model, batch)
    assert loss.equal(expected)
    for name, grad in zip(params, torch.autograd.grad(expected, list(params.values())), strict=True):
        assert grads[name].equal(grad), name


def test_the_variants_share_the_functions_that_print_alike(traced):
    functions = definitions(print_rank_files([traced[1]], "m", "cpu")[0])
    assert calls(functions["step"])["after_layers_forward"] == 2
    for name in ("layers_forward", "layers_forward_1", "layers_backward", "layers_backward_1"):
        called = calls(functions[name])
        assert sum("flash_attention" in each for each in called) == 1 and not called.keys() & functions.keys()


def test_traces_at_two_lengths_differ_only_in_their_literals(traced):
    short, long = ([node.model_dump(exclude={"literals"}) for node in trace.nodes] for trace in traced[1:])
    assert short == long


def test_every_function_takes_the_named_sizes(traced):
    sizes = {"sizes": {"B": 'batch["input_ids"].shape[0]', "T": 'batch["input_ids"].shape[1]'}}
    second = Variant(
        condition=IS_FULL.model_copy(update=sizes), when=True, trace=traced[1].second.trace.model_copy(update=sizes)
    )
    source = print_rank_files([traced[1].model_copy(update=sizes | {"second": second})], "m", "cpu")[0]
    printed = [node for name, node in definitions(source).items() if name not in ("step", "expect")]
    assert all({"B", "T"} <= {argument.arg for argument in node.args.args} for node in printed)
    file, model = {}, traced[0].model
    exec(source, file)
    weights = dict(model.named_parameters()) | dict(model.named_buffers())
    assert file["step"](weights, batch_of(8), torch.ones(()), {})[0].isfinite()
