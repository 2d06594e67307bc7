"""Continuous batching: which sequences run in the next step, and with how many tokens each."""

from collections import OrderedDict
from collections.abc import Callable

from mtp_engine.kv_cache import PageKeys, PagePool
from mtp_engine.sequence import Sequence
from mtp_engine.types import Stats, Update
from mtp_engine.work import StepOutput, Work

DraftPolicy = Callable[[int, bool], int]
"""Drafts per sequence, given how many sequences decode and whether the step also has prefill."""


class Scheduler:
    """First come, first served. When pages run out an older sequence takes the youngest's, so the
    oldest always finishes.

    A step may be planned before the last one is committed. Steps run in order, so a page can be
    handed on while a step that still uses it is in flight. For the same reason a prompt's pages
    enter the prefix cache as soon as their prefill is planned; a reply's enter when committed.
    """

    def __init__(
        self,
        pool: PagePool,
        max_batch_size: int,
        prefill_chunk: int,
        drafts: DraftPolicy,
        *,
        prefix_cache: bool = False,
        has_head: bool = False,
    ) -> None:
        self._pool = pool
        self._prefix_cache, self._lookahead = prefix_cache, int(has_head)
        self._max_batch_size = max_batch_size
        self._prefill_chunk = prefill_chunk
        self._drafts = drafts
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}
        self._free_seq_slots: list[int] = []
        self._short_of_pages = False
        self.preemptions = 0
        self._queried = self._cached = self._drafted = self._accepted = 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def stats(self) -> Stats:
        return Stats(
            running=len(self._running),
            waiting=len(self._waiting),
            cache_usage=self._pool.usage,
            preemptions=self.preemptions,
            queried_tokens=self._queried,
            cached_tokens=self._cached,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
        )

    def add(self, sequence: Sequence) -> None:
        if self._prefix_cache and sequence.cache_salt is not None:
            sequence.keys = PageKeys(sequence.cache_salt, self._pool.page_size, self._lookahead)
        self._waiting[sequence.request_id] = sequence

    def remove(self, request_id: int) -> Sequence | None:
        sequence = self._running.pop(request_id, None) or self._waiting.pop(request_id, None)
        if sequence is not None and sequence.track is not None:
            self._pool.release(sequence.pages)
            self._free_seq_slots.append(sequence.track.seq_slot)
            sequence.track = None
        return sequence

    def plan(self) -> list[Work]:
        decoding = [sequence for sequence in self._running.values() if not sequence.unread]
        drafts = self._drafts(len(decoding), bool(self._prefilling() or self._admissible()))
        self._short_of_pages = False
        plan = [work for sequence in decoding if (work := self._decode(sequence, drafts))]
        budget = self._prefill_chunk
        while budget and (sequence := self._prefilling() or self._admit()):
            reads, cached = min(sequence.unread, budget), len(sequence.tokens) - sequence.unread
            sequence.unread -= reads
            budget -= reads
            plan.append(self._launch(sequence, reads, 0, cached, cached))
            self._publish(sequence, cached + reads)
        return plan

    def commit(self, plan: list[Work], outcomes: list[StepOutput]) -> list[Update]:
        updates = []
        for work, outcome in zip(plan, outcomes, strict=True):
            sequence = self._running.get(work.request_id)
            if sequence is None or sequence.track is not work.track:
                continue  # it stopped, or was cancelled or preempted, while this step ran
            if work.samples:
                sequence.in_flight.pop(0)
            update = sequence.commit(outcome)
            if update.token_ids:
                updates.append(update)
                self._publish(sequence, len(sequence.tokens) - 1)
                self._drafted += outcome.nodes
                self._accepted += len(update.token_ids) - 1
            if update.completion:
                self.remove(work.request_id)
        return updates

    def _prefilling(self) -> Sequence | None:
        """Return the sequence in mid-prefill. Prompts go in order, so it is the youngest."""
        youngest = next(reversed(self._running.values()), None)
        return youngest if youngest is not None and youngest.unread else None

    def _admissible(self) -> Sequence | None:
        """Return the oldest waiting sequence, if the batch and the cache have room for it."""
        if not self._waiting or self._short_of_pages or len(self._running) >= self._max_batch_size:
            return None
        sequence = next(iter(self._waiting.values()))
        fits = self._pool.can_hold(len(sequence.tokens), self._cached_pages(sequence))
        return sequence if fits else None

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        """Look a sequence up in the prefix cache. Its last token must be read, for the logits."""
        if sequence.keys is None or sequence.needs_every_state:
            return []
        return self._pool.find(sequence.keys.between(sequence.tokens, 0, len(sequence.tokens) - 1))

    def _publish(self, sequence: Sequence, positions: int) -> None:
        """Put the whole pages among a sequence's first `positions` in the prefix cache."""
        if sequence.keys is not None:
            for key in sequence.keys.between(sequence.tokens, sequence.published, positions):
                self._pool.publish(sequence.pages[sequence.published], key)
                sequence.published += 1

    def _decode(self, sequence: Sequence, drafts: int) -> Work | None:
        # Steps in flight leave the length uncertain: slots follow the most, drafts the least.
        least = len(sequence.tokens) + len(sequence.in_flight)
        most = len(sequence.tokens) + sum(sequence.in_flight)
        if sequence.track is None or least >= sequence.limit:
            return None
        drafts = min(drafts, sequence.limit - least - 1)
        slots = min(most + drafts, sequence.limit - 1)
        while not self._pool.grow(sequence.pages, slots):
            self._short_of_pages = True
            youngest = next(reversed(self._running.values()))
            # Waiting loses no work, and a step in flight may yet end the sequence or need less.
            if youngest is sequence or sequence.in_flight:
                return None
            self._preempt(youngest)
        return self._launch(sequence, 1, drafts, least - 1, most - 1)

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence.request_id)
        self.add(sequence)
        self._waiting.move_to_end(sequence.request_id, last=False)
        self.preemptions += 1

    def _admit(self) -> Sequence | None:
        if sequence := self._admissible():
            self._running[sequence.request_id] = self._waiting.pop(sequence.request_id)
            self._pool.hold(sequence.pages, self._cached_pages(sequence))
            sequence.published = len(sequence.pages)
            cached = sequence.published * self._pool.page_size
            self._pool.grow(sequence.pages, len(sequence.tokens))
            if self._prefix_cache and sequence.cached_tokens is None:
                sequence.cached_tokens = cached
                self._queried += len(sequence.tokens)
                self._cached += cached
            seq_slots = self._free_seq_slots
            sequence.start(seq_slots.pop() if seq_slots else len(self._running) - 1, cached)
        return sequence

    def _launch(self, sequence: Sequence, reads: int, drafts: int, least: int, most: int) -> Work:
        assert sequence.track is not None
        samples = not sequence.unread
        if samples:
            sequence.in_flight.append(1 + drafts)
        pages = tuple(sequence.pages)
        return Work(sequence.request_id, sequence.track, pages, reads, drafts, samples, least, most)
