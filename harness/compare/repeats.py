"""Intervals from repeated runs, which also cover what varies from one run to the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, geometric_mean, stdev

from accuracy.aggregate import student
from harness.compare.comparison import Comparison
from harness.compare.intervals import Interval
from harness.compare.ratios import MetricRatio
from harness.compare.sides import Side, read_levels, short_names
from loadgen_harness.errors import SetupError
from loadgen_harness.folder import find_repeats, is_experiment, read_experiment
from loadgen_harness.series import Sweep
from loadgen_harness.stored import read_json

_EXACT_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}
"""By degrees of freedom. `student` is a series that comes out too low for so few."""
_FEWEST_FOR_A_GATE = 3
"""The interval of two repeats is so wide that a gross regression would pass."""


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Estimate the 95% interval of the geometric mean of positive values."""
    if (count := len(values)) < 2:
        return None
    logs = list(map(math.log, values))
    margin = (_EXACT_T.get(count - 1) or student(count - 1)) * stdev(logs) / math.sqrt(count)
    return math.exp(fmean(logs) - margin), math.exp(fmean(logs) + margin)


def pooled(repeats: Sequence[Sequence[MetricRatio]]) -> list[MetricRatio]:
    """Merge the ratios of each repeat's pair of runs. One repeat keeps its own intervals."""
    by_name: dict[str, list[MetricRatio]] = {}
    for metrics in repeats:
        for metric in metrics:
            by_name.setdefault(metric.name, []).append(metric)
    return list(map(_merged, by_name.values()))


def _merged(metrics: Sequence[MetricRatio]) -> MetricRatio:
    if len(metrics) == 1 or not all(each.value > 0 and each.base > 0 for each in metrics):
        return max(metrics, key=lambda each: each.loss_percent)  # 0 has no logarithm.
    first, ratios = metrics[0], [each.value / each.base for each in metrics]
    is_alike = all(each.evidence for each in metrics) and not min(ratios) < 1 < max(ratios)
    return replace(
        first,
        value=geometric_mean(each.value for each in metrics),
        base=geometric_mean(each.base for each in metrics),
        interval=mean_interval(ratios) if first.better else None,
        resolution=fmean(each.resolution for each in metrics),
        evidence=f"{first.evidence}, and alike in every repeat" if is_alike else "",
    )


@dataclass(frozen=True, slots=True)
class RepeatedSweeps:
    sweeps: dict[str, Sweep]
    """By name: the first repeat, or one that did not finish."""
    groups: list[list[Side]]
    """The runs of each level in each repeat."""


def pool_repeats(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Merge the comparisons that are repeats of one another."""
    by_name: dict[str, list[Comparison]] = {}
    for each in comparisons:
        by_name.setdefault(each.name, []).append(each)
    return [
        replace(_typical(own), speed=pooled([each.speed for each in own]), repeats=len(own))
        for own in by_name.values()
    ]


def _typical(repeats: Sequence[Comparison]) -> Comparison:
    """Choose the repeat whose status and limits are judged: the middle one, by how bad it is."""

    def badness(each: Comparison) -> tuple[bool, float]:
        is_new = each.side.timed.result.status not in ("valid", each.base.timed.result.status)
        return is_new, max((m.loss_percent for m in each.speed if m.role == "tail"), default=0)

    return sorted(repeats, key=badness)[len(repeats) // 2]


def read_repeated(paths: Sequence[Path], *, for_gate: bool) -> RepeatedSweeps | None:
    """Open folders that each hold the repeats of one sweep. None if none of them does."""
    found = list(map(find_repeats, paths))
    for path in (path for path, own in zip(paths, found, strict=True) if not own):
        if is_experiment(path):
            example = path / read_experiment(path).variants[0].name
            raise SetupError(
                f"{path}: holds an experiment, whose own report compares its variants. "
                f"Name the folder of one variant, such as {example}."
            )
    if not any(found):
        return None
    one = f"Or name a single sweep, such as {min(next(filter(None, found)).values())}."
    counts = ", ".join(f"{path} has {len(own)}" for path, own in zip(paths, found, strict=True))
    if any(own.keys() != found[0].keys() for own in found):
        raise SetupError(f"the repeats differ: {counts}. Give each the same --repeats. {one}")
    if for_gate and 1 < len(found[0]) < _FEWEST_FOR_A_GATE:
        raise SetupError(
            "two repeats give intervals too wide for --fail-on-regression. "
            f"Add a third with --resume --repeats {_FEWEST_FOR_A_GATE}. {one}"
        )
    shown: dict[str, Sweep] = {}
    groups = []
    for number in found[0]:
        folders = [own[number] for own in found]
        records = (read_json(each / Sweep.FILE, Sweep) for each in folders)
        sweeps = dict(zip(short_names(paths), records, strict=True))
        groups += read_levels(folders, sweeps)
        for name, sweep in sweeps.items():
            if name not in shown or sweep.status in ("failed", "interrupted"):
                shown[name] = sweep
    return RepeatedSweeps(shown, groups)
