"""Edits inside one kernel, which do not restate it."""

import pytest

from agent.llm.edits import BadReply, apply_reply, split_snippet
from agent.llm.edits.merging import bases_of
from flatstep.files.rank_files import RankFiles

BODY = "  float* a = y;\n  a[0] = 2 * x[0];\n  a[1] = 0;\n"
KERNELS = "".join(f'extern "C" void {name}(const float* x, float* y) {{\n{BODY}}}\n\n' for name in ("one", "two"))
BINDINGS = "".join(f'{name} = library.kernel("{name}", "f32[2] -> f32[2]")\n' for name in ("one", "two"))
SOURCE = f"KERNELS = r'''\n#include \"kit.h\"\n\n{KERNELS}'''\n{BINDINGS}\n\ndef step(x):\n    return two(x)\n"


def edited(scope, old, new):
    reply = f"<<<<<<< SEARCH{scope}\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"
    return apply_reply(RankFiles("m", (SOURCE,), {}), reply).text


def in_the_second(old, new):
    return new.join(SOURCE.rsplit(old, 1))


@pytest.mark.parametrize(
    ("scope", "old", "new", "expected"),
    [
        (" in two", "2 * x", "3 * x", in_the_second("2 * x", "3 * x")),
        (" in `two`", "-> f32[2]", "-> f32[3]", in_the_second("-> f32[2]", "-> f32[3]")),
        (" in one, two", "  a[1] = 0;", "  a[1] = 1;", SOURCE.replace("= 0;", "= 1;")),
        (" in step", "two", "one", in_the_second("two(x)", "one(x)")),
        (" in two", "float* a\n...\na[1]", "  y[0] = 1;", in_the_second(BODY, "  y[0] = 1;\n")),
    ],
    ids=["a part of a line", "its binding", "each of two", "a function", "a span"],
)
def test_an_edit_sees_only_what_it_names(scope, old, new, expected):
    assert edited(scope, old, new) == expected


@pytest.mark.parametrize(
    ("scope", "old", "new", "message"),
    [
        (" in twoo", "2 * x", "x", "Did you mean two"),
        (" in step", "2 * x", "x", "matches nothing"),
        (" in one", "float* a\n...\nlibrary.kernel", "x", "reaches beyond one"),
        ("", "float* a\n...\na[1]", "x", "is on 2 lines"),
        (" in one", "float* a\n...\na[1]", "a;\n...\nb;", "leaves code out"),
    ],
)
def test_what_is_unclear_is_not_guessed(scope, old, new, message):
    with pytest.raises(BadReply, match=message):
        edited(scope, old, new)


def test_a_snippet_is_no_edit():
    assert split_snippet("Trial: x\r\n```snippet\r\nimport math\r\n```\r\nmore") == (
        "Trial: x\n\n\n\nmore",
        "import math\n",
    )


def test_a_base_may_be_a_trial():
    assert bases_of("BASE: T2, attempt 3 and trial 4") == [(2, True), (3, False), (4, True)]
