import pytest

from agent.attempts.history import before_and_after
from agent.log.run_log import RunLog
from flatstep.files.manifest import Manifest
from flatstep.files.rank_files import RankFiles, manifest_name
from tests.commands import PROJECT


@pytest.mark.parametrize(("folder", "attempts", "trials"), [("runs/example", 4, 5), ("tests/released/runs/tiny", 8, 0)])
def test_a_shipped_run_opens_and_its_patches_give_the_logged_code(folder, attempts, trials):
    def digest(*attempt_or_trial):
        return RankFiles("m", before_and_after(log, *attempt_or_trial)[1:], {}).digest

    log = RunLog.open(PROJECT / folder)
    assert Manifest.read(log.baseline / manifest_name(log.started.name)).settings == log.started.settings
    assert (len(log.attempts), len(log.trials)) == (attempts, trials)
    assert all(digest(each.number) == each.digest for each in log.attempts)
    assert all(digest(each.trial, True) == each.digest for each in log.trials if each.digest)
