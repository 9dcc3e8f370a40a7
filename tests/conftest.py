import gc
import hashlib
import os
import shutil
from unittest import mock

import pytest
from filelock import FileLock

from flatstep.files.stored import StoredWorkload
from flatten.control.baseline import flatten
from flatten.control.session import Session
from tests.commands import git
from tests.pools import Pools

# OpenMP reads this when torch is imported. Threads that spin while they wait make a test ten times slower
# whenever another test has the second core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run tests/cuda on the first card, and not in the emulation.")
    parser.addoption("--kernel-cache", metavar="FOLDER", help="Share built kernels with other runs. Default: none.")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("gpu"):
        pytest.skip("needs a GPU: make test-gpu")


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A temporary folder that all of this run's xdist workers share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def clean_environment(run_folder, pytestconfig):
    """No provider settings, no git identity or hooks of the user's, and not the user's kernel cache."""
    cache = pytestconfig.invocation_params.dir / (pytestconfig.getoption("kernel_cache") or run_folder / "cache")
    cache.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("OPENAI_", "ANTHROPIC_", "GIT_AUTHOR_", "GIT_COMMITTER_")) or name.lower().endswith(
                "_proxy"
            ):
                patch.delenv(name)
        patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("FLATSTEP_KEEP_WARM", "0")
        patch.setenv("XDG_CACHE_HOME", str(cache))
        yield


@pytest.fixture(scope="session", autouse=True)
def plain_imports():
    """Some tests run a worker's job in this process. It would make `bench` mean `tests/bench` for all later tests."""
    with mock.patch("flatten.jobs.setup.keep_own_imports"):
        yield


@pytest.fixture(scope="session", autouse=True)
def no_closing_words():
    """Each model that a test attaches would speak when pytest ends, and a strict one would set its exit status."""
    with mock.patch("flatstep.training.attaching.in_place.say_closing_words_later", lambda _: None):
        yield


@pytest.fixture(scope="session")
def pools(clean_environment):
    with Pools() as pools:
        yield pools


@pytest.fixture
def warm(pools):
    """Lets each `Optimizer`, and each command that the test starts with `call`, use the workers that are up."""
    with pools.lent():
        yield


@pytest.fixture(scope="session")
def open_session(pools):
    """Opens a workload on the shared workers."""

    def open_session(target, root, say=lambda _: None, **flags):
        stored = StoredWorkload.select(target, root=root, **flags)
        return Session(stored, say, pool=pools.of(stored))

    return open_session


@pytest.fixture(scope="session")
def open_flattened(open_session, run_folder):
    """Opens a copy, in a `root` with no repository yet, of a workload that is flattened once in a test run."""

    def open_flattened(target, root, say=lambda _: None, **flags):
        key = hashlib.sha256(repr((target, sorted(flags.items()))).encode()).hexdigest()[:16]
        original = run_folder / f"flattened-{key}"
        with FileLock(original.with_suffix(".lock")):
            if not (original / "targets").exists():
                with open_session(target, original, **flags) as session:
                    flatten(session)
        shutil.copytree(original, root, dirs_exist_ok=True)
        return open_session(target, root, say, **flags)

    return open_flattened


@pytest.fixture
def flattened(open_session, tmp_path):
    """`flatten` keeps a trace only if the written files equal eager, so each return is such a proof."""

    def flattened(target, model, **flags):
        with open_session(target, tmp_path, model=model, **flags) as session:
            flatten(session)
            files = session.read(session.stored.flattened)
            assert files == session.read(session.stored.optimized)
            assert git(tmp_path, "status", "--porcelain", "targets") == ""
            return files

    return flattened
