"""Try a request again, but only after a failure that can pass."""

import re
from collections.abc import Callable
from typing import Any

import httpx2
import tenacity

from agent.providers import Reply
from flatten.errors import FlatstepError
from flatten.redaction import redact

_TRIES = 8
_LONGEST_WAIT_S = 120
_PASSING_STATUSES = (200, 408, 409, 429)  # 200: an error in the middle of a stream
# No credit is a 429 too. Only a type or a code tells: an ordinary limit's message may speak of billing as well.
_NO_CREDIT = re.compile(r"'(\w*type|\w*code)': '\w*(insufficient_quota|billing|spend_limit)")
_BACKOFF = tenacity.wait_random_exponential(multiplier=1, max=60)


class BrokenStream(Exception):
    """The stream ended, or reported a failure, before the reply had a stop reason."""


def with_retries(
    request: Callable[[], Reply], name: str, sdk_error: type[Exception], say: Callable[[str], None]
) -> Reply:
    """`request` covers the whole stream, and its client must not retry by itself."""
    failures = (sdk_error, BrokenStream, httpx2.TransportError)

    def can_pass(error: BaseException) -> bool:
        status = getattr(error, "status_code", 500)
        is_final = _NO_CREDIT.search(repr(getattr(error, "body", None)))
        return isinstance(error, failures) and not is_final and (status >= 500 or status in _PASSING_STATUSES)

    def announce(state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        say(redact(f"{name} failed ({str(error)[:200]}); trying again in {state.upcoming_sleep:.0f} s"))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(can_pass),
        stop=tenacity.stop_after_attempt(_TRIES),
        wait=_wait,
        before_sleep=announce,
        reraise=True,
    )
    try:
        return retrying(request)
    except failures as error:
        raise FlatstepError(redact(f"{name} gave no reply: {str(error)[:500]}")) from None


def _wait(state: tenacity.RetryCallState) -> float:
    response: Any = getattr(state.outcome and state.outcome.exception(), "response", None)
    try:
        return max(0, min(float(response.headers["retry-after"]), _LONGEST_WAIT_S))
    except (AttributeError, KeyError, ValueError):
        return _BACKOFF(state)
