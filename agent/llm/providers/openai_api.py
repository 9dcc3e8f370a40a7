"""OpenAI's Responses API, and Chat Completions for other servers, which often have nothing else."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from json import JSONDecodeError
from typing import Any

import httpx2
import openai

from agent.choices.usage import Usage
from agent.llm.providers import bounded
from agent.llm.providers.exchange import CUT_OFF, BrokenStream, Reply, Request, without_query
from agent.llm.providers.wishes import Way, Wish
from flatstep.files.rank_files import estimate_tokens

# Left to itself, the API marks only the prompt's end for its cache, and that end is new in every request.
# Its default lifetime of 30 minutes can be over before a reply has been written and judged.
_CACHING = (
    Way({"prompt_cache_options": {"mode": "explicit", "ttl": "12h"}}),
    Way({"prompt_cache_options": {"mode": "explicit"}}, "does not cache a prompt for 12 hours"),
    Way({}, "does not take marks for its prompt cache, so none is sent"),
)
# Ollama reads only the older name, and OpenAI's own models refuse it. vLLM refuses a limit beyond its context.
_LIMIT_NAMES = ("max_completion_tokens", "max_tokens")
_LIMITS = (
    Way(dict.fromkeys(_LIMIT_NAMES)),
    *(Way({name: None}) for name in _LIMIT_NAMES),
    Way({}, "does not take --max-output-tokens with this prompt, so its own limit holds"),
)
_WHOLE = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")
_MOST_CHARACTERS_A_TOKEN = 6  # a rank file has about three
_SMALLEST_CONTEXT = 512


@dataclass
class OpenAI:
    """The provider behind `openai:MODEL`."""

    new_client: Callable[[], openai.AsyncOpenAI]
    model: str
    use_responses: bool
    caching: Wish = field(default_factory=lambda: Wish(r"prompt.cach|\bttl\b", list(_CACHING)))
    limit: Wish = field(default_factory=lambda: Wish(r"max_\w*tokens|in the completion|output tokens", list(_LIMITS)))
    failures = (openai.APIError, httpx2.RequestError, JSONDecodeError)

    async def ask(self, request: Request, reply: Reply) -> None:
        wish, stream = (self.caching, self._respond) if self.use_responses else (self.limit, self._chat)
        while True:
            sent = wish.fields
            try:
                async with self.new_client() as client:
                    return await stream(client, request, reply, {"model": self.model} | sent)
            except openai.APIStatusError as error:
                if not wish.gives_way(sent, error, reply):
                    raise

    async def _respond(
        self, client: openai.AsyncOpenAI, request: Request, reply: Reply, options: dict[str, Any]
    ) -> None:
        options |= {"reasoning": {"effort": request.effort}} if request.effort else {}
        blocks: list[Any] = [{"type": "input_text", "text": part} for part in request.parts if part.strip()]
        if "prompt_cache_options" in options:
            for block in blocks[:-1]:
                block["prompt_cache_breakpoint"] = {"mode": "explicit"}
        stream = await client.responses.create(
            input=[{"role": "user", "content": blocks}],
            prompt_cache_key=sha256(request.parts[0].encode()).hexdigest()[:32],  # leads to the server that has it
            max_output_tokens=request.max_output_tokens,
            store=False,
            stream=True,
            **options,
        )
        async with stream:
            reply.headers = stream.response.headers
            async for event in stream:
                reply.has_begun = True
                if event.type == "response.output_text.delta":
                    reply.add(event.delta)
                elif event.type == "response.refusal.done":
                    reply.refuse(None, event.refusal)
                elif event.type == "error":
                    raise BrokenStream(event.message, {"code": event.code})
                elif event.type in ("response.completed", "response.incomplete", "response.failed"):
                    response = event.response
                    if usage := response.usage:
                        reply.usage = _usage(usage.input_tokens, usage.output_tokens, usage.input_tokens_details)
                    if event.type == "response.failed":
                        error = response.error
                        body = error and error.model_dump(exclude_none=True, warnings=False)
                        raise BrokenStream(f"the response failed: {body}", body)
                    if (details := response.incomplete_details) and details.reason == "content_filter":
                        reply.refuse(details.reason)
                    elif details or event.type == "response.incomplete":
                        reply.problem = reply.problem or CUT_OFF
                    reply.is_whole = True
                    return
        raise BrokenStream("the stream ended before the response did")

    async def _chat(self, client: openai.AsyncOpenAI, request: Request, reply: Reply, options: dict[str, Any]) -> None:
        options |= {"reasoning_effort": request.effort} if request.effort else {}
        options |= {name: request.max_output_tokens for name in _LIMIT_NAMES if name in options}
        stream = await client.chat.completions.create(
            messages=[{"role": "user", "content": request.text}],
            stream=True,
            stream_options={"include_usage": True},
            **options,
        )
        async with stream:
            reply.headers, refusal = stream.response.headers, ""
            async for chunk in stream:
                reply.has_begun = True
                if usage := chunk.usage:
                    reply.usage = _usage(usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details)
                for choice in chunk.choices or []:
                    if choice.finish_reason not in (None, "", "length", "content_filter", *_WHOLE):
                        raise BrokenStream(f"the server ended the reply with {choice.finish_reason}")
                    reply.is_whole |= bool(choice.finish_reason)
                    if delta := choice.delta:
                        reasoning = getattr(delta, "reasoning", None) or getattr(delta, "reasoning_content", None)
                        reply.add(_text_of(delta.content), _text_of(reasoning))
                        refusal += delta.refusal or ""
                    if choice.finish_reason == "content_filter":
                        reply.refuse(choice.finish_reason, refusal)
                    elif choice.finish_reason and refusal:
                        reply.refuse(None, refusal)
                    elif choice.finish_reason == "length":
                        reply.problem = CUT_OFF
        if not reply.is_whole:
            raise BrokenStream("the stream ended without a finish reason")
        _notice_a_cut_prompt(request, reply)


def _text_of(content: Any) -> str:
    """Some servers send a list of parts, of which their reasoning is one kind."""
    if isinstance(content, list):
        return "".join(
            part.get("text", "") for part in content if isinstance(part, dict) and part.get("type") == "text"
        )
    return content if isinstance(content, str) else ""


def _notice_a_cut_prompt(request: Request, reply: Reply) -> None:
    """Ollama drops the start of a prompt that its context cannot hold, and says so only in its own log."""
    read = reply.usage.input_tokens
    fills_a_context = read.bit_count() == 1 or (read + 1).bit_count() == 1
    is_too_few = read * _MOST_CHARACTERS_A_TOKEN < len(request.text)
    if read >= _SMALLEST_CONTEXT - 1 and (is_too_few or (fills_a_context and read < estimate_tokens(request.text))):
        reply.problem = f"The server read only {read:,} tokens of a prompt of about {estimate_tokens(request.text):,}."
        reply.last_words = (
            "It has dropped the rest, so the run stops. Give the server a larger context, as with Ollama's "
            "OLLAMA_CONTEXT_LENGTH, and pass its size as --context-tokens."
        )


def _usage(input_tokens: int | None, output_tokens: int | None, details: Any) -> Usage:
    read, written = (getattr(details, name, None) or 0 for name in ("cached_tokens", "cache_write_tokens"))
    by_lifetime = getattr(details, "cache_write_tokens_details", None)
    return Usage(
        input_tokens=input_tokens or 0,
        output_tokens=output_tokens or 0,
        cache_read_tokens=read,
        cache_write_tokens=written,
        long_cache_write_tokens=getattr(by_lifetime, "ttl_12h_tokens", None) or 0,
    )


def connect(model: str, base_url: str | None) -> OpenAI:
    key = os.environ.get("OPENAI_API_KEY") or "no key"
    address, query = without_query(base_url or os.environ.get("OPENAI_BASE_URL"))

    def new_client() -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(
            api_key=key,
            base_url=address and address.removesuffix("/chat/completions"),  # Azure shows its addresses with that
            default_query=query,
            default_headers={"api-key": key} if "api-version" in query else None,
            max_retries=0,
            timeout=bounded.TIMEOUT,
            http_client=openai.DefaultAsyncHttpxClient(event_hooks=bounded.HOOKS),
        )

    return OpenAI(new_client, model, use_responses=new_client().base_url.host.endswith("api.openai.com"))
