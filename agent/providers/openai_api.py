"""OpenAI's Responses API, and Chat Completions for other servers, which often have nothing else."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import openai

from agent.providers import Reply
from agent.providers.retrying import BrokenStream, with_retries

_CUT_OFF = "The reply was cut off at the output limit."
_REFUSED = "The model refused to answer."


@dataclass
class OpenAI:
    client: openai.OpenAI
    model: str
    say: Callable[[str], None]
    use_responses: bool

    def complete(self, prompt: str) -> Reply:
        request = self._respond if self.use_responses else self._chat
        return with_retries(lambda: request(prompt), f"openai:{self.model}", openai.APIError, self.say)

    def _respond(self, prompt: str) -> Reply:
        parts, problem = [], None
        with self.client.responses.create(model=self.model, input=prompt, store=False, stream=True) as stream:
            for event in stream:
                if event.type == "response.output_text.delta":
                    parts.append(event.delta)
                elif event.type == "response.refusal.done":
                    problem = _REFUSED
                elif event.type == "response.failed":
                    raise BrokenStream(f"the response failed: {event.response.error}")
                elif event.type == "response.completed" or event.type == "response.incomplete":
                    if details := event.response.incomplete_details:
                        problem = _REFUSED if details.reason == "content_filter" else _CUT_OFF
                    usage = event.response.usage
                    tokens = (usage.input_tokens, usage.output_tokens) if usage else (None, None)
                    return Reply("".join(parts), problem, *tokens)
        raise BrokenStream("the stream ended before the response did")

    def _chat(self, prompt: str) -> Reply:
        parts, finish_reason, refused = [], None, False
        tokens: tuple[int | None, int | None] = (None, None)
        with self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": prompt}],
            stream=True,
            stream_options={"include_usage": True},
        ) as stream:
            for chunk in stream:
                if chunk.usage:
                    tokens = (chunk.usage.prompt_tokens, chunk.usage.completion_tokens)
                for choice in chunk.choices or []:
                    parts.append(choice.delta.content or "")
                    refused |= bool(choice.delta.refusal)
                    finish_reason = choice.finish_reason or finish_reason
        if finish_reason is None:
            raise BrokenStream("the stream ended without a finish reason")
        problem = {"length": _CUT_OFF, "content_filter": _REFUSED}.get(finish_reason)
        return Reply("".join(parts), _REFUSED if refused else problem, *tokens)


def connect(model: str, base_url: str | None, say: Callable[[str], None]) -> OpenAI:
    client = openai.OpenAI(api_key=os.environ.get("OPENAI_API_KEY") or "no key", base_url=base_url, max_retries=0)
    return OpenAI(client, model, say, use_responses=client.base_url.host.endswith("api.openai.com"))
