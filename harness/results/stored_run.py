"""Open a run folder for `report` and `compare`, however the run ended."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec import convert, structs
from numpy.typing import NDArray

from harness.results.client_run import open_client_run
from harness.results.metrics import (
    Limits,
    by_endpoint,
    latency_stats,
    measure,
    measure_goodput,
    percentile,
)
from loadgen_harness.client_events import is_client_run
from loadgen_harness.errors import FileError
from loadgen_harness.files import open_text
from loadgen_harness.findings import Finding
from loadgen_harness.folder import (
    REQUESTS,
    RESULT,
    SAMPLES,
    read_requests,
    read_result,
)
from loadgen_harness.mlperf_files import DETAIL_LOG
from loadgen_harness.result import (
    BENCH,
    ClientCost,
    Goodput,
    Mode,
    RequestRecord,
    RunResult,
    StoredChunks,
)
from loadgen_harness.stored import read_lines
from submission_checker.detail_log import LogError, read_detail_log

Column = NDArray[Any]
_NO_LIMITS = Limits(None, None)
_MOST_GAPS = 2_000_000
_NOTABLE_TOKENS_PER_CHUNK = 1.02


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
    def of(cls, rows: Iterable[RequestRecord], limits: Limits = _NO_LIMITS) -> Self:
        """Read the rows one at a time, since a million records take far more memory than this."""
        names = [field.name for field in fields(cls)]
        values_of = attrgetter(*names[:-1])
        kinds = {"sample": int, "completed": bool, "within_limits": bool}
        table = np.fromiter(
            ((*values_of(row), not any(limits.missed_by(row))) for row in rows),
            [(name, kinds.get(name, float)) for name in names],
        )
        order = np.lexsort((table["sent_s"], table["scheduled_s"]))
        return cls(*(table[name][order] for name in names))

    def __len__(self) -> int:
        return len(self.sample)

    def __getitem__(self, which: Column) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    def values_of(self, metric: str) -> Column:
        """Return a metric's values that exist. A reply of one token has no TPOT."""
        values: Column = getattr(self, metric)
        return values[~np.isnan(values)]

    def tokens_by(self, times: Column, *, from_due: bool = False) -> Column:
        """Count the output tokens up to each time, spreading a reply's evenly over its decoding.

        With `from_due` they are spread over its whole latency.
        """
        good = self[self.completed]
        start_s = good.scheduled_s if from_due else good.first_token_s
        span = np.maximum(good.done_s - start_s, 1e-6 * max(times[-1], 1e-3))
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


@dataclass(frozen=True, slots=True)
class Gaps:
    """The gaps within the measured replies, in the order of the requests' arrival."""

    itl_ms: Column
    chunk_gap_ms: Column
    every: int
    """They are those of every nth request, to bound a long run's memory."""


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    result: RunResult
    requests: Requests
    """The requests since the last `--resume`. Earlier ones count time from another start."""
    failures: dict[str, list[int]]
    """The samples of those that failed, by error."""

    @cached_property
    def records(self) -> list[RequestRecord]:
        if is_client_run(self.folder):
            return open_client_run(self.folder)[1]
        return read_requests(self.folder)[self.result.resumed :]

    @cached_property
    def measured(self) -> Requests:
        """The requests that were due in the window, or all if the run has none."""
        if not (window := self.result.window):
            return self.requests
        due_s = self.requests.scheduled_s
        return self.requests[(window.start_s <= due_s) & (due_s <= window.end_s)]

    @cached_property
    def completed(self) -> Requests:
        """The measured requests that completed, of which the run's times are."""
        return self.measured[self.measured.completed]

    @cached_property
    def gaps(self) -> Gaps:
        result, window = self.result, self.result.window
        every = result.tokens.output // _MOST_GAPS + 1
        replies = _sample_chunks(self.folder, result.resumed, every) if result.itl_ms else ()
        due = (each for each in replies if not window or window.holds(each.scheduled_s))
        kept = sorted(due, key=attrgetter("scheduled_s"))
        ms = np.array([gap for each in kept for gap in each.chunk_gaps_ms], float)
        tokens = np.array([count for each in kept for count in each.tokens[1:]], int)
        return Gaps(np.repeat(ms / tokens, tokens), ms, every)

    def times_ms(self, key: str) -> Column:
        """Return the values of which the result's `key`, such as `ttft_ms`, is the summary."""
        if key in ("itl_ms", "chunk_gap_ms"):
            return np.asarray(getattr(self.gaps, key))
        return self.completed.values_of(key)

    def at_rank(self, name: str, rank: float) -> float | None:
        """Return a percentile of TTFT, TPOT or latency, in ms."""
        key = f"{name.lower()}_ms"
        if (stored := getattr(getattr(self.result, key), f"p{rank:g}", None)) is not None:
            return float(stored)
        ms = np.sort(self.times_ms(key)).tolist()
        return percentile(ms, rank / 100) if ms else None

    @property
    def limits(self) -> Limits:
        return _limits(self.result)

    def limit_ms(self, name: str) -> float | None:
        """Return the limit on TTFT, TPOT or latency, if one applies."""
        return self.result.limits_ms.get(name.lower())

    @property
    def limit_rank(self) -> float:
        """The percentile that the limits apply to."""
        return float((self.result.settings.get("limits") or {}).get("percentile") or 99)

    @cached_property
    def goodput(self) -> Goodput | None:
        """The stored goodput. Earlier releases stored none, so theirs is computed."""
        result = self.result
        if result.goodput or not (result.limits_ms and result.requests_per_s):
            return result.goodput
        return measure_goodput(self.records, self.limits, result.window)

    @property
    def concurrency(self) -> int | None:
        """The users of a closed loop, or the level of a sweep."""
        return self.result.settings.get("concurrency")

    @property
    def scenario(self) -> str:
        """The scenario. A sweep's levels store Offline, though they run as bench does."""
        return BENCH if self.concurrency else self.result.scenario

    @property
    def arrival_rate(self) -> float | None:
        """The requests a second that were asked for, where they arrive at a fixed rate."""
        settings = self.result.settings
        if self.result.scenario in ("Server", "Interactive"):
            return (settings.get("loadgen") or {}).get("target_qps")
        return None if (rate := settings.get("request_rate")) == "inf" else rate

    @property
    def is_closed_loop(self) -> bool:
        return bool(self.concurrency) and not (
            self.arrival_rate or self.result.settings.get("replay")
        )

    @property
    def is_burst(self) -> bool:
        """Whether every request was due at the start, as in Offline but not in a sweep."""
        is_unpaced = self.result.settings.get("request_rate") == "inf"
        return (self.result.scenario == "Offline" or is_unpaced) and not self.concurrency

    @property
    def load_text(self) -> str:
        if text := self.result.settings.get("load"):
            return str(text)
        if self.concurrency:
            return f"concurrency {self.concurrency:,}"
        rate = f" at {self.arrival_rate:g} requests/s" if self.arrival_rate else ""
        return self.result.scenario + rate

    @cached_property
    def date(self) -> str:
        """When it ran, or nothing if that is unknown. Earlier releases left that to LoadGen."""
        with suppress(LogError, ValueError):
            stamp = self.result.date or read_detail_log(self.folder / DETAIL_LOG).values.get(
                "test_datetime"
            )
            return f"{datetime.fromisoformat(str(stamp)).astimezone(UTC):%Y-%m-%d %H:%M} UTC"
        return ""


