import shutil
from dataclasses import replace

import pytest

from flatten.control import baseline
from tests.agent.carrying.history import PATCHES, promote_edit, sleeping
from tests.commands import WORKLOADS


@pytest.fixture(scope="module")
def sleeping_baselines():
    """Every file that is flattened sleeps three times, so that each of three patches can gain."""
    proven_files = baseline.proven_files

    def with_sleeps(session):
        files, manifest = proven_files(session)
        return replace(files, sources=tuple(map(sleeping, files.sources))), manifest

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(baseline, "proven_files", with_sleeps)
        yield


@pytest.fixture(scope="module")
def optimized(sleeping_baselines, open_session, tmp_path_factory):
    root = tmp_path_factory.mktemp("optimized")
    (root / "model.py").write_text(WORKLOADS.read_text())
    with open_session("cpu", root, model="model.py:stack", name="stack") as session:
        baseline.flatten(session)
        for patch in PATCHES:
            promote_edit(session, *patch)
    return root


@pytest.fixture
def project(optimized, warm, tmp_path):
    """Its workload has a batch of 6 and three promotions, and no run."""
    return shutil.copytree(optimized, tmp_path / "my prójekt")
