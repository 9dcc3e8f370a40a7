import pytest

from agent.carrying.origins import origins
from agent.carrying.predecessors import Patch, Predecessor, keys_held, to_offer
from flatstep.files.manifest import Manifest, Origin


def promoted(**counts):
    """A file's promotions, each with how many patches it holds."""
    return {(idea, 0): count for idea, count in counts.items()}


def predecessor(name, **counts):
    patches = [Patch(Origin(key=x, idea=x, patches=count), (x, 0), "", "", True) for x, count in counts.items()]
    return Predecessor(name, None, f"baseline of {name}", patches)


FOUND = [predecessor("new", c=3, d=1), predecessor("old", a=1, b=1, c=1)]


def offered(baseline, **counts):
    held = keys_held(promoted(**counts), FOUND)
    return [f"{old.origin} {patch.idea}" for old, patch in to_offer(FOUND, held, baseline)]


def test_patches_that_were_promoted_together_are_offered_one_by_one_on_another_baseline():
    assert offered("another") == ["old a", "old b", "old c", "new d"]
    assert offered("baseline of new")[:2] == ["new with 2 earlier: c", "new d"]


def test_what_the_file_holds_is_not_offered_again():
    assert offered("another", a=1) == ["old b", "old c", "new d"]
    assert offered("another", c=3) == ["new d"]
    assert offered("another", d=4) == []


@pytest.mark.parametrize(("counts", "held"), [({"d": 4}, "abcd"), ({"a": 1, "c": 2}, "abc"), ({"c": 2}, "c")])
def test_a_patch_counts_as_held_only_where_the_counts_leave_no_doubt(counts, held):
    assert {idea for idea, _ in keys_held(promoted(**counts), FOUND)} == set(held)


def line(idea):
    return f"# MFU: 1.00% (promoted 2026-01-01 10:00, fingerprint: cpu) 2.000x: {idea}"


def test_a_header_is_read_only_where_the_manifest_has_no_origin():
    ideas = ["clean up the graph; call ATen directly", "mine.py", "bucket gathers; bucket red...", "with 2 earlier: c"]
    ideas += ["fuse clipping and the optimizer's update", "bucket gathers", "a rewrite in other words"]
    stated = {line(x): Origin(key="known", idea=x, patches=count) for x, count in zip(ideas[-2:], (1, 0), strict=True)}
    found = origins("".join(f"{line(idea)}\n" for idea in ideas[::-1]), Manifest.model_construct(origins=stated))
    assert [each.patches for each in found] == [0, 1, 0, 3, 0, 1, 0]
    assert [each.key for each in found if each.patches] == ["mine.py", "c", "known"]
