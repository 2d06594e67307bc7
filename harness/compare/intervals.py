"""95% confidence intervals for the ratio of a metric in two runs.

Requests that overlap in time are not independent: one stall delays many. So each run is cut into
time windows, which are the units. The nth windows of the two runs are paired, which cancels what
the runs share, such as a burst of arrivals or a slow start. A queue or a busy neighbour can outlast
a window, so the interval widens with the autocorrelation of consecutive windows.
"""

import math
from statistics import NormalDist

import numpy as np

from accuracy.aggregate import student
from harness.results.stored_run import Column, StoredRun
from loadgen_harness.result import Window

Interval = tuple[float, float]

_FEWEST = 5
"""The fewest windows, questions, or requests beyond a percentile, that give an interval."""
_WINDOWS = 20
_THROUGHPUT_WINDOWS = 10
_RESAMPLES = 1000
_GRID = 2000
_MAX_CORRELATION = 0.9


def score_interval(own: Column, base: Column, ratio: float, *, binary: bool) -> Interval | None:
    """Estimate from each question's numerator and denominator in each run, by the delta method."""
    (top, bottom), (base_top, base_bottom) = own.sum(axis=0), base.sum(axis=0)
    if (count := len(own)) < _FEWEST or min(total := float(base_top), bottom, base_bottom) <= 0:
        return None
    score, base_score = top / bottom, base_top / base_bottom
    offsets = (own @ [1, -score]) * base_bottom / bottom
    offsets -= (base @ [1, -base_score]) * score / base_score
    squares = float(np.sum(offsets**2)) * count / (count - 1)
    if binary:  # Add one question won and one lost, or a few flips would look certain.
        squares += 2 * 100.0**2
    margin = student(count - 1) * math.sqrt(squares) / total
    return max(ratio - margin, 0.0), ratio + margin


def throughput_interval(run: StoredRun, base: StoredRun, ratio: float) -> Interval | None:
    """Estimate from the time that each run took for each equal share of its tokens."""
    count = min(_THROUGHPUT_WINDOWS, len(run.completed), len(base.completed))
    if count < _FEWEST:
        return None
    own, other = _window_times(run, count), _window_times(base, count)
    differences = own / own.mean() - other / other.mean()
    margin = _margin(_error_of_mean(differences), differences)
    margin += max(_edge_error(run), _edge_error(base))
    return ratio * math.exp(-margin), ratio * math.exp(margin)


def percentile_interval(run: Column, base: Column, share: float, ratio: float) -> Interval | None:
    """Estimate by a block bootstrap over values in the order of arrival."""
    least = min(len(run), len(base))
    if (least if share <= 0.5 else round(least * (1 - share))) < _FEWEST:
        return None
    count = min(_WINDOWS, least)
    draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES)
    # The run as it was, then each window alone, then the resamples.
    weights = np.vstack([np.ones(count), np.eye(count), draws])
    own, other = _percentiles(run, share, weights), _percentiles(base, share, weights)
    if min(own.min(), other.min()) <= 0:
        return None
    whole, alone, resampled = np.split(np.log(own / other), [1, 1 + count])
    # While a queue grows, every resample finds the percentile in the same few windows.
    error = max(math.sqrt(np.mean((resampled - whole) ** 2)), _error_of_mean(alone))
    return _around(ratio, error, alone)


def _edge_error(run: StoredRun) -> float:
    """Bound the effect of a window that ends just before or after all users begin to decode."""
    window, ttft = run.result.window, run.result.ttft_ms
    if not (run.is_closed_loop and window and ttft) or window.includes_drain:
        return 0.0
    return ttft.mean / 1000 / window.duration_s


def goodput_interval(run: StoredRun, base: StoredRun, ratio: float) -> Interval | None:
    """Estimate from each window's share of requests within the limits, and from the throughput."""
    count = min(_WINDOWS, len(run.measured), len(base.measured))
    if count < _FEWEST:
        return None
    own, other = (
        np.array([window.mean() for window in np.array_split(each.measured.within_limits, count)])
        for each in (run, base)
    )
    differences = own - other
    of_share = _margin(_error_of_mean(differences), differences) / other.mean()
    rates = throughput_interval(run, base, ratio)
    margin = math.hypot(of_share, rates[1] - ratio if rates else 0)
    return max(ratio - margin, 0.0), ratio + margin


