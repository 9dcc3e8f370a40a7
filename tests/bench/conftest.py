from contextlib import ExitStack

import pytest

from tests.bench.judging import Judge
from tests.commands import workload


@pytest.fixture(scope="session")
def judges(open_session, tmp_path_factory):
    made = {}
    with ExitStack() as stack:

        def judges(target):
            if target not in made:
                session = open_session(target, tmp_path_factory.mktemp("root"), model=workload("stack"))
                made[target] = Judge(stack.enter_context(session))
            return made[target]

        yield judges
