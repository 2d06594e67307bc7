"""Rehearse a curve with our own client: a bench run at each point, and the accuracy runs."""

import math
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path

from backends import Backend
from harness.config.backend import BackendMaker
from harness.config.bench import BenchPlan, resolve_bench
from harness.config.deviations import deviations
from harness.config.plan import RunPlan, announce, resolve
from harness.execution.bench import check_room, execute_bench, open_traffic
from harness.execution.bench_run import BenchRun
from harness.execution.execute import execute_run
from harness.execution.fingerprint import SPEED, fingerprint
from harness.execution.session import Session, open_session
from harness.execution.telemetry import check_telemetry
from harness.load.conversations import RunLength
from harness.load.traffic import SampleTraffic, Traffic
from harness.pareto.plan import CurvePlan, PlannedPoint, plan_curve
from harness.pareto.record import CurveFolder, claimed, longer_run, point_of, recording
from harness.tasks import run_interruptibly
from loadgen_harness.config import write_config
from loadgen_harness.console import say, show
from loadgen_harness.curve import CurvePoint
from loadgen_harness.errors import Error, SetupError
from loadgen_harness.result import RunResult
from loadgen_harness.spec import ParetoSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class _WholePasses(BenchPlan):
    """A point's run as the rules have it."""

    run_s: float

    def length(self, count: int | None) -> RunLength:
        return RunLength(
            start_s=self.spec.ramp + self.spec.warmup,
            conversations=count or 1,
            min_duration_s=self.run_s,
            multiple_of=count or 1,
        )


def rehearse(spec: ParetoSpec, make_backend: BackendMaker) -> tuple[bool, Path | None]:
    """Return whether every run is valid, and the curve's folder."""
    bench = resolve_bench(spec.point(spec.max_concurrency))
    check_telemetry(spec)
    accuracy = None if bench.is_agentic else _accuracy_plan(spec, bench)
    samples = None if bench.workload else len(bench.run.data.rows) or None
    plan = plan_curve(spec, samples, is_agentic=bench.is_agentic, has_accuracy=bool(accuracy))
    announce([bench.run])
    (show if spec.dry_run else say)(str(plan))
    if spec.dry_run:
        return True, None
    backend = make_backend(bench.run)
    with claimed(plan, bench.run.benchmark.name) as path:
        return run_interruptibly(_rehearse(plan, bench, accuracy, backend, path)), path


def _accuracy_plan(spec: ParetoSpec, bench: BenchPlan) -> RunPlan | None:
    if not spec.accuracy:
        return None
    if bench.workload or spec.input_len:
        say("There are no accuracy runs, since they need a benchmark's own kind of samples")
        return None
    no_limits = {"ttft_limit_ms": None, "tpot_limit_ms": None, "user_conf": Path(os.devnull)}
    try:
        return resolve(spec.run(mode="accuracy", accuracy=False, resume=False, **no_limits))
    except Error as error:
        raise SetupError(f"{error} --no-accuracy leaves out the accuracy runs.") from error


async def _rehearse(
    plan: CurvePlan, bench: BenchPlan, accuracy: RunPlan | None, backend: Backend, path: Path
) -> bool:
    async with open_session(bench.run, backend, path) as session:
        if not plan.spec.ray_address:
            check_room(session, max(p.concurrency for p in plan.points if p.offline != "dedicated"))
        bench, info = replace(bench, run=session.adopt(bench.run)), session.info
        traffic = await open_traffic(session, bench)
        if accuracy:
            await session.workload(accuracy := session.adopt(accuracy))
        samples = traffic.workload if isinstance(traffic, SampleTraffic) else None
        work, name = fingerprint(SPEED, bench.run, info, samples, bench), bench.run.benchmark.name
        with recording(
            plan,
            path,
            work,
            benchmark=name,
            backend=info.name,
            model=info.model,
            deviations=deviations(bench.run),
        ) as folder:
            write_config(bench.run.pinned(plan.spec), path, replace=plan.spec.resume)
            for planned in plan.points:
                point = folder.finished(planned)
                point = point or await _measure(folder, planned, session, bench, traffic)
                is_scored = point.accuracy_status in ("valid", "invalid")
                if accuracy and planned.has_accuracy and not is_scored and point.status != "failed":
                    point = await _score(folder, point, session, accuracy)
                if "failed" in (point.status, point.accuracy_status):
                    break
            folder.judge()
            return folder.record.status == "valid"


async def _measure(
    folder: CurveFolder, planned: PlannedPoint, session: Session, bench: BenchPlan, traffic: Traffic
) -> CurvePoint:
    async def run_for(planned: PlannedPoint) -> tuple[RunResult, float]:
        """Return the result, and the number of passes over the data."""
        own, path = _bench_of(folder, planned, bench, traffic.count), folder.fresh(planned.folder)
        write_config(bench.run.pinned(own.spec), path)
        run = BenchRun.of(own, path, session.info, traffic)
        run.quiet, run.min_window_s = True, folder.plan.min_window_s
        result = await execute_bench(session, run)
        return result, (run.source.conversations if run.source else 0) / (traffic.count or 1)

    say(f"Concurrency {planned.concurrency:,}")
    result, passes = await run_for(planned)
    if longer := longer_run(folder.plan, planned, result, passes):
        result, _ = await run_for(longer)
    folder.keep(point := point_of(folder.plan, planned, result))
    return point


def _bench_of(
    folder: CurveFolder, planned: PlannedPoint, bench: BenchPlan, count: int | None
) -> BenchPlan:
    """Derive a point's run. Endpoints looks for no steady window in an agentic or Offline one."""
    spec = folder.plan.spec.point(planned.concurrency)
    if planned.offline != "dedicated":
        own = replace(bench, spec=replace(spec, steady_state=not bench.is_agentic))
        shared = {each.name: getattr(own, each.name) for each in fields(BenchPlan)}
        return own if spec.duration else _WholePasses(**shared, run_s=planned.run_s)
    count = count or planned.concurrency
    rate = max(each.requests_per_s or 0 for each in folder.record.points)
    spec = replace(
        spec,
        concurrency=None,
        request_rate=math.inf,
        requests=count * max(math.ceil(rate * planned.run_s / count), 1),
        duration=None,
        warmup=0.0,
        ramp=0.0,
        steady_state=False,
        ttft_limit_ms=None,
        tpot_limit_ms=None,
        latency_limit_ms=None,
    )
    return replace(bench, spec=spec)


async def _score(
    folder: CurveFolder, point: CurvePoint, session: Session, plan: RunPlan
) -> CurvePoint:
    plan = plan.with_spec(
        max_concurrency=None if point.offline == "dedicated" else point.concurrency
    )
    path = folder.fresh(f"{point.folder}-accuracy")
    result = await execute_run(session, plan, await session.workload(plan), path)
    own = [each for each in point.reasons if not each.startswith("accuracy: ")]
    reasons = own + [each.prefixed("accuracy: ") for each in result.reasons]
    point = replace(point, reasons=reasons, accuracy=result.accuracy, accuracy_status=result.status)
    folder.keep(point)
    return point
