"""Follow docs/tutorial.md as a reader would: save its files and run its commands, in the page's order."""

import os
import re
import subprocess
import sysconfig

import pytest

from tests.commands import PROJECT, git

TUTORIAL = PROJECT / "docs" / "tutorial.md"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def save(code, folder):
    name = re.match(r"# (\w+\.py)\n", code)
    assert name, f"A Python block must start with a comment that names its file:\n{code}"
    (folder / name[1]).write_text(code)


def run_in_shell(commands, folder):
    """`python` and `flatstep` are those of the environment that runs the tests."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-euc", commands],
        cwd=folder,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=600,
    )
    print(f"$ {commands}{done.stdout}{done.stderr}")  # shown on a failure, or with pytest -s
    assert done.returncode == 0, commands
    return done.stdout


@pytest.mark.slow
def test_the_tutorial_ends_on_byte_equal_weights(tmp_path):
    """Whether a rewrite is promoted depends on the machine's timing, so no promotion is demanded."""
    page, printed = TUTORIAL.read_text(), ""
    for language, code in CODE_BLOCK.findall(page):
        if language == "python":
            save(code, tmp_path)
        elif language == "sh":
            printed += run_in_shell(code, tmp_path)
        else:
            assert language == "text", f"This block is neither a file, a command nor quoted output:\n{code}"

    assert printed.endswith("The final weights are byte-equal.\n")
    assert "Flatten my_model on cpu" in git(tmp_path, "log", "--format=%s")
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 1
    named_files = re.findall(r"`(targets/[\w/.]+)`", page)
    assert named_files
    assert [file for file in named_files if not (tmp_path / file).exists()] == []
