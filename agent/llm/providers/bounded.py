"""Limits on a response's size, which the SDKs lack: they would hold a line of any length in memory."""

from collections.abc import AsyncIterator
from typing import Any

import httpx2

from agent.llm.providers.exchange import MOST_CHARACTERS, TooLong

_MOST_LINE_BYTES = 8 * MOST_CHARACTERS  # the last event may repeat the whole reply, with escapes
_MOST_BYTES = 256 << 20  # each token may come in an event of its own


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        in_all, in_line = 0, 0
        async for chunk in self._stream:
            in_all, in_line = in_all + len(chunk), len(chunk) + (0 if b"\n" in chunk else in_line)
            if in_all > _MOST_BYTES or in_line > _MOST_LINE_BYTES:
                raise TooLong
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _bound(response: httpx2.Response) -> None:
    response.stream = _Bounded(response.stream)


HOOKS: dict[str, list[Any]] = {"response": [_bound]}
TIMEOUT = httpx2.Timeout(None, connect=20)
"""The time of a whole reply is limited by whoever awaits it."""
