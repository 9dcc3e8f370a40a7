"""A limit on a whole response. The SDKs' own is on each read, so keep-alives alone can hold a request for ever."""

import time
from collections.abc import Iterator
from typing import Any

import httpx2

_CONNECT_S = 20


class _Limited(httpx2.SyncByteStream):
    def __init__(self, stream: Any, seconds: float) -> None:
        self._stream, self._seconds = stream, seconds

    def __iter__(self) -> Iterator[bytes]:
        end = time.monotonic() + self._seconds
        for chunk in self._stream:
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
