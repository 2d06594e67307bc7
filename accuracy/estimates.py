"""A mean score and its 95% confidence interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

_Z = 1.959964
_FEWEST_FOR_A_SPREAD = 5


@dataclass(frozen=True, slots=True)
class Estimate:
    value: float
    samples: int
    interval: tuple[float, float] | None


def estimate(values: Sequence[float], weights: Sequence[float], *, binary: bool) -> Estimate:
    """Of values from 0 to 100. The weights add up to the number of independent questions."""
    mean, count = fmean(values, weights), math.fsum(weights)
    if binary:
        return Estimate(mean, len(values), _wilson(mean / 100, count))
    if count < _FEWEST_FOR_A_SPREAD:
        return Estimate(mean, len(values), None)
    variance = fmean([(value - mean) ** 2 for value in values], weights)
    margin = student(count - 1) * math.sqrt(variance / (count - 1))
    return Estimate(mean, len(values), (max(mean - margin, 0.0), min(mean + margin, 100.0)))


def _wilson(share: float, count: float) -> tuple[float, float]:
    centre = share * count + _Z**2 / 2
    margin = _Z * math.sqrt(max(count * share * (1 - share), 0) + _Z**2 / 4)
    scale = 100 / (count + _Z**2)
    return max((centre - margin) * scale, 0.0), min((centre + margin) * scale, 100.0)


def student(freedom: float) -> float:
    """The 97.5th percentile of Student's t, by the Cornish-Fisher series."""
    return _Z + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3
