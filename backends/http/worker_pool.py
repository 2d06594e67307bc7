"""Read streams in this process, and add worker processes once one core cannot keep up."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import psutil

from backends.child import Child
from backends.http.address import Address
from backends.http.streamer import Streamer
from backends.metering import BackendStats
from loadgen_harness.processes import usable_cpus

_PERIOD_S = 0.25
_BUSY = 0.6
"""Beyond this share of a core, tokens begin to wait for their timestamps."""
_SATURATED = 0.9
_MOST_WORKERS = 32


@dataclass(slots=True)
class PoolMember:
    reader: Streamer | Child
    cpu_clock: Callable[[], float]
    in_flight: int = 0
    cpu_s: float = 0.0
    load: float = 0.0
    """Its share of a core in the last period."""


class WorkerPool:
    def __init__(
        self, addresses: Sequence[Address], most_connections: int, workers: int | None
    ) -> None:
        """Use a fixed number of `workers` for every stream or, with None, add them as needed."""
        self._setup, self._fixed = (addresses, most_connections), workers
        self._own = PoolMember(Streamer(*self._setup), time.thread_time)
        self._workers: list[PoolMember] = []
        self._children: list[Child] = []
        self._saturated_s = self._cpu_at_start = 0.0

    async def start(self) -> None:
        await asyncio.gather(*(self._add_worker() for _ in range(self._fixed or 0)))

    def choose(self, *, is_upload: bool = False) -> PoolMember:
        # A worker would need a copy of each image, which takes longer than sending it.
        if not self._workers or (is_upload and not self._fixed):
            return self._own
        # This process also answers LoadGen, so it reads streams only while it has time to spare.
        spare = [] if self._fixed or self._own.load > _BUSY else [self._own]
        return min(spare + self._workers, key=lambda member: member.in_flight)

    async def balance(self) -> NoReturn:
        """Measure each member's CPU load forever, and add a worker whenever all are busy."""
        most = min(usable_cpus() - 1, _MOST_WORKERS) if self._fixed is None else 0
        then, self._own.cpu_s = time.monotonic(), self._own.cpu_clock()
        while True:
            await asyncio.sleep(_PERIOD_S)
            now, members = time.monotonic(), [self._own, *self._workers]
            for member in members:
                before, member.cpu_s = member.cpu_s, member.cpu_clock()
                member.load = (member.cpu_s - before) / (now - then)
            if max(member.load for member in members) > _SATURATED:
                self._saturated_s += now - then
            then = now
            loads = [member.load for member in self._workers] or [self._own.load]
            streaming = sum(member.in_flight for member in members) > 1
            if streaming and min(loads) > _BUSY and len(self._workers) < most:
                await self._add_worker()

    def begin_run(self) -> None:
        self._saturated_s, self._cpu_at_start = 0.0, self._workers_cpu_s()
        for child in self._children:
            child.longest_stall_s = 0.0

    def stats(self) -> BackendStats:
        rss = 0
        for child in self._children:
            with suppress(psutil.Error):
                rss += psutil.Process(child.pid).memory_info().rss
        return BackendStats(
            workers=len(self._workers),
            workers_cpu_s=max(self._workers_cpu_s() - self._cpu_at_start, 0.0),
            workers_rss_mib=rss / 2**20,
            saturated_s=self._saturated_s,
            longest_stall_s=max((child.longest_stall_s for child in self._children), default=0.0),
        )

    async def close(self) -> None:
        await asyncio.gather(self._own.reader.close(), *(child.close() for child in self._children))

    def _workers_cpu_s(self) -> float:
        return sum(member.cpu_clock() for member in self._workers)

    async def _add_worker(self) -> None:
        child = Child("backends.http.worker_process", "a worker", "lower --max-concurrency")
        self._children.append(child)
        await child.spawn(self._setup)
        process = psutil.Process(child.pid)

        def cpu_s() -> float:
            with suppress(psutil.Error):  # If it has died, its streams report that.
                return float(sum(process.cpu_times()[:2]))
            return 0.0

        self._workers.append(PoolMember(child, cpu_s, cpu_s=cpu_s()))
