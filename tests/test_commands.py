"""What holds for every command: bad input, start-up, and the installed package."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.commands import PROJECT, call, run, snapshot


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("agent.loop --target cpu_tp", "Malformed target"),
        ("agent.loop --target cpu_tp3", "tp3 does not divide the 4 attention heads"),
        ("flatten --target cpu_tp4", "tp4 does not divide the 2 key/value heads"),
        ("flatten --target cpu_pp2", "pp is no axis of a target"),
        ("bench --target cpu_cp2", "cp is only for a script that calls flatstep.attach"),
        ("flatten --target cpu --model llama3_tiney", "Did you mean llama3_tiny?"),
        ("flatten --target cpu --model missing.py:build", "there is no file"),
        ("flatten --target cpu --model hf:no/such-model", "Unknown model hf:no/such-model"),
        ("flatten --target cpu --seq-len 0", "seq_len = 0"),
        ("flatten --target cpu --dtype int4", "'float32' or 'bfloat16'"),
        ("flatten --target cpu --name ../up", "A workload's name"),
        ("agent.loop --target cpu_fsdp2", "broken.toml is not valid TOML"),
        ("agent.loop --target cpu --llm anthropic:claude-opus-5-6", "needs ANTHROPIC_API_KEY"),
        ("agent.loop --target cpu --llm openai:gpt-6.2-sol", "needs OPENAI_API_KEY"),
        ("agent.loop --target cpu --llm opnai:x", "Did you mean openai?"),
        ("agent.loop --target cpu --llm command:no-such-program", "no program no-such-program"),
        ("agent.loop --target cpu --base-url http://127.0.0.1:1", "needs --llm too"),
        ("agent.loop --target cpu --min-speedup 0.5", "Bad --min-speedup 0.5"),
        ("agent.loop --target cpu --max-time tomorrow", "such as 90m"),
        ("agent.loop --target cpu --llm openai:m --base-url http://localhost:PORT", "takes an http"),
        ("agent.loop --target cpu --price 5", "INPUT,OUTPUT"),
        ("agent.loop --target cpu --prompts missing", "takes a folder"),
        ("agent.loop --target cpu --no-bench", "goes with --replay"),
        ("agent.loop --replay runs/none", "is not a run"),
        ("agent.loop --root empty", "give --target"),
        ("flatstep compare --target cpu --modes eager,complie", "Did you mean compile?"),
        ("flatstep sweep --target cpu --grid batch=1,2", "Unknown grid key"),
        ("flatten --target cpu_fsdp4 --nnodes 2", "go together"),
        ("flatten --target cpu --nnodes 2 --rdzv-endpoint localhost", "does not divide"),
        ("bench --target cpu --promote", "needs a --candidate"),
        ("bench --target cpu --candidate missing.py", "Cannot read missing.py"),
        ("bench --target cpu --max-memory lots", "such as 512MiB"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(tmp_path, arguments, message):
    (tmp_path / "targets/cpu_fsdp2").mkdir(parents=True)
    (tmp_path / "targets/cpu_fsdp2/broken.toml").write_text("model = ")
    before = snapshot(tmp_path)
    process = call(*arguments.split(), "--json", cwd=tmp_path)
    assert process.returncode == 2
    assert message in process.stderr and len(process.stderr.splitlines()) == 1
    assert message in json.loads(process.stdout)["error"]
    assert snapshot(tmp_path) == before


def test_a_bad_command_line_is_json_too(tmp_path):
    process = run("agent.loop", "--target", "cpu", "--budget", "many", "--json", cwd=tmp_path)
    assert process.returncode == 2 and "error" in json.loads(process.stdout) and "budget" in process.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_h100_target_says_what_it_needs_and_what_to_try():
    before = snapshot(PROJECT / "targets")
    process = run("agent.loop", "--target", "h100-sm90_tp2_fsdp4", "--budget", 50, cwd=PROJECT)
    assert process.returncode == 2 and snapshot(PROJECT / "targets") == before
    for part in ("needs 8 x H100 (sm90)", "found no GPU", "--target cpu_tp2_fsdp4"):
        assert part in process.stderr


def test_the_controller_does_not_import_torch():
    modules = "agent.commands.main, agent.optimizer, agent.replay, agent.commands.display"
    program = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


OWN_MODEL = """
import bench
from agent.sizes import WIDTH
import torch
from flatstep import Workload


def loss(model, x):
    from agent.scales import SCALE  # for the first time, and in the middle of a step
    import bench as again

    assert again is bench
    return bench.loss(model, x) * SCALE


def build():
    return Workload(torch.nn.Linear(WIDTH, 2), lambda generator: torch.randn(3, WIDTH, generator=generator), loss)
"""


@pytest.mark.slow
def test_the_wheel_runs_in_a_project_with_its_own_bench_and_agent(tmp_path):
    site, project = tmp_path / "site-packages", tmp_path / "project"
    (project / "agent").mkdir(parents=True)
    own = {"bench.py": "def loss(model, x):\n    return model(x).square().sum()\n", "agent/sizes.py": "WIDTH = 5\n"}
    own["agent/scales.py"] = "from .sizes import WIDTH\n\nSCALE = 1 / WIDTH\n"
    for name, text in (own | {"agent/__init__.py": "", "model.py": OWN_MODEL}).items():
        (project / name).write_text(text)
    for command in (
        ["build", "--wheel", "--no-isolation", "--outdir", tmp_path, PROJECT],
        ["pip", "install", "--no-deps", "--no-index", "--find-links", tmp_path, "--target", site, "flatstep"],
    ):
        subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)

    def flatstep(*arguments):
        env = os.environ | {"PYTHONPATH": f"{project}:{site}"}
        process = subprocess.run(
            [site / "bin/flatstep", *arguments], cwd=project, env=env, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    model = "command:python -c 'import sys; print(\"Idea:\", sys.stdin.readline())'".replace("python", sys.executable)
    flags = ["--model", "model.py:build", "--no-rewrites", "--budget", "1", "--promote-runs", "1", "--json"]
    summary = json.loads(flatstep("loop", "--target", "cpu", *flags, "--llm", model))
    assert summary["attempts"][0]["idea"] == "# Your task"
    assert Path(flatstep("report", summary["run"]).strip()).exists()
    (wheel,) = tmp_path.glob("flatstep-*.whl")
    assert flatstep("--version").split() == wheel.name.split("-")[:2]
    assert all((site / name).exists() for name in ("prompts/INSTRUCTIONS.md", "flatten/kit/base.h", "flatstep/home.py"))
