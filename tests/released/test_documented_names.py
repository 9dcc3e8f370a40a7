"""The names that the manual shows are where it says."""

import pkgutil
import re

import pytest

import flatstep
from agent.rewrites import REWRITES
from tests.commands import PROJECT

MANUAL = "\n".join(page.read_text() for page in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))])
RELEASED = "flatten.models.moe.ExpertParallel agent.Proposal agent.Exhausted agent.Optimizer"
RELEASED += "".join(f" flatten.{name}" for name in flatstep.__all__ if name != "Optimizer")
RELEASED_REWRITES = """keep_activations bucket_gathers bucket_reductions overlap_collectives fuse_update clean_up
recompute fuse_cross_entropy fuse_kernels direct_calls fuse_pointwise delay_waits native_driver cuda_graph
overlap_weight_gradients"""


@pytest.mark.parametrize(
    "name", sorted({*RELEASED.split(), *re.findall(r"`((?:flatstep|flatten|agent)\.[\w.]+)(?<!\.py)[`(]", MANUAL)})
)
def test_a_name_can_be_imported_and_means_one_thing(name):
    found, last = pkgutil.resolve_name(name), name.rpartition(".")[2]
    assert found is getattr(flatstep, last) if last in flatstep.__all__ else found


def test_the_rewrites_keep_their_names():
    assert set(RELEASED_REWRITES.split()) <= REWRITES.keys()
