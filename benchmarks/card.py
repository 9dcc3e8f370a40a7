"""All that a first visit to a GPU should run, cheapest first, in calls of 8 minutes. Each call goes on from the last.

It installs nothing and needs no network. For a machine that lacks flatstep's small dependencies or git, run it with
`--fetch 3.12` beforehand, where there is a network, and take the folder `wheels/` along.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from card_visit import Part, Visit

PROJECT = Path(__file__).resolve().parents[1]
WHEELS, RESULTS = PROJECT / "wheels", PROJECT / "profiles/card"
# What a loop with no LLM imports, and an image for PyTorch seldom has.
_SELDOM_THERE = ("pydantic", "tomlkit", "tenacity", "gitpython", "tree-sitter", "tree-sitter-cpp", "py-landlock")
_RANKS = "fsdp or tp2 or parallel_example"
_SANITIZER, _ATTACH = "shared_memory or compute_sanitizer", "commands_of_attach"


def _script(name: str, *arguments: str) -> list[str]:
    return [sys.executable, str(PROJECT / "benchmarks" / name), *arguments]


def _tests(marks: str, words: str = "", processes: int = 0) -> list[str]:
    options = ["--gpu", "--verbose", "--tb=short", "-p", "no:cacheprovider", f"--numprocesses={processes}"]
    return [sys.executable, "-m", "pytest", str(PROJECT / "tests/cuda"), *options, "-m", marks, "-k", words]


def _row(name: str, row: str, *flags: str) -> Part:
    return Part(name, _script("gpu_speedups.py", row, "--go-on", "--out", "rows", *flags), limit_s=450, least_s=120)


# The limits of the parts before llama3_1b leave it more than half of the first call. All limits are estimates.
PARTS = [
    Part("machine", _script("card_machine.py"), limit_s=60, is_essential=True),
    Part("reference", _script("card_reference.py", "reference.pt"), limit_s=50),
    Part("kernels", _tests("not gpu and not slow and not exhaustive", processes=6), limit_s=80),
    _row("llama3_1b", "llama3_1b", "--no-peers"),
    Part("attach", _tests("gpu", _ATTACH), limit_s=180),
    _row("qwen3_0.6b", "qwen3_0.6b", "--no-peers"),
    _row("llama3_1b-peers", "llama3_1b"),
    _row("qwen3_0.6b-peers", "qwen3_0.6b"),
    Part("more-kernels", _tests("not gpu and (slow or exhaustive)", processes=6), limit_s=150),
    Part("gate", _tests("gpu", f"not ({_RANKS} or {_SANITIZER} or {_ATTACH})", processes=6), limit_s=360),
    Part("sanitizer", _tests("gpu", _SANITIZER, processes=4), limit_s=300),
    *(_row(name, name) for name in ("optimizer", "smollm2", "gpt2", "llama3_8b_4_layers")),
    # Ranks that share a card take seconds a step, so these run alone and last.
    Part("fsdp2", _tests("gpu", "fsdp2"), limit_s=400),
    Part("tp2", _tests("gpu", "tp2 and not fsdp"), limit_s=400),
    Part("tp2_fsdp4", _tests("gpu", "tp2_fsdp4"), limit_s=400),
    Part("parallel", _tests("gpu", "parallel_example"), limit_s=400),
]


def fetch(python: str) -> None:
    """Download the wheels for that Python on x86-64 Linux, and copy this machine's git beside them."""
    shutil.rmtree(folder := WHEELS / python, ignore_errors=True)
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
    options += [f"--platform=manylinux{tag}_x86_64" for tag in ("2014", "_2_17", "_2_28")]
    options += [f"--constraint={PROJECT / 'constraints.txt'}"]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *_SELDOM_THERE], check=True)
    shutil.copyfile(shutil.which("git") or sys.exit("There is no git to copy."), WHEELS / "git")
    print(f"{WHEELS} has git, and {len(list(folder.iterdir()))} wheels for Python {python}.")


def environment_with(wheels: Path, scratch: Path) -> dict[str, str]:
    """Unpack the wheels for this Python into `scratch`. The copy of git serves only where the machine has none."""
    for wheel in wheels.glob("{}.{}/*.whl".format(*sys.version_info)):
        shutil.unpack_archive(wheel, scratch / "packages", "zip")
    (scratch / "bin").mkdir()
    if (wheels / "git").exists():
        Path(shutil.copy(wheels / "git", scratch / "bin")).chmod(0o700)
    python_path = [str(PROJECT), str(scratch / "packages"), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "PATH": os.pathsep.join([*os.get_exec_path(), str(scratch / "bin")]),
        "PYTHONUNBUFFERED": "1",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [part.name for part in PARTS]
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(names)}; default: those that have not ended yet")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--out", type=Path, help="where this call leaves its three files; default: --after")
    parser.add_argument("--after", type=Path, default=RESULTS, help="where earlier calls' files are: profiles/card")
    parser.add_argument("--fetch", metavar="PYTHON", help="only fill wheels/, for a version such as 3.12")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - set(names):
        parser.error(f"there is no part {min(unknown)}; the parts are {', '.join(names)}")
    if flags.fetch:
        return fetch(flags.fetch)
    with tempfile.TemporaryDirectory(prefix="flatstep-card-", ignore_cleanup_errors=True) as scratch:
        visit = Visit(PARTS, flags.after, flags.out or flags.after, Path(scratch, "work"), 60 * flags.minutes)
        has_passed = visit.run(flags.parts, environment_with(WHEELS, Path(scratch)))
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
