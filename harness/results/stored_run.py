"""Open a run folder for `report` and `compare`, however the run ended."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from harness.results.metrics import Limits, by_endpoint, goodput, latency_stats, measure
from loadgen_harness.findings import Finding
from loadgen_harness.folder import REQUESTS, RESULT, SAMPLES, read_requests, read_result
from loadgen_harness.mlperf_files import DETAIL_LOG
from loadgen_harness.result import ClientCost, Mode, RequestRecord, RunResult
from submission_checker.detail_log import LogError, read_detail_log

Column = NDArray[Any]
_NO_LIMITS = Limits(None, None)


@dataclass(frozen=True, slots=True)
class Requests:
    """Records as columns, in the order in which they were scheduled. None becomes NaN."""

    sample: Column
    scheduled_s: Column
    sent_s: Column
    first_token_s: Column
    done_s: Column
    input_tokens: Column
    output_tokens: Column
    completed: Column
    ttft_ms: Column
    tpot_ms: Column
    latency_ms: Column
    send_lag_ms: Column
    within_limits: Column

    @classmethod
    def of(cls, rows: Sequence[RequestRecord], limits: Limits = _NO_LIMITS) -> Self:
        rows = sorted(rows, key=lambda row: (row.scheduled_s, row.sent_s))
        kinds = {"sample": int, "completed": bool}
        columns = {
            field.name: np.array(
                [getattr(r, field.name) for r in rows], kinds.get(field.name, float)
            )
            for field in fields(cls)[:-1]
        }
        within = np.array([not any(limits.missed_by(row)) for row in rows], bool)
        return cls(**columns, within_limits=within)

    def __len__(self) -> int:
        return len(self.sample)

    def __getitem__(self, which: Column) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    def values_of(self, metric: str) -> Column:
        """Return a metric's values that exist. A reply of one token has no TPOT."""
        values: Column = getattr(self, metric)
        return values[~np.isnan(values)]

    def tokens_by(self, times: Column) -> Column:
        """Count the output tokens up to each time, spreading a reply's evenly over its decoding."""
        good = self[self.completed]
        span = np.maximum(good.done_s - good.first_token_s, 1e-6 * max(times[-1], 1e-3))
        return _cumulative(times, good.done_s - span, good.done_s, good.output_tokens / span)

    def mean_in_flight(self, edges: Column) -> Column:
        """Average the requests in flight over each time window between two edges."""
        return np.diff(_cumulative(edges, self.sent_s, self.done_s, 1.0)) / np.diff(edges)

    def mean_unsent(self, edges: Column) -> Column:
        return np.diff(_cumulative(edges, self.scheduled_s, self.sent_s, 1.0)) / np.diff(edges)


