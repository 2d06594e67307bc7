"""When each event of a reply arrived, and how many of the reply's tokens it brought."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import lt, sub

from backends import Chunk
from backends.server_chunk import ServerChunk


@dataclass(slots=True)
class Arrivals:
    """Each of the first four lists has an item for each event that had ids or text."""

    times: list[float] = field(default_factory=list)
    id_counts: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    running_counts: list[int] = field(default_factory=list)
    token_ends: Sequence[int] = ()
    """Where each token ends in the reasoning and the text, if they were tokenized."""

    def add(self, chunk: Chunk, now: float) -> None:
        if chunk.arrivals:
            times, counts = zip(*chunk.arrivals, strict=True)
        elif chunk.token_ids or chunk.text or chunk.reasoning:
            times, counts = (chunk.received_at or now,), (len(chunk.token_ids),)
        else:
            return
        self.times += times
        self.id_counts += counts
        if isinstance(chunk, ServerChunk):
            self.lengths += chunk.lengths
            self.running_counts += chunk.running_counts
        else:
            self.lengths += [(len(chunk.text) + len(chunk.reasoning)) // len(times)] * len(times)
            self.running_counts += [0] * len(times)

    def cut(self, ids_kept: int, total: int) -> None:
        """Drop the events after the one that completed `ids_kept` ids, and end at `total`."""
        last = bisect_right(list(accumulate(self.id_counts)), ids_kept - 1)
        self.id_counts[last:] = [total - sum(self.id_counts[:last])]
        del self.times[last + 1 :], self.lengths[last + 1 :], self.running_counts[last + 1 :]

    def chunks(
        self, total: int, done_at: float, *, stopped: bool, hidden: int
    ) -> tuple[list[float], list[int]]:
        """Share `total` tokens among the events, and join the events that came together.

        `hidden` tokens of reasoning came before the first event. Those that no event brought,
        such as a stop token, came with the finish reason, at `done_at`.
        """
        if not self.times:
            return [], []
        counts = self._from_ids(total, stopped) or self._from_usage(total)
        counts = counts or self._from_text(total, stopped, hidden)
        times = self.times
        if rest := total - sum(counts):
            times, counts = [*times, max(done_at, times[-1])], [*counts, rest]
        if all(counts) and all(map(lt, times, times[1:])):
            return times, counts
        joined: dict[float, int] = {}
        for time, count in zip(accumulate(times, max), counts, strict=True):
            if count:
                joined[time] = joined.get(time, 0) + count
        return list(joined), list(joined.values())

    def _from_ids(self, total: int, stopped: bool) -> list[int] | None:
        counts = self.id_counts
        return counts if counts[0] and 0 <= total - sum(counts) <= stopped else None

    def _from_usage(self, total: int) -> list[int] | None:
        so_far = [0, *self.running_counts]
        if so_far[-1] == so_far[-2] > 0:  # The last event has the final usage, or none.
            so_far[-1] = total
        counts = list(map(sub, so_far[1:], so_far))
        return counts if min(counts) > 0 and so_far[-1] <= total else None

    def _from_text(self, total: int, stopped: bool, hidden: int) -> list[int]:
        """Go by the tokenizer's offsets, or else by the number of characters."""
        events = len(self.times)
        hidden = hidden if hidden <= total - events else 0
        streamed = total - hidden
        if stopped and streamed > 1 and streamed != events:
            streamed -= streamed > len(self.token_ends) or streamed == events + 1
        shares = list(accumulate(self.lengths))
        if self.token_ends:
            shares = [bisect_right(self.token_ends, length) for length in shares]
        # An event has a whole token, unless there are more events than tokens.
        least, scale = int(streamed >= events), streamed / (shares[-1] or 1)
        so_far = [0]
        for later, share in zip(range(events - 1, 0, -1), shares, strict=False):
            wanted = max(round(share * scale), so_far[-1] + least, 1)
            so_far.append(min(wanted, streamed - later * least))
        counts = [after - before for before, after in pairwise([*so_far, streamed])]
        counts[0] += hidden
        return counts
