"""OpenAI's Responses API, and Chat Completions for other servers, which often have nothing else."""

import os
from dataclasses import dataclass
from json import JSONDecodeError
from typing import Any

import httpx2
import openai

from agent.llm.providers import deadline
from agent.llm.providers.exchange import CUT_OFF, REFUSED, BrokenStream, Reply, Request
from agent.usage import Usage

_PROBLEMS = {"length": CUT_OFF, "content_filter": REFUSED}


@dataclass
class OpenAI:
    """The provider behind `openai:MODEL`."""

    client: openai.OpenAI
    model: str
    use_responses: bool
    failures = (openai.APIError, httpx2.RequestError, JSONDecodeError)

    def ask(self, request: Request, reply: Reply) -> None:
        options = {"model": self.model, "timeout": deadline.timeout(request.timeout_s)}
        (self._respond if self.use_responses else self._chat)(request, reply, options)

    def _respond(self, request: Request, reply: Reply, options: dict[str, Any]) -> None:
        options |= {"reasoning": {"effort": request.effort}} if request.effort else {}
        with self.client.responses.create(
            input=request.text, max_output_tokens=request.max_output_tokens, store=False, stream=True, **options
        ) as stream:
            for event in stream:
                reply.has_begun = True
                if event.type == "response.output_text.delta":
                    reply.pieces.append(event.delta)
                elif event.type == "response.refusal.done":
                    reply.problem = REFUSED
                elif event.type == "error":
                    raise BrokenStream(event.message, {"code": event.code})
                elif event.type in ("response.completed", "response.incomplete", "response.failed"):
                    response = event.response
                    if usage := response.usage:
                        reply.usage = _usage(usage.input_tokens, usage.output_tokens, usage.input_tokens_details)
                    if event.type == "response.failed":
                        error = response.error
                        raise BrokenStream(f"the response failed: {error}", error and {"code": error.code})
                    if details := response.incomplete_details:
                        reply.problem = REFUSED if details.reason == "content_filter" else CUT_OFF
                    reply.is_whole = True
                    return
        raise BrokenStream("the stream ended before the response did")

    def _chat(self, request: Request, reply: Reply, options: dict[str, Any]) -> None:
        options |= {"reasoning_effort": request.effort} if request.effort else {}
        with self.client.chat.completions.create(
            messages=[{"role": "user", "content": request.text}],
            max_completion_tokens=request.max_output_tokens,
            stream=True,
            stream_options={"include_usage": True},
            **options,
        ) as stream:
            for chunk in stream:
                reply.has_begun = True
                if usage := chunk.usage:
                    reply.usage = _usage(usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details)
                for choice in chunk.choices or []:
                    reply.is_whole |= bool(choice.finish_reason)
                    reply.problem = reply.problem or _PROBLEMS.get(str(choice.finish_reason))
                    if delta := choice.delta:
                        reply.pieces.append(delta.content or "")
                        reply.reasoning.append(getattr(delta, "reasoning_content", None) or "")
                        reply.problem = REFUSED if delta.refusal else reply.problem
        if not reply.is_whole:
            raise BrokenStream("the stream ended without a finish reason")


def _usage(input_tokens: int | None, output_tokens: int | None, details: Any) -> Usage:
    read, written = (getattr(details, name, None) or 0 for name in ("cached_tokens", "cache_write_tokens"))
    return Usage(
        input_tokens=input_tokens or 0,
        output_tokens=output_tokens or 0,
        cache_read_tokens=read,
        cache_write_tokens=written,
    )


def connect(model: str, base_url: str | None) -> OpenAI:
    client = openai.OpenAI(
        api_key=os.environ.get("OPENAI_API_KEY") or "no key",
        base_url=base_url,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(event_hooks=deadline.HOOKS),
    )
    return OpenAI(client, model, use_responses=client.base_url.host.endswith("api.openai.com"))
