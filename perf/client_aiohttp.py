"""aiohttp and `json` as a client, keeping each chunk's time: URL MODEL STREAMS REQUESTS TOKENS.

It runs in any environment that has `aiohttp`, and writes ttft.json as client_bare.py does.
"""

import asyncio
import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any


async def main(url: str, model: str, streams: int, requests: int, tokens: int) -> None:
    aiohttp, waiting, ttfts = importlib.import_module("aiohttp"), iter(range(requests)), []
    messages = [{"role": "user", "content": "word " * 32}]
    body = {"model": model, "messages": messages, "max_tokens": tokens, "stream": True}

    async def ask(session: Any) -> None:
        for _ in waiting:
            sent, chunks = time.monotonic(), []
            async with session.post("/v1/chat/completions", json=body) as response:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        delta = json.loads(line[6:])["choices"][0]["delta"]
                        chunks.append((time.monotonic(), delta["content"]))
            ttfts.append((sent, chunks[0][0] - sent))

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(ask(session) for _ in range(streams)))
    Path("ttft.json").write_text(json.dumps(ttfts))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])))
