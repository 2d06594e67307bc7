"""The metrics of a run, each defined once. Those of one request are on `RequestRecord`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import mul
from statistics import fmean

from loadgen_harness.result import (
    PERCENTILES,
    EndpointMetrics,
    Goodput,
    LatencyStats,
    RequestCounts,
    RequestRecord,
    TokenCounts,
    Window,
)
from loadgen_harness.series import Cause


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The fields of `RunResult` that follow from a run's records."""

    request_counts: RequestCounts
    tokens: TokenCounts
    retokenized: int
    duration_s: float | None
    last_reply_s: float | None
    tokens_per_s: float | None
    requests_per_s: float | None
    ttft_ms: LatencyStats | None
    tpot_ms: LatencyStats | None
    latency_ms: LatencyStats | None
    input_tokens_per_s: float | None
    audio_s_per_s: float | None
    error_rate: float | None
    window: Window | None


def measure(
    records: Sequence[RequestRecord], *, whole: bool, issued: int = 0, window: Window | None = None
) -> Metrics:
    """Compute the metrics of the completed requests. Only a `whole` run has a throughput.

    With a `window`, times are those of the requests due in it, and rates count what came in it.
    """
    good = [record for record in records if record.completed]
    timed = [record for record in good if window.holds(record.scheduled_s)] if window else good
    last_s = max((record.done_s for record in records), default=None)
    duration_s = window.duration_s if window else last_s
    shares = [window.share_of(record) if window else 1 for record in good]

    def rate(amounts: Iterable[float]) -> float | None:
        return sum(map(mul, shares, amounts)) / duration_s if whole and duration_s else None

    issued, failed = issued or len(records), len(records) - len(good)
    return Metrics(
        request_counts=RequestCounts(issued=issued, completed=len(good), failed=failed),
        tokens=TokenCounts(
            input=sum(record.input_tokens for record in good),
            output=sum(record.output_tokens for record in good),
        ),
        retokenized=sum(record.retokenized for record in good),
        duration_s=duration_s,
        last_reply_s=last_s,
        tokens_per_s=rate(record.output_tokens for record in good),
        input_tokens_per_s=rate(record.input_tokens for record in good),
        audio_s_per_s=rate(record.audio_s or 0 for record in good) or None,
        requests_per_s=rate(repeat(1)),
        ttft_ms=latency_stats(record.ttft_ms for record in timed),
        tpot_ms=latency_stats(record.tpot_ms for record in timed),
        latency_ms=latency_stats(record.latency_ms for record in timed),
        error_rate=failed / issued if issued else None,
        window=window,
    )


def percentile(ascending: Sequence[float], share: float) -> float:
    """Pick a percentile as LoadGen does, without interpolating."""
    return ascending[min(int(len(ascending) * share), len(ascending) - 1)]


def latency_stats(times_ms: Iterable[float | None]) -> LatencyStats | None:
    """Summarize the times that exist."""
    if not (ms := sorted(value for value in times_ms if value is not None)):
        return None
    stats = {name: percentile(ms, share) for name, share in PERCENTILES.items()}
    stats |= {"mean": fmean(ms), "max": ms[-1]}
    return LatencyStats(**{name: round(value, 6) for name, value in stats.items()})


def by_endpoint(records: Sequence[RequestRecord], run: Metrics) -> list[EndpointMetrics]:
    """Split a run by server. Each rate is over the whole run's duration, so they add up to its."""
    served = defaultdict(list)
    for record in records:
        if record.endpoint:
            served[record.endpoint].append(record)
    duration_s, window = run.tokens_per_s and run.duration_s, run.window
    return [
        EndpointMetrics(
            url=url,
            completed=own.request_counts.completed,
            failed=own.request_counts.failed,
            output_tokens=own.tokens.output,
            tokens_per_s=(own.tokens_per_s if window else own.tokens.output / duration_s)
            if duration_s
            else None,
            ttft_ms=own.ttft_ms,
            tpot_ms=own.tpot_ms,
        )
        for url in sorted(served)
        for own in [measure(served[url], whole=True, window=window)]
    ]


@dataclass(frozen=True, slots=True)
class Limits:
    """The latency limits that each request is held to. None is no limit."""

    ttft_ms: float | None
    tpot_ms: float | None
    latency_ms: float | None = None

    def missed_by(self, record: RequestRecord) -> Iterator[Cause]:
        if not record.completed:
            yield "failures"
            return
        if self.ttft_ms and (record.ttft_ms or 0) > self.ttft_ms:
            yield "TTFT"
        if self.tpot_ms and (record.tpot_ms or 0) > self.tpot_ms:
            yield "TPOT"
        if self.latency_ms and record.latency_ms > self.latency_ms:
            yield "latency"


def measure_goodput(
    records: Sequence[RequestRecord], limits: Limits, window: Window | None = None
) -> Goodput | None:
    """Count the requests that completed within the limits. The default window is the whole run."""
    window = window or Window(start_s=0, end_s=max((each.done_s for each in records), default=0))
    good = [record for record in records if not any(limits.missed_by(record))]
    due, good_due = (sum(window.holds(r.scheduled_s) for r in each) for each in (records, good))
    if not (due and window.duration_s):
        return None
    rate = sum(map(window.share_of, good)) / window.duration_s
    return Goodput(requests_per_s=rate, share=good_due / due)


def goodput(records: Sequence[RequestRecord], limits: Limits) -> tuple[int, float | None]:
    """Count the requests that completed within the limits, and divide by the last reply's time."""
    good = sum(not any(limits.missed_by(record)) for record in records)
    duration_s = max((record.done_s for record in records), default=0)
    return good, good / duration_s if duration_s else None


@dataclass(frozen=True, kw_only=True)
class PerUser:
    """What each stream got. These are fields of `RunResult`."""

    mean_in_flight: float | None = None
    tokens_per_s_per_user: float | None = None
    decode_tokens_per_s_per_user: float | None = None


def per_user(records: Sequence[RequestRecord], window: Window) -> PerUser:
    """Compute the rates of the completed requests that were due in the window."""
    good = [record for record in records if record.completed and window.holds(record.scheduled_s)]
    tokens = sum(record.output_tokens for record in good)
    latency_s = sum(record.latency_ms for record in good) / 1000
    decode_s = sum(record.decode_ms or 0 for record in good if record.output_tokens > 1) / 1000
    busy_s = sum(window.overlap_s(record.scheduled_s, record.done_s) for record in records)
    return PerUser(
        mean_in_flight=busy_s / window.duration_s if window.duration_s else None,
        tokens_per_s_per_user=tokens / latency_s if latency_s else None,
        decode_tokens_per_s_per_user=(tokens - len(good)) / decode_s if decode_s else None,
    )
