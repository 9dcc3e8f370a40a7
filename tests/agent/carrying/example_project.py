"""A project that has the example run and its result, as after a squashed merge: git has only the last version."""

import shutil

from agent.history import promoted_files
from agent.run_log import RunLog
from flatten.config.settings import settings_text
from tests.commands import PROJECT, git

EXAMPLE = PROJECT / "runs/example"

MODEL = """\
from dataclasses import replace

from flatten.config.presets import PRESETS
from flatten.models.llama import llama_workload


def build(seq_len, batch_size):
    return llama_workload(replace(PRESETS["llama3_tiny"].config, **{changes!r}), seq_len=seq_len, batch_size=batch_size)
"""


def example_project(root, **changes):
    """`changes` are to the model's sizes, such as `layers`."""
    log, folder = RunLog.open(shutil.copytree(EXAMPLE, root / "runs/example")), root / "targets/cpu"
    shutil.copytree(EXAMPLE / "baseline", folder)
    *_, result = promoted_files(log)
    result.write(folder / "optimized_models")
    settings, file = log.started.settings, folder / "llama3_tiny.toml"
    if changes:
        (root / "model.py").write_text(MODEL.format(changes=changes))
        settings = settings.model_copy(update={"model": "model.py:build"})
    file.write_text(settings_text(settings, file))
    git(root, "init")
    git(root, "add", "targets")
    git(root, "commit", "-m", "Squashed")
    return root
