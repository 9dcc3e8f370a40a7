"""Anthropic's Messages API, or another server that speaks it."""

import os
from dataclasses import dataclass
from json import JSONDecodeError
from typing import Any

import anthropic
import httpx2

from agent.llm.providers import deadline
from agent.llm.providers.exchange import CUT_OFF, REFUSED, BrokenStream, Reply, Request
from agent.usage import Usage

_PROBLEMS = {
    "max_tokens": CUT_OFF,
    "model_context_window_exceeded": "The reply was cut off at the end of the model's context.",
    "refusal": REFUSED,
}


@dataclass
class Anthropic:
    """The provider behind `anthropic:MODEL`."""

    client: anthropic.Anthropic
    model: str
    failures = (anthropic.APIError, httpx2.RequestError, JSONDecodeError)

    def ask(self, request: Request, reply: Reply) -> None:
        blocks: list[Any] = [{"type": "text", "text": part} for part in request.parts if part.strip()]
        for block in blocks[:-1]:
            block["cache_control"] = {"type": "ephemeral"}
        options: dict[str, Any] = {"max_tokens": request.max_output_tokens}
        if request.effort and request.effort != "none":
            effort = "low" if request.effort == "minimal" else request.effort
            options |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
        counts: dict[str, Any] = {}
        with self.client.messages.create(
            model=self.model,
            messages=[{"role": "user", "content": blocks}],
            stream=True,
            timeout=deadline.timeout(request.timeout_s),
            **options,
        ) as stream:
            for event in stream:
                reply.has_begun = True
                if event.type == "message_start" and event.message.usage:
                    counts = event.message.usage.model_dump(exclude={"output_tokens"}, warnings=False)
                elif event.type == "content_block_delta" and event.delta.type == "text_delta":
                    reply.pieces.append(event.delta.text)
                elif event.type == "content_block_delta" and event.delta.type == "thinking_delta":
                    reply.reasoning.append(event.delta.thinking)
                elif event.type == "message_delta":
                    reply.is_whole, reply.problem = (
                        bool(event.delta.stop_reason),
                        _PROBLEMS.get(str(event.delta.stop_reason)),
                    )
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
        input_tokens=fresh + read + written, output_tokens=output, cache_read_tokens=read, cache_write_tokens=written
    )


def connect(model: str, base_url: str | None) -> Anthropic:
    has_key = os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN")
    client = anthropic.Anthropic(
        api_key=None if has_key else "no key",
        base_url=base_url and base_url.rstrip("/").removesuffix("/v1"),  # the SDK adds that itself
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(event_hooks=deadline.HOOKS),
    )
    return Anthropic(client, model)
