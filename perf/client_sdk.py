"""The openai SDK's typed stream as a client: URL MODEL STREAMS REQUESTS TOKENS.

It runs in any environment that has `openai`, and writes ttft.json as client_bare.py does.
"""

import asyncio
import importlib
import json
import sys
import time
from pathlib import Path


async def main(url: str, model: str, streams: int, requests: int, tokens: int) -> None:
    client = importlib.import_module("openai").AsyncOpenAI(base_url=f"{url}/v1", max_retries=0)
    waiting, ttfts = iter(range(requests)), []

    async def ask() -> None:
        for _ in waiting:
            sent, parts = time.monotonic(), []
            messages = [{"role": "user", "content": "word " * 32}]
            async for chunk in await client.chat.completions.create(
                model=model, messages=messages, max_tokens=tokens, stream=True
            ):
                parts.append(chunk.choices[0].delta.content)
                if len(parts) == 1:
                    ttfts.append((sent, time.monotonic() - sent))

    await asyncio.gather(*(ask() for _ in range(streams)))
    Path("ttft.json").write_text(json.dumps(ttfts))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])))
