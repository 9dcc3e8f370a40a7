"""Limits on a whole response's time and size. The SDKs time each read, so keep-alives could hold one for ever."""

import time
from collections.abc import Iterator
from typing import Any

import httpx2

from agent.llm.providers.exchange import MOST_CHARACTERS, TooLong

_CONNECT_S = 20
_MOST_LINE_BYTES = 8 * MOST_CHARACTERS  # the last event may repeat the whole reply, with escapes
_MOST_BYTES = 256 << 20  # each token may come in an event of its own


class _Limited(httpx2.SyncByteStream):
    def __init__(self, stream: Any, seconds: float) -> None:
        self._stream, self._seconds = stream, seconds

    def __iter__(self) -> Iterator[bytes]:
        end, in_all, in_line = time.monotonic() + self._seconds, 0, 0
        for chunk in self._stream:
            in_all, in_line = in_all + len(chunk), len(chunk) + (0 if b"\n" in chunk else in_line)
            if in_all > _MOST_BYTES or in_line > _MOST_LINE_BYTES:
                raise TooLong
            yield chunk
            if time.monotonic() > end:
                raise httpx2.ReadTimeout("the reply took too long")

    def close(self) -> None:
        self._stream.close()


def _limit(response: httpx2.Response) -> None:
    response.stream = _Limited(response.stream, response.request.extensions["timeout"]["read"])


HOOKS: dict[str, list[Any]] = {"response": [_limit]}


def timeout(seconds: float) -> httpx2.Timeout:
    """For a request of a client that has `HOOKS`."""
    return httpx2.Timeout(seconds, connect=min(seconds, _CONNECT_S))
