"""The load shapes of `bench`: a closed loop, an arrival rate, and a trace's own clock."""

import asyncio
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dataset.workloads.types import Turn
from harness.load.conversations import PROMPTS_AHEAD, ConversationSource, SourceState
from harness.load.source import Query
from loadgen_harness.result import RequestRecord
from loadgen_harness.spec import BenchSpec

_MOST_AHEAD = 20_000


@dataclass(eq=False, kw_only=True)
class Users(ConversationSource):
    """Each user starts a conversation as soon as the last one ends. They join during the ramp."""

    concurrency: int
    ramp_s: float = 0.0

    def prompts_ahead(self) -> int:
        return max(PROMPTS_AHEAD, 2 * self.concurrency // self.shard.hosts)

    def counts_from_send(self, due_s: float) -> bool:
        """Time a request from its send, unless it can queue or belongs to the warm-up.

        A wait for --max-concurrency is latency. A warm-up request that was sent late would
        otherwise move into the measured window.
        """
        users = len(self.shard.part_of(self.concurrency))
        can_queue = (self.most_in_flight or users) < users
        return not can_queue and due_s >= self.length.start_s

    def complete(
        self, query: Query, record: RequestRecord, token_ids: Sequence[int], text: str = ""
    ) -> None:
        # Extend the window to the last conversation's send, which is later than its admission.
        if not query.turn and query.scheduled_s <= self.closed_s < self.length.end_s:
            self.closed_s = max(self.closed_s, record.scheduled_s)
        super().complete(query, record, token_ids, text)

    def counted_in_all(self) -> int:
        """Assume that the other shards have kept pace, so that none waits for another.

        A shard can end only between passes, so its first conversation of one counts as the start.
        """
        following = self.shard.nth(self._counted)
        pass_start = following - following % self.length.multiple_of
        is_first_of_pass = not self._counted or self.shard.nth(self._counted - 1) < pass_start
        return pass_start if is_first_of_pass else following

    def combine(self, shards: Sequence[SourceState]) -> None:
        super().combine(shards)
        self.closed_s = min(each.closed_s for each in shards)
        self.conversations = sum(each.conversations for each in shards)
        self._counted = sum(each.counted for each in shards)

    async def play(self, tasks: asyncio.TaskGroup) -> None:
        for user in self.shard.part_of(self.concurrency):
            await self.sleep_until(due_s := self.ramp_s * user / self.concurrency)
            if not self.admit(due_s):
                return
            tasks.create_task(self._user(due_s))

    async def _user(self, due_s: float) -> None:
        while self.admit(due_s := await self.converse(await self.take(), due_s)):
            pass
        self.closed_s = min(self.closed_s, due_s)


@dataclass(eq=False, kw_only=True)
class OpenLoop(ConversationSource):
    """Conversations start at a rate, whatever the backend does."""

    rate: float
    burstiness: float = 1.0
    ramp_s: float = 0.0
    seed: int = 0

    def prompts_ahead(self) -> int:
        """Return a second's worth, at least."""
        return int(min(max(PROMPTS_AHEAD, self.rate / self.shard.hosts), _MOST_AHEAD))

    async def play(self, tasks: asyncio.TaskGroup) -> None:
        times = arrival_times(self.rate, self.burstiness, self.ramp_s, self.seed)
        for number, due_s in enumerate(times):
            if not self.admit(due_s):
                self.closed_s = min(self.closed_s, due_s)
                return
            if not self.shard.has(number):
                continue
            await self.sleep_until(due_s)
            tasks.create_task(self.converse(await self.take(), due_s))
            await asyncio.sleep(0)  # Its query must be counted before the next `take`.


def arrival_times(rate: float, burstiness: float, ramp_s: float, seed: int) -> Iterator[float]:
    """Yield times with gamma-distributed gaps. During the ramp the rate rises linearly from 0."""
    rng, at_full_rate_s = random.Random(f"arrivals {seed}"), 0.0
    while True:
        is_ramping = at_full_rate_s < ramp_s / 2
        yield math.sqrt(2 * ramp_s * at_full_rate_s) if is_ramping else at_full_rate_s + ramp_s / 2
        gap = 1.0 if burstiness == math.inf else rng.gammavariate(burstiness, 1 / burstiness)
        at_full_rate_s += gap / rate


@dataclass(eq=False, kw_only=True)
class Replay(ConversationSource):
    """Each turn is due at its timestamp, or when the replies that it needs have ended if later."""

    speedup: float = 1.0

    def most_conversations(self) -> float:
        return min(super().most_conversations(), self.traffic.count or math.inf)

    def due_s(self, turn: Turn, ready_s: float) -> float:
        if turn.at_s is None:
            return ready_s + turn.think_s / self.speedup
        return max(ready_s, turn.at_s / self.speedup)

    async def play(self, tasks: asyncio.TaskGroup) -> None:
        due_s = 0.0
        async with asyncio.TaskGroup() as own:
            for number in range(int(self.most_conversations())):
                conversation = await self.take() if self.shard.has(number) else None
                turns = conversation.turns if conversation else self.traffic.turns(number)
                due_s = max(due_s, (turns[0].at_s or 0) / self.speedup)
                if not self.admit(due_s):
                    break
                if conversation is None:
                    continue
                await self.sleep_until(due_s)
                own.create_task(self.converse(conversation, due_s))
                await asyncio.sleep(0)  # Its query must be counted before the next `take`.
        if not self.is_out_of_time:
            self.closed_s = self.last_due_s


def choose_shape(spec: BenchSpec, **shared: Any) -> ConversationSource:
    """Make the load source that the spec asks for, with the fields that all sources share."""
    if spec.users:
        return Users(concurrency=spec.users, ramp_s=spec.ramp, **shared)
    if spec.request_rate is None:
        return Replay(speedup=spec.speedup or 1.0, **shared)
    return OpenLoop(
        rate=spec.request_rate,
        burstiness=spec.burstiness or 1.0,
        ramp_s=spec.ramp,
        seed=spec.seed,
        **shared,
    )
