"""What a script says when it ends, and the one command that it prints."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from flatstep.training.attaching.forecast import Outlook, Prospect, gain_range, live_share
from tests.commands import call

GAN = """
import sys, flatstep, torch

class Critic(torch.nn.Linear): pass
class Maker(torch.nn.Linear): pass

torch.set_num_threads(1)
critic, maker = flatstep.attach(Critic(8, 1)), flatstep.attach(Maker(3, 8))
log = open("log", "w")
log.write("kept")
for step in range(int(sys.argv[1])):
    critic(torch.randn(4, 8, dtype=torch.float32)).mean().backward()
    critic(maker(torch.randn(4, 3))).mean().backward()
if sys.argv[2:]:
    critic(torch.randn(8)).sum().backward()
"""


def run_script(folder, *arguments, mode="on"):
    (folder / "gan.py").write_text(GAN)
    command = [sys.executable, "gan.py", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=os.environ | {"FLATSTEP": mode}, capture_output=True, text=True)


@pytest.mark.slow
def test_two_models_from_the_forecast_to_the_closing_line(tmp_path, warm):
    said = run_script(tmp_path, 12).stderr
    assert set(re.findall(r"    (flatstep .*)", said)) == {"flatstep loop"}, said
    assert len(re.findall(r"Files will serve about 100% .* Expect the training to be", said)) == 2, said
    flags = ["--llm", "none", "--no-rewrites", "--promote-runs", 1, "--json"]
    process = call("agent.loop", *flags, cwd=tmp_path)
    assert process.returncode == 0 and len(json.loads(process.stdout)["workloads"]) == 3, process.stderr
    rows = json.loads(call("flatstep", "status", "--json", cwd=tmp_path).stdout)["targets"]
    assert [row["speedup"] for row in rows] == [each["speedup"] for each in json.loads(process.stdout)["workloads"]]
    said = run_script(tmp_path, 12, "and an odd call").stderr
    assert "12 of 12 training calls were flat (100%)." in said
    assert re.search(r"24 of 25 training calls were flat \(96%\). The main reason for the others: The argument", said)


@pytest.mark.slow
def test_a_strict_run_without_a_flat_call_fails_and_keeps_its_files(tmp_path):
    process = run_script(tmp_path, 0, mode="strict")
    assert process.returncode == 1 and "No training call has reached" in process.stderr and "methods=" in process.stderr
    assert (tmp_path / "log").read_text() == "kept"


def test_padding_and_ignored_labels_raise_the_forecast():
    mask = torch.arange(8) < torch.tensor([[2], [6]])
    ids = torch.randint(2, 50, (2, 8))
    assert live_share([{"ids": ids, "image": torch.rand(2, 8)}]) == 1
    assert live_share([{"ids": ids, "mask": mask.long(), "labels": ids.where(mask, -100)}]) == 0.5
    assert (gain_range(1, 1, 1), gain_range(0.5, 1, 1), gain_range(0.5, 0, 0)) == ((1.0, 2.7), (1.4, 5.0), (1.0, 1.0))


@pytest.mark.parametrize(
    ("prospect", "words"),
    [
        (Prospect(100), "That has paid after about"),
        (Prospect(5), "Most calls differ from one another, so the loop is not worth running"),
        (Prospect(100, is_on_cpu=False), "No gain has been measured on a GPU"),
    ],
)
def test_a_forecast_says_whether_the_loop_is_worth_it(prospect, words):
    (outlook := Outlook()).workloads["model"] = prospect
    outlook.timed(lambda: sum(range(1000)))
    assert words in outlook.forecast(100)
