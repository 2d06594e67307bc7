"""What the load sources of `bench` share: sending a conversation's turns as they fall due.

A subclass, in `shapes.py`, decides when each conversation starts.
"""

import asyncio
import itertools
import math
import secrets
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Self

from dataset import DatasetError
from dataset.workloads.types import LiveReply, Turn
from harness.load.source import LoadSource, Query, RunClock
from harness.load.traffic import Traffic, TurnRequest
from harness.tasks import cancel_all, first_error
from loadgen_harness.result import RequestRecord

PROMPTS_AHEAD = 256
"""The conversations whose first prompts are kept ready, so that making one delays no request."""
_MOST_IN_FLIGHT = 20_000
_TIMER_S = 0.001
_SWITCH_INTERVAL_S = 0.0002
"""How long the thread that makes prompts may keep the GIL from the loop that times tokens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunLength:
    """When a run stops starting conversations. Only those after `start_s` count."""

    start_s: float = 0.0
    """The end of the ramp and the warm-up."""
    duration_s: float = math.inf
    conversations: float = math.inf
    min_duration_s: float = 0.0
    """Go on past `conversations` until this has passed."""
    multiple_of: int = 1
    """Go on past both until the count is a multiple of this, to make whole passes."""

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s

    def is_over(self, started: int, now_s: float) -> bool:
        has_enough = started >= self.conversations and now_s >= self.start_s + self.min_duration_s
        return now_s >= self.end_s or (has_enough and started % self.multiple_of == 0)


@dataclass(frozen=True, slots=True)
class Shard:
    """One host's part of a load.

    Conversations are dealt to `slots`, such as the users of a closed loop, and those to the hosts.
    So a host's share of the conversations is its share of the slots.
    """

    host: int = 0
    hosts: int = 1
    slots: int = 1

    def part_of(self, count: int) -> range:
        return range(self.host, count, self.hosts)

    def has(self, number: int) -> bool:
        return number % self.slots % self.hosts == self.host

    def nth(self, index: int) -> int:
        """Return the number of one of its conversations, which it counts from 0."""
        rounds, at = divmod(index, len(own := self.part_of(self.slots)))
        return rounds * self.slots + own[at]


class IdealCache:
    """A prefix cache without a limit. A block is a key, and the prompt's length up to its end."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def add(self, blocks: Sequence[tuple[int, int]], salt: int) -> tuple[int, int]:
        """Add a prompt. Return how many of its blocks, and of its tokens, were in the cache."""
        seen, count = self._seen, len(blocks)
        for digest, tokens in reversed(blocks):
            if (key := digest ^ salt) in seen:
                return count, tokens
            seen.add(key)
            count -= 1
        return 0, 0


NewBlocks = tuple[int, int, int, Sequence[tuple[int, int]]]
"""A request's conversation, turn and pass, and the blocks that its host had not sent before."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SourceState:
    """How far a shard has come. The fields are those of `ConversationSource`."""

    closed_s: float
    has_ended: bool
    is_out_of_time: bool
    conversations: int
    counted: int
    turns_taken: int
    held_back_s: float


@dataclass(slots=True)
class Conversation:
    """One play of a workload's conversation."""

    number: int
    lap: int
    """The pass over the data that it belongs to."""
    row: int
    turns: Sequence[Turn]
    first_prompt: TurnRequest | None
    replies: dict[int, LiveReply] = field(default_factory=dict)


