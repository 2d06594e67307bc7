"""Compute each metric of a run as a ratio to the baseline's."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from accuracy.tasks import scorers
from harness.compare import intervals
from harness.compare.intervals import Interval
from harness.compare.sides import Side, have_same_samples, same_samples
from harness.report.accuracy import LENGTHS
from harness.results.answers import ScoreRow, read_scores
from harness.results.stored_run import Column, StoredRun, has_long_chunks
from harness.results.summary import format_ms
from loadgen_harness.benchmarks import ERROR_RATES
from loadgen_harness.result import RunResult

Verdict = Literal["better", "worse", "no clear difference"]

THROUGHPUT, GOODPUT, ERROR_RATE = "Output tokens/s", "Goodput, requests/s", "Error rate, %"
_RANKS = {
    "TTFT": (50, 90, 99),
    "TPOT": (50, 90, 99),
    "ITL": (50, 99),
    "Chunk gap": (50, 99),
    "Latency": (50, 90),
}
_NEGLIGIBLE_SHARE = 0.01
_TIMER_MS = 1.0
_FEWEST_FOR_A_TREND = 40
_GROSS_RATIO = 2
_CHANCE_OF_BURSTS = 0.13
"""Three bursts against none are enough, since each must also be grossly slow."""
_CHANCE_OF_FAILURES = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class MetricRatio:
    name: str
    value: float
    base: float
    is_time: bool = False
    interval: Interval | None = None
    better: Literal["higher", "lower"] | None = None
    """Which direction is better. None for a metric that is only shown."""
    resolution: float = 0.0
    """The difference that the client's own delays can cause, however steady each run is."""
    evidence: str = ""
    """Counts of requests that show the difference to be real, whatever the interval says."""
    role: Literal["typical", "tail", "count", "score"] | None = None
    """What `--fail-on-regression` takes it for. None for a metric that cannot fail."""

    @property
    def ratio(self) -> float | None:
        return self.value / self.base if self.base > 0 else None

    @property
    def is_noise(self) -> bool:
        return self.interval is not None and self.interval[0] - 1e-9 <= 1 <= self.interval[1] + 1e-9

    @property
    def loss_percent(self) -> float:
        """How much worse it is than the baseline's. A gain is negative."""
        ratio = (math.inf if self.value else 1) if self.ratio is None else self.ratio
        return 100 * (1 - ratio if self.better == "higher" else ratio - 1)

    @property
    def why_negligible(self) -> str | None:
        if self.value == self.base:
            return "the same"
        if self.role != "score" and abs(self.loss_percent) <= 100 * _NEGLIGIBLE_SHARE:
            # With a wide interval, the true difference may be far larger.
            return "within noise" if self.is_noise else f"under {_NEGLIGIBLE_SHARE:.0%}"
        if abs(self.value - self.base) <= self.resolution:
            return f"within the client's timing error of {format_ms(self.resolution)}"
        return None

    @property
    def why_unclear(self) -> str | None:
        if self.why_negligible or self.evidence:
            return self.why_negligible
        if self.role == "count":
            return "too few failures to tell"
        if self.interval is None:
            return "no interval" if self.role == "score" else "too few requests to tell"
        return "within noise" if self.is_noise else None

    @property
    def verdict(self) -> Verdict | None:
        if self.better is None:
            return None
        if self.why_unclear:
            return "no clear difference"
        return "worse" if self.loss_percent > 0 else "better"

    def shown(self, value: float) -> str:
        return format_ms(value) if self.is_time else f"{value:,.2f}"


def speed_ratios(run: StoredRun, base: StoredRun) -> Iterator[MetricRatio]:
    own, other = run.result, base.result
    if own.tokens_per_s and other.tokens_per_s:
        ratio = own.tokens_per_s / other.tokens_per_s
        yield MetricRatio(
            name=THROUGHPUT,
            value=own.tokens_per_s,
            base=other.tokens_per_s,
            interval=intervals.throughput_interval(run, base, ratio),
            better="higher",
            role="typical",
        )
    if own.requests_per_s and other.requests_per_s:
        yield MetricRatio(name="Requests/s", value=own.requests_per_s, base=other.requests_per_s)
    yield from _goodput(run, base)
    yield from _error_rate(run, base)
    yield from _times(run, base)
    yield from _reply_ratios(own, other)
    figures, base_figures = _other_figures(own), _other_figures(other)
    for name, value in figures.items():
        if value is not None and (usual := base_figures[name]) is not None and (value or usual):
            yield MetricRatio(name=name, value=value, base=usual)


