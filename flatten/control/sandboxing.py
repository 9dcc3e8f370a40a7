"""Decide whether a command's rank files run in a sandbox, and what they can read there."""

import ctypes
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import py_landlock

from flatstep.errors import FlatstepError, some_of
from flatstep.files.machines import Machines
from flatstep.files.model_names import HF, RECORDED
from flatstep.files.presets import DEFAULTS
from flatstep.files.recording import Recording
from flatstep.files.results import differing
from flatten.control.launcher import Launcher, new_seed
from flatten.store.redaction import redact
from flatten.workers.pool import NoSandbox, Pool, Sandbox
from flatten.workers.team import WORKLOAD, TeamFailure

_TRIAL = "flatten.jobs.sandbox_trial:SandboxTrial"
_TRIAL_TIMEOUT_S = 1800.0
_ADVICE = "If it only needs to read more, name those files or folders with --sandbox-read."


def require_sandbox_here() -> None:
    """So that the usual causes are named before minutes of flattening."""
    try:
        ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise refusal("libseccomp is not installed.") from None
    try:
        py_landlock.get_abi_version()
    except py_landlock.LandlockError as error:
        if problem := problem_with_bubblewrap():
            raise refusal(f"{problem}\nLandlock, which Linux has from 5.13, is not available either: {error}") from None


def problem_with_bubblewrap() -> str | None:
    if not shutil.which("bwrap"):
        return "bubblewrap (bwrap) is not installed."
    words = "bwrap --unshare-user --unshare-pid --unshare-net --ro-bind / / --proc /proc true"
    result = subprocess.run(words.split(), capture_output=True, text=True)
    return f"bubblewrap does not work here: {result.stderr.strip()}" if result.returncode else None


def choose_sandbox(
    launcher: Launcher,
    models: list[str],
    project: list[Path],
    digests_for: Callable[[Path], list[str]],
    skippable: tuple[str, ...],
) -> Sandbox | str | None:
    """`models` has the model's located name on each machine, and `project` is on the first.

    The workload is first tried without its `skippable` layers. Where there can be no sandbox, this returns the cause.

    Ask only once. No rank file runs here, so no candidate can bring about that there is no sandbox.
    """
    machines = launcher.stored.machines
    if machines.sandbox == "off":
        return None
    needed = [_files_of(model, project if machines.sandbox == "on" else None) for model in models]
    needed[0] += map(str, project)
    sandbox = Sandbox(needed, list(map(str, machines.sandbox_read)), digests_for)
    # Under `on` nothing could be done about a difference, and a replayed workload then never runs outside.
    may_run_outside = machines.sandbox == "auto"
    with suppress(TeamFailure):  # the model may need all its layers
        if skippable and not _problem(launcher, sandbox, may_run_outside, skippable):
            return sandbox
    if not (problem := _problem(launcher, sandbox, may_run_outside, skipped=())):
        return sandbox
    if machines.sandbox == "on":
        raise refusal(problem)
    return problem


def sandbox_without_workload(pool: Pool, machines: Machines) -> Sandbox | None:
    """For a pool on one machine whose jobs only compile. What they build is not kept."""
    if machines.sandbox == "off":
        return None
    sandbox = Sandbox([[]], list(map(str, machines.sandbox_read)), digests_for=lambda _: [])
    try:
        pool.require_sandbox(sandbox)
    except (NoSandbox, TeamFailure) as failure:
        raise refusal(str(failure)) from None
    return sandbox


def _problem(launcher: Launcher, sandbox: Sandbox, may_run_outside: bool, skipped: tuple[str, ...]) -> str | None:
    launcher.announce_launch()
    try:
        launcher.pool.require_sandbox(sandbox)
    except (NoSandbox, TeamFailure) as failure:
        return str(failure)
    launcher.status("Trying the workload in the sandbox")
    job: dict[str, Any] = {"key": new_seed(), "skipped": skipped}
    draw = {"seed": new_seed(), "part": "model" if skipped else "both"}
    try:
        with launcher.start(_TRIAL, sandbox=sandbox, **job) as inside:
            inside.keep_cache_as(WORKLOAD)
            digests = inside.call("sample", _TRIAL_TIMEOUT_S, **draw)
            has_compiler = inside.call("has_compiler", _TRIAL_TIMEOUT_S)
    except TeamFailure as failure:
        if may_run_outside:  # raises if the sandbox is not to blame
            with launcher.start(_TRIAL, **job) as outside:
                outside.call("sample", _TRIAL_TIMEOUT_S, **draw)
        return f"The workload fails in the sandbox. {_ADVICE}\n{failure}"
    is_preset = launcher.stored.settings.model in DEFAULTS  # those read no files
    if not may_run_outside or (is_preset and all(has_compiler)):
        return None
    with launcher.start(_TRIAL, **job) as outside:
        if names := list(differing(outside.call("sample", _TRIAL_TIMEOUT_S, **draw), digests)):
            return f"In the sandbox the workload gives another {some_of(names)}. {_ADVICE}"
        if not all(has_compiler) and outside.call("has_compiler", _TRIAL_TIMEOUT_S) != has_compiler:
            return f"The C++ compiler fails in the sandbox. {_ADVICE}"
    return None


def _files_of(model: str, within: list[Path] | None) -> list[str]:
    """A recording names the folders that it imports from. One that is not trusted gets only those `within` these."""
    if model in DEFAULTS:
        return []
    if model.startswith(RECORDED):
        folder = Path(model.removeprefix(RECORDED))
        named = Recording.read(folder).import_folders(folder)
        return [str(folder), *(x for x in named if within is None or any(map(Path(x).is_relative_to, within)))]
    if not model.startswith(HF):
        return [str(Path(model.rpartition(":")[0]).parent)]
    path = Path(model.removeprefix(HF))
    # In the hub's cache, a snapshot holds only links to the files that lie beside `snapshots/`.
    return [str(path.parents[1] if path.parent.name == "snapshots" else path)]


def refusal(cause: str) -> FlatstepError:
    return FlatstepError(
        f"This command would run code that it must not trust, and there can be no sandbox. {redact(cause)}\n"
        "To run that code with all your rights, pass --sandbox off. The rewrites of --llm none need no sandbox."
    )
