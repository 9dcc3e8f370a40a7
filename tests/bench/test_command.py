import json
import re
from datetime import datetime

import pytest

from bench.options import GateOptions
from bench.promotion import header_line, promote
from bench.result import Result
from flatstep.errors import FlatstepError
from tests.candidates import slow_down
from tests.commands import call, git, snapshot, workload

GAIN = Result(verdict="faster", feedback="", speedup=1.0624, mfu=58.971)


@pytest.fixture
def slow(open_flattened, warm, tmp_path):
    """A session whose incumbent sleeps, the baseline, and that incumbent."""

    def slow(target):
        session = open_flattened(target, tmp_path, model=workload("stack"), name="stack")
        return session, session.read(session.stored.flattened), slow_down(session)

    return slow


@pytest.mark.slow
def test_promote_commits_all_ranks_at_once_under_a_header(slow, tmp_path):
    session, baseline, _ = slow("cpu_fsdp2")
    session.close()
    (tmp_path / "edited.py").write_bytes(b"\xef\xbb\xbf" + baseline.sources[0].replace("\n", "\r\n").encode())
    before = git(tmp_path, "rev-parse", "HEAD")
    flags = ["--target", "cpu_fsdp2", "--candidate", "edited.py", "--promote", "--idea", "stop sleeping", "--json"]
    process = call("bench", *flags, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert (result["verdict"], result["promoted"], len(result["run_speedups"])) == ("faster", True, 3)
    assert result["peak_memory_bytes"] > 0 and result["mfu"] > 0 and result["peak_source"] == "measured"
    assert git(tmp_path, "rev-parse", "HEAD", "HEAD~").split() == [result["commit"], before]
    names = [f"targets/cpu_fsdp2/optimized_models/stack_rank{rank}.py" for rank in range(2)]
    manifest = "targets/cpu_fsdp2/optimized_models/stack_manifest.json"
    (origin,) = json.loads((tmp_path / manifest).read_text())["origins"].values()
    assert origin == {"key": "stop sleeping", "idea": "stop sleeping", "patches": 1}
    assert git(tmp_path, "show", "--name-only", "--format=").split() == [manifest, *names]
    for name, source in zip(names, baseline.sources, strict=True):
        header, _, code = (tmp_path / name).read_text().partition("\n")
        assert re.fullmatch(
            r"# MFU: [\d.]+% \(promoted [\d-]{10} \d\d:\d\d, fingerprint: cpu_fsdp2\) [\d.]+x: stop sleeping", header
        )
        assert code == source


def test_a_rejected_folder_exits_with_1_and_changes_nothing(slow, tmp_path):
    session, baseline, _ = slow("cpu")
    session.close()
    baseline.carry_over(baseline.sources[0].replace("return loss, grads", "return -loss, grads")).write(
        tmp_path / "mine"
    )
    before = snapshot(tmp_path / "targets")
    process = call("bench", "--target", "cpu", "--candidate", "mine", "--promote", "--json", cwd=tmp_path)
    assert (process.returncode, json.loads(process.stdout)["verdict"]) == (1, "mismatch")
    assert snapshot(tmp_path / "targets") == before


@pytest.mark.slow
def test_without_a_candidate_it_flattens_measures_and_profiles(warm, tmp_path):
    process = call(
        "bench", "--target", "cpu", "--seq-len", 8, "--promote-runs", 1, "--max-memory", "2GiB", cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr
    for part in (
        "Noise",
        "budget 2,048 MiB",
        "layers_backward, 4 calls",
        "mm [16, 64] [64, 192]",
        "MFU",
        "Byte-equal",
    ):
        assert part in process.stdout


def test_headers_stack_newest_first_and_uncommitted_edits_are_kept(slow, tmp_path):
    session, baseline, incumbent = slow("cpu")
    with session:
        incumbent = promote(session, incumbent, baseline, GAIN, "first")[0]
        edited = incumbent.carry_over(incumbent.sources[0] + "# by the user\n")
        edited.write(session.stored.optimized)
        with pytest.raises(FlatstepError, match="changed during the run"):
            promote(session, incumbent, baseline, GAIN, "second")
        promote(session, edited, baseline, GAIN, "second")
        assert re.findall(r"x: (\w+)", session.read(session.stored.optimized).header) == ["second", "first"]
    assert "+# by the user" in git(tmp_path, "show", "HEAD~")


def test_the_header_is_one_harmless_line():
    when = datetime(2026, 4, 19, 21, 6)
    expected = "# MFU: 58.97% (promoted 2026-04-19 21:06, fingerprint: h100-sm90_tp2_fsdp4) 1.062x: fuse RoPE\n"
    assert header_line(GAIN, "h100-sm90_tp2_fsdp4", "fuse RoPE", when) == expected
    scope = {}
    exec(header_line(GAIN, "cpu", "position encoding: fuse\nx = 1\r\0", when).encode(), scope)
    assert "x" not in scope


@pytest.mark.parametrize(
    ("typed", "size"), [("512MiB", 512 << 20), ("1.5G", 3 << 29), ("60 GB", 60 * 10**9), ("99", 99)]
)
def test_a_memory_budget_is_read_as_typed(typed, size):
    assert GateOptions().updated(max_memory=typed).max_memory == size
