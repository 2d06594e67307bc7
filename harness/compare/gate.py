"""`--fail-on-regression`: decide which differences from the baseline fail a CI job."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.compare.comparison import Comparison
from harness.compare.intervals import widened
from harness.compare.ratios import MetricRatio
from harness.compare.sides import Side
from harness.results.stored_run import StoredRun
from harness.results.summary import format_ms
from loadgen_harness.errors import SetupError
from loadgen_harness.series import Sweep

CheckOutcome = Literal["passed", "failed", "unproven"]
_UNFINISHED = ("failed", "interrupted")


@dataclass(frozen=True, slots=True)
class GateCheck:
    run: str
    name: str
    outcome: CheckOutcome
    message: str = ""
    loss_percent: float | None = None
    """How much worse its metric is, if it has one and the baseline's is not 0."""


@dataclass(frozen=True, slots=True)
class Gate:
    percent: float
    checks: list[GateCheck]

    def messages(self, outcome: CheckOutcome) -> list[str]:
        """List the checks that ended so: those without a metric first, then the largest losses."""
        checks = [each for each in self.checks if each.outcome == outcome]
        checks.sort(key=lambda each: -(each.loss_percent or math.inf))
        return [f"{each.run}: {each.message}" for each in checks]


def check_baseline(path: Path, sides: Sequence[Side], sweeps: Mapping[str, Sweep]) -> None:
    """Refuse runs with which the gate could never fail."""
    statuses = {run.folder: run.result.status for run in sides[0].runs.values()}
    if sweeps:
        statuses = {path: sweeps[sides[0].name].status}
    for folder, status in statuses.items():
        if status in _UNFINISHED:
            raise SetupError(
                f"{folder}: is {status}, so it is no baseline for --fail-on-regression. "
                f"Name a finished {'sweep' if sweeps else 'run'} first."
            )
    if len(scenarios := {side.timed.scenario for side in sides} - {""}) > 1:
        found = " and ".join(sorted(scenarios))
        raise SetupError(f"--fail-on-regression needs runs of one scenario, not {found}.")


def judge(comparisons: Sequence[Comparison], sweeps: Mapping[str, Sweep], percent: float) -> Gate:
    checks = [
        GateCheck(name, "finished", "failed", f"the sweep is {sweep.status}")
        for name, sweep in sweeps.items()
        if sweep.status in _UNFINISHED
    ]
    levels = len({each.side.level for each in comparisons})
    for each in comparisons:
        for name, problem in (*_statuses(each), *_limits(each.side.timed, each.base.timed)):
            checks.append(GateCheck(each.name, name, "failed" if problem else "passed", problem))
        tails = sum(metric.role == "tail" for metric in each.speed)
        for metric in (*each.speed, *each.accuracy):
            if metric.role:
                alike = levels * (tails if metric.role == "tail" else 1)
                loss = None if metric.ratio is None else metric.loss_percent
                verdict = _judge(metric, percent, alike)
                checks.append(GateCheck(each.name, metric.name, *verdict, loss))
    return Gate(percent, checks)


def _statuses(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Yield the name of each check, and the problem that it found, if any."""
    for mode, run in comparison.side.runs.items():
        own, base = run.result, comparison.base.runs[mode].result
        problem = ""
        if own.status not in ("valid", base.status):
            text = f"the {mode} run is {own.status}, and the baseline is {base.status}"
            problem = ": ".join([text, *own.reasons[:1]])
        elif all(reason.code != "accuracy_target" for reason in base.reasons):
            problem = next((each for each in own.reasons if each.code == "accuracy_target"), "")
        yield f"{mode} status", problem
        if unscored := set(base.accuracy or ()) - set(own.accuracy or ()):
            yield "scores", f"has no score for {', '.join(sorted(unscored))}"


def _limits(run: StoredRun, base: StoredRun) -> Iterator[tuple[str, str]]:
    """Hold the run to each limit that the baseline meets, whichever of them was given it."""
    for name in ("TTFT", "TPOT", "Latency"):
        limits = {(each.limit_rank, ms) for each in (run, base) if (ms := each.limit_ms(name))}
        for rank, limit_ms in sorted(limits):
            ms, base_ms = run.at_rank(name, rank), base.at_rank(name, rank)
            if ms is not None and base_ms is not None and base_ms <= limit_ms:
                problem = (
                    f"{name} p{rank:g} is {format_ms(ms)}, over the limit of "
                    f"{format_ms(limit_ms)}, which the baseline meets with {format_ms(base_ms)}"
                )
                yield f"{name} p{rank:g} within {limit_ms:g} ms", problem if ms > limit_ms else ""


def _judge(metric: MetricRatio, percent: float, alike: int) -> tuple[CheckOutcome, str]:
    """Judge one of `alike` metrics, of which any could look worse by chance."""
    if metric.loss_percent <= percent:
        return "passed", ""
    amount = f"{metric.loss_percent:,.1f}% " if math.isfinite(metric.loss_percent) else ""
    values = f"{metric.shown(metric.base)} to {metric.shown(metric.value)}"
    loss = f"{metric.name} is {amount}worse ({values})"
    if why := _why_unproven(metric, percent, alike):
        return "unproven", f"{loss}, but {why}"
    if metric.why_unclear:
        return "failed", f"{loss}. It has no interval, so it is taken as it stands"
    return "failed", f"{loss}: {metric.evidence}" if metric.evidence else loss


def _why_unproven(loss: MetricRatio, percent: float, alike: int) -> str | None:
    if loss.why_negligible:
        return f"that is {loss.why_negligible}"
    if loss.evidence:
        return None
    if loss.interval is None or loss.ratio is None:
        return f"there are {loss.why_unclear}" if loss.role in ("tail", "count") else None
    low, high = widened(loss.interval, loss.ratio, alike)
    # A tail varies more from run to run than within one, so all of its interval must be a loss.
    if loss.is_noise or low <= 1 <= high or (loss.role == "tail" and low <= 1 + percent / 100):
        return "chance could explain that. A longer run would decide it"
    return None
