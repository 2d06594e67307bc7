"""A backend whose timing and faults a test decides. Run as a module, it is the command line."""

import asyncio
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from backends import BackendError, BackendInfo, Chunk
from harness import cli
from harness.cli import commands

EOS = 2
FIRST_WORD = 10
"""The prompt of sample `i` is `<user>`, words from id `FIRST_WORD + i` on, and `<bot>`."""


def sample_of(request):
    return request.input_ids[1] - FIRST_WORD


def echo(request):
    return [*request.input_ids[1:-1], EOS][: request.max_new_tokens]


async def pause(seconds):
    """At least this long: uvloop's timers can fire a millisecond early."""
    end = time.monotonic() + seconds
    await asyncio.sleep(seconds)
    while time.monotonic() < end:
        await asyncio.sleep(0)


@dataclass
class ScriptedBackend:
    """Repeats the user's words. `script` may return another stream to serve a request with."""

    ttft_s: float = 0.0
    tpot_s: float = 0.0
    slots: int = 10**6
    start_s: float = 0.0
    context_length: int = 1000
    script: Callable = lambda request: None
    requests: list = field(default_factory=list)
    starts: int = 0
    closed: bool = False
    in_flight: int = 0
    most_in_flight: int = 0

    async def start(self):
        self.starts += 1
        self._slots = asyncio.Semaphore(self.slots)
        self.dead = asyncio.Event()
        await asyncio.sleep(self.start_s)
        return BackendInfo(name="scripted", model="echo", context_length=self.context_length)

    async def generate(self, request):
        self.requests.append(request)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            async for chunk in self.script(request) or self._echo(request):
                yield chunk
        finally:
            self.in_flight -= 1

    async def _echo(self, request):
        *tokens, last = echo(request)
        async with self._slots:
            await pause(self.ttft_s)
            for token in tokens:
                yield Chunk(token_ids=[token])
                await pause(self.tpot_s)
        yield Chunk(token_ids=[last], finish_reason="stop" if last == EOS else "length")

    async def watch(self):
        await self.dead.wait()
        raise BackendError("the engine was unplugged")

    async def close(self):
        self.closed = True


def ready_s(row):
    """When the load source had the request ready, which is before a closed loop's turnaround."""
    return round(row["scheduled_s"] - row.get("turnaround_s", 0), 6)


if __name__ == "__main__":
    commands.make_backend = lambda plan: ScriptedBackend(**json.loads(sys.argv[1]))
    sys.exit(cli.main(sys.argv[2:]))
