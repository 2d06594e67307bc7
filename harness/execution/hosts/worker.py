"""What runs on each host: an ordinary client, which plays one shard of the load."""

import asyncio
import os
import pickle
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from backends import BackendError, DraftCounts
from backends.metering import BackendStats, Metered
from harness.config.backend import make_backend
from harness.execution.bench import check_room, fit_traffic, make_sut, warm_up_for
from harness.execution.execute import short_collections
from harness.execution.hosts.cluster import package_versions
from harness.execution.hosts.messages import Assignment, HostReport, HostSetup, HostUpdate
from harness.execution.session import Session
from harness.load.client import Client
from harness.load.reply import ReplyTokenizer
from harness.load.reply_checks import ReplyChecks
from harness.load.shapes import choose_shape
from harness.load.traffic import Traffic
from harness.results.request_log import RequestLog, request_line
from harness.results.speculation import DraftTally
from harness.results.system import peak_rss_mib
from harness.tasks import cancel_all
from loadgen_harness.errors import Error
from loadgen_harness.imports import skip_torch
from loadgen_harness.result import RequestRecord
from loadgen_harness.secrets import hide, protect

T = TypeVar("T")


class HostWorker:
    """The driver calls `greet`, `load`, and for each run `prepare`, `clock`, `start` and `take`."""

    def __init__(self) -> None:
        self._session: Session | None = None
        self._run: _ShardRun | None = None

    async def answer(self, message: bytes) -> bytes:
        """Call a method. Ray sees only bytes and never an exception, so it can log no key."""
        try:
            method, args = pickle.loads(message)
            return pickle.dumps(await getattr(self, method)(*args))
        except Exception as error:
            return pickle.dumps(BackendError(_describe(error)))

    async def greet(self, secrets: list[str], key: str, is_plug_in: bool) -> dict[str, str | None]:
        protect(secrets)
        os.environ["OPENAI_API_KEY"] = key
        if not is_plug_in:
            skip_torch()
        return package_versions()

    async def load(self, setup: HostSetup) -> None:
        if self._session:
            await self._session.backend.close()
        plan, tokenizer = setup.plan.run, setup.tokenizer
        backend = make_backend(plan)
        info = replace(setup.info, max_concurrency=(await backend.start()).max_concurrency)
        client = Client(
            backend, ReplyTokenizer(tokenizer), plan.spec.stall_timeout, [backend.watch]
        )
        self._session = Session(backend, info, client, plan.model, plan.data.tokenizer, tokenizer)
        self._traffic = setup.traffic or await fit_traffic(self._session, setup.plan)

    async def prepare(self, assignment: Assignment) -> None:
        """Warm up and make the first prompts, so that `start` has nothing left to do."""
        assert self._session
        if self._run:
            await cancel_all(self._run.task)
        self._run = run = _ShardRun(self._session, self._traffic, assignment)
        await asyncio.wait([run.task, run.is_ready], return_when=asyncio.FIRST_COMPLETED)
        if run.task.done():
            run.task.result()

    async def clock(self) -> float:
        return time.monotonic()

    async def start(self, at: float) -> None:
        assert self._run
        self._run.start_at.set_result(at)

    async def take(self, should_stop: bool) -> HostUpdate:
        assert self._run
        if should_stop:
            await cancel_all(self._run.task)
        return self._run.update()


class _Drafts(DraftTally):
    """Keeps each reply's counts for the driver's tally."""

    def __init__(self) -> None:
        self.unsent: list[tuple[DraftCounts, int]] = []

    def add(self, counts: Any, output_tokens: int) -> None:
        self.unsent.append((counts, output_tokens))


class _Outbox(RequestLog):
    """Keeps the lines for the driver's file."""

    drafts: _Drafts

    def __init__(self, host: str) -> None:
        super().__init__()
        self._host, self.drafts = host, _Drafts()
        self.unsent: list[str] = []

    def add(self, record: RequestRecord, reply: Mapping[str, object]) -> None:
        super().add(record, reply)
        self.unsent.append(request_line(record, {"host": self._host, **reply}))


class _ShardRun:
    def __init__(self, session: Session, traffic: Traffic, assignment: Assignment) -> None:
        spec, shard = assignment.spec, assignment.shard
        if spec.users:
            check_room(session, len(shard.part_of(spec.users)))
        share = len(shard.part_of(spec.max_concurrency or 0))
        self._source = choose_shape(
            spec,
            traffic=traffic,
            length=assignment.length,
            prefix_cache=assignment.prefix_cache,
            most_in_flight=min(filter(None, (share, session.info.max_concurrency)), default=None),
            shard=shard,
            run_id=assignment.run_id,
            new_blocks=[],
        )
        self._session, self._log = session, _Outbox(assignment.host_name)
        self._checks, self._stats = ReplyChecks(), BackendStats()
        self._responses: list[str] = []
        self.is_ready: asyncio.Future[None] = asyncio.Future()
        self.start_at: asyncio.Future[float] = asyncio.Future()
        self.task = asyncio.create_task(self._send())

    async def _send(self) -> None:
        backend, client, source = self._session.backend, self._session.client, self._source
        await warm_up_for(client, source)
        client.tokens_received = 0
        sut = make_sut(source, client, self._log, self._checks, self._responses.append)
        async with source.prepared():
            if isinstance(backend, Metered):
                await backend.begin_run()
            self.is_ready.set_result(None)
            source.clock.schedule_next(await self.start_at)
            with short_collections():
                await source.sleep_until(0)
                with self._log:
                    await sut.serve()
        if isinstance(backend, Metered):
            self._stats = await backend.end_run()

    def update(self) -> HostUpdate:
        log, client = self._log, self._session.client
        tokens, client.tokens_received = client.tokens_received, 0
        return HostUpdate(
            state=self._source.state(),
            issued=log.issued,
            tokens=tokens,
            lines=_emptied(log.unsent),
            responses=_emptied(self._responses),
            new_blocks=_emptied(self._source.new_blocks or []),
            drafts=_emptied(log.drafts.unsent),
            report=self._report() if self.task.done() else None,
        )

    def _report(self) -> HostReport:
        log, stats = self._log, self._stats
        error = None if self.task.cancelled() else self.task.exception()
        return HostReport(
            error=_describe(error) if error else None,
            stats=replace(
                stats,
                workers=stats.workers + 1,
                workers_cpu_s=stats.workers_cpu_s + log.cpu_s,
                workers_rss_mib=stats.workers_rss_mib + peak_rss_mib(),
                longest_stall_s=max(stats.longest_stall_s, log.stalls.longest_s),
            ),
            warnings=list(self._checks.warnings()),
            cut_short=self._source.cut_short,
            held_back=log.held_back,
            counts_cache_hits=self._checks.counts_cache_hits,
        )


def _emptied(items: list[T]) -> list[T]:
    taken, items[:] = items[:], []
    return taken


def _describe(error: BaseException) -> str:
    kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
    return str(hide(f"{kind}{error}"))
