"""Draft a chain of tokens with the head, and verify a chain or a tree against the target."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from mtp_engine.lookup import continuation
from mtp_engine.runner import DraftHead, HostRunner, Span
from mtp_engine.types import Floats
from mtp_engine.work import Track, Work

DEFAULT_STEPS = 3


class Drafts(NamedTuple):
    """The drafts of one sequence. Row 0 is its last known token, and row i + 1 is `tokens[i]`."""

    tokens: list[int]
    parents: Sequence[int]
    """The row that each draft follows, which is an earlier one."""

    @classmethod
    def chain(cls, tokens: list[int]) -> "Drafts":
        return cls(tokens, range(len(tokens)))

    def masks(self) -> list[int]:
        """Return each row's mask for a `Span`, which hides all drafts but its ancestors."""
        masks = [0]
        for row, parent in enumerate(self.parents, start=1):
            between = row - parent - 1
            masks.append(masks[parent] << (between + 1) | (1 << between) - 1)
        return masks

    def depth(self) -> int:
        return max(row - mask.bit_count() for row, mask in enumerate(self.masks()))


def room_for_drafts(work: Work) -> int:
    return min(work.drafts, work.track.limit - len(work.track.tokens) - 1)


def draft_count(steps: int | None, cheap_rows: int, decoding: int, has_prefill: bool) -> int:
    """Return `steps`. Without it, draft fewer as the batch grows, and none beside prefill."""
    if steps is not None:
        return steps
    spare = 0 if has_prefill else cheap_rows // max(decoding, 1) - 1
    return min(max(spare, 0), DEFAULT_STEPS)


def propose(runner: HostRunner, plan: Sequence[Work], look_up: bool) -> list[Drafts]:
    """Draft each sequence's tokens greedily with the head.

    With `look_up`, a chain that reaches text seen before is finished by copying, without the head.
    """
    drafts: list[list[int]] = [[] for _ in plan]
    counts = list(map(room_for_drafts, plan))

    def needs_head(i: int) -> bool:
        if look_up and (missing := counts[i] - len(drafts[i])) > 0:
            drafts[i] += continuation(plan[i].track.tokens + drafts[i], missing)
        return len(drafts[i]) < counts[i]

    head, active = runner.head, list(filter(needs_head, range(len(plan))))
    if head is None or not active:
        return list(map(Drafts.chain, drafts))
    caught_up = (catch_up(head, plan[i], runner.capacity.rows) for i in active)
    spans, features = zip(*caught_up, strict=True)
    tokens, states = head.draft(spans, np.concatenate(features))
    while True:
        for i, token in zip(active, tokens, strict=True):
            drafts[i].append(token)
        going_on = [row for row, i in enumerate(active) if needs_head(i)]
        if not going_on:
            return list(map(Drafts.chain, drafts))
        active = [active[row] for row in going_on]
        # These rows come from guessed states. `head_cached` stays behind them, so the next
        # catch-up overwrites them, even where the guess was right.
        chained = [
            Span(drafts[i][-1:], plan[i].track.cached + len(drafts[i]) - 1, plan[i].pages, 1)
            for i in active
        ]
        tokens, states = head.chain(chained, states[going_on])


def catch_up(head: DraftHead, work: Work, max_rows: int) -> tuple[Span, Floats]:
    """Return the rows that the head has not seen. Of many, ingest all but the last here."""
    track = work.track
    features = np.concatenate(track.features)
    track.features.clear()

    def take(count: int, outputs: int) -> tuple[Span, Floats]:
        nonlocal features
        start = track.head_cached
        track.head_cached += count
        taken, features = features[:count], features[count:]
        return Span(track.tokens[start + 1 : start + 1 + count], start, work.pages, outputs), taken

    if len(features) > work.drafts + 1:
        while len(features) > 1:
            span, taken = take(min(len(features) - 1, max_rows), outputs=0)
            head.ingest([span], taken)
    return take(len(features), outputs=1)


def fill_whole_pages(runner: HostRunner, work: Work) -> None:
    """Let the head read the pages that a step has completed, before another sequence shares them.

    That one would not have the target's features, so it could not fill in the head's entries.
    """
    track, capacity = work.track, runner.capacity
    start, end = track.head_cached, track.cached - track.cached % capacity.page_size
    if runner.head is None or not track.shares_pages or end <= start:
        return
    features = np.concatenate(track.features)
    for first in range(start, end, capacity.rows):
        last = min(first + capacity.rows, end)
        span = Span(track.tokens[first + 1 : last + 1], first, work.pages, 0)
        runner.head.ingest([span], features[first - start : last - start])
    track.head_cached = min(end, track.cached - 1)  # the next draft comes from the last row
    track.features[:] = [features[track.head_cached - start :]]


def accept(track: Track, drafts: Drafts, logits: Floats) -> tuple[list[int], list[int]]:
    """Draw the target's token for a row, and go on only if a draft after that row equals it.

    Return the tokens and the rows that gave them. For a chain this is rejection sampling with a
    draft distribution that is all on one token: the draft stands with the target's probability for
    it, and otherwise the rest of that distribution decides.
    """
    index = len(track.tokens) - track.prompt_length
    edges = zip(drafts.parents, drafts.tokens, strict=True)
    children = {edge: row for row, edge in enumerate(edges, start=1)}
    tokens: list[int] = []
    rows = [0]
    while True:
        text = chain(track.tokens, tokens)
        tokens.append(track.sampler.choose(logits[rows[-1]], index + len(tokens), text))
        if (child := children.get((rows[-1], tokens[-1]))) is None:
            return tokens, rows
        rows.append(child)
