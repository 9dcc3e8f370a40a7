"""Seeded replies with the flaws that models' replies have, and edits to C++ and on top of earlier attempts."""

import random
import re

import pytest
import torch

from agent.llm.edits import BadReply, apply_reply
from agent.llm.edits.merging import merge
from flatstep.files.rank_files import RankFiles
from flatstep.training.runtime.flat_step import import_rank_file
from flatten.kit import kit_files

PROSE = ["", "Here is the change:", "It uses `torch.mm`.", "**m_rank0.py**", "1. First:", "Base: the old loop is slow."]


def random_edit(chance, name, old):
    """The function's new lines, and an edit that gives them."""
    at = chance.randrange(2, len(old) - 1)
    line = f"    {name}_new = x - {chance.randrange(99)}"
    new = [*old[:at], line, *old[at + 1 :]]
    indent, bare = chance.choice(["", "  ", "    ", "        "]), chance.random() < 0.5

    def loose(text):
        return indent + (text.partition("  #")[0] if bare else text).strip()

    edit, language = chance.choice(
        [
            (new, "python"),
            (["<<<<<<< SEARCH", loose(old[at]), "=======", loose(line), ">>>>>>> REPLACE"], "python"),
            (
                [f"@@ -{chance.randrange(99)},7 +{chance.randrange(99)},1 @@", f"-{loose(old[at])}", f"+{loose(line)}"],
                "diff",
            ),
        ]
    )
    fence = chance.choice(["```", "````", "~~~", *([""] if edit is not new else [])])
    return new, [chance.choice(PROSE), fence and fence + chance.choice([language, ""]), *edit, fence, "That is it."]


@pytest.mark.parametrize("seed", range(60))
def test_loose_edits_apply_exactly_or_not_at_all(seed):
    chance = random.Random(seed)
    functions = {
        name: [
            f"def {name}(x):",
            "    x = x + 1",
            *(f"    {name}_{n} = x * {n}  # f32[{n}]" for n in range(5)),
            "    return x",
        ]
        for name in ("a", "b", "c", "step")
    }

    def text():
        return "\n\n\n".join("\n".join(lines) for lines in functions.values()) + "\n"

    files, reply = RankFiles("m", (text(),), {}), ["Idea: several things"]
    for name in chance.sample(list(functions), chance.randint(1, 4)):
        functions[name], edit = random_edit(chance, name, functions[name])
        reply += edit
    newline = chance.choice(["\n", "\r\n"])
    assert apply_reply(files, newline.join(reply)).text == text()
    search = chance.choice(["x = x + 1", "a_9 = x * 9"])
    with pytest.raises(BadReply, match=r"Around line|nearest lines") as failure:
        apply_reply(files, newline.join([*reply, "<<<<<<< SEARCH", search, "=======", ">>>>>>> REPLACE"]))
    assert failure.value.rest.text == text()


@pytest.mark.parametrize("seed", range(40))
def test_changes_to_different_lines_merge_and_to_one_line_collide(seed):
    chance, base = random.Random(seed), [f"line {n}" for n in range(30)]
    places = chance.sample(range(30), 8)
    changes = {at: chance.choice([[], [f"new {at}"], [base[at], f"after {at}"]]) for at in places}

    def changed(chosen):
        return [line for at in range(30) for line in (changes[at] if at in chosen else [base[at]])]

    before, after = "\n".join(base), "\n".join(changed(places[4:]))
    assert merge(changed(places[:4]), before, after, "It") == changed(places)
    assert merge(changed(places[4:]), before, after, "It") == changed(places[4:])
    with pytest.raises(BadReply, match="cannot be built on"):
        merge(["ours", *base[1:]], before, "\n".join(["theirs", *base[1:]]), "It")


FILES = RankFiles("m", ("import torch\n\n\ndef step(x):\n    return x\n",), {})
FIRST = """
```cpp
#include "kit.h"
constexpr float FACTORS[] = {2, 3};  // not a }
struct Pair { float a, b; };
template <int N> __attribute__((noinline)) static float scaled(float x) { return FACTORS[N] * x; }
extern "C" void scale(const float* x, float* y) { FOR(i, 0, 4) { y[i] = scaled<0>(x[i]); } }
```
```python
scale = library.kernel("scale", "f32[4] -> f32[4]")
def step(x):
    return scale(x)
```
"""
SECOND = """
It was this:
```cpp
FOR(i, 0, 4) { y[i] = scaled<0>(x[i]); }
```
```c++
#define ONE 1
constexpr float FACTORS[] = {2, 5};
// A helper.
inline float plus(float x) { return x + ONE; }
extern "C" void scale(const float* x, float* y) {
  FOR(i, 0, 4) y[i] = plus(scaled<1>(x[i]));
}
```
"""


