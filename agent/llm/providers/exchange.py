"""What a provider is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol
from urllib.parse import parse_qsl

from agent.choices.usage import Usage
from flatstep.files.rank_files import estimate_tokens

CUT_OFF = "The reply was cut off at the output limit, which reasoning counts towards. Give a shorter one."
MOST_CHARACTERS = 2_000_000
"""Of a reply with its reasoning. The largest output limits allow about a quarter of that."""
TOO_LONG = f"The reply has more than {MOST_CHARACTERS:,} characters, so it was not read."
AFTER_A_REFUSAL = "The run stops, since asking again would only pay for another refusal."


@dataclass(frozen=True)
class Request:
    """One question to a provider."""

    parts: tuple[str, ...]
    """The prompt. All but the last recur from one request to the next, and are worth caching."""
    max_output_tokens: int
    effort: str | None
    timeout_s: float

    @property
    def text(self) -> str:
        return "".join(self.parts)


@dataclass
class Reply:
    """Filled as the stream arrives, so that one that breaks is still accounted for."""

    pieces: list[str] = field(default_factory=list)
    problem: str | None = None
    """Why the text is not a whole answer: it was cut off, or refused."""
    usage: Usage = field(default_factory=Usage)
    has_begun: bool = False
    is_whole: bool = False
    """Whether its stop reason has come."""
    reasoning: list[str] = field(default_factory=list)
    last_words: str | None = None
    """Why the run must stop after this reply."""
    characters: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """For the user: the settings that the server did not take."""

    def add(self, text: str = "", reasoning: str = "") -> None:
        """Raises `TooLong`."""
        self.characters += len(text) + len(reasoning)
        if self.characters > MOST_CHARACTERS:
            raise TooLong
        self.pieces.append(text)
        self.reasoning.append(reasoning)

    def refuse(self, category: str | None, explanation: str | None = None) -> None:
        self.last_words = AFTER_A_REFUSAL
        self.problem = f"The model refused to answer ({category or 'no category given'}). {explanation or ''}".strip()

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def counted(self, request: Request) -> Usage:
        """The usage, with estimates for what the provider did not report."""
        usage = self.usage.model_copy()
        usage.input_tokens = usage.input_tokens or estimate_tokens(request.text)
        usage.output_tokens = usage.output_tokens or estimate_tokens("".join(self.reasoning) + self.text)
        usage.estimated = usage != self.usage
        return usage


class TooLong(Exception):
    """More has come than any model writes, so the rest is not read."""


class BrokenStream(Exception):
    """The stream ended, or reported a failure, before the reply had a stop reason."""

    def __init__(self, message: str, body: object = None) -> None:
        super().__init__(message)
        self.body = body


def without_query(url: str | None) -> tuple[str | None, dict[str, str]]:
    """A server's address and its query, after which an SDK would otherwise put its own path."""
    address, _, query = (url or "").partition("?")
    return address.rstrip("/") or None, dict(parse_qsl(query))


def words_of(error: BaseException) -> str:
    """All that a server has said. An SDK's message may lack the name of the field that was rejected."""
    return f"{error} {getattr(error, 'body', None) or ''}"


class Provider(Protocol):
    """Anything that can answer a prompt."""

    @property
    def failures(self) -> tuple[type[Exception], ...]:
        """What a request may raise besides `BrokenStream`."""

    async def ask(self, request: Request, reply: Reply) -> None:
        """One try."""
