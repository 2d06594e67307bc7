"""The system under test: sends a load source's queries to the backend, and records the replies."""

import asyncio
import itertools
import random
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

from backends import BackendError, Request
from harness.load.client import Client
from harness.load.reply import StreamState
from harness.load.reply_checks import ReplyChecks
from harness.load.source import EarlyStop, InFlight, LoadSource, Query, StopCondition
from harness.load.workload import Workload
from harness.results.gaps import stored_chunks
from harness.results.request_log import RequestLog
from harness.tasks import first_error, guarded
from loadgen_harness.media import audio_seconds
from loadgen_harness.result import RequestRecord

Answered = Mapping[int, tuple[RequestRecord, Sequence[int], str]]
"""The record, the ids and the text of each sample that needs no new reply."""

_BURST = 8
_BACK_OFF_S = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_LONGEST_RETRY_AFTER_S = 600.0
_MOST_CONSECUTIVE_FAILURES = 20
_LONGEST_FAILING_S = 30.0
_POLL_S = 0.05


class Sut:
    def __init__(
        self,
        source: LoadSource,
        client: Client,
        workload: Workload | None,
        log: RequestLog,
        *,
        checks: ReplyChecks | None = None,
        max_concurrency: int | None = None,
        accuracy: bool = False,
        answered: Answered | None = None,
        stop_condition: StopCondition | None = None,
    ) -> None:
        """An `accuracy` run keeps its replies, and retries its requests.

        `workload` is None if the source makes its own requests.
        """
        self._source, self._client, self._workload = source, client, workload
        self._log, self._checks = log, checks
        self._accuracy, self._answered = accuracy, answered or {}
        self._stop_condition = stop_condition
        self._slots = asyncio.Semaphore(max_concurrency or sys.maxsize)
        self._waiting: asyncio.Queue[Query] = asyncio.Queue()
        self._in_flight: dict[Query, list[StreamState]] = {}
        self._completed = self._consecutive_failures = 0
        self._failing_since = 0.0

    async def serve(self) -> None:
        """Answer queries until the source ends the run, or the backend fails."""
        try:
            await guarded(self._receive_and_drain(), self._dispatch(), self._client.watch())
        except BackendError as error:
            for query, attempts in self._in_flight.items():
                attempts[-1].fail(error)
                self._store(self._record_of(query, attempts), attempts[-1])
            raise

    async def _receive_and_drain(self) -> None:
        stops = [self._poll(self._stop_condition)] if self._stop_condition else []
        try:
            await guarded(self._receive(), *stops)
        except EarlyStop:
            # Cancelling the rest would drop the slowest requests from the figures, and some
            # servers would go on with them during the next run.
            await self._drain()
            raise
        await self._drain()

    async def _drain(self) -> None:
        while len(self._log.records) < self._log.issued:
            await asyncio.sleep(_POLL_S)

    async def _poll(self, condition: StopCondition) -> NoReturn:
        log, clock = self._log, self._source.clock
        while True:
            await asyncio.sleep(_POLL_S)
            now_s = clock.since_start(time.monotonic())
            if reason := condition.check(now_s, log.issued, log.records, self._times_in_flight()):
                raise EarlyStop(reason)

    def _times_in_flight(self) -> Iterator[InFlight]:
        for query, attempts in self._in_flight.items():
            first = attempts[-1].first_token_at
            yield query.scheduled_s, first and self._source.clock.since_start(first)

    async def _receive(self) -> None:
        async for query in self._source.queries():
            if query.sample in self._answered:
                record, ids, text = self._answered[query.sample]
                self._source.first_token(query, ids)
                self._source.complete(query, record, ids, text)
            else:
                self._log.issued += 1
                self._waiting.put_nowait(query)

    async def _dispatch(self) -> NoReturn:
        with first_error():
            async with asyncio.TaskGroup() as answers:
                for number in itertools.count(1):
                    query = await self._waiting.get()
                    self._log.held_back |= self._slots.locked()
                    await self._slots.acquire()
                    answers.create_task(self._answer(query))
                    # Offline's queries all come at once, and must not hold up the first replies.
                    if number % _BURST == 0:
                        await asyncio.sleep(0)
        raise AssertionError("the count has no end")

    async def _answer(self, query: Query) -> None:
        request, source = self._request_of(query), self._source
        attempts = self._in_flight[query] = [StreamState()]
        first_token = partial(source.first_token, query)
        if self._accuracy:
            await self._send_with_retries(request, attempts)
        else:
            last_token = partial(self._complete_early, query)
            await self._client.collect(
                request, attempts[0], first_token, source.check_reply, last_token
            )
        reply = attempts[-1]
        if self._accuracy or reply.first_token_at is None:
            first_token(reply.token_ids)
        record = self._record_of(query, self._in_flight.pop(query))
        self._slots.release()
        if not reply.reported:
            self._complete(query, record, reply)
        if self._checks and not reply.error:
            self._checks.add(query.sample, request, reply, self._client.reply_tokenizer)
            if not self._accuracy:
                self._checks.add_timing(reply)
        self._store(record, reply)
        self._abort_after_consecutive_failures(reply)

    def _request_of(self, query: Query) -> Request:
        if query.request:
            return query.request
        assert self._workload
        return self._workload.request(query.sample)

    def _complete_early(self, query: Query, reply: StreamState) -> None:
        """Tell the source at the last token, so that LoadGen does not time the usage event."""
        self._source.check_reply(reply.output_tokens)
        self._complete(query, self._record_of(query, [reply]), reply)

    def _complete(self, query: Query, record: RequestRecord, reply: StreamState) -> None:
        # In a closed loop, the wait for this reply's count is no part of the next one's latency.
        if reply.delay_s and not reply.error:
            record = replace(record, done_s=record.done_s + reply.delay_s)
        self._source.complete(query, record, reply.token_ids, reply.text)

    async def _send_with_retries(self, request: Request, attempts: list[StreamState]) -> None:
        """Retry with back-off. A Retry-After uses up no attempt while other requests complete."""
        back_off = iter(_BACK_OFF_S)
        completed = self._completed
        while True:
            reply = attempts[-1]
            await self._client.collect(request, reply, check=self._source.check_reply)
            if (asked_s := reply.retry_after_s) is None or asked_s > _LONGEST_RETRY_AFTER_S:
                return
            is_free = asked_s > 0 and self._completed > completed
            if (wait_s := asked_s if is_free else next(back_off, None)) is None:
                return
            completed = self._completed
            await asyncio.sleep(max(asked_s, wait_s) * random.uniform(1.01, 1.25))
            attempts.append(StreamState())

    def _abort_after_consecutive_failures(self, reply: StreamState) -> None:
        """End the run if every request fails, as they do when a server dies behind a gateway."""
        if reply.error is None:
            self._completed += 1
            self._consecutive_failures = 0
            return
        if not self._consecutive_failures:
            self._failing_since = time.monotonic()
        self._consecutive_failures += 1
        failing_s = time.monotonic() - self._failing_since
        is_many = self._consecutive_failures >= _MOST_CONSECUTIVE_FAILURES
        if is_many and failing_s >= _LONGEST_FAILING_S:
            raise BackendError(f"the run was ended: every request for {failing_s:.0f} s had failed")

    def _record_of(self, query: Query, attempts: list[StreamState]) -> RequestRecord:
        def seconds(monotonic: float) -> float:
            return round(self._source.clock.since_start(monotonic), 6)

        reply, request = attempts[-1], self._request_of(query)
        assert reply.done_at is not None
        due_s, sent_s = round(query.scheduled_s, 6), seconds(attempts[0].sent_at)
        return RequestRecord(
            sample=query.sample,
            scheduled_s=sent_s if query.counts_from_send else due_s,
            sent_s=sent_s,
            first_token_s=None if reply.first_token_at is None else seconds(reply.first_token_at),
            done_s=seconds(reply.done_at),
            input_tokens=(reply.usage and reply.usage.input_tokens) or len(request.input_ids),
            output_tokens=reply.output_tokens,
            finish_reason=reply.finish_reason,
            endpoint=reply.endpoint,
            error=reply.error,
            attempts=len(attempts),
            retokenized=reply.retokenized,
            conversation=query.conversation,
            turn=query.turn,
            cached_tokens=reply.usage.cached_tokens if reply.usage else None,
            ideal_cached_tokens=query.ideal_cached_tokens,
            audio_s=audio_seconds(request.messages),
            turnaround_s=round(sent_s - due_s, 6) if query.counts_from_send else None,
        )

    def _store(self, record: RequestRecord, reply: StreamState) -> None:
        if reply.drafts and not reply.error:
            self._log.drafts.add(reply.drafts, record.output_tokens)
        chunks = {} if reply.error else stored_chunks(*reply.chunks())
        self._log.add(record, chunks | (self._content(reply) if self._accuracy else {}))

    def _content(self, reply: StreamState) -> dict[str, object]:
        text, calls = reply.text, {"tool_calls": reply.tool_calls} if reply.tool_calls else {}
        for start, end in reversed(reply.tool_call_spans):
            text = text[:start] + text[end:]
        if reply.token_ids and not calls:
            text = self._client.reply_tokenizer.text_of(reply)
        thought = {"reasoning": reply.reasoning} if reply.reasoning else {}
        return {"text": text, **thought, **calls, "token_ids": reply.token_ids}
