"""A project that has the example run and its result, as after a squashed merge: git has only the last version."""

import shutil

from agent.attempts.history import promoted_files
from agent.log.run_log import RunLog
from flatstep.files.settings import settings_text
from tests.commands import PROJECT, git

EXAMPLE = PROJECT / "tests/released/runs/tiny"


def example_project(root):
    log, folder = RunLog.open(shutil.copytree(EXAMPLE, root / "runs/example")), root / "targets/cpu"
    shutil.copytree(EXAMPLE / "baseline", folder)
    *_, result = promoted_files(log)
    result.write(folder / "optimized_models")
    (file := folder / "llama3_tiny.toml").write_text(settings_text(log.started.settings, file))
    git(root, "init")
    git(root, "add", "targets")
    git(root, "commit", "-m", "Squashed")
    return root
