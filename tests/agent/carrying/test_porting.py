import pytest

from agent.carrying.candidates import Ground, Porter
from agent.carrying.porting import port
from agent.carrying.predecessors import Patch, Predecessor
from agent.llm.edits import BadReply
from flatstep.files.rank_files import CONSTANTS_BEGIN, CONSTANTS_END, RankFiles

BEFORE = "def f(x):\n    a = g(x, 8)  # f32[8]\n    return a + 1\n\n\ndef g(x, n):\n    return x\n"


def test_a_patch_merges_into_lines_that_differ_in_numbers_or_other_words():
    file = BEFORE.replace("8", "16").replace("(x)", "(x, B)").replace("a + 1", "a - 1")
    after = BEFORE.replace("g(x, 8)", "g(2 * x, 8)").replace("return a + 1", "yield a + 1")
    assert port(file, BEFORE, after) == file.replace("g(x, 16)", "g(2 * x, 16)").replace("return a - 1", "yield a - 1")


def test_a_conflict_is_named_unless_the_function_is_taken_whole():
    file, after = BEFORE.replace("a + 1", "a + abs(a)") + "\n\nk = 1\n", BEFORE.replace("a + 1", "a + x")
    with pytest.raises(BadReply, match=r"differs where it has: return a \+ 1"):
        port(file, BEFORE, after)
    assert port(file, BEFORE, after, by_function=True) == after + "\n\nk = 1\n"


def test_a_patch_that_needs_what_the_file_lacks_is_no_candidate():
    before = BEFORE + "\n\ndef kernel(x):\n    return x\n"
    with pytest.raises(BadReply, match="needs kernel"):
        port(BEFORE, before, before.replace("a + 1", "kernel(a)"))


def test_the_old_file_can_replace_new_kernels_and_each_rank_keeps_its_constants():
    def file(rank, body, rate=0.5):
        return (
            f"{CONSTANTS_BEGIN}\nRANK = {rank}\n{CONSTANTS_END}\nRATE = {rate}\n\n\ndef f(x):\n    return {body}(x)\n"
        )

    patch = Patch(None, ("idea", 0), file(0, "x.old_kernel"), file(0, "x.better"), follows_rewrites=True)
    old = Predecessor("old", None, file(0, "x.view"), [patch])
    incumbent = RankFiles("m", tuple(file(rank, "x.new_kernel", 0.25) for rank in (0, 1)), {})
    porter = Porter(old, file(0, "x.view", 0.25), incumbent)
    files, _ = next(porter.candidates([patch], [Ground(incumbent.sources[0])], whole=()))
    assert files.sources == (file(0, "x.better", 0.25), file(1, "x.better", 0.25))
