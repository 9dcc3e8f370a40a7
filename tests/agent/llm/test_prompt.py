import json

import pytest

from agent import FlatstepError, Optimizer
from agent.llm.abridging import abridged
from agent.llm.templates import Templates
from agent.log.events import Judged, Proposed
from bench.result import Result
from tests.agent.patches import FILE, WRONG, Scripted
from tests.commands import call, snapshot


def test_show_prompt_needs_no_key_and_makes_no_run(root, warm, tmp_path):
    (tmp_path / "INSTRUCTIONS.md").write_text("\ufeffMy own rules, with {{ braces }}.\n")
    before, flags = snapshot(root / "targets"), ["--llm", "anthropic:m", "--prompts", tmp_path, "--hint", "Mind RoPE."]
    process = call("agent.loop", "--target", "cpu", "--show-prompt", *flags, "--json", cwd=root)
    assert process.returncode == 0, process.stderr
    shown = json.loads(process.stdout)
    assert shown["prompt"].startswith("My own rules, with {{ braces }}.")
    parts = ["native_driver", "The kernel kit", "Ideas on a CPU", "- CPU capability", (root / FILE).read_text()]
    places = [
        shown["prompt"].index(part) for part in (*parts, "matmuls, convolutions", "There are none yet", "Mind RoPE.")
    ]
    assert places == sorted(places)
    assert f"About {shown['estimated_tokens']:,} tokens" in process.stderr
    assert snapshot(root / "targets") == before and not (root / "runs").exists()


def test_the_prompt_is_stable_in_front_bounded_behind_and_cut_to_fit(root, scripted_gate):
    said = []
    with Optimizer("cpu", root=root, proposer=Scripted(WRONG), rewrites=False, say=said.append) as optimizer:
        log, prompter = optimizer.log, optimizer._prompter
        options = prompter.options

        def prompt(context_tokens=None):
            prompter.options = options.updated(context_tokens=context_tokens)
            return prompter.prompt(optimizer._incumbent, log)

        first, sizes = prompt(), {}
        optimizer.step()
        for number in range(2, 501):
            log.append(Proposed(attempt=number, source="m", idea=f"idea {number:03}"))
            log.write(number, "patch.diff", f"+patch {number:03}\n" * 100)
            log.append(Judged(attempt=number, result=Result(verdict="crash", feedback="line\n" * 200), digest="d"))
            sizes |= {number: prompt().tokens} if number in (200, 500) else {}
        last = prompt()
        assert last.parts[:2] == first.parts[:2] and sizes[500] == sizes[200] < first.tokens + 15_000
        assert [f"+patch {n}" in last.text for n in (497, 498, 500)] == [False, True, True]
        assert "- 497, crash: idea 497" in last.text and last.output_tokens == 64_000

        context = last.tokens * 4 // 3 - 100
        cut = prompt(context)
        assert [f"+patch {n}" in cut.text for n in (499, 500)] == [False, True] and "was cut" in said[-1]
        assert cut.tokens + cut.output_tokens == context
        assert "# not shown" in prompt((first.tokens - 300) * 4 // 3).text and "# not shown" not in cut.text
        with pytest.raises(FlatstepError, match="too large for the model"):
            prompt(first.tokens // 2)


def test_the_functions_that_take_the_least_time_are_the_first_to_be_shown_by_name():
    names = ("costly", "cheap", "middling", "step")
    text = "".join(f"def {name}(x):\n    y = x\n    return {name}\n" for name in names)
    versions = list(abridged(text, {2: 3.0, 5: 1.0, 8: 1.0, 9: 1.0}))
    shown = [[name for name in names if f"return {name}" in version] for version in versions]
    assert shown == [["costly", "middling", "step"], ["costly", "step"]]
    assert "def cheap(x):\n    ...  # not shown\ndef middling(x):" in versions[-1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("INSTRUCTION.md", "", "has none of INSTRUCTIONS.md"),
        ("file.md.jinja", "\n{% if %}", "file.md.jinja, line 2"),
        ("file.md.jinja", "{{ fiel }}", "'fiel' is undefined"),
    ],
)
def test_a_faulty_template_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(FlatstepError, match=message):
        Templates(tmp_path).render("file.md.jinja", file="")
