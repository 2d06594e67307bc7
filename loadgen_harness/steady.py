"""Find a run's steady window, by the method of MLPerf Endpoints.

The checker uses this too, so it needs only the standard library.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import correlation, fmean, linear_regression, median, pstdev
from typing import Literal, Protocol

Coverage = Literal["windowable", "insufficient_duration", "insufficient_passes", "partial_dataset"]
Shape = Literal["STEADY STATE", "drifting_up", "drifting_down", "anomaly", "not found"]

FEWEST_BLOCKS = 4
_MOST_BLOCKS = 64
_BLOCKS_OF_A_SHORT_RUN = 16
_NOTABLE_CHANGE = 0.05
_MOST_VARIATION = 0.08
_Z = 1.96
_LATENCIES_PER_WINDOW = 5
_STATES = {0: "Plateau", 1: "Drifting Up", -1: "Drifting Down"}


class TimedRequest(Protocol):
    @property
    def scheduled_s(self) -> float: ...
    @property
    def done_s(self) -> float: ...
    @property
    def ttft_ms(self) -> float | None: ...
    @property
    def tpot_ms(self) -> float | None: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class SteadyWindow:
    """Blocks of requests in the order of issue. Endpoints calls a block a super-pass."""

    super_pass_start: int
    super_pass_end: int
    """The last block in the window."""
    super_pass_size: int
    n_samples: int
    start_s: float
    duration_s: float
    """From the first issue to the last."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SteadyState:
    """The `steady_state` of a point.yaml."""

    status: Coverage
    verdict: Shape = "not found"
    window: SteadyWindow | None = None
    """Unless the status is `windowable`, the longest plateau, which is too short."""
    state: dict[str, str] = field(default_factory=dict)
    """The trend of each TPOT percentile: in a steady window, or else after the slow start."""
    anomaly: float | None = None
    """How far the median TPOT after the window is from the window's, as a share of that."""
    ttft_drifts: bool = False
    """Whether the median TTFT has a trend in the window, as when a queue grows. It only warns."""

    @property
    def steady_window(self) -> SteadyWindow | None:
        return self.window if self.status == "windowable" else None

    @property
    def problem(self) -> str:
        """What is wrong, in words, or nothing."""
        parts = {
            "partial_dataset": "no steady window, since the run is less than one pass",
            "insufficient_passes": "no steady window, since the run has too few passes or requests",
            "insufficient_duration": "no steady window, since TPOT was never level for long enough",
            "drifting_up": "TPOT drifts up",
            "drifting_down": "TPOT drifts down",
            "anomaly": f"TPOT shifts by {self.anomaly or 0:+.0%} after the window",
        }
        found = [parts[key] for key in (self.status, self.verdict) if key in parts]
        return "; ".join(found + ["TTFT drifts in the window"] * self.ttft_drifts)


