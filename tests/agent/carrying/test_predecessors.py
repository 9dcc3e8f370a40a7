from agent.carrying.predecessors import Patch, Predecessor, joined_idea, keys_held, keys_in, to_offer


def header(*ideas):
    return "".join(
        f"# MFU: 1.00% (promoted 2026-01-01 10:00, fingerprint: cpu) 2.000x: {each}\n" for each in ideas[::-1]
    )


def predecessor(name, *ideas):
    patches = [Patch(idea, key, "", "", True) for idea, key in zip(ideas, keys_in(header(*ideas)), strict=True)]
    return Predecessor(name, None, f"baseline of {name}", patches)


FOUND = [predecessor("new", joined_idea(["a", "b", "c"]), "d"), predecessor("old", "a", "b", "c")]


def offered(baseline, *ideas):
    return [f"{old.origin} {patch.idea}" for old, patch in to_offer(FOUND, keys_held(header(*ideas), FOUND), baseline)]


def test_patches_that_were_promoted_together_are_offered_one_by_one_on_another_baseline():
    assert offered("another") == ["old a", "old b", "old c", "new d"]
    assert offered("baseline of new")[:2] == ["new with 2 earlier: c", "new d"]


def test_what_the_file_holds_is_not_offered_again():
    assert offered("another", "a") == ["old b", "old c", "new d"]
    assert offered("another", "with 2 earlier: c") == ["new d"]
    assert offered("another", joined_idea(["with 2 earlier: c", "d"])) == []


def test_a_patch_counts_as_held_only_where_the_header_leaves_no_doubt():
    assert {idea for idea, _ in keys_held(header("with 3 earlier: d"), FOUND)} == set("abcd")
    assert {idea for idea, _ in keys_held(header("a", "with 1 earlier: c"), FOUND)} == set("abc")
    assert {idea for idea, _ in keys_held(header("with 1 earlier: c"), FOUND)} == {"c"}


def test_rewrites_are_no_patches_and_equal_ideas_stay_apart():
    ideas = ("clean up the graph; call ATen directly", "mine.py", "bucket gathers; bucket red...", "mine.py")
    assert keys_in(header(*ideas)) == [("mine.py", 0), ("mine.py", 1)]
