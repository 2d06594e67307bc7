"""One pass's rows: their positions, their cache slots, and the batches in which they attend."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtp_engine.torch.device import Device

PAGE_SIZE = 16
SHORT_ROWS = 16
"""Spans up to this long, which is to say decoding ones, attend in batches."""
_BATCH_PAGES_ON_CPU, _BATCH_PAGES = 256, 8192
"""The most that one batch gathers. On a CPU the copy should stay in the processor's cache."""


class TorchSpan(NamedTuple):
    """Consecutive rows of one sequence. Only the device knows the position of the first."""

    rows: int
    pages: Sequence[int]
    end: int
    """A row at this position or later is surplus: a draft that would pass the reply's limit."""
    seq_slot: int = 0
    """Where the sequence's recurrent state is, if the model has any."""

    @property
    def width(self) -> int:
        """The span's length in pages."""
        return -(-self.end // PAGE_SIZE)


class AttentionBatch:
    """Consecutive spans with the same number of rows, padded to the same number of pages."""

    def __init__(self, rows: slice, positions: Tensor, tables: Tensor) -> None:
        self.rows, self.pages = rows, tables.flatten()
        self.spans, width = tables.shape
        self._positions = positions[rows].view(self.spans, 1, -1, 1)
        self._keys = width * PAGE_SIZE
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return the [span, 1, row, key] mask, to be added to the scores."""
        if window not in self._masks:
            keys = torch.arange(self._keys, device=self.pages.device)
            hidden = keys > self._positions  # their difference would take 8 bytes for each score
            if window is not None:
                hidden |= keys <= self._positions - window
            zeros = torch.zeros_like(hidden, dtype=dtype)
            self._masks[window] = zeros.masked_fill_(hidden, -torch.inf)
        return self._masks[window].to(dtype)


class Layout:
    """A pass's row layout. Pages count from 1: page 0 is padding, and takes surplus rows."""

    def __init__(self, device: Device, spans: Sequence[TorchSpan], starts: Tensor) -> None:
        self.spans, self.starts = spans, starts
        counts = [span.rows for span in spans]
        self.first_rows: list[int] = np.cumsum([0, *counts]).tolist()
        """By span, and then the number of rows."""
        pages = np.full((len(spans), max(span.width for span in spans)), -1)
        for table, span in zip(pages, spans, strict=True):
            table[: span.width] = span.pages[: span.width]
        self.owners, offsets, ends, tables = device.integers(
            np.repeat(range(len(spans)), counts),
            np.concatenate([np.arange(count) for count in counts]),
            np.repeat([span.end for span in spans], counts),
            pages + 1,
        )
        tables, wanted = tables.view(pages.shape), starts[self.owners] + offsets
        self.positions = torch.minimum(wanted, ends - 1)
        page = tables[self.owners, self.positions // PAGE_SIZE] * (wanted < ends)
        self.slots = page * PAGE_SIZE + self.positions % PAGE_SIZE
        most_pages = _BATCH_PAGES_ON_CPU if device.name == "cpu" else _BATCH_PAGES
        self.batches = [
            AttentionBatch(
                slice(self.first_rows[first], self.first_rows[last]),
                self.positions,
                tables[first:last, :width],
            )
            for first, last, width in _batched(spans, most_pages)
        ]


def _batched(spans: Sequence[TorchSpan], most_pages: int) -> Iterator[tuple[int, int, int]]:
    """Yield each batch's range of spans and its width. Spans sorted by size make the fewest."""
    first = width = used = 0
    for index, span in enumerate(spans):
        padded = (index - first + 1) * max(width, span.width)
        is_alike = span.rows == spans[first].rows <= SHORT_ROWS
        is_cheap = padded <= min(most_pages, 2 * (used + span.width) + most_pages // 8)
        if index and not (is_alike and is_cheap):
            yield first, index, width
            first, width, used = index, 0, 0
        width, used = max(width, span.width), used + span.width
    yield first, len(spans), width
