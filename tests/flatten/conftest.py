import pytest

from flatten.control.baseline import flatten
from tests.commands import git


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
