"""Anthropic's Messages API, or another server that speaks it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from json import JSONDecodeError
from typing import Any

import anthropic
import httpx2

from agent.choices.usage import Usage
from agent.llm.providers import bounded
from agent.llm.providers.exchange import CUT_OFF, BrokenStream, Reply, Request, without_query
from agent.llm.providers.wishes import Way, Wish

_PROBLEMS = {
    "max_tokens": CUT_OFF,
    "model_context_window_exceeded": "The reply was cut off at the end of the model's context.",
    "pause_turn": "The model paused before the reply was whole.",
}
# The default of five minutes is often over before a reply has been written and judged.
_CACHING = (
    Way({"cache_control": {"type": "ephemeral", "ttl": "1h"}}),
    Way({"cache_control": {"type": "ephemeral"}}, "does not cache a prompt for an hour, so its default lifetime holds"),
    Way({}, "does not take marks for its prompt cache, so none is sent"),
)
# Recent models think unless they are told not to. They differ in how they are told, and some always think.
_NO_THINKING = (
    Way({"thinking": {"type": "disabled"}}),
    Way({"thinking": {"type": "between_tools"}}),
    Way({"output_config": {"effort": "low"}}, "cannot turn its thinking off, so it is asked for the lowest effort"),
    Way({}, "takes no effort either, so none is sent"),
)
# Older models take a budget of tokens for their thinking, and no effort.
_THINKING = (
    Way({"type": "adaptive"}),
    Way({"type": "enabled"}, "has no adaptive thinking, so it may think for up to half of --max-output-tokens"),
    Way({}, "cannot think, so it is not asked to"),
)
_LEAST_BUDGET = 1024


@dataclass
class Anthropic:
    """The provider behind `anthropic:MODEL`."""

    new_client: Callable[[], anthropic.AsyncAnthropic]
    model: str
    caching: Wish = field(default_factory=lambda: Wish(r"cache_control|\bttl\b", list(_CACHING)))
    no_thinking: Wish = field(default_factory=lambda: Wish("thinking|effort|output_config", list(_NO_THINKING)))
    thinking: Wish = field(default_factory=lambda: Wish("thinking|does not support the effort", list(_THINKING)))
    failures = (anthropic.APIError, httpx2.RequestError, JSONDecodeError)

    async def ask(self, request: Request, reply: Reply) -> None:
        wishes = [self.caching]
        if request.effort:
            wishes.append(self.no_thinking if request.effort == "none" else self.thinking)
        while True:
            sent = [(wish, wish.fields) for wish in wishes]
            try:
                async with self.new_client() as client:
                    return await self._stream(client, request, reply)
            except anthropic.APIStatusError as error:
                if not any(wish.gives_way(fields, error, reply) for wish, fields in sent):
                    raise

    async def _stream(self, client: anthropic.AsyncAnthropic, request: Request, reply: Reply) -> None:
        blocks: list[Any] = [{"type": "text", "text": part} for part in request.parts if part.strip()]
        for block in blocks[:-1]:
            block |= self.caching.fields
        options: dict[str, Any] = {"max_tokens": request.max_output_tokens}
        if request.effort == "none":
            options |= self.no_thinking.fields
        elif request.effort and self.thinking.fields.get("type") == "enabled":
            budget = max(request.max_output_tokens // 2, _LEAST_BUDGET)
            options["thinking"] = self.thinking.fields | {"budget_tokens": budget}
        elif request.effort and self.thinking.fields:
            effort = "low" if request.effort == "minimal" else request.effort
            options |= {"thinking": self.thinking.fields, "output_config": {"effort": effort}}
        counts: dict[str, Any] = {}
        stream = await client.messages.create(
            model=self.model,
            messages=[{"role": "user", "content": blocks}],
            stream=True,
            **options,
        )
        async with stream:
            reply.headers = stream.response.headers
            async for event in stream:
                reply.has_begun = True
                if event.type == "message_start" and event.message.usage:
                    counts = event.message.usage.model_dump(exclude={"output_tokens"}, warnings=False)
                elif event.type == "content_block_delta" and event.delta.type == "text_delta":
                    reply.add(event.delta.text)
                elif event.type == "content_block_delta" and event.delta.type == "thinking_delta":
                    reply.add(reasoning=event.delta.thinking)
                elif event.type == "message_delta":
                    reply.is_whole, reply.problem = (
                        bool(event.delta.stop_reason),
                        _PROBLEMS.get(str(event.delta.stop_reason)),
                    )
                    if event.delta.stop_reason == "refusal":
                        details = event.delta.stop_details
                        reply.refuse(details.category if details else None, details.explanation if details else None)
                    counts |= event.usage.model_dump(exclude_none=True, warnings=False) if event.usage else {}
                reply.usage = _usage(counts)
        if not reply.is_whole:
            raise BrokenStream("the stream ended without a stop reason")


def _usage(counts: dict[str, Any]) -> Usage:
    """This API leaves cached tokens out of its input count."""
    fresh, read, written, output = (
        counts.get(f"{kind}_tokens") or 0 for kind in ("input", "cache_read_input", "cache_creation_input", "output")
    )
    return Usage(
        input_tokens=fresh + read + written,
        output_tokens=output,
        cache_read_tokens=read,
        cache_write_tokens=written,
        long_cache_write_tokens=(counts.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0,
    )


def connect(model: str, base_url: str | None) -> Anthropic:
    has_key = os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN")
    address, query = without_query(base_url or os.environ.get("ANTHROPIC_BASE_URL"))

    def new_client() -> anthropic.AsyncAnthropic:
        return anthropic.AsyncAnthropic(
            api_key=None if has_key else "no key",
            base_url=address and address.removesuffix("/messages").removesuffix("/v1"),  # the SDK adds those itself
            default_query=query,
            max_retries=0,
            timeout=bounded.TIMEOUT,
            http_client=anthropic.DefaultAsyncHttpxClient(event_hooks=bounded.HOOKS),
        )

    return Anthropic(new_client, model)
