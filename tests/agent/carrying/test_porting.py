import pytest

from agent.carrying.candidates import Ground, Porter
from agent.carrying.numbers import READINGS, Renumbering
from agent.carrying.porting import port
from agent.carrying.predecessors import Patch, Predecessor
from agent.llm.edits import BadReply
from flatten.ir.layout import Layout
from flatten.store.manifest import Manifest
from flatten.store.rank_files import CONSTANTS_BEGIN, CONSTANTS_END, RankFiles


def baseline(b=2, t=64, layers=4, eps=9.999999747378752e-06):
    """Its width is 64, and it has 2 heads."""
    rows, stride = (f"{b} * {t}", f"{t} * 64") if isinstance(b, str) else (b * t, t * 64)
    return f"""
def forward(x, w):
    view = aten.view.default(x, [{rows}, 64])  # f32[{rows}, 64]
    mm = aten.mm.default(view, w)  # f32[{rows}, 64]
    heads = aten.view.default(mm, [{b}, {t}, 2, 32])  # f32[{b}, {t}, 2, 32]
    turned = aten.transpose.int(heads, 1, 2)  # f32[{b}, 2, {t}, 32] strides [{stride}, 32, 64, 1]
    half = aten.slice.Tensor(mm, 1, 0, 32)  # f32[{rows}, 32]
    add = aten.add.Scalar(w, {eps})  # f32[64, 64]
    for i in range({layers}):
        pass
"""


def manifest(b=2, t=64, layers=4, **_):
    shape = (2, 64) if isinstance(b, str) else (b, t)
    return Manifest.model_construct(batch={"x": Layout("int64", shape, ())}, blocks=["block"] * layers)


def renumbered(text, reading=READINGS[0], **new):
    return Renumbering(baseline(), baseline(**new), (manifest(), manifest(**new))).apply(text, reading)


@pytest.mark.parametrize(
    ("new", "old_text", "new_text"),
    [
        ({"b": 3}, "y = x.view(2, 64, 2, 32)[2] * 2.0", "y = x.view(3, 64, 2, 32)[2] * 2.0"),
        ({"b": 3}, 'kernel("k", "f32[128, 64] -> f32[64, 64]")', 'kernel("k", "f32[192, 64] -> f32[64, 64]")'),
        ({"b": 3}, "FOR(i, 0, 8192) y[i] = x[i] / 128.0f;", "FOR(i, 0, 12288) y[i] = x[i] / 192.0f;"),
        ({"b": 3}, "memset(y, 0, 32768);", "memset(y, 0, 49152);"),
        ({"b": 3}, "FOR(i, 0, 4096) y[i] = x[4096 * n];", "FOR(i, 0, 6144) y[i] = x[4096 * n];"),
        ({"b": 3}, "for (int b = 0; b < 2; b++) FOR(h, 0, 2)", "for (int b = 0; b < 3; b++) FOR(h, 0, 2)"),
        ({"b": 3}, "static float spare[2][1024], lanes[8];", "static float spare[2][1536], lanes[8];"),
        ({"b": 3}, "float* y = scratch.at(512);", "float* y = scratch.at(768);"),
        ({"b": 1}, "static float spare[8192];", "static float spare[8192];"),
        ({"t": 48}, "y = empty(2, 64, 2, 32), empty(128, 64)", "y = empty(2, 48, 2, 32), empty(96, 64)"),
        ({"t": 48}, "constexpr int T = 64, D = 64;", "constexpr int T = 48, D = 64;"),
        ({"t": 32}, "int position = (row & 63), e = q + 127;", "int position = (row & 31), e = q + 127;"),
        ({"t": 48}, "int position = (row & 63);", "int position = (row % 48);"),
        ({"layers": 6}, "for i in range(4): y = x.view(4, 8)", "for i in range(6): y = x.view(4, 8)"),
        ({"layers": 6}, "void exp32(f8 (&d)[4]) {", "void exp32(f8 (&d)[4]) {"),
        ({"eps": 0.5}, "y = rsqrt(x + 1e-05f);", "y = rsqrt(x + 0.5f);"),
        ({"b": "B", "t": "T"}, "y = x.view(128, 64) / 128", "y = x.view(B * T, 64) / (B * T)"),
        ({"b": "B", "t": "T"}, "y = x.view(2, 64, 2, 32)", "y = x.view(B, T, 2, 32)"),
    ],
)
def test_a_number_becomes_what_it_became_in_the_baseline(new, old_text, new_text):
    assert renumbered(old_text, **new) == new_text


def test_a_number_that_may_be_a_tile_or_a_width_has_a_reading_for_each():
    assert {renumbered("int tile = 128;", each, b=3) for each in READINGS} == {"int tile = 128;", "int tile = 192;"}
    assert {renumbered("i < 64;", each, t=48) for each in READINGS} == {"i < 64;", "i < 48;"}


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
    def file(rank, rows, body):
        return f"{CONSTANTS_BEGIN}\nRANK = {rank}\n{CONSTANTS_END}\n\n\ndef f(x):\n    return {body}(x, [{rows}, 5])\n"

    patch = Patch("idea", ("idea", 0), file(0, 24, "x.old_kernel"), file(0, 24, "x.better"), follows_rewrites=True)
    old = Predecessor("old", manifest(), file(0, 24, "x.view"), [patch])
    incumbent = RankFiles("m", tuple(file(rank, 48, "x.new_kernel") for rank in (0, 1)), {})
    porter = Porter(old, file(0, 48, "x.view"), manifest(), incumbent)
    files, _ = next(porter.candidates([patch], [Ground(incumbent.sources[0])], whole=()))
    assert files.sources == (file(0, 48, "x.better"), file(1, 48, "x.better"))
