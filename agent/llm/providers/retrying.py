"""Try a request again, but only after a failure that can pass."""

import email.utils
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anyio
import tenacity

from agent.choices.usage import Usage
from agent.llm.providers.exchange import (
    AFTER_A_REFUSAL,
    TOO_LONG,
    BrokenStream,
    Provider,
    Reply,
    Request,
    TooLong,
    words_of,
)
from flatstep.errors import FlatstepError
from flatten.store.redaction import redact

_LONGEST_WAIT_S = 120
_PASSING_STATUSES = (200, 408, 409, 429)  # 200: an error in the middle of a stream
# No credit is a 429 too. Only a type or a code tells: an ordinary limit's message may speak of billing as well.
_NO_CREDIT = re.compile(r"'\w*(type|code)': '\w*(insufficient_quota|billing|spend_limit)")
_OUR_FAULT = re.compile(r"'\w*(type|code)': '\w*(invalid_|authentication|permission|not_found|context_|data_residency)")
_STATUS_IN_STREAM = re.compile(r"'code': '?(4\d\d)\b")
_OVER_THE_RATE = re.compile("Request too large")  # one request is above the limit for a minute, so waiting is no use
# Such as cyber_policy and misalignment_policy_violation. Some servers put the code where the type belongs.
_POLICY = re.compile(r"'(?:type|code)': '(\w*_policy(?:_violation)?|invalid_prompt|content_filter)'")
_TOO_LONG = re.compile(r"context[ _](size|length|window)|prompt is too long|too large", re.I)
_BACKOFF = tenacity.wait_exponential_jitter(initial=1, max=_LONGEST_WAIT_S)


@dataclass
class Retrier:
    """Asks a provider, and asks again after a failure that can pass."""

    name: str
    provider: Provider
    retries: int
    say: Callable[[str], None]

    async def ask(self, request: Request, on_waste: Callable[[Usage], None], check_limits: Callable[[], None]) -> Reply:
        """`on_waste` gets what each broken stream has used, and `check_limits` may raise to end the tries."""
        failures: tuple[type[Exception], ...] = (*self.provider.failures, BrokenStream)
        reply = Reply()

        async def once() -> Reply:
            nonlocal reply
            check_limits()
            reply, limit = Reply(), f"--llm-timeout, {request.timeout_s:g} s"
            try:
                with anyio.fail_after(request.timeout_s):
                    await self.provider.ask(request, reply)
            except TimeoutError:  # another try would take as long, and be paid for again
                if not reply.has_begun:
                    raise FlatstepError(f"{self.name} gave no reply: it took more than {limit}.") from None
                if not reply.is_whole:
                    reply.problem = f"The reply was cut off after {limit}."
            except TooLong:
                reply.usage, reply.pieces, reply.problem = reply.counted(request), [], TOO_LONG
            except BaseException as error:
                if isinstance(error, failures) and reply.is_whole:  # only the end of the connection went wrong
                    return reply
                if reply.has_begun:
                    on_waste(reply.counted(request))
                raise
            finally:
                for note in reply.notes:
                    self.say(f"{self.name} {note}")
            return reply

        def is_worth_another_try(error: BaseException) -> bool:
            return isinstance(error, failures) and _can_pass(error, reply)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(is_worth_another_try),
            stop=tenacity.stop_after_attempt(1 + self.retries),
            wait=_wait,
            before_sleep=self._announce,
            reraise=True,
        )
        try:
            return await retrying(once)
        except failures as error:
            raise FlatstepError(redact(f"{self.name} gave no reply: {str(error)[:500]}{_advice(error)}")) from None

    def _announce(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        self.say(redact(f"{self.name} failed ({str(error)[:200]}); trying again in {state.upcoming_sleep:.0f} s"))


def _can_pass(error: BaseException, reply: Reply) -> bool:
    status, body = getattr(error, "status_code", 200), repr(getattr(error, "body", None))
    if _NO_CREDIT.search(body) or _POLICY.search(body) or (status == 200 and _OUR_FAULT.search(body)):
        return False
    if _OVER_THE_RATE.search(words_of(error)):
        return False
    if status == 200 and (inner := _STATUS_IN_STREAM.search(body)):
        status = int(inner[1])
    headers = getattr(getattr(error, "response", None), "headers", reply.headers)
    if (advice := headers.get("x-should-retry")) in ("true", "false"):
        return bool(advice == "true")
    return status >= 500 or status in _PASSING_STATUSES


def _advice(error: Exception) -> str:
    status, text = getattr(error, "status_code", None), words_of(error)
    if policy := _POLICY.search(repr(getattr(error, "body", None))):
        return f"\nThe provider refused the request ({policy[1]}). {AFTER_A_REFUSAL}"
    if status in (401, 403):
        return "\nCheck the key."
    if _NO_CREDIT.search(repr(getattr(error, "body", None))) or "credit balance" in text:
        return "\nThe account has no credit left."
    if _OVER_THE_RATE.search(text):
        return "\nOne request is above your account's rate limit. Lower --max-output-tokens or --context-tokens."
    if status != 429 and _TOO_LONG.search(text):
        return "\nThe prompt does not fit the model's context. With --context-tokens it is cut to fit, if it can be."
    if status == 400 and re.search(r"max_\w*tokens", text):
        return "\n--max-output-tokens sets that limit."
    return "\n--effort default sends no such setting." if status == 400 and re.search("effort|thinking", text) else ""


def _wait(state: tenacity.RetryCallState) -> float:
    response: Any = getattr(state.outcome and state.outcome.exception(), "response", None)
    try:
        text = response.headers["retry-after"]
        seconds = (
            float(text) if text[:1].isdigit() else email.utils.parsedate_to_datetime(text).timestamp() - time.time()
        )
    except (AttributeError, KeyError, ValueError):
        return _BACKOFF(state)
    return max(0, min(seconds, _LONGEST_WAIT_S))
