"""Take real files through the built-in rewrites, with no gate between them."""

from agent.llm.edits import apply_reply
from agent.log.events import Judged, Proposed, Started
from agent.log.run_log import RunLog
from agent.proposers.built_in import Rewrites
from agent.proposing.proposal import Context
from bench.options import GateOptions
from bench.result import Result


def all_rewrites(session, files, folder):
    """`files` after each rewrite that applies, and their names."""
    folder.mkdir()
    log, proposer = RunLog(folder), Rewrites(session)
    stored, choices = session.stored, {"options": GateOptions(), "llm_options": {}, "limits": {}, "nodes": {}}
    facts = {"target": str(stored.target), "name": stored.name, "settings": stored.settings, "digest": files.digest}
    log.append(Started(llm="none", base_url=None, rewrites=True, conditions={}, **choices, **facts))
    while proposal := proposer.propose(Context(files, log, print)):
        files = apply_reply(files, proposal.reply)
        log.append(Proposed(attempt=log.next_number, source=proposal.source, idea=proposal.idea))
        log.append(Judged(attempt=log.next_number, result=Result(verdict="faster", feedback=""), digest=None))
    assert not [event for event in log.events if "failed" in getattr(event, "reason", "")]
    return files, [name for attempt in log.attempts for name in attempt.source.removeprefix("rewrite:").split("+")]
