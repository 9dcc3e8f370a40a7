"""Anthropic's Messages API, or another server that speaks it."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import anthropic

from agent.providers import Reply
from agent.providers.retrying import BrokenStream, with_retries

_MAX_TOKENS = 64_000  # a strong first reply has been 29 kB of kernels, and thinking counts too
_PROBLEMS = {
    "max_tokens": "The reply was cut off at the output limit.",
    "model_context_window_exceeded": "The reply was cut off at the end of the model's context.",
    "refusal": "The model refused to answer.",
}


@dataclass
class Anthropic:
    client: anthropic.Anthropic
    model: str
    say: Callable[[str], None]

    def complete(self, prompt: str) -> Reply:
        return with_retries(lambda: self._request(prompt), f"anthropic:{self.model}", anthropic.APIError, self.say)

    def _request(self, prompt: str) -> Reply:
        parts, stop_reason, input_tokens, output_tokens = [], None, None, None
        with self.client.messages.create(
            model=self.model, max_tokens=_MAX_TOKENS, messages=[{"role": "user", "content": prompt}], stream=True
        ) as stream:
            for event in stream:
                if event.type == "message_start":
                    input_tokens = event.message.usage.input_tokens
                elif event.type == "content_block_delta" and event.delta.type == "text_delta":
                    parts.append(event.delta.text)
                elif event.type == "message_delta":
                    stop_reason, output_tokens = event.delta.stop_reason, event.usage.output_tokens
        if stop_reason is None:
            raise BrokenStream("the stream ended without a stop reason")
        return Reply("".join(parts), _PROBLEMS.get(stop_reason), input_tokens, output_tokens)


def connect(model: str, base_url: str | None, say: Callable[[str], None]) -> Anthropic:
    has_key = os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN")
    client = anthropic.Anthropic(api_key=None if has_key else "no key", base_url=base_url, max_retries=0)
    return Anthropic(client, model, say)
