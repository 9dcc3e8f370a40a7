import os
from contextlib import ExitStack

import pytest

from agent.proposers.built_in import Rewrites
from bench.gate import Gate
from flatten.control.launcher import HF_PRELOADS, PRELOADS
from flatten.control.session import Session
from flatten.store.stored import StoredWorkload
from flatten.workers.pool import Pool


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run tests/cuda on the first card, and not in the emulation.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("gpu"):
        pytest.skip("needs a GPU: make test-gpu")


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    """No provider settings, no git identity or hooks of the user's, and an empty kernel cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("OPENAI_", "ANTHROPIC_", "GIT_AUTHOR_", "GIT_COMMITTER_")) or name.lower().endswith(
                "_proxy"
            ):
                patch.delenv(name)
        patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def open_session(clean_environment):
    """Opens a workload. Targets of one size share their workers, since launching torchrun takes seconds."""
    pools = {}
    with ExitStack() as stack:

        def open_session(target, root, say=lambda _: None, **flags):
            stored = StoredWorkload.select(target, root=root, **flags)
            key = (stored.target.hardware, stored.target.world_size, stored.target.one_card, stored.settings.threads)
            if key not in pools:
                preloads = (*PRELOADS, *Gate.PRELOADS, *Rewrites.PRELOADS)
                preloads += HF_PRELOADS if stored.target.world_size <= 2 else ()
                pools[key] = stack.enter_context(Pool(stored.target, stored.settings.threads, preloads))
            return Session(stored, say, pool=pools[key])

        yield open_session
