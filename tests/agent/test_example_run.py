from agent.attempts.history import before_and_after
from agent.log.run_log import RunLog
from flatstep.files.manifest import Manifest
from flatstep.files.rank_files import RankFiles
from tests.commands import PROJECT


def test_the_shipped_run_opens_and_its_patches_give_the_logged_code():
    log = RunLog.open(PROJECT / "runs/example")
    assert Manifest.read(log.baseline / "llama3_tiny_manifest.json").settings == log.started.settings
    found = [RankFiles("m", before_and_after(log, each.number)[1:], {}).digest for each in log.attempts]
    assert found == [each.digest for each in log.attempts] and len(found) == 8
