import difflib
import random

import pytest

from agent.llm.edits import BadReply, apply_reply, heading_of
from flatstep.files.rank_files import CONSTANTS_BEGIN, CONSTANTS_END, RankFiles

BODY = """
SCALE = 2


def forward(x):
    y = x * SCALE  # f32[4]
    return y


def backward(x):
    z = x + 1  # f32[4]
    y = x * SCALE  # f32[4]
    return y + z


@torch.no_grad()
def step(x):
    return backward(forward(x))
"""
SOURCES = tuple(f"import torch\n\n{CONSTANTS_BEGIN}\nRANK = {rank}\n{CONSTANTS_END}\n{BODY}" for rank in range(2))
FILES = RankFiles("m", SOURCES, {}, header="# MFU: 1.00% (promoted earlier)\n")
EXPECTED = tuple(source.replace("z = x + 1  # f32[4]", "z = x + 2") for source in SOURCES)


def block(old, new):
    return f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


PLAIN = block("    z = x + 1  # f32[4]", "    z = x + 2")
FUNCTION = "def backward(x):\n    z = x + 2\n    y = x * SCALE  # f32[4]\n    return y + z\n"
HUNK = "@@ -99,2 +99,2 @@\n def backward(x):\n-    z = x + 1  # f32[4]\n+    z = x + 2\n"


@pytest.mark.parametrize(
    "reply",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n"),
        f"Idea: add two\n\nm_rank0.py\n```python\n{PLAIN}```\nThat is all.",
        f"<think>\n{block('nothing', 'at all')}</think>\n{PLAIN}",
        block("z = x + 1", "z = x + 2"),
        block("1  # f32[4]", "2"),
        f"```diff\n--- a/targets/cpu/m_rank0.py\n+++ b/targets/cpu/m_rank0.py\n{HUNK}```",
        HUNK,
        f"Before:\n```python\nz = x + 1\n```\nAfter:\n~~~\n{FUNCTION}~~~",
        f"```\n{block('    z = x + 1', '    z = 0')}```\nAnd then:\n```python\n{FUNCTION}```",
        f"```python\n{EXPECTED[0]}```",
    ],
)
def test_an_edit_in_any_form_reaches_every_rank(reply):
    candidate = apply_reply(FILES, reply)
    assert (candidate.sources, candidate.header) == (EXPECTED, FILES.header)


@pytest.mark.parametrize(
    "code", ["import math", "SOURCE_V2 = 1", "twice = library.kernel('twice', [], [])", "step = forward"]
)
def test_a_block_without_functions_is_an_edit_too(code):
    assert f"\n{code}\n" in apply_reply(FILES, f"```python\n{code}\n```").sources[1]


def test_new_definitions_come_before_what_needs_them():
    code = "import math\nBASE = math.floor(3.5)\nSCALE = BASE + 1\ndef twice(x):\n    return 2 * x\n"
    code += "def step(x):\n    return twice(forward(x))\n"
    scope = {}
    exec(apply_reply(FILES, f"```python\n{code}```").sources[1], scope)
    assert (scope["step"](1), scope["RANK"]) == (8, 1)


@pytest.mark.parametrize(
    ("reply", "feedback"),
    [
        ("", "no patch"),
        ("I would fuse the kernels.", "no patch"),
        (block("    y = x * SCALE", "    y = x"), "matches at lines 12, 18"),
        (PLAIN + block("    z = x + 11", ""), r"matches nothing(.|\n)*nearest lines(.|\n)*z = x \+ 2"),
        (block("SCALE = 2", "SCALE = 2"), "changes nothing"),
        (block("RANK = 0", "RANK = 1"), "rank constants"),
        (block("", "x = 1"), "is empty"),
        ("<<<<<<< SEARCH\nSCALE = 2\n=======\nSCALE", "not followed by"),
        (f"--- a/../../setup.py\n+++ b/../../setup.py\n{HUNK}", "Only m_rank0.py may be edited"),
        ("```python\ndef forward(x):\n    ...\n```", "leaves code out"),
        ("```python\ndef forward(x):\n    # ... rest unchanged\n    return y\n```", "leaves code out"),
        ("```python\ndef forward(x):\n    return (\n```", "not valid Python"),
        ("```python\ndef forward(x):\n    y = x", "never closed"),
    ],
)
def test_a_bad_reply_says_what_is_wrong(reply, feedback):
    with pytest.raises(BadReply, match=feedback):
        apply_reply(FILES, reply)


@pytest.mark.parametrize("seed", range(30))
def test_an_exact_diff_applies_exactly_however_the_file_repeats(seed):
    chance = random.Random(seed)
    choices = ["", "a", "    a", "-- b", "++ b", "```", "'''", "@@ c", "é"]
    old = ["start", *chance.choices(choices, k=60), "end"]
    new = [each for line in old for each in chance.choices([[line], [], [line, "new"]], [10, 1, 1])[0]] + ["last"]
    diff = "\n".join(difflib.unified_diff(old, new, "m_rank0.py", "m_rank0.py", lineterm=""))
    assert apply_reply(RankFiles("m", ("\n".join(old) + "\n",), {}), diff).text == "\n".join(new) + "\n"


@pytest.mark.parametrize(
    ("reply", "idea"),
    [("Hello.\n**Idea:** fuse RoPE\n", "fuse RoPE"), ("## Drop views\ntext", "Drop views"), (PLAIN, "no idea stated")],
)
def test_the_idea_is_found(reply, idea):
    assert heading_of(reply)[1] == idea


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("REWRITE: clean_up", {}),
        ("**Rewrite:** `clean_up()`.", {}),
        ("```python\nREWRITE: clean_up(functions=[backward, 'forward'])\n```", {"functions": ["backward", "forward"]}),
        ("- REWRITE: clean_up(most_elements=1 << 10)  # a note", {"most_elements": 1024}),
    ],
)
def test_a_named_rewrite_gets_the_file_as_the_edits_above_left_it(line, arguments):
    calls = []

    def run_rewrite(files, *call):
        calls.append((files.sources, *call))
        return files.text.replace("SCALE = 2", "SCALE = 3")

    reply = f"Rewrite: the backward pass.\n{PLAIN}\n{line}\n{block('SCALE = 3', 'SCALE = 4')}"
    assert apply_reply(FILES, reply, run_rewrite).sources == tuple(x.replace("E = 2", "E = 4") for x in EXPECTED)
    assert calls == [(EXPECTED, "clean_up", arguments)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("cleanup", "Did you mean clean_up?"),
        ("clean_up(3)", "keyword=value"),
        ("clean_up(functions=open('x'))", "keyword=value"),
        ("the whole file", "keyword=value"),
    ],
)
def test_a_bad_call_of_a_rewrite_runs_nothing(call, message):
    with pytest.raises(BadReply, match=message):
        apply_reply(FILES, f"REWRITE: {call}\nREWRITE: clean_up", lambda *_: pytest.fail("it ran"))
