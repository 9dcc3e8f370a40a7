"""CUDA kernels that take the sizes as arguments."""

import re
from importlib import import_module

import pytest
import torch

from agent.compiler.named_sizes import NamedSizes
from agent.compiler.program import Program
from agent.rewrites import cuda_graph
from flatstep.files.fitting import Fitter
from flatstep.files.ranges import Range
from flatstep.files.sizes import Form, Sizes
from flatten.folding.file import print_rank_files
from flatten.folding.sizes import with_named_sizes
from tests.emulation.cards import EmulatedCard
from tests.emulation.test_models import FUSED_AWAY, REWRITES, SIDE_STREAM
from tests.emulation.tracing import Flattened
from tests.hf_models import write_config

SAMPLES = [{"B": 2, "T": 9}, {"B": 3, "T": 6}, {"B": 4, "T": 5}]
UNSEEN = {"B": 1, "T": 17}
FORM = Form(places={"B": ("input_ids", 0, 0), "T": ("input_ids", 1, 0)}, layouts={})
RANGES = {"B": Range(1, 4), "T": Range(5, 17)}
SIZES = NamedSizes(Sizes(ranges=RANGES, mix=SAMPLES[:1], corners=[], samples=SAMPLES, form=FORM))


@pytest.mark.slow
def test_a_model_is_fused_once_and_keeps_its_bytes_at_a_size_that_no_probe_saw(tmp_path):
    model = write_config(tmp_path / "config", "qwen3", use_cache=False)
    flattened = [Flattened(model, seq_len=x["T"], batch_size=x["B"], dtype="bfloat16") for x in (*SAMPLES, UNSEEN)]
    trace = with_named_sizes([each.trace for each in flattened[:-1]], Fitter(SAMPLES))
    trace.sizes = {name: f'batch["input_ids"].shape[{dim}]' for dim, name in enumerate("BT")}
    source, calls = print_rank_files([trace], "m", "h100-sm90")[0], [each.on_values() for each in flattened]
    with EmulatedCard(tmp_path).in_use() as card:
        runs = [card.run(source, call) for call in calls]
        expected = [results for *_, results in runs]
        for name in (*REWRITES, SIDE_STREAM):
            layouts = SIZES.layouts([seen for _, seen, _ in runs[:-1]])
            program = Program(source, layouts, vars(runs[0][0]), "cuda", SIZES)
            source = import_module(f"agent.rewrites.{name}").rewrite(program)
            runs = [card.run(source, call) for call in calls]
            assert [results for *_, results in runs] == expected, name
            assert not program.notes
    assert not re.findall(FUSED_AWAY, source[source.index("def layers_forward") :])
    assert 'blocks="(' in source and "i64 B, i64 T" in source and "= start_on_side_stream(" in source


def test_only_the_commonest_size_has_a_graph(tmp_path):
    source = """import torch


def step(weights, batch, grad_loss, groups):
    y = torch.mm(batch["x"], weights["w"])
    return y.sum(), {"w": torch.mm(batch["x"].t(), y) * grad_loss}
"""
    with EmulatedCard(tmp_path).in_use() as card:
        plain, graphed = card.load(source), card.load(cuda_graph.rewrite(Program(source, {}, {}, "cuda", SIZES)))
        weights, graphs = {"w": torch.randn(4, 5)}, []
        for rows in [*range(1, 9), 3, 3, 3, 7, 3, 2, *[6] * 12]:
            inputs = weights, {"x": torch.randn(rows, 4)}, torch.randn(()), {}
            torch.testing.assert_close(graphed.step(*inputs), plain.step(*inputs), rtol=0, atol=0)
            graphs.append(len(graphed.captured["batch"]["x"]) if "graph" in graphed.captured else None)
    assert list(dict.fromkeys(graphs)) == [None, 3, 6]
