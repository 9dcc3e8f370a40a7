"""git's history gives a workload's earlier files in every kind of repository."""

import pytest

from flatstep.files.stored import StoredWorkload
from flatten.store.earlier_versions import committed_versions
from flatten.store.repository import Repository
from tests.commands import git


@pytest.mark.parametrize("hashes", ["sha1", "sha256"])
def test_with_a_detached_head_and_blobs_that_are_not_the_files(tmp_path, hashes):
    git(tmp_path, "init", f"--object-format={hashes}")
    for step in ("clean", "smudge"):  # as LFS has them
        git(tmp_path, "config", f"filter.turned.{step}", "tr a-z n-za-m")
    (tmp_path / ".gitattributes").write_text("targets/** filter=turned\n")
    repository, stored, said = Repository(tmp_path, print), StoredWorkload.select("cpu", root=tmp_path), []
    for text in ("first\n", "second\n"):
        repository.commit({stored.optimized / f"{stored.name}_rank0.py": text.encode()}, text)
        git(tmp_path, "switch", "--detach")
    repository.require_ready(said.append)
    assert "HEAD is detached" in said[0]
    found = committed_versions(tmp_path, stored, stored.name, stored.optimized)
    assert [each.optimized for each in found] == ["second\n", "first\n"]