def test_kernel_source_is_added_and_replaced_by_name(tmp_path):
    for name, data in kit_files("m").items():
        (tmp_path / name).write_bytes(data)
    files, x = FILES, torch.arange(4.0)
    for reply, expected in [(FIRST, 2 * x), (SECOND, 5 * x + 1)]:
        files = apply_reply(files, reply)
        assert torch.equal(import_rank_file(tmp_path / "m_rank0.py", files.text.encode()).step(x), expected), files.text
    assert [files.text.count(part) for part in ("void scale", "FACTORS[] =", "struct Pair", "kit.h")] == [1] * 4


@pytest.mark.parametrize(
    ("reply", "feedback"),
    [
        ('```cpp\nextern "C" void f() { if (1) {\n}\n```', "braces do not match"),
        ('```cpp\nextern "C" void f() {\n  // ... rest unchanged\n}\n```', "leaves code out"),
        ("<<<<<<< SEARCH\n    return x\n=======\n    # ...\n>>>>>>> REPLACE", "leaves code out"),
        ("../../setup.py\n```\n<<<<<<< SEARCH\n    return x\n=======\n>>>>>>> REPLACE\n```", "is for ../../setup.py"),
        ("File: `m_kit.py`\n```python\ndef build(source):\n    return 1\n```", "is for m_kit.py"),
    ],
)
def test_what_is_wrong_with_it_is_said(reply, feedback):
    with pytest.raises(BadReply, match=re.escape(feedback)):
        apply_reply(FILES, reply)


def kernels(*blocks):
    files = FILES
    for block in blocks:
        files = apply_reply(files, f"```cpp\n{block}\n```")
    return " ".join(files.text.partition('"kit.h"')[2].partition("'''")[0].split())


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (
            'extern "C" { void a() {} }',
            'extern "C" { void b() {} }',
            'extern "C" { void a() {} } extern "C" { void b() {} }',
        ),
        ("namespace { int a() {1;} int b() {} }", "int a() {2;}", "namespace { int a() {2;} int b() {} }"),
        ("void a() {1;} void b() {}", 'extern "C" { void a() {2;} }', 'extern "C" { void a() {2;} } void b() {}'),
        ("int f(int x) {1;} int f(vec x) {1;}", "int f(int y) {2;}", "int f(int y) {2;} int f(vec x) {1;}"),
        ("#if A\nint a() {}\n#endif", "#if A\nint b() {}\n#endif", "#if A int a() {} #endif #if A int b() {} #endif"),
        (
            "enum { A, B }; struct S { int a; };",
            "struct S { int b; };\nenum { A, C };",
            "enum { A, C }; struct S { int b; };",
        ),
        (
            'void a() { FOR(i, 0, 2) { f("}"); } } /* { é */ void b() { EACH(i) {} }',
            "void b() {2;}",
            'void a() { FOR(i, 0, 2) { f("}"); } } /* { é */ void b() {2;}',
        ),
        ("#define N 1\nconstexpr int T = 1;", "constexpr int T = 2;\n#define N 3", "#define N 3 constexpr int T = 2;"),
        (
            "void a() {}",
            "void a() {\n// the rest of the row, in the same order\n}",
            "void a() { // the rest of the row, in the same order }",
        ),
    ],
)
def test_only_what_is_given_again_is_replaced(first, second, expected):
    assert kernels(first, second) == expected


@pytest.mark.parametrize(
    "reply",
    [
        "```triton\ndef step(x):\n    return -x\n```",
        "````markdown\nSo:\n```python\ndef step(x):\n    return -x\n```\n````",
        "1. Do this:\n   ```diff\n   @@ -1 +1 @@\n   -    return x\n   +    return -x\n   ```",
        "@@ -1 +1 @@\n-    return x\n+    return -x\n\n- It is shorter.\n- It is faster.",
    ],
)
def test_more_wrappings(reply):
    assert apply_reply(FILES, reply).text == FILES.text.replace("return x", "return -x")


def test_a_malformed_edit_leaves_the_others_to_build_on_and_no_word_is_cut():
    reply = "```python\ndef f(:\n```\nREWRITE: nothing\n<<<<<<< SEARCH\nturn x\n=======\n>>>>>>> REPLACE\n"
    with pytest.raises(BadReply, match=r"(?s)not valid Python.*no rewrite nothing.*matches nothing") as failure:
        apply_reply(FILES, f"{reply}```python\ndef step(x):\n    return -x\n```")
    assert "return -x" in failure.value.rest.text


def test_an_insertion_that_is_there_already_is_not_doubled():
    assert merge(["a", "f", "g", "b"], "a\nb", "a\nf\nb", "It") == ["a", "f", "g", "b"]
