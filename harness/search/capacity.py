"""Estimate the peak before the first probe: time single requests, then raise the concurrency."""

import asyncio
import itertools
import math
from collections import deque
from contextlib import suppress
from dataclasses import replace
from statistics import median

from backends import BackendError
from harness.load.client import Client
from harness.load.loadgen_settings import LoadGenSettings, poisson_offsets_ns
from harness.load.warmup import run_unsaved, warm_up
from harness.load.workload import Workload
from harness.search.stop_condition import most_over_limit
from loadgen_harness.result import RequestRecord
from loadgen_harness.series import SingleRequest

_SINGLE_REQUESTS = 5
_GROWTH = 4
_WORTHWHILE_GAIN = 1.5
_MOST_CONCURRENCY = 4096
_MOST_SIMULATED = 20_000
_HALVINGS = 9
_SHARES = (0.1, 10.0)
"""The range of the estimate, as shares of the capacity. A run that is short beside the TTFT limit
can be valid above the capacity."""


class CapacityEstimator:
    def __init__(self, client: Client, workload: Workload, samples: int) -> None:
        self._client, self._workload = client, workload
        # Spread over the data, which may be sorted by length or by subject.
        stride = max(samples // _SINGLE_REQUESTS, 1)
        self._samples = itertools.cycle(sorted(range(samples), key=lambda index: index % stride))

    async def single_request(self) -> SingleRequest:
        """Return the median times of a few requests, sent one at a time."""
        await warm_up(self._client, self._workload.request(0))
        samples = itertools.islice(self._samples, _SINGLE_REQUESTS)
        records = await run_unsaved(self._client, self._workload, samples, 1)
        timed = [
            replace(r, scheduled_s=r.sent_s)
            for r in records
            if r.completed and r.tpot_ms is not None
        ]
        if not timed:
            cause = records[-1].error or "the reply has one token, so it has no TPOT"
            raise BackendError(f"every single request failed: {cause}")
        names = ("ttft_ms", "tpot_ms", "latency_ms")
        return SingleRequest(**{name: median(getattr(r, name) for r in timed) for name in names})

    async def refusal(self) -> str | None:
        """Return the error of a backend that answers nothing any more."""
        samples = itertools.islice(self._samples, _SINGLE_REQUESTS)
        records = await run_unsaved(
            self._client, self._workload, samples, 1, lambda record: not record.completed
        )
        return records[-1].error

    async def capacity(
        self, single: SingleRequest, tpot_limit_ms: float, most: int | None
    ) -> float:
        """Raise the concurrency until that gains little or TPOT is too long. Return requests/s."""
        qps, tpot_ms, concurrency = 1000 / single.latency_ms, single.tpot_ms, 1
        most = min(most or _MOST_CONCURRENCY, _MOST_CONCURRENCY)
        while concurrency < most:
            concurrency = min(concurrency * _GROWTH, most)
            if not (good := await self._one_round(concurrency, _WORTHWHILE_GAIN * qps)):
                break
            reached = len(good) / max(record.done_s for record in good)
            slowed = median(record.tpot_ms or 0 for record in good)
            if slowed > tpot_limit_ms:
                share = (tpot_limit_ms - tpot_ms) / (slowed - tpot_ms)
                return qps + share * max(reached - qps, 0)
            if len(good) < concurrency:
                return max(qps, reached)
            qps, tpot_ms = reached, slowed
        return qps

    async def _one_round(self, concurrency: int, enough_qps: float) -> list[RequestRecord]:
        """Run until `concurrency` requests have completed, or it is too late for `enough_qps`."""
        good: list[RequestRecord] = []

        def successors(record: RequestRecord) -> int:
            if record.completed:
                good.append(record)
            if len(good) == concurrency and not deadline.expired():
                deadline.reschedule(0)
            return record.completed

        with suppress(TimeoutError):
            async with asyncio.timeout(concurrency / enough_qps) as deadline:
                await run_unsaved(
                    self._client, self._workload, self._samples, concurrency, successors
                )
        # This reply queues behind the cancellations, so that what follows finds the backend idle.
        await warm_up(self._client, self._workload.request(0))
        return good


def estimate_peak(
    load: LoadGenSettings, samples: int, *, capacity_qps: float, ttft_s: float, latency_s: float
) -> float:
    """Find the highest valid rate of a simulated backend, under LoadGen's own arrivals.

    It serves a fixed number at once, each as fast as a single request; the rest queue.
    """
    assert load.ttft_limit_ms
    slots = max(round(capacity_qps * latency_s), 1)
    longest_wait_s = max(load.ttft_limit_ms / 1000 - ttft_s, 0)

    def passes(qps: float) -> bool:
        planned = replace(load, target_qps=qps).planned_queries("performance", samples)
        planned = min(planned, _MOST_SIMULATED)
        free_at, late = deque([0.0] * slots), 0
        for offset_ns in itertools.islice(poisson_offsets_ns(load.schedule_rng_seed, qps), planned):
            due = offset_ns / 1e9
            start = max(due, free_at.popleft())
            free_at.append(start + slots / capacity_qps)
            late += start - due > longest_wait_s
        return late <= most_over_limit(planned)

    low, high = (share * capacity_qps for share in _SHARES)
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if passes(middle) else (low, middle)
    return float(f"{low:.3g}")
