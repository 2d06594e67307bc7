"""95% intervals for the ratio of two runs' figures.

Requests that overlap in time are not independent: one stall delays many. So each run is cut into
stretches, which are the units. The nth stretches of the two runs are paired, which cancels what
the runs share, such as a burst of arrivals or a slow start.
"""

import math

import numpy as np

from accuracy.estimates import _student as student
from harness.report.requests import Column, Requests

Interval = tuple[float, float]

_FEWEST = 5
"""Of stretches, and of requests beyond a percentile."""
_STRETCHES = 20
_SHARES_OF_TOKENS = 10
_RESAMPLES = 1000
_GRID = 2000


def of_sums(top: Column, bottom: Column) -> Interval | None:
    """Of sum(top) / sum(bottom), for independent pairs, by the delta method."""
    count, total = len(top), float(bottom.sum())
    if count < _FEWEST or total <= 0:
        return None
    ratio = float(top.sum()) / total
    error = float(np.std(top - ratio * bottom, ddof=1)) * math.sqrt(count) / total
    margin = student(count - 1) * error
    return max(ratio - margin, 0.0), ratio + margin


def of_throughput(run: Requests, base: Requests, ratio: float) -> Interval | None:
    """From the time that each run took over each equal share of its tokens."""
    count = min(_SHARES_OF_TOKENS, len(run), len(base))
    if count < _FEWEST:
        return None
    own, other = _stretch_times(run, count), _stretch_times(base, count)
    return around(ratio, of_sums(other, own))


def around(ratio: float, interval: Interval | None) -> Interval | None:
    """An interval of the same relative width, for a ratio whose figures are defined otherwise."""
    if interval is None or not (centre := sum(interval) / 2):
        return interval
    return ratio * interval[0] / centre, ratio * interval[1] / centre


def of_percentile(run: Column, base: Column, share: float, ratio: float) -> Interval | None:
    """By a block bootstrap over values in the order of arrival."""
    least = min(len(run), len(base))
    if round(least * (1 - share)) < _FEWEST:
        return None
    count = min(_STRETCHES, least)
    draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES)
    weights = np.vstack([np.ones(count), draws])  # The first row is the run as it was.
    own, other = _percentiles(run, share, weights), _percentiles(base, share, weights)
    if min(own.min(), other.min()) <= 0:
        return None
    logs = np.log(own / other)
    margin = student(count - 1) * math.sqrt(np.mean((logs[1:] - logs[0]) ** 2))
    return ratio * math.exp(-margin), ratio * math.exp(margin)


def _stretch_times(requests: Requests, count: int) -> Column:
    times = np.linspace(0, requests.done_s.max(), _GRID)
    tokens = requests.tokens_by(times)
    # Each border is blurred, or one that lay in a pause between batches would jump across it.
    borders = np.arange(1, count)[:, None] + np.linspace(-0.125, 0.125, 16)
    ends = np.interp(borders * tokens[-1] / count, tokens, times).mean(axis=1)
    return np.diff(ends, prepend=0, append=times[-1])


def _percentiles(values: Column, share: float, weights: Column) -> Column:
    """One for each row of weights, which says how often each stretch is drawn."""
    ranks = np.linspace(0, len(values) - 1, min(len(values), _GRID)).round().astype(int)
    grid = np.sort(values)[ranks]
    stretches = np.array_split(values, weights.shape[1])
    up_to = weights @ [np.searchsorted(np.sort(own), grid, "right") for own in stretches]
    return np.asarray(grid[np.argmax(up_to > np.floor(share * up_to[:, -1:]), axis=1)])
