"""The figures of a run, each as a ratio to the baseline's."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from accuracy.tasks import scorers
from harness.compare import intervals
from harness.compare.intervals import Interval
from harness.compare.sides import Side, same_samples
from harness.report.accuracy import LENGTHS
from harness.report.answers import Judged, read_verdicts
from harness.report.stored import StoredRun
from harness.summary import format_ms

THROUGHPUT = "Output tokens/s"
_TIMES = {"TTFT": "ttft_ms", "TPOT": "tpot_ms", "Latency": "latency_ms"}
_RANKS = {"TTFT": (50, 99), "TPOT": (50, 99), "Latency": (50, 90)}
_JUDGED_BY = {
    "Offline": (THROUGHPUT,),
    "SingleStream": (THROUGHPUT, "TTFT p50", "TPOT p50", "Latency p90"),
}
_SERVER_JUDGED_BY = (THROUGHPUT, "TTFT p50", "TTFT p99", "TPOT p50", "TPOT p99")


@dataclass(frozen=True, slots=True, kw_only=True)
class Figure:
    name: str
    value: float
    base: float
    interval: Interval | None = None
    better: Literal["higher", "lower"] | None = None
    """None for a figure that is only shown."""
    is_judged: bool = False
    """Whether `--fail-on-regression` looks at it."""

    @property
    def ratio(self) -> float | None:
        return self.value / self.base if self.base > 0 else None

    @property
    def is_noise(self) -> bool:
        return self.interval is not None and self.interval[0] - 1e-9 <= 1 <= self.interval[1] + 1e-9

    @property
    def loss_percent(self) -> float:
        """By how much it is worse than the baseline's. A gain is negative."""
        change = 100 * ((1 if self.ratio is None else self.ratio) - 1)
        return -change if self.better == "higher" else change

    def shown(self, value: float) -> str:
        return format_ms(value) if self.better == "lower" else f"{value:,.2f}"


def speed_figures(run: StoredRun, base: StoredRun) -> Iterator[Figure]:
    own, other = run.result, base.result
    good, base_good = run.requests.completed, base.requests.completed
    judged = _JUDGED_BY.get(other.scenario, _SERVER_JUDGED_BY)
    if own.tokens_per_s and other.tokens_per_s:
        yield Figure(
            name=THROUGHPUT,
            value=own.tokens_per_s,
            base=other.tokens_per_s,
            interval=intervals.of_throughput(
                good, base_good, own.tokens_per_s / other.tokens_per_s
            ),
            better="higher",
            is_judged=True,
        )
    if own.requests_per_s and other.requests_per_s:
        yield Figure(name="Requests/s", value=own.requests_per_s, base=other.requests_per_s)
    for name, key in _TIMES.items():
        if not (getattr(own, key) and getattr(other, key)):
            continue
        for rank in _RANKS[name]:
            ms, base_ms = (getattr(getattr(one, key), f"p{rank}") for one in (own, other))
            columns = getattr(good, key), getattr(base_good, key)
            interval = None
            if base_ms > 0:
                interval = intervals.of_percentile(*columns, rank / 100, ms / base_ms)
            label = f"{name} p{rank}"
            yield Figure(
                name=label,
                value=ms,
                base=base_ms,
                interval=interval,
                better="lower",
                # The tail of a few requests is one request's luck.
                is_judged=label in judged and (interval is not None or rank == 50),
            )
    if own.requests.completed and other.requests.completed:
        length, base_length = (one.tokens.output / one.requests.completed for one in (own, other))
        yield Figure(name="Tokens per reply", value=length, base=base_length)
    if own.speculation or other.speculation:
        # Our engine always tells. A server that does not may be speculating too.
        steps = [
            one.speculation.tokens_per_step if one.speculation else float(one.backend == "local")
            for one in (own, other)
        ]
        if all(steps):
            yield Figure(name="Tokens per step", value=steps[0], base=steps[1])


def accuracy_figures(side: Side, base: Side) -> Iterator[Figure]:
    runs = side.runs["accuracy"], base.runs["accuracy"]
    own, other = (run.result.accuracy or {} for run in runs)
    verdicts, base_verdicts = map(read_verdicts, runs)
    pairs = same_samples(side, base)
    if not len(pairs) == len(side.prompts) == len(base.prompts):
        pairs = []  # The scores are means over different questions.
    # A question that is asked several times is one unit.
    sums: defaultdict[str, dict[bytes, tuple[float, float]]] = defaultdict(dict)
    for index, base_index in pairs:
        points, base_points = _points(verdicts.get(index)), _points(base_verdicts.get(base_index))
        for name in points.keys() & base_points.keys():
            top, bottom = sums[name].get(prompt := base.prompts[base_index], (0.0, 0.0))
            sums[name][prompt] = top + points[name], bottom + base_points[name]
    for name in other:
        if name in own and name not in LENGTHS:
            interval = None
            if sums[name] and other[name] > 0:
                interval = intervals.of_sums(*np.array(list(sums[name].values())).T)
                interval = intervals.around(own[name] / other[name], interval)
            yield Figure(
                name=name,
                value=own[name],
                base=other[name],
                interval=interval,
                better="higher",
                is_judged=True,
            )


def _points(row: Judged | None) -> dict[str, float]:
    if row is None:
        return {}
    scorer = scorers().get(row.task)
    if scorer and scorer.metric and row.correct is not None:
        return {scorer.metric: 100.0 * row.correct} | row.scores
    return row.scores
