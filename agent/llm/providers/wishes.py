"""Settings that only some models and servers take. A request that is rejected costs nothing, so each is tried."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from agent.llm.providers.exchange import Reply, words_of


class Way(NamedTuple):
    """One way to ask for something."""

    fields: dict[str, Any]
    note: str | None = None
    """What the user is told when it comes to this way."""


@dataclass
class Wish:
    """The ways to ask for one thing, the best first. One that the server has rejected is not tried again."""

    topic: str
    """A pattern that a rejection matches if it is about this."""
    ways: list[Way]

    @property
    def fields(self) -> dict[str, Any]:
        return self.ways[0].fields

    def gives_way(self, sent: dict[str, Any], error: Any, reply: Reply) -> bool:
        """Whether the server has rejected the fields that were `sent`, and others have taken their place."""
        if error.status_code not in (400, 422) or not re.search(self.topic, words_of(error), re.I):
            return False
        if sent is not self.fields:  # a request that ran beside this one has met the same rejection
            return True
        if len(self.ways) == 1:
            return False
        del self.ways[0]
        if note := self.ways[0].note:
            reply.notes.append(note)
        return True
