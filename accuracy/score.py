"""The verdict on a set of replies."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    metrics: dict[str, float]
    """Scores from 0 to 100 and lengths, under MLPerf's names, over the samples with a reply."""
    targets: dict[str, float]
    """The lowest passing value of each metric that has one."""
    problems: list[str]
    """Why the run does not pass, in words. Empty when it does."""
    samples: int
    without_reference: int
    """Replies that ROUGE leaves out."""
    unscored: int
    """Replies with no key phrase either, which exact match leaves out too."""


def missed_targets(metrics: Mapping[str, float], targets: Mapping[str, float]) -> list[str]:
    problems = []
    for name, target in targets.items():
        if name not in metrics:
            problems.append(f"{name} has a target of {target:.10g}, but nothing was scored on it")
        elif metrics[name] < target:
            problems.append(f"{name} is {metrics[name]:.10g}, below its target of {target:.10g}")
    return problems