def _other_figures(result: RunResult) -> dict[str, float | None]:
    """Collect the figures that are shown without a verdict."""
    each, energy = result.per_accelerator, result.energy
    hit_rate = result.prefix_cache.hit_rate if result.prefix_cache else None
    return {
        "Input and output tokens/s": result.total_tokens_per_s,
        "Output tokens/s per accelerator": each.tokens_per_s if each else None,
        "Prefix cache hit rate, %": hit_rate and 100 * hit_rate,
        "Joules per output token": energy.joules_per_token if energy else None,
    }


def _goodput(run: StoredRun, base: StoredRun) -> Iterator[MetricRatio]:
    if run.goodput is None or base.goodput is None:
        return
    metric = MetricRatio(
        name=GOODPUT, value=run.goodput.requests_per_s, base=base.goodput.requests_per_s
    )
    if run.limits == base.limits and metric.ratio is not None and base.measured.within_limits.any():
        interval = intervals.goodput_interval(run, base, metric.ratio)
        metric = replace(metric, interval=interval, better="higher", role="typical")
    yield metric


def _error_rate(run: StoredRun, base: StoredRun) -> Iterator[MetricRatio]:
    own, other = (each.result.request_counts for each in (run, base))
    if not (own.issued and other.issued and own.failed + other.failed):
        return
    share = own.issued / (own.issued + other.issued)
    chance = min(
        intervals.chance_of_split(own.failed, other.failed, share),
        intervals.chance_of_split(other.failed, own.failed, 1 - share),
    )
    counts = (
        f"{own.failed:,} of {own.issued:,} failed, against {other.failed:,} of {other.issued:,}"
    )
    yield MetricRatio(
        name=ERROR_RATE,
        value=100 * own.failed / own.issued,
        base=100 * other.failed / other.issued,
        better="lower",
        evidence=counts if chance < _CHANCE_OF_FAILURES else "",
        role="count",
    )


def _times(run: StoredRun, base: StoredRun) -> Iterator[MetricRatio]:
    own, other = run.result, base.result
    # In a growing queue each wait includes all earlier ones, so they are not separate samples.
    is_queue = _is_queueing(run) and _is_queueing(base)
    tokens = max(other.tokens.output / (other.request_counts.completed or 1), 1)
    for name, ranks in _RANKS.items():
        key = f"{name.lower().replace(' ', '_')}_ms"
        if not (getattr(own, key) and getattr(other, key)):
            continue
        if name == "Chunk gap" and not (has_long_chunks(own) or has_long_chunks(other)):
            continue
        columns = run.times_ms(key), base.times_ms(key)
        for rank in ranks:
            ms, base_ms = (getattr(getattr(one, key), f"p{rank}") for one in (own, other))
            metric = MetricRatio(name=f"{name} p{rank}", value=ms, base=base_ms, is_time=True)
            is_wait = is_queue and name in ("TTFT", "Latency")
            # Speculation lengthens the gaps between chunks, and is faster all the same.
            if is_wait or name == "Chunk gap" or metric.ratio is None:
                yield metric
                continue
            error_ms = max(_timing_error_ms(each, name, rank) for each in (run, base))
            yield replace(
                metric,
                interval=intervals.percentile_interval(*columns, rank / 100, metric.ratio),
                better="lower",
                resolution=error_ms / (tokens if name == "TPOT" else 1),
                evidence=_slow_bursts(run, base, key, metric)
                if rank > 50 and name != "ITL"
                else "",
                role=_role(name, rank, base),
            )


def _slow_bursts(run: StoredRun, base: StoredRun, key: str, tail: MetricRatio) -> str:
    """Describe a gross difference in a tail, if it recurs too often for a stall to explain it."""
    low, high = sorted((tail.value, tail.base))
    if high < _GROSS_RATIO * low:
        return ""
    slow_ms, counts = math.sqrt(low * high), []
    for requests in (run.completed, base.completed):
        spans = np.column_stack([requests.sent_s, requests.done_s])
        ms = getattr(requests, key)
        counts.append(intervals.count_bursts(ms, low, slow_ms, None if key == "ttft_ms" else spans))
    sizes = len(run.completed), len(base.completed)
    slower = int(tail.value < tail.base)
    if not all(sizes):
        return ""
    chance = intervals.chance_of_split(
        counts[slower], counts[1 - slower], sizes[slower] / sum(sizes)
    )
    if chance > _CHANCE_OF_BURSTS:
        return ""
    return f"over {format_ms(slow_ms)} at {counts[0]:,} separate times, against {counts[1]:,}"


