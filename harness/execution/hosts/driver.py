"""Deal one run's load to the hosts, start them together, and merge what they send back."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Self

import msgspec

from backends import Backend, BackendError
from backends.metering import BackendStats, Metered
from harness.execution.hosts.cluster import Cluster, all_or_none
from harness.execution.hosts.messages import Assignment, HostReport, HostUpdate
from harness.load.conversations import ConversationSource, IdealCache, Shard, SourceState
from harness.load.reply_checks import ReplyChecks
from harness.results.metrics import latency_stats, measure
from harness.results.request_log import RequestLog
from harness.tasks import cancel_all, guarded
from loadgen_harness.console import counted
from loadgen_harness.findings import Finding
from loadgen_harness.result import ClientCost, HostMetrics, RequestRecord, Window
from loadgen_harness.spec import BenchSpec

_POLL_S = 0.05
"""Between two updates from a host. One that dies takes the rows of this last period with it."""
_LEAD_S = 0.25
"""From the order to start until the start, beyond the round trips."""
_STOP_S = 3.0
_LATE_COUNTER_WAITS_S = (0.05, 0.2, 0.75, 2.0, 3.0)
_decode_record = msgspec.json.Decoder(RequestRecord).decode


@dataclass(slots=True)
class _Host:
    index: int
    name: str
    state: SourceState
    clock_error_s: float = 0.0
    clock_offset_s: float = 0.0
    issued: int = 0
    records: list[RequestRecord] = field(default_factory=list)
    report: HostReport = field(default_factory=HostReport)


class _HostChecks(ReplyChecks):
    """The warnings of the hosts' own checks, once for each code."""

    def __init__(self, hosts: Sequence[_Host]) -> None:
        super().__init__()
        self._hosts = hosts

    @property
    def saw_cache_hits(self) -> bool:
        return any(each.code == "prefix_cache" for each in self.warnings())

    def warnings(self) -> Iterator[Finding]:
        by_code = defaultdict(list)
        for host in self._hosts:
            for finding in host.report.warnings:
                by_code[finding.code].append((host.name, finding))
        for (name, first), *others in by_code.values():
            more = f" (and {counted(len(others), 'other')})" if others else ""
            yield first.prefixed(f"on host {name}{more}: ")


