from pathlib import Path

import pytest

from tests.bench.judging import Judge

RARE_WORKLOADS = Path(__file__).with_name("rare_workloads.py")


@pytest.fixture(scope="session")
def on_tokens(open_flattened, tmp_path_factory):
    with open_flattened("cpu", tmp_path_factory.mktemp("root"), model=f"{RARE_WORKLOADS}:tokens") as session:
        yield Judge(session)


@pytest.fixture(scope="module")
def on_routed(open_flattened, tmp_path_factory):
    with open_flattened("cpu", tmp_path_factory.mktemp("root"), model=f"{RARE_WORKLOADS}:routed") as session:
        yield Judge(session)
