"""The window and the verdict of a bench run, and the figures that only such a run has."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from backends.metering import BackendStats
from harness.results.metrics import Limits, latency_stats, percentile
from loadgen_harness.findings import Finding
from loadgen_harness.result import PrefixCacheStats, RequestRecord, TurnStats, Window
from loadgen_harness.steady import SteadyState


def choose_window(
    records: Sequence[RequestRecord], start_s: float, closed_s: float, *, is_timed_out: bool
) -> Window:
    """Measure from the end of the warm-up until the load began to fall.

    A run that ran out of conversations, and then drained for longer than that, was never steady.
    Its window takes in the drain, since a sliver of it would say nothing about the backend.
    """
    last_s = max((record.done_s for record in records), default=start_s)
    has_drain = not is_timed_out and last_s - closed_s > closed_s - start_s
    end_s = closed_s if is_timed_out else last_s if has_drain else min(closed_s, last_s)
    start_s, end_s = round(start_s, 6), round(max(start_s, end_s), 6)
    requests = sum(start_s <= record.scheduled_s <= end_s for record in records)
    return Window(start_s=start_s, end_s=end_s, requests=requests, includes_drain=has_drain)


def agentic_window(records: Sequence[RequestRecord], start_s: float, closed_s: float) -> Window:
    """Apply MLPerf's rule: turns due before the first user runs out count, whenever they end."""
    last_s = max((record.done_s for record in records), default=start_s)
    start_s, end_s = round(start_s, 6), round(max(start_s, min(closed_s, last_s)), 6)
    ends = [record.done_s for record in records if start_s <= record.scheduled_s <= end_s]
    drained_s = max([end_s, *ends]) if end_s > start_s else None
    return Window(start_s=start_s, end_s=end_s, requests=len(ends), drained_s=drained_s)


def steady_window(
    records: Sequence[RequestRecord], steady: SteadyState, *, or_whole_run: bool
) -> Window | None:
    """Return the times of a steady window. Where there is none, Endpoints takes the whole run."""
    if found := steady.steady_window:
        start_s, end_s = found.start_s, round(found.start_s + found.duration_s, 9)
    elif or_whole_run:
        start_s, end_s = 0.0, max((record.done_s for record in records), default=0.0)
    else:
        return None
    requests = sum(start_s <= record.scheduled_s <= end_s for record in records)
    return Window(start_s=start_s, end_s=end_s, requests=requests)


def missed_limits(
    measured: Sequence[RequestRecord], limits: Limits, rank: float
) -> Iterator[Finding]:
    for name, key in (("TTFT", "ttft_ms"), ("TPOT", "tpot_ms"), ("latency", "latency_ms")):
        if not (limit_ms := getattr(limits, key)):
            continue
        times = (getattr(record, key) for record in measured if record.completed)
        ms = sorted(value for value in times if value is not None)
        if ms and (found_ms := percentile(ms, rank / 100)) > limit_ms:
            yield Finding(
                "over_limit",
                f"p{rank:g} {name} is {found_ms:,.1f} ms, over the limit of {limit_ms:,g} ms",
            )


def prefix_cache_stats(
    records: Sequence[RequestRecord], start_s: float, stats: BackendStats
) -> PrefixCacheStats:
    """Compute both hit rates over the same requests: all after the warm-up.

    A server's counters, which serve where its replies do not say, cannot leave the warm-up out.
    """
    good = [record for record in records if record.completed]
    has_counts = any(record.cached_tokens is not None for record in good)
    counted = None if has_counts else stats.queried_tokens
    good = good if counted else [record for record in good if record.scheduled_s >= start_s]
    hit_rate = ideal = None
    if total := sum(record.input_tokens for record in good):
        if has_counts:
            hit_rate = sum(record.cached_tokens or 0 for record in good) / total
        if all(record.ideal_cached_tokens is not None for record in good):
            ideal = sum(record.ideal_cached_tokens or 0 for record in good) / total
    if counted:
        hit_rate = stats.cached_tokens / counted
    return PrefixCacheStats(hit_rate=hit_rate, ideal_hit_rate=ideal)


def ttft_by_turn(measured: Sequence[RequestRecord]) -> list[TurnStats]:
    """Return nothing if every conversation has one turn."""
    by_turn = defaultdict(list)
    for record in measured:
        if record.completed:
            by_turn[record.turn or 0].append(record)
    return [
        TurnStats(
            turn=turn,
            requests=len(own),
            mean_input_tokens=round(sum(record.input_tokens for record in own) / len(own), 1),
            ttft_ms=stats,
        )
        for turn, own in sorted(by_turn.items())
        if any(by_turn) and (stats := latency_stats(record.ttft_ms for record in own))
    ]
