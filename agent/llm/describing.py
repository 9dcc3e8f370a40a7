"""What the log says of a reply."""

from typing import Any

from agent.llm.edits import heading_of
from agent.proposing.proposal import Proposal
from bench.promotion import one_line
from flatten.store.redaction import redact


def logged_fields(proposal: Proposal) -> dict[str, Any]:
    """Those that `Proposed` and `Received` share."""
    has_secret = redact(proposal.reply) != proposal.reply
    return {
        "source": proposal.source,
        "idea": one_line(proposal.idea or heading_of(proposal.reply)[1]),
        "problem": "The reply holds a secret, or a URL with a password." if has_secret else proposal.problem,
        "usage": proposal.usage,
    }
