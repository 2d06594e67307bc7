"""`sweep`: a bench run at each level of concurrency."""

import asyncio
from dataclasses import fields, replace
from pathlib import Path

from backends import Backend
from harness.config.backend import BackendMaker
from harness.config.bench import BenchPlan, resolve_bench
from harness.config.plan import announce
from harness.execution.bench import execute_bench
from harness.execution.bench_run import BenchRun
from harness.execution.telemetry import check_telemetry
from harness.search.series import Series, Started, open_series, with_earlier_drafts
from harness.tasks import run_interruptibly
from loadgen_harness.console import say
from loadgen_harness.errors import SetupError
from loadgen_harness.findings import OF_THE_DATA, Finding
from loadgen_harness.result import RunResult
from loadgen_harness.series import Point, Sweep
from loadgen_harness.spec import SweepSpec

_MIXED = Finding(
    "mixed_releases",
    "some levels are from an earlier release, whose throughput includes the drain. "
    "Start a new sweep to measure all alike",
)


def sweep(spec: SweepSpec, make_backend: BackendMaker) -> tuple[bool, Path]:
    """Return whether every level is valid, and the sweep's folder."""
    plan = resolve_sweep(spec)
    plan = replace(plan, run=with_earlier_drafts(Sweep, spec, plan.run))
    announce([plan.run])
    series = run_interruptibly(run_sweep(spec, plan, make_backend(plan.run)))
    return series.record.status == "valid", series.folder


def resolve_sweep(spec: SweepSpec) -> BenchPlan:
    """Check a spec, and return the plan of its highest level."""
    if spec.max_concurrency:
        raise SetupError("a sweep sets --max-concurrency itself. Give its levels as --concurrency.")
    plan = resolve_bench(spec.level(max(spec.concurrency)), spec)
    check_telemetry(spec)
    return plan


async def run_sweep(spec: SweepSpec, plan: BenchPlan, backend: Backend | Started) -> Series[Sweep]:
    async with open_series(Sweep, spec, plan.run, backend, plan) as series:
        record = series.record
        done = {point.concurrency for point in record.points if is_measured(point)}
        for level in (level for level in dict.fromkeys(spec.concurrency) if level not in done):
            own = replace(plan, spec=spec.level(level), run=series.plan)
            folder = series.claim(f"concurrency-{level}", replace(spec, concurrency=(level,)))
            run = BenchRun.of(own, folder, series.session.info, series.traffic)
            await _run_level(series, run, level)
            if run.is_aborted:
                break
        asked = [point for point in record.points if point.concurrency in spec.concurrency]
        statuses = {point.status for point in asked}
        record.status = next((s for s in ("failed", "invalid") if s in statuses), "valid")
        record.reasons = [_at(point, each) for point in asked for each in point.reasons]
        return series


def is_measured(point: Point) -> bool:
    """Whether resuming keeps a level. One that is over a limit is an answer too."""
    is_over = bool(point.reasons) and all(each.code == "over_limit" for each in point.reasons)
    return point.status == "valid" or is_over


async def _run_level(series: Series[Sweep], run: BenchRun, level: int) -> None:
    say(f"Concurrency {level:,}")
    try:
        point = _keep(series, run, level, await execute_bench(series.session, run))
    except asyncio.CancelledError:
        _keep(series, run, level, run.interrupted())
        raise
    speeds = (point.tokens_per_s, point.tokens_per_s_per_user)
    figures = "{:,.1f} tokens/s, {:,.1f} per user".format(*speeds) if all(speeds) else ""
    say(f"Concurrency {level:,}: {figures or point.status}")


def _keep(series: Series[Sweep], run: BenchRun, level: int, result: RunResult) -> Point:
    record, point = series.record, point_of(result, level, run.folder.name)
    others = [each for each in record.points if each.concurrency != level]
    record.points = sorted([*others, point], key=lambda each: each.concurrency)
    record.limits, record.deviations = result.settings["limits"], []
    warnings = [_at(each, found) for each in record.points for found in each.warnings]
    is_mixed = any(each.tokens_per_s and not each.window for each in record.points)
    record.warnings = list(dict.fromkeys(warnings + [_MIXED] * is_mixed))
    series.save()
    return point


def point_of(result: RunResult, level: int, folder: str) -> Point:
    counts, speculation = result.request_counts, result.speculation
    shared = {each.name for each in fields(Point)} & set(result.__struct_fields__)
    return Point(
        folder=folder,
        concurrency=level,
        requests=counts.completed + counts.failed,
        tokens_per_step=speculation.tokens_per_step if speculation else None,
        **{name: getattr(result, name) for name in shared},
    )


def _at(point: Point, finding: Finding) -> Finding:
    if finding.code in OF_THE_DATA:
        return finding
    return finding.prefixed(f"at concurrency {point.concurrency}: ")
