"""The closed loop of a probe, whose concurrency may change with each reply."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from harness.load.source import LoadSource, Query, SampleList
from loadgen_harness.result import RequestRecord


class ClosedLoop(LoadSource):
    def __init__(
        self,
        samples: SampleList,
        concurrency: int,
        successors: Callable[[RequestRecord], int] = lambda record: 1,
    ) -> None:
        """`successors` says how many requests take the place of one that has ended."""
        self._samples, self.clock = samples, samples.clock
        self._concurrency, self._successors = concurrency, successors
        self._due_s: asyncio.Queue[float | None] = asyncio.Queue()
        for _ in range(concurrency):
            self._due_s.put_nowait(0.0)

    async def queries(self) -> AsyncIterator[Query]:
        async for query in self._samples.queries():
            if (due_s := await self._due_s.get()) is None:
                return
            yield replace(query, scheduled_s=due_s)

    def complete(
        self, query: Query, record: RequestRecord, token_ids: Sequence[int], text: str = ""
    ) -> None:
        count = self._successors(record)
        self._concurrency += count - 1
        for due_s in [record.done_s] * count if self._concurrency else [None]:
            self._due_s.put_nowait(due_s)
