"""The gaps within replies: a request's as it is stored, and the distributions of a whole run.

A run can have hundreds of millions of tokens, so they are kept only in requests.jsonl.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadgen_harness.folder import read_chunks
from loadgen_harness.result import PERCENTILES, LatencyStats, StoredChunks, Window

_BATCH = 50_000


def stored_chunks(times: Sequence[float], tokens: Sequence[int]) -> dict[str, object]:
    """Return the keys of `StoredChunks` for a reply's chunks."""
    gaps = {"chunk_gaps_ms": [round(1e6 * (b - a)) / 1000 for a, b in pairwise(times)]}
    return gaps | ({} if sum(tokens) == len(tokens) else {"chunk_tokens": list(tokens)})


class _Histogram:
    """Counts each whole microsecond, which is as exact as the stored times."""

    def __init__(self) -> None:
        self._values: NDArray[Any] = np.zeros(0)
        self._counts: NDArray[Any] = np.zeros(0)
        self._sum_ms = 0.0

    def add(self, ms: NDArray[Any], counts: NDArray[Any]) -> None:
        self._sum_ms += float((ms * counts).sum())
        values = np.concatenate([self._values, ms.round(3)])
        self._values, bins = np.unique(values, return_inverse=True)
        self._counts = np.bincount(bins, np.concatenate([self._counts, counts]))

    def stats(self) -> LatencyStats | None:
        if not (total := self._counts.sum()):
            return None
        up_to = np.cumsum(self._counts)
        ranks = {
            name: float(self._values[np.searchsorted(up_to, int(total * share), side="right")])
            for name, share in PERCENTILES.items()
        }
        mean = round(self._sum_ms / float(total), 6)
        return LatencyStats(mean=mean, max=float(self._values[-1]), **ranks)


def gap_stats(replies: Iterable[StoredChunks]) -> tuple[LatencyStats | None, LatencyStats | None]:
    """Return ITL and the chunk gaps. For ITL, a gap that brings m tokens is m gaps of a mth."""
    itl, raw = _Histogram(), _Histogram()
    gaps: list[float] = []
    tokens: list[int] = []
    for reply in chain(replies, [None]):
        if reply:
            gaps += reply.chunk_gaps_ms
            tokens += reply.tokens[1:]
        if gaps and (reply is None or len(gaps) >= _BATCH):
            ms, counts = np.array(gaps), np.array(tokens)
            itl.add(ms / counts, counts)
            raw.add(ms, np.ones(len(ms)))
            gaps, tokens = [], []
    return itl.stats(), raw.stats()


def read_gap_stats(
    folder: Path, window: Window | None = None
) -> tuple[LatencyStats | None, LatencyStats | None]:
    replies = read_chunks(folder)
    return gap_stats(each for each in replies if not window or window.holds(each.scheduled_s))