def open_run(folder: Path) -> StoredRun:
    if is_client_run(folder):
        result, records = open_client_run(folder)
        return StoredRun(folder, result, Requests.of(records), {})
    if (folder / RESULT).exists():
        result = read_result(folder)
    else:
        is_accuracy = (folder / SAMPLES).exists()
        result = _unfinished(read_requests(folder), "accuracy" if is_accuracy else "performance")
    failures, found = defaultdict(list), 0

    def since_resume() -> Iterator[RequestRecord]:
        nonlocal found
        for found, record in enumerate(read_lines(folder / REQUESTS, RequestRecord), start=1):
            if found > result.resumed:
                if record.error is not None:
                    failures[record.error].append(record.sample)
                yield record

    requests = Requests.of(since_resume(), _limits(result))
    return StoredRun(folder, _warn_of_lost_requests(result, found), requests, dict(failures))


def _sample_chunks(folder: Path, start: int, every: int) -> Iterator[StoredChunks]:
    """Parse only every nth line, since the gaps are most of a long run's file."""
    if not (path := folder / REQUESTS).exists():
        return
    with open_text(path, errors="replace") as file:
        for number, line in islice(enumerate(file, start=1), start, None, every):
            try:
                chunks = convert(json.loads(line), StoredChunks)
                if len(chunks.tokens) != len(chunks.chunk_gaps_ms) + 1:
                    raise ValueError("chunk_tokens does not match chunk_gaps_ms")
                yield chunks
            except ValueError as error:
                if line.strip() and line.endswith("\n"):  # A kill may cut the last line short.
                    remedy = "Use the file as the run wrote it"
                    raise FileError(f"{path}:{number}: is damaged ({error}). {remedy}.") from error


def has_long_chunks(result: RunResult) -> bool:
    """Whether enough chunks held several tokens for their gaps to differ from ITL."""
    itl, raw = result.itl_ms, result.chunk_gap_ms
    return bool(itl and raw and raw.mean > _NOTABLE_TOKENS_PER_CHUNK * itl.mean)


def _limits(result: RunResult) -> Limits:
    return Limits(*map(result.limits_ms.get, ("ttft", "tpot", "latency")))


def _warn_of_lost_requests(result: RunResult, found: int) -> RunResult:
    if found >= (counted := result.request_counts.completed + result.request_counts.failed):
        return result
    warning = Finding(
        "lost_requests",
        f"{REQUESTS} holds {found:,} of the {counted:,} requests that {RESULT} counts, so charts "
        "and intervals leave out the rest. Use the file as the run wrote it",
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
