"""Offer the built-in rewrites, each once in a run."""

import difflib

from agent.edits import apply_reply
from agent.proposal import Context, Proposal
from agent.rewrites import REWRITES
from flatten.rank_files import RankFiles, rank_file_name
from flatten.session import Session, new_seed
from flatten.workers.team import TeamFailure

_PREFIX = "rewrite:"


class Rewrites:
    PRELOADS = ("agent.rewrites.job",)

    def __init__(self, session: Session) -> None:
        self._session = session

    def propose(self, context: Context) -> Proposal | None:
        incumbent, log = context.incumbent, context.log
        tried = {attempt.source for attempt in log.attempts} | log.skipped
        # A correct rewrite that gained too little alone is carried into the next candidate.
        base, ideas = incumbent, []
        for attempt in log.since_promotion():
            if attempt.source.startswith(_PREFIX) and attempt.verdict == "inconclusive":
                base, ideas = apply_reply(incumbent, log.read(attempt.number, "patch.diff")), [attempt.idea]

        for name, idea in REWRITES.items():
            if _PREFIX + name in tried:
                continue
            context.status(f"Rewriting: {idea}")
            outcome = self._rewrite(name, base)
            if "skipped" in outcome:
                log.skip(_PREFIX + name, outcome["skipped"])
                continue
            file = rank_file_name(incumbent.name, 0)
            old, new = (text.removesuffix("\n").split("\n") for text in (incumbent.text, outcome["text"]))
            diff = "\n".join(difflib.unified_diff(old, new, file, file, lineterm=""))
            return Proposal(reply=diff + "\n", source=_PREFIX + name, idea="; ".join([*ideas, idea]))
        return None

    def _rewrite(self, name: str, files: RankFiles) -> dict[str, str]:
        session = self._session
        try:
            with session.staged(files) as folder, session.start_rank("agent.rewrites.job:Rewriter") as team:
                team.call("load", folder=str(folder), name=files.name)
                first, *others = team.call("observe", seed=new_seed())
                # One body serves all ranks, so a rewrite may rely only on what holds on all of them.
                agreed = {key: each for key, each in first.items() if all(o.get(key) == each for o in others)}
                outcome: dict[str, str] = team.call("rewrite", name=name, layouts=agreed)[0]
        except TeamFailure as failure:  # a fault of the rewrite is no reason to end the run
            return {"skipped": f"it failed on this file. {failure}"}
        return outcome
