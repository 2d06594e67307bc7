"""The least that a client can do, which is to read each event: URL MODEL STREAMS REQUESTS TOKENS.

It parses nothing, so its cost is the host's. ttft.json gets each request's start and TTFT, in s.
"""

import asyncio
import json
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import cast
from urllib.parse import urlsplit

import uvloop


class Reader(asyncio.Protocol):
    def __init__(self, requests: Iterator[bytes], ttfts: list[tuple[float, float]]) -> None:
        self._requests, self._ttfts = requests, ttfts
        self._sent = 0.0
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._ask()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        if self._sent and b"data: " in data:
            self._ttfts.append((self._sent, time.monotonic() - self._sent))
            self._sent = 0.0
        if data.endswith(b"0\r\n\r\n"):
            self._ask()

    def _ask(self) -> None:
        if request := next(self._requests, None):
            self._sent = time.monotonic()
            self._transport.write(request)
        else:
            self._transport.close()


async def main(url: str, model: str, streams: int, requests: int, tokens: int) -> None:
    server, messages = urlsplit(url), [{"role": "user", "content": "word " * 32}]
    body = json.dumps({"model": model, "messages": messages, "max_tokens": tokens, "stream": True})
    request = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: {server.netloc}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    ttfts: list[tuple[float, float]] = []
    new = partial(Reader, iter([request.encode()] * requests), ttfts)

    async def read() -> None:
        loop = asyncio.get_running_loop()
        _, reader = await loop.create_connection(new, server.hostname or "", server.port or 80)
        await reader.closed.wait()

    await asyncio.gather(*(read() for _ in range(streams)))
    Path("ttft.json").write_text(json.dumps(ttfts))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])))
