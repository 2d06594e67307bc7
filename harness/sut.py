"""The system under test, as LoadGen calls it: queries in, first tokens and replies out."""

import asyncio
import sys
from typing import NoReturn

from backends import BackendError
from harness.client import Client, Reply
from harness.ledger import Ledger, Row
from harness.loadgen import LoadGen, Query
from harness.tasks import first_error, guarded
from harness.workload import Workload


class Sut:
    def __init__(
        self,
        loadgen: LoadGen,
        client: Client,
        workload: Workload,
        ledger: Ledger,
        *,
        max_concurrency: int | None,
        keep_text: bool,
    ) -> None:
        self._loadgen = loadgen
        self._client = client
        self._workload = workload
        self._ledger = ledger
        self._keep_text = keep_text
        self._slots = asyncio.Semaphore(max_concurrency or sys.maxsize)
        self._waiting: asyncio.Queue[Query] = asyncio.Queue()
        self._in_flight: dict[Query, Reply] = {}

    async def serve(self) -> None:
        """Answer queries until LoadGen ends the run, or the backend can no longer."""
        try:
            await guarded(self._receive(), self._dispatch(), self._client.watch())
        except BackendError as error:
            for query, reply in self._in_flight.items():
                reply.fail(error)
                self._record(query, reply)
            raise

    async def _receive(self) -> None:
        async for query in self._loadgen.queries():
            self._ledger.issued += 1
            self._waiting.put_nowait(query)

    async def _dispatch(self) -> NoReturn:
        with first_error():
            async with asyncio.TaskGroup() as answers:
                while True:
                    query = await self._waiting.get()
                    await self._slots.acquire()
                    answers.create_task(self._answer(query))
                    # Offline's queries all come at once, and must not hold up the first replies.
                    await asyncio.sleep(0)

    async def _answer(self, query: Query) -> None:
        request = self._workload.request(query.sample)
        reply = self._in_flight[query] = Reply()
        await self._client.collect(
            request, reply, lambda: self._loadgen.first_token(query, reply.token_ids)
        )
        # LoadGen hangs on a lost sample and can segfault on one with no first token. It is told
        # of a failure as an empty reply, for which it logs an error.
        if reply.first_token_at is None:
            self._loadgen.first_token(query, ())
        self._loadgen.complete(query, () if reply.error else reply.token_ids)
        self._slots.release()
        self._record(query, self._in_flight.pop(query))

    def _record(self, query: Query, reply: Reply) -> None:
        def seconds(monotonic: float) -> float:
            return round(self._loadgen.clock.since_start(monotonic), 6)

        assert reply.done_at is not None
        row = Row(
            sample=query.sample,
            scheduled_s=round(query.scheduled_s, 6),
            sent_s=seconds(reply.sent_at),
            first_token_s=None if reply.first_token_at is None else seconds(reply.first_token_at),
            done_s=seconds(reply.done_at),
            input_tokens=len(self._workload.samples[query.sample].input_ids),
            output_tokens=len(reply.token_ids),
            finish_reason=reply.finish_reason,
            error=reply.error,
        )
        if reply.drafts and not reply.error:
            self._ledger.drafts.add(reply.drafts, row.output_tokens)
        self._ledger.add(row, self._workload.decode(reply.token_ids) if self._keep_text else None)