def block_size(requests: int, per_pass: int | None, *, whole_passes: bool) -> int:
    """Choose a block: whole passes if those are required or plenty, else a share of the run."""
    if per_pass and (whole_passes or requests >= 2 * FEWEST_BLOCKS * per_pass):
        return per_pass * max(math.ceil(requests // per_pass / _MOST_BLOCKS), 1)
    return max(requests // _BLOCKS_OF_A_SHORT_RUN, 1)


def find_steady_state(
    completed: Sequence[TimedRequest], size: int, min_duration_s: float
) -> SteadyState:
    """Return the first plateau of TPOT that is long enough, and never the fastest."""
    ordered = sorted(completed, key=lambda request: request.scheduled_s)
    blocks = [ordered[at : at + size] for at in range(0, len(ordered) - size + 1, size)]
    tpots = [sorted(ms for each in block if (ms := each.tpot_ms or 0) > 0) for block in blocks]
    if len(blocks) < FEWEST_BLOCKS or not all(tpots):
        return SteadyState(status="insufficient_passes" if blocks else "partial_dataset")
    series = {f"tpot_p{rank}": [ms[len(ms) * rank // 100] for ms in tpots] for rank in (50, 90)}
    medians = series["tpot_p50"]
    first = _slow_start(medians)
    # A slow request holds its user until it ends, which lowers the throughput of a short block.
    slow_until_s = max((each.done_s for each in ordered[: first * size]), default=-math.inf)
    first += sum(block[size // 2].scheduled_s < slow_until_s for block in blocks[first:])
    if len(blocks) - first < FEWEST_BLOCKS:
        return SteadyState(status="insufficient_passes")
    trends = {name: _trend(values[first:]) for name, values in series.items()}
    overall = next(filter(None, trends.values()), 0)

    too_short = []
    for start, end in _plateaus(list(series.values()), first):
        members = ordered[start * size : end * size]
        window = SteadyWindow(
            super_pass_start=start,
            super_pass_end=end - 1,
            super_pass_size=size,
            n_samples=len(members),
            start_s=members[0].scheduled_s,
            duration_s=members[-1].scheduled_s - members[0].scheduled_s,
        )
        if not _is_long_enough(window, members, medians[start:end], min_duration_s):
            too_short.append(window)
            continue
        later = medians[end:]
        shift = median(later) / median(medians[start:end]) - 1 if later[1:] else 0
        is_shifted = abs(shift) > _NOTABLE_CHANGE
        is_step = is_shifted and abs(later[0] - medians[end - 1]) > abs(later[-1] - later[0])
        verdict = _shape(overall, "anomaly" if is_shifted else "STEADY STATE")
        ttfts = [median(each.ttft_ms or 0 for each in block) for block in blocks[start:end]]
        return SteadyState(
            status="windowable",
            verdict="anomaly" if is_step else verdict,
            window=window,
            state=dict.fromkeys(series, _STATES[0]),
            anomaly=shift if is_shifted else None,
            ttft_drifts=bool(_trend(ttfts)),
        )
    return SteadyState(
        status="insufficient_duration",
        verdict=_shape(overall, "not found"),
        window=max(too_short, key=lambda window: window.duration_s, default=None),
        state={name: _STATES[trend] for name, trend in trends.items()},
    )


def _shape(trend: int, otherwise: Shape) -> Shape:
    return "drifting_up" if trend > 0 else "drifting_down" if trend else otherwise


def _slow_start(medians: Sequence[float]) -> int:
    """Count the leading blocks that are far from the level of the run's second half."""
    half = len(medians) // 2
    level = median(medians[half:])
    return next((at for at in range(half) if abs(medians[at] / level - 1) <= _NOTABLE_CHANGE), half)


def _plateaus(series: Sequence[Sequence[float]], start: int) -> Iterator[tuple[int, int]]:
    """Grow a range of blocks until it stops being level, and begin the next one there."""

    def is_level(end: int) -> bool:
        parts = (values[start:end] for values in series)
        return all(_variation(part) <= _MOST_VARIATION and not _trend(part) for part in parts)

    count = len(series[0])
    while (end := start + FEWEST_BLOCKS) <= count:
        if not is_level(end):
            start += 1
            continue
        while end < count and is_level(end + 1):
            end += 1
        yield start, end
        start = end


def _is_long_enough(
    window: SteadyWindow, members: Sequence[TimedRequest], medians: Sequence[float], least_s: float
) -> bool:
    latencies = sorted(each.done_s - each.scheduled_s for each in members)
    settling_s = _LATENCIES_PER_WINDOW * latencies[len(latencies) * 9 // 10]
    blocks_for_noise = (_Z * _variation(medians) / _NOTABLE_CHANGE) ** 2
    return window.duration_s >= max(least_s, settling_s) and len(medians) >= blocks_for_noise


def _variation(values: Sequence[float]) -> float:
    return pstdev(values) / fmean(values)


def _trend(values: Sequence[float]) -> int:
    """Return the sign of a trend that is both large and significant, or 0.

    The test is Mann-Kendall's, with Hamed and Rao's allowance for autocorrelation.
    """
    n = len(values)
    slope = linear_regression(range(n), values).slope
    if abs(slope) * (n - 1) < _NOTABLE_CHANGE * median(values):
        return 0
    score = sum((b > a) - (b < a) for a, b in combinations(values, 2))
    order = sorted(range(n), key=lambda at: values[at] - slope * at)
    ranks = sorted(range(n), key=order.__getitem__)
    inflation = 1.0
    for lag in range(1, n - 2):
        rho = correlation(ranks[:-lag], ranks[lag:]) * (n - lag) / n
        if abs(rho) > _Z / math.sqrt(n):
            inflation += 2 * rho * math.perm(n - lag, 3) / math.perm(n, 3)
    variance = max(inflation, 1) * n * (n - 1) * (2 * n + 5) / 18
    return (score > 0) - (score < 0) if abs(score) - 1 > _Z * math.sqrt(variance) else 0
