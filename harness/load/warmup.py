"""The requests before a timed run: a warm-up, and a probe that sizes the run."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from backends import BackendInfo, Request
from harness.load.client import Client
from harness.load.closed_loop import ClosedLoop
from harness.load.loadgen_settings import LoadGenSettings
from harness.load.reply import StreamState
from harness.load.source import SampleList
from harness.load.sut import Sut
from harness.load.workload import Workload
from harness.results.request_log import RequestLog
from harness.tasks import guarded
from loadgen_harness.console import warn
from loadgen_harness.media import transcription_of
from loadgen_harness.result import RequestRecord

_WARM_UP_TOKENS = 8
_FIRST_CONCURRENCY = 16
_MOST_CONCURRENCY = 2048
_SLOWEST_QPS = 0.001
_SHORT_RUN_S = 10

# A short probe never sees a batching backend at full speed, so Offline plans for more than it
# measured. LoadGen doubles a SingleStream estimate itself, which is more room than it needs.
_MARGIN = {"Offline": 1.5, "SingleStream": 0.75}


async def warm_up(client: Client, request: Request) -> None:
    """Ask for one short reply, and again without each field that the server refuses.

    If it still fails, so will the requests of the run, which reports them.
    """
    request = replace(request, max_new_tokens=min(request.max_new_tokens, _WARM_UP_TOKENS))
    while True:
        await guarded(client.collect(request, reply := StreamState()), client.watch())
        if not (field := await client.adapt(request, reply)):
            break
        warn(str(field))
    if reply.error:
        warn(f"the warm-up request failed: {reply.error}")


def with_other_prompt(request: Request) -> Request:
    """Return a request that leaves nothing for a run to hit, even in a cache without salts."""
    if transcription_of(request.messages):  # A speech server takes no text.
        return request
    return replace(
        request,
        input_ids=request.input_ids[::-1],
        text=request.text and request.text[::-1],
        messages=request.messages and [{"role": "user", "content": "Count to twenty."}],
        tools=None,
    )


async def run_unsaved(
    client: Client,
    workload: Workload,
    samples: Iterable[int],
    concurrency: int,
    successors: Callable[[RequestRecord], int] = lambda record: 1,
) -> list[RequestRecord]:
    """Run a closed loop outside any run, and return its records."""
    log = RequestLog()
    await Sut(
        ClosedLoop(SampleList(samples), concurrency, successors), client, workload, log
    ).serve()
    return log.records


def sized(load: LoadGenSettings, measured_qps: float) -> LoadGenSettings:
    """Return the load that outlasts the minimum duration on a backend of this speed."""
    qps = max(measured_qps * _MARGIN[load.scenario], _SLOWEST_QPS)
    return replace(load, target_qps=float(f"{qps:.4g}"))


def needs_probe(load: LoadGenSettings, info: BackendInfo) -> bool:
    """One pass on the local engine mostly outlasts a short minimum, and is cheap to lose if not."""
    return load.min_duration_s > (_SHORT_RUN_S if info.name == "local" else 0)


async def probe(
    client: Client, workload: Workload, load: LoadGenSettings, max_concurrency: int | None
) -> float:
    """Estimate requests a second, on the low side, in about 3 s for a 10 s run and 25 s for 600."""
    most = 1 if load.scenario == "SingleStream" else max_concurrency or _MOST_CONCURRENCY
    first, completed = min(_FIRST_CONCURRENCY, most), 0
    samples = itertools.cycle(range(load.samples_in_use("performance", len(workload.samples))))

    def successors(record: RequestRecord) -> int:
        """Offer a backend that keeps up twice as much in each round."""
        nonlocal completed
        completed += record.completed
        return 0 if record.error else 1 + (first + completed <= most)

    started, tokens_before = time.monotonic(), client.tokens_received
    with suppress(TimeoutError):
        async with asyncio.timeout(math.sqrt(load.min_duration_s)):
            await run_unsaved(client, workload, samples, first, successors)
    elapsed = time.monotonic() - started
    longest_replies = (client.tokens_received - tokens_before) / workload.longest_reply

    # This reply queues behind the cancellations, so the run starts on an idle backend.
    await warm_up(client, workload.request(0))
    return max(completed, longest_replies) / elapsed