@dataclass(eq=False, kw_only=True)
class ConversationSource(LoadSource):
    traffic: Traffic
    length: RunLength
    prefix_cache: bool = False
    """Whether the requests of one pass over the data share a salt."""
    most_in_flight: int | None = None
    shard: Shard = field(default_factory=Shard)
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    """The start of its salts and session ids."""
    new_blocks: list[NewBlocks] | None = None
    """A list to fill, for the driver that computes the ideal cache hits of all shards."""

    def __post_init__(self) -> None:
        self.clock = RunClock()
        self.closed_s = self.length.end_s
        """When the load began to fall, because time or conversations had run out."""
        self.last_due_s = 0.0
        self.is_out_of_time = self.has_ended = False
        self.conversations = self._counted = self._turns_taken = 0
        self.cut_short: list[str] = []
        """Why each conversation with a live history ended before its last turn."""
        self.held_back_s = 0.0
        """The total time that requests waited for the harness and that latency leaves out."""
        self._due: asyncio.Queue[Query | None] = asyncio.Queue()
        self._ready: deque[asyncio.Future[Conversation]] = deque()
        self._ids, self._numbers = itertools.count(), map(self.shard.nth, itertools.count())
        self._awaited: dict[int, asyncio.Future[tuple[RequestRecord, LiveReply]]] = {}
        self._one_ended = asyncio.Event()
        self._cache = IdealCache()
        self._thread = ThreadPoolExecutor(1)

    async def play(self, tasks: asyncio.TaskGroup) -> None:
        """Start each conversation at its time, with `admit`, `take` and `converse`."""
        raise NotImplementedError

    def prompts_ahead(self) -> int:
        return PROMPTS_AHEAD

    def counts_from_send(self, due_s: float) -> bool:
        """Return whether a request's latency starts at its send, and not at `due_s`."""
        return False

    def most_conversations(self) -> float:
        """Return how many conversations the run can need."""
        length = self.length
        is_known = not (length.start_s or length.min_duration_s or length.multiple_of > 1)
        return length.conversations if is_known else math.inf

    def expected_requests(self) -> int:
        """Estimate the run's requests from its pace so far, for a progress bar."""
        length, taken = self.length, self._turns_taken
        most = min(
            self.most_conversations(), self.conversations - self._counted + length.conversations
        )
        share = max(self.conversations / most, self._now_s() / length.end_s)
        if length.min_duration_s:
            share = min(share, self._now_s() / (length.start_s + length.min_duration_s))
        return round(taken / min(share, 1)) if share > 0 else taken

    def state(self) -> SourceState:
        return SourceState(
            closed_s=self.closed_s,
            has_ended=self.has_ended,
            is_out_of_time=self.is_out_of_time,
            conversations=self.conversations,
            counted=self._counted,
            turns_taken=self._turns_taken,
            held_back_s=self.held_back_s,
        )

    def combine(self, shards: Sequence[SourceState]) -> None:
        """Take on the state of the whole load, when its shards are played in place of it."""
        self.has_ended = all(each.has_ended for each in shards)
        self.is_out_of_time = any(each.is_out_of_time for each in shards)
        self._turns_taken = sum(each.turns_taken for each in shards)
        self.held_back_s = sum(each.held_back_s for each in shards)
        # On a schedule, every shard admits all conversations and plays only its own.
        self.closed_s = max(each.closed_s for each in shards)
        self.conversations = max(each.conversations for each in shards)
        self._counted = max(each.counted for each in shards)

    def due_s(self, turn: Turn, ready_s: float) -> float:
        """Return when a turn is due, given when the replies that it waits for had ended."""
        return ready_s + turn.think_s

    @asynccontextmanager
    async def prepared(self) -> AsyncIterator[Self]:
        """Make the first prompts before the clock starts, and the others while the block runs."""
        interval_s = sys.getswitchinterval()
        try:
            for _ in range(self.prompts_ahead()):
                self._make_next()
            await asyncio.gather(*self._ready)
            sys.setswitchinterval(_SWITCH_INTERVAL_S)
            yield self
        finally:
            sys.setswitchinterval(interval_s)
            self._thread.shutdown(wait=False, cancel_futures=True)

    async def queries(self) -> AsyncIterator[Query]:
        async def play_all() -> None:
            try:
                with first_error():
                    async with asyncio.TaskGroup() as tasks:
                        await self.play(tasks)
            finally:
                self._due.put_nowait(None)

        self.clock.schedule_next(time.monotonic())  # A shard's start has been set, and stays.
        playing = asyncio.create_task(play_all())
        try:
            while query := await self._due.get():
                yield query
            await playing
            self.has_ended = True
        finally:
            await cancel_all(playing)

    def complete(
        self, query: Query, record: RequestRecord, token_ids: Sequence[int], text: str = ""
    ) -> None:
        self._one_ended.set()
        self.held_back_s += record.turnaround_s or 0
        if not (awaited := self._awaited.pop(query.id)).done():
            awaited.set_result((record, LiveReply(text=text, token_ids=token_ids)))

    def admit(self, due_s: float) -> bool:
        """Count a conversation that is to start at `due_s`, unless the run is over by then."""
        self.is_out_of_time |= due_s >= self.length.end_s
        if self.length.is_over(self.counted_in_all(), due_s):
            return False
        self.conversations += 1
        self._counted += due_s >= self.length.start_s
        return True

    def counted_in_all(self) -> int:
        """Return how many conversations the whole load has started since the warm-up."""
        return self._counted

    async def take(self) -> Conversation:
        """Return the next conversation. Behind a backlog it waits, and its prompt is not made."""
        while len(self._awaited) >= (self.most_in_flight or _MOST_IN_FLIGHT) + PROMPTS_AHEAD:
            self._one_ended.clear()
            await self._one_ended.wait()
        self._make_next()
        conversation = await self._ready.popleft()
        self._turns_taken += len(conversation.turns)
        return conversation

    async def sleep_until(self, due_s: float) -> None:
        # The loop's timers count whole milliseconds, and can fire early.
        while (left_s := due_s - self._now_s()) > 0:
            await asyncio.sleep(max(left_s, _TIMER_S))

    async def converse(self, conversation: Conversation, start_s: float) -> float:
        """Send the turns, and return when the last reply ended or the run's time was up."""
        if len(conversation.turns) == 1:
            return await self._turn(conversation, 0, start_s, [], asyncio.Event()) or self._now_s()
        turns: list[tuple[asyncio.Event, asyncio.Task[float | None]]] = []
        with first_error():
            async with asyncio.TaskGroup() as tasks:
                for index, turn in enumerate(conversation.turns):
                    earlier, sent = [turns[each] for each in turn.after], asyncio.Event()
                    sending = self._turn(conversation, index, start_s, earlier, sent)
                    turns.append((sent, tasks.create_task(sending)))
        return max(task.result() or self._now_s() for _, task in turns)

    async def _turn(
        self,
        conversation: Conversation,
        index: int,
        start_s: float,
        earlier: Sequence[tuple[asyncio.Event, asyncio.Task[float | None]]],
        sent: asyncio.Event,
    ) -> float | None:
        """Send one turn and return when it ended, or None if its conversation cannot go on."""
        try:
            is_live = self.traffic.is_live and bool(earlier)
            for was_sent, _ in earlier:
                await was_sent.wait()
            is_waiting = not all(ended.done() for _, ended in earlier)
            making = self._prompt(conversation, index) if is_waiting and not is_live else None
            ends = [await ended for _, ended in earlier]
            if None in ends:
                return None
            due_s = self.due_s(conversation.turns[index], max(filter(None, ends), default=start_s))
            if due_s >= self.length.end_s:
                self.is_out_of_time = True
                return due_s
            prompt = await (making or self._prompt(conversation, index))
            if is_live:  # Templating the reply is our work, which no server should be charged.
                late_s = max(self._now_s() - due_s, 0.0)
                self.held_back_s += late_s
                due_s += late_s
            await self.sleep_until(due_s)
            awaited = self._issue(conversation, index, due_s, prompt)
        except DatasetError as error:
            self.cut_short.append(str(error))
            return None
        finally:
            sent.set()
        del prompt, making
        record, reply = await awaited
        if self.traffic.is_live and index + 1 < len(conversation.turns):
            if record.error:
                self.cut_short.append("a request failed")
                return None
            conversation.replies[index] = reply
        return record.done_s

    def _now_s(self) -> float:
        return self.clock.since_start(time.monotonic())

    def _issue(
        self, conversation: Conversation, turn: int, due_s: float, prompt: TurnRequest
    ) -> Awaitable[tuple[RequestRecord, LiveReply]]:
        request, lap = prompt.request, conversation.lap
        salt = f"{self.run_id}-{lap}" if self.prefix_cache else None
        query = Query(
            next(self._ids),
            conversation.row,
            due_s,
            request=replace(
                request, cache_salt=salt, session=f"{self.run_id}-{conversation.number}"
            ),
            conversation=conversation.number,
            turn=turn,
            ideal_cached_tokens=self._see(conversation, turn, prompt)
            if request.input_ids
            else None,
            counts_from_send=self.counts_from_send(due_s),
        )
        self.last_due_s = max(self.last_due_s, due_s)
        self._awaited[query.id] = awaited = asyncio.get_running_loop().create_future()
        self._due.put_nowait(query)
        return awaited

    def _see(self, conversation: Conversation, turn: int, prompt: TurnRequest) -> int:
        """Add a prompt to an unlimited cache, and return how many of its tokens were in it."""
        known, cached = self._cache.add(prompt.blocks, conversation.lap)
        if self.new_blocks is not None and (new := prompt.blocks[known:]):
            self.new_blocks.append((conversation.number, turn, conversation.lap, new))
        return max(cached, prompt.reused_tokens)

    def _prompt(self, conversation: Conversation, turn: int) -> Awaitable[TurnRequest]:
        loop = asyncio.get_running_loop()
        if turn or conversation.first_prompt is None:
            replies = dict(conversation.replies)
            return loop.run_in_executor(
                self._thread,
                self.traffic.request,
                conversation.row,
                turn,
                replies,
                conversation.lap,
            )
        (made := loop.create_future()).set_result(conversation.first_prompt)
        conversation.first_prompt = None
        return made

    def _make_next(self) -> None:
        def make(number: int) -> Conversation:
            lap, row = divmod(number, traffic.count) if traffic.count else (0, number)
            return Conversation(
                number, lap, row, traffic.turns(row), traffic.request(row, 0, {}, lap)
            )

        traffic, loop = self.traffic, asyncio.get_running_loop()
        if (number := next(self._numbers)) < self.most_conversations():
            self._ready.append(loop.run_in_executor(self._thread, make, number))
