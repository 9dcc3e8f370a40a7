from contextlib import ExitStack

import pytest

from tests.bench.judging import OPTIONS, Judge
from tests.commands import workload


@pytest.fixture(scope="session")
def judges(open_flattened, tmp_path_factory):
    made = {}
    with ExitStack() as stack:

        def judges(target, options=OPTIONS):
            if (key := (target, options.timeout)) not in made:
                session = open_flattened(target, tmp_path_factory.mktemp("root"), model=workload("stack"))
                made[key] = Judge(stack.enter_context(session), options)
            return made[key]

        yield judges
