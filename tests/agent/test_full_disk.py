import pytest

from agent.log.events import Proposed, Started
from agent.log.run_log import RunLog
from bench.options import GateOptions
from flatstep.errors import FlatstepError
from flatstep.files.stored import StoredWorkload
from tests.small_disk import fill, run_on_small_disk

REPLY = "A long reply. " * 25_000
PROPOSED = Proposed(attempt=1, source="llm", idea="an idea")


def started(root):
    log, stored = RunLog.create(root / "runs"), StoredWorkload.select("cpu", root=root)
    choices = {"options": GateOptions(), "llm_options": {}, "limits": {}, "nodes": {}, "conditions": {}}
    facts = {"target": "cpu", "name": stored.name, "settings": stored.settings, "digest": ""}
    log.append(Started(llm="none", base_url=None, rewrites=False, **choices, **facts))
    return log


def fills_up(root):
    log = started(root)
    fill(root / "filler")
    with pytest.raises(FlatstepError, match=r"Cannot write .*001/unlogged.*No space left"), log.room_for_reply():
        pytest.fail("a reply was paid for with no room for it")
    with pytest.raises(FlatstepError, match=r"Cannot write .*events\.jsonl: No space left"):
        log.skip("rewrite:any", "a long reason " * 10_000)
    with pytest.raises(FlatstepError, match="could not be kept") as shown:
        log.append_proposal(PROPOSED, REPLY)
    assert str(shown.value).endswith(REPLY)

    (root / "filler").unlink()
    with log.room_for_reply():
        fill(root / "filler")  # while the LLM writes
        with pytest.raises(FlatstepError, match=r"Cannot write .*reply\.md: No space left.*The reply is kept"):
            log.append_proposal(PROPOSED, REPLY)

    (root / "filler").unlink()
    resumed = RunLog.open(log.folder)
    assert resumed.awaiting_verdict() == PROPOSED and resumed.read(1, "reply.md") == REPLY
    assert [path.name for path in log.folder.glob("attempts/*/*")] == ["reply.md"]


def test_a_full_disk_names_the_file_and_loses_no_reply(tmp_path):
    run_on_small_disk(fills_up, tmp_path)