def _reply_ratios(own: RunResult, other: RunResult) -> Iterator[MetricRatio]:
    if own.request_counts.completed and other.request_counts.completed:
        length, base_length = (
            one.tokens.output / one.request_counts.completed for one in (own, other)
        )
        yield MetricRatio(name="Tokens per reply", value=length, base=base_length)
    if own.speculation or other.speculation:
        # Our engine always reports speculation. A server that does not may still speculate.
        steps = [
            one.speculation.tokens_per_step if one.speculation else float(one.backend == "local")
            for one in (own, other)
        ]
        if all(steps):
            yield MetricRatio(name="Tokens per step", value=steps[0], base=steps[1])


def _is_queueing(run: StoredRun) -> bool:
    if run.is_burst:
        return True
    if len(ms := run.completed.ttft_ms) < _FEWEST_FOR_A_TREND:
        return False
    quarters = [np.median(quarter) for quarter in np.array_split(ms, 4)]
    return bool(quarters == sorted(quarters) and quarters[-1] > 4 * quarters[0])


def _timing_error_ms(run: StoredRun, name: str, rank: int) -> float:
    """Estimate the client's own delay: the measured send lag, and as much again on receiving."""
    lag = run.result.client.send_lag_ms
    is_held_back = run.result.settings.get("max_concurrency") and not run.is_closed_loop
    if lag is None or run.is_burst or is_held_back:
        return _TIMER_MS  # The lag is then a wait for the backend.
    if (name, rank) == ("ITL", 50):
        return _TIMER_MS  # A late read lengthens one gap and shortens the next.
    delays = 1 if name in ("TPOT", "ITL") else 2
    return float(max(delays * max(lag.mean, getattr(lag, f"p{rank}")), _TIMER_MS))


def _role(name: str, rank: int, base: StoredRun) -> Literal["typical", "tail"] | None:
    """Choose how a time is gated. Offline may trade all of them for throughput."""
    if base.is_burst:
        return None
    if name == "Latency":
        return "typical" if (base.result.scenario, rank) == ("SingleStream", 90) else None
    return "typical" if rank == 50 and name != "ITL" else "tail"


def accuracy_ratios(side: Side, base: Side) -> Iterator[MetricRatio]:
    runs = side.runs["accuracy"], base.runs["accuracy"]
    own, other = (run.result.accuracy or {} for run in runs)
    scores, base_scores = map(read_scores, runs)
    pairs = same_samples(side, base) if have_same_samples(side, base) else []
    # A question that is asked several times is one unit.
    sums: defaultdict[str, dict[bytes, Column]] = defaultdict(dict)
    for index, base_index in pairs:
        terms, base_terms = _terms(scores.get(index)), _terms(base_scores.get(base_index))
        for name in terms.keys() & base_terms.keys():
            earlier = sums[name].get(prompt := base.prompts[base_index], 0.0)
            sums[name][prompt] = earlier + np.array([terms[name], base_terms[name]], float)
    for name in other:
        if name in own and name not in LENGTHS:
            interval = None
            if sums[name] and other[name] > 0:
                of_run, of_base = np.array(list(sums[name].values())).swapaxes(0, 1)
                is_mean = not any(name in row.fractions for row in base_scores.values())
                binary = is_mean and not np.any(np.concatenate([of_run, of_base])[:, 0] % 100)
                interval = intervals.score_interval(
                    of_run, of_base, own[name] / other[name], binary=binary
                )
            yield MetricRatio(
                name=name,
                value=own[name],
                base=other[name],
                interval=interval,
                better="lower" if name in ERROR_RATES else "higher",
                role="score",
            )


def _terms(row: ScoreRow | None) -> dict[str, tuple[float, float]]:
    """Return what a sample adds to the numerator and to the denominator of each score."""
    if row is None:
        return {}
    scorer, points = scorers().get(row.task), row.points
    if scorer and scorer.metric and row.correct is not None:
        points = {scorer.metric: 100.0 * row.correct} | points
    return {name: row.fractions.get(name, (value, 1)) for name, value in points.items()}