class ShardedRun:
    """Takes the place of the SUT. It fills `log` and the state of `source`, which is not played."""

    def __init__(
        self,
        cluster: Cluster,
        spec: BenchSpec,
        source: ConversationSource,
        log: RequestLog,
        keep_response: Callable[[str], object],
    ) -> None:
        self._cluster, self._spec, self._source = cluster, spec, source
        self._client, self._log, self._keep_response = cluster.session.client, log, keep_response
        self._slots = spec.users or spec.max_concurrency or len(cluster.names)
        names = cluster.names[: min(self._slots, spec.max_concurrency or self._slots)]
        self._hosts = [_Host(index, name, source.state()) for index, name in enumerate(names)]
        self.checks = _HostChecks(self._hosts)
        self._cache = IdealCache()
        self._cached_by_others: dict[tuple[int | None, int | None], int] = {}
        self._should_stop = False

    @asynccontextmanager
    async def prepared(self) -> AsyncIterator[Self]:
        await all_or_none(map(self._prepare, self._hosts))
        try:
            yield self
        finally:
            self._log.stalls.longest_s = 0.0  # This process times no token.

    async def _prepare(self, host: _Host) -> None:
        assignment = Assignment(
            spec=self._spec,
            length=self._source.length,
            prefix_cache=self._source.prefix_cache,
            shard=Shard(host.index, len(self._hosts), self._slots),
            run_id=self._source.run_id,
            host_name=host.name,
        )
        await self._cluster.call(host.index, "prepare", assignment, timeout_s=None)

    async def serve(self) -> None:
        """Return when all hosts have ended. If one fails, stop the others and keep their rows."""
        hosts, cluster = self._hosts, self._cluster
        asked = time.monotonic()
        clocks = await all_or_none(cluster.measure_clock(host.index) for host in hosts)
        for host, clock in zip(hosts, clocks, strict=True):
            host.clock_error_s, host.clock_offset_s = clock
        # The pings took several round trips to every host, and the order to start takes half one.
        now = time.monotonic()
        self._source.clock.schedule_next(now + _LEAD_S + (now - asked))
        following = [asyncio.create_task(self._follow(host)) for host in hosts]
        try:
            ending = asyncio.wait(following, return_when=asyncio.FIRST_EXCEPTION)
            for task in (await guarded(ending, self._client.watch()))[0]:
                task.result()
        finally:
            # Cancelling at once would drop the updates that are on their way.
            self._should_stop = True
            await asyncio.wait(following, timeout=_STOP_S)
            await cancel_all(*following)
            self._source.combine([host.state for host in hosts])

    async def _follow(self, host: _Host) -> None:
        call, source = self._cluster.call, self._source
        await call(host.index, "start", source.clock.start + host.clock_offset_s)
        while True:
            await asyncio.sleep(_POLL_S)
            update: HostUpdate = await call(host.index, "take", self._should_stop)
            self._merge(host, update)
            if update.report:
                break
            if host.index == 0:  # For the progress bar.
                source.combine([each.state for each in self._hosts])
        if update.report.error:
            raise BackendError(f"on host {host.name}: {update.report.error}")

    def _merge(self, host: _Host, update: HostUpdate) -> None:
        log = self._log
        log.issued += update.issued - host.issued
        host.issued, host.state = update.issued, update.state
        self._client.tokens_received += update.tokens
        for conversation, turn, lap, blocks in update.new_blocks:
            if tokens := self._cache.add(blocks, lap)[1]:
                self._cached_by_others[conversation, turn] = tokens
        for line in update.lines:
            record = _decode_record(line)
            cached = self._cached_by_others.pop((record.conversation, record.turn), 0)
            if cached > (record.ideal_cached_tokens or 0):
                record = replace(record, ideal_cached_tokens=cached)
                line = json.dumps(json.loads(line) | {"ideal_cached_tokens": cached})
            host.records.append(record)
            log.add_line(record, line)
        self._keep_response("".join(update.responses))
        for counts, output_tokens in update.drafts:
            log.drafts.add(counts, output_tokens)
        if report := update.report:
            host.report = report
            log.held_back |= report.held_back
            self.checks.counts_cache_hits |= report.counts_cache_hits
            self._source.cut_short += report.cut_short

    async def settled(self, backend: Backend, stats: BackendStats) -> BackendStats:
        """Wait until the server's counters include every reply, if the hit rate needs them.

        The backend waits only for the replies that it has read itself.
        """
        records = [record for record in self._log.records if record.completed]
        if any(each.cached_tokens is not None for each in records):
            return stats
        sent, waits_s = sum(each.input_tokens for each in records), iter(_LATE_COUNTER_WAITS_S)
        while isinstance(backend, Metered) and (stats.queried_tokens or sent) < sent:
            if (wait_s := next(waits_s, None)) is None:
                return replace(stats, queried_tokens=None)
            await asyncio.sleep(wait_s)
            stats = await backend.end_run()
        return stats

    def with_client_cost(self, stats: BackendStats) -> BackendStats:
        """Count the hosts' processes as the run's workers."""
        each = [host.report.stats for host in self._hosts]
        return replace(
            stats,
            workers=sum(own.workers for own in each),
            workers_cpu_s=sum(own.workers_cpu_s for own in each),
            workers_rss_mib=sum(own.workers_rss_mib for own in each),
            saturated_s=max(own.saturated_s for own in each),
            longest_stall_s=max(own.longest_stall_s for own in each),
        )

    def by_host(self, window: Window | None, *, whole: bool) -> list[HostMetrics]:
        """Split the run by host. Each rate is over the run's window, so they add up to its."""
        return [_metrics_of(host, window, whole) for host in self._hosts]


def _metrics_of(host: _Host, window: Window | None, whole: bool) -> HostMetrics:
    own, stats = measure(host.records, whole=whole, window=window), host.report.stats
    return HostMetrics(
        name=host.name,
        completed=own.request_counts.completed,
        failed=own.request_counts.failed,
        output_tokens=own.tokens.output,
        tokens_per_s=own.tokens_per_s,
        ttft_ms=own.ttft_ms,
        tpot_ms=own.tpot_ms,
        client=ClientCost(
            cpu_s=round(stats.workers_cpu_s, 3),
            peak_rss_mib=round(stats.workers_rss_mib, 1),
            workers=stats.workers,
            longest_stall_ms=round(1000 * stats.longest_stall_s, 1),
            send_lag_ms=latency_stats(record.send_lag_ms for record in host.records),
        )
        if stats.workers
        else None,
        clock_offset_s=round(host.clock_offset_s, 6),
        clock_error_ms=round(1000 * host.clock_error_s, 3),
    )