def _cumulative(times: Column, starts: Column, ends: Column, rates: Column | float) -> Column:
    """Sum, at each time, amounts that each grow at their own rate from their start to their end."""
    rates = np.broadcast_to(rates, starts.shape)
    knots, changes = np.concatenate([starts, ends]), np.concatenate([rates, -rates])
    order = np.argsort(knots, kind="stable")
    knots, slopes = knots[order], np.cumsum(changes[order])
    if not len(knots):
        return np.zeros(len(times))
    totals = np.concatenate([[0], np.cumsum(np.maximum(slopes[:-1], 0) * np.diff(knots))])
    return np.asarray(np.interp(times, knots, totals))


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    result: RunResult
    records: list[RequestRecord]
    """The requests since the last `--resume`. Earlier ones count time from another start."""

    @cached_property
    def requests(self) -> Requests:
        return Requests.of(self.records, self.limits)

    @property
    def measured(self) -> Requests:
        return self.requests

    @cached_property
    def completed(self) -> Requests:
        return self.requests[self.requests.completed]

    def times_ms(self, key: str) -> Column:
        return self.completed.values_of(key)

    @property
    def limits(self) -> Limits:
        return Limits(self.limit_ms("TTFT"), self.limit_ms("TPOT"))

    @property
    def limit_rank(self) -> float:
        """The percentile that the limits apply to."""
        return 99

    def at_rank(self, name: str, rank: float) -> float | None:
        """Return a percentile of TTFT, TPOT or latency, in ms."""
        stats = getattr(self.result, f"{name.lower()}_ms")
        return float(getattr(stats, f"p{rank:g}")) if stats else None

    @cached_property
    def goodput_per_s(self) -> float | None:
        if self.limits == _NO_LIMITS or not (self.result.requests_per_s and self.records):
            return None
        return goodput(self.records, self.limits)[1]

    @property
    def concurrency(self) -> int | None:
        """The users of a closed loop."""
        return self.result.settings.get("concurrency")

    @property
    def arrival_rate(self) -> float | None:
        """The requests a second that were asked for, where they arrive on a schedule."""
        is_paced = self.result.scenario in ("Server", "Interactive")
        return self.load.get("target_qps") if is_paced else None

    @property
    def scenario(self) -> str:
        """The scenario. A closed loop has none, though earlier sweeps ran theirs as Offline."""
        return "closed loop" if self.concurrency else self.result.scenario

    @property
    def load_text(self) -> str:
        if self.concurrency:
            return f"concurrency {self.concurrency:,}"
        rate = f" at {self.arrival_rate:g} requests/s" if self.arrival_rate else ""
        return self.result.scenario + rate

    @cached_property
    def date(self) -> str:
        """When the run began, or nothing if that is unknown."""
        with suppress(LogError, ValueError):
            stamp = read_detail_log(self.folder / DETAIL_LOG).values.get("test_datetime")
            return f"{datetime.fromisoformat(str(stamp)).astimezone(UTC):%Y-%m-%d %H:%M} UTC"
        return ""

    @property
    def load(self) -> dict[str, Any]:
        return self.result.settings.get("loadgen") or {}

    @property
    def is_burst(self) -> bool:
        """Whether every request was due at the start, as in Offline but not in a sweep."""
        return self.result.scenario == "Offline" and not self.concurrency

    def limit_ms(self, name: str) -> float | None:
        """Return the limit on TTFT or TPOT, if one applies."""
        limit = self.load.get(f"{name.lower()}_limit_ms")
        return limit if self.result.is_timed else None


def open_run(folder: Path) -> StoredRun:
    records = read_requests(folder)
    if (folder / RESULT).exists():
        result = _warn_of_lost_requests(read_result(folder), len(records))
    else:
        result = _unfinished(records, "accuracy" if (folder / SAMPLES).exists() else "performance")
    return StoredRun(folder, result, records[result.resumed :])


def _warn_of_lost_requests(result: RunResult, found: int) -> RunResult:
    if found >= (counted := result.request_counts.completed + result.request_counts.failed):
        return result
    warning = Finding(
        "lost_requests",
        f"{REQUESTS} holds {found:,} of the {counted:,} requests that {RESULT} counts, so charts, "
        "goodput and intervals leave out the rest. Use the file as the run wrote it",
    )
    return structs.replace(result, warnings=[warning, *result.warnings])


def _unfinished(records: list[RequestRecord], mode: Mode) -> RunResult:
    """Build a result from the records of a run that wrote no result.json."""
    metrics = measure(records, whole=False)
    lag = latency_stats(record.send_lag_ms for record in records)
    reason = f"there is no {RESULT}: the run was killed, or is still going"
    return RunResult(
        benchmark="",
        scenario="",
        mode=mode,
        backend="",
        model="",
        status="interrupted",
        reasons=[Finding("no_result", reason)],
        deviations=[],
        **vars(metrics),
        endpoints=by_endpoint(records, metrics),
        speculation=None,
        client=ClientCost(cpu_s=0, peak_rss_mib=0, send_lag_ms=lag),
        settings={},
        system={},
    )