def widened(interval: Interval, ratio: float, checks: int) -> Interval:
    """Widen an interval so that `checks` of them together mislead no more often than one."""
    quantile = NormalDist().inv_cdf
    factor = quantile(0.025 / checks) / quantile(0.025)
    low, high = (ratio * (end / ratio) ** factor if ratio else end for end in interval)
    return low, high


def count_bursts(ms: Column, normal_ms: float, slow_ms: float, spans: Column | None) -> int:
    """Count the separate bursts of slow requests, since one stall delays many in a row.

    A burst ends at a request of normal speed. A stall in decoding spares a short reply between two
    long ones, so requests whose `spans` of time overlap also belong to one burst.
    """
    slow = np.flatnonzero(ms > slow_ms)
    normal_before = np.cumsum(ms <= normal_ms)[slow]
    firsts = slow[np.diff(normal_before, prepend=-1) > 0]
    if spans is None:
        return len(firsts)
    count, busy_until = 0, -math.inf
    for start, end in spans[firsts].tolist():
        if start > busy_until:
            count, busy_until = count + 1, end
    return count


def chance_of_split(count: int, base_count: int, share: float = 0.5) -> float:
    """Compute how often a run with this `share` of the requests gets so many of the events."""
    total = count + base_count
    return sum(
        math.exp(
            math.lgamma(total + 1)
            - math.lgamma(own + 1)
            - math.lgamma(total - own + 1)
            + own * math.log(share)
            + (total - own) * math.log1p(-share)
        )
        for own in range(count, total + 1)
    )


def _error_of_mean(values: Column) -> float:
    return float(np.std(values, ddof=1)) / math.sqrt(len(values))


def _around(ratio: float, error: float, windows: Column) -> Interval:
    """Build the interval. `error` is the standard error of log(ratio) for independent windows."""
    margin = _margin(error, windows)
    return ratio * math.exp(-margin), ratio * math.exp(margin)


def _margin(error: float, windows: Column) -> float:
    count, offsets = len(windows), windows - windows.mean()
    correlation = float(offsets[1:] @ offsets[:-1] / (offsets @ offsets or 1))
    correlation += (1 + 4 * correlation) / count  # Corrects the bias of a short series.
    correlation = min(max(correlation, 0.0), _MAX_CORRELATION)
    return student(count - 1) * error * math.sqrt((1 + correlation) / (1 - correlation))


def _window_times(run: StoredRun, count: int) -> Column:
    window = run.result.window or Window(start_s=0, end_s=run.completed.done_s.max())
    times = np.linspace(window.start_s, window.end_s, _GRID)
    # Users in step all wait and then all decode, which is no variation in speed.
    tokens = run.requests.tokens_by(times, from_due=run.is_closed_loop and bool(run.result.window))
    times, tokens = times - times[0], tokens - tokens[0]
    # Each border is smoothed, or one that lay in a pause between batches would jump across it.
    borders = np.arange(1, count)[:, None] + np.linspace(-0.125, 0.125, 16)
    ends = np.interp(borders * tokens[-1] / count, tokens, times).mean(axis=1)
    return np.asarray(np.diff(ends, prepend=0, append=times[-1]))


def _percentiles(values: Column, share: float, weights: Column) -> Column:
    """Compute a percentile for each row of weights, which says how often each window is drawn."""
    ranks = np.linspace(0, len(values) - 1, min(len(values), _GRID)).round().astype(int)
    grid = np.sort(values)[ranks]
    windows = np.array_split(values, weights.shape[1])
    up_to = weights @ [np.searchsorted(np.sort(own), grid, "right") for own in windows]
    return np.asarray(grid[np.argmax(up_to > np.floor(share * up_to[:, -1:]), axis=1)])
