"""Read the timestamps and pauses of traces and conversations."""

import math
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dataset.columns.record import RecordColumns

MILLISECOND = 0.001
TIMESTAMPS = {"timestamp": MILLISECOND, "arrival_time": 1.0}
PAUSES = {"delay": MILLISECOND, "delay_seconds": 1.0, "think_time": 1.0}
"""Each column's unit, in seconds."""
_LATEST = 1e19
_LONG_PAUSE_S = 600


def as_seconds(value: Any, unit: float) -> float | None:
    """Read a number of units, or an ISO 8601 time. Return None for anything else."""
    with suppress(ValueError, TypeError, OverflowError):
        number = float(value)
        return number * unit if 0 <= number < _LATEST and not isinstance(value, bool) else None
    with suppress(ValueError):
        time = datetime.fromisoformat(str(value).strip())
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return None


def read_seconds(columns: RecordColumns, column: str, unit: float = 1.0) -> float:
    """Read a time, which is NaN if the column is empty."""
    if not columns.filled([column]):
        return math.nan
    seconds = as_seconds(value := columns.get(column), unit)
    if seconds is None:
        columns.fail(
            f"`{column}` must be a number from 0 up, such as 1.5, or a time such as "
            f"2025-01-31 18:15:46.68, not {value!r:.40}"
        )
    return seconds


def read_pause(columns: RecordColumns) -> float:
    for column in columns.filled(PAUSES)[:1]:
        columns.use("think time", column)
        return read_seconds(columns, column, PAUSES[column])
    return 0.0


def duration_note(times: ArrayLike) -> str:
    """Give a trace's length, and any pause so long that a replay would seem to hang."""
    known = np.sort(np.asarray(times)[~np.isnan(times)])
    pause_s = np.diff(known).max(initial=0)
    pause = f", with no request for {pause_s:,.0f} s in a row" if pause_s >= _LONG_PAUSE_S else ""
    return f"Its timestamps span {known[-1] - known[0]:,.1f} s{pause}"
