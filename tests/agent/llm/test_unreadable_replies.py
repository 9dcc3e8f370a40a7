"""Replies that a parser gives up on. None may end a run, since a resume would meet the same reply."""

import pytest

from agent import Optimizer
from agent.llm.edits import BadReply, apply_reply, heading_of, require_readable
from tests.agent.llm.test_edits import FILES, block
from tests.agent.patches import RIGHT, Scripted, patch
from tests.candidates import SLEEP

EXPRESSIONS = {
    "a sum that the parser cannot take": "1" + " + 1" * 5000,
    "a sum that only the parser can take": "1" + " + 1" * 500,
    "signs that overflow the parser's stack": "-" * 10_000 + "1",
    "attributes": "x" + ".T" * 5000,
    "conditions": "1 if x else " * 5000 + "1",
    "a null byte": "1\0",
}
KERNEL = '```cpp\nextern "C" void f() {}\n```\n'
FORMS = {
    "function": lambda code: f"```python\ndef forward(x):\n    return {code}\n```",
    "assignment": lambda code: f"```python\nSCALE = {code}\n```",
    "statement": lambda code: f"```python\nimport os\n{code}\n```",
    "search": lambda code: block("SCALE = 2", f"SCALE = {code}"),
    "diff": lambda code: f"@@ -1 +1 @@\n-SCALE = 2\n+SCALE = {code}\n",
    "before a function": lambda code: block("SCALE = 2", code) + "```python\ndef new():\n    pass\n```",
    "before a kernel": lambda code: block("SCALE = 2", code) + KERNEL,
    "rewrite": lambda code: f"REWRITE: clean_up(functions={code})",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_each_form_of_edit_gives_a_short_complaint(form, expression):
    reply = FORMS[form](EXPRESSIONS[expression])
    assert heading_of(reply)[1]
    with pytest.raises(BadReply) as problem:
        require_readable(apply_reply(FILES, reply).sources[0])
    assert problem.value.verdict == "bad_reply" and len(str(problem.value)) < 500


@pytest.mark.parametrize(
    "reply",
    [
        "BASE: " + "9" * 5000,
        "```cpp\n" + "namespace a {\n" * 3000 + "void f() {}\n" + "}\n" * 3000 + "```",
        "```python\nSCALE = " + "(" * 5000 + ")" * 5000 + "\n```",
    ],
    ids=["number", "namespaces", "brackets"],
)
def test_other_parsers_give_up_cleanly_too(reply):
    with pytest.raises(BadReply):
        apply_reply(FILES, reply, recall=lambda _: ("", ""))


def test_a_long_sum_that_can_be_read_is_accepted():
    candidate = apply_reply(FILES, FORMS["assignment"]("1" + " + 1" * 200))
    require_readable(candidate.sources[0])
    assert candidate.text.count(" + 1") > 200


@pytest.mark.slow
def test_the_run_goes_on(root, warm):
    total = EXPRESSIONS["a sum that the parser cannot take"]
    deep = patch("add", SLEEP, f"    total = {total}\n")
    replies = [FORMS["function"](total), deep, deep + "REWRITE: clean_up", patch("null", SLEEP, "    pass  # \0\n")]
    with Optimizer("cpu", root=root, proposer=Scripted(*replies, RIGHT), rewrites=False, promote_runs=1) as optimizer:
        attempts = optimizer.run()
    assert [each.verdict for each in attempts] == [*["bad_reply"] * 4, "faster"]
    assert all("nested too deeply" in each.feedback for each in attempts[:3]) and "null byte" in attempts[3].feedback
