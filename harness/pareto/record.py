"""A curve's folder: claim or resume it, keep each point in pareto.json, and judge the whole."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.execution.fingerprint import check_same
from harness.pareto.plan import CurvePlan, PlannedPoint
from harness.report.curve_page import curve_page
from harness.report.text import as_terminal
from harness.report.writing import report_after_run
from loadgen_harness.console import say, show
from loadgen_harness.curve import Curve, CurvePoint
from loadgen_harness.errors import SetupError, saving
from loadgen_harness.findings import OF_THE_DATA, Finding
from loadgen_harness.folder import LOCK, OutputDir, locked
from loadgen_harness.result import RunResult
from loadgen_harness.steady import FEWEST_BLOCKS
from loadgen_harness.stored import read_json, write_json

_OF_INFERENCE = ("round", "scenario", "load")


@dataclass(frozen=True, slots=True)
class CurveFolder:
    plan: CurvePlan
    path: Path
    record: Curve

    def finished(self, planned: PlannedPoint) -> CurvePoint | None:
        """Return the point if --resume keeps it. One that is invalid is an answer too."""
        own = (each for each in self.record.points if each.concurrency == planned.concurrency)
        return next((each for each in own if each.status in ("valid", "invalid")), None)

    def fresh(self, name: str) -> Path:
        """Make an empty folder. An earlier attempt keeps its files under another name."""
        if (folder := self.path / name).exists():
            others = (self.path / f"{name}-attempt-{n}" for n in itertools.count(1))
            folder.rename(next(each for each in others if not each.exists()))
        folder.mkdir()
        return folder

    def keep(self, point: CurvePoint) -> None:
        others = [each for each in self.record.points if each.concurrency != point.concurrency]
        self.record.points = sorted([*others, point], key=lambda each: each.concurrency)
        self.save()

    def save(self) -> None:
        with saving("The same command with --resume continues from the last saved point."):
            write_json(self.record, self.path / Curve.FILE)

    def judge(self) -> None:
        record, rules = self.record, self.plan.rules
        statuses = {each for p in record.points for each in (p.status, p.accuracy_status)}
        record.status = next((s for s in ("failed", "invalid") if s in statuses), "valid")
        record.reasons = [_at(point, each) for point in record.points for each in point.reasons]
        warnings = [_at(point, each) for point in record.points for each in point.warnings]
        tps = {each.concurrency: each.system_tps or 0 for each in record.points}
        top = tps.get(record.max_concurrency, 0)
        for point in record.points:
            if point.offline == "dedicated" and tps[point.concurrency] < rules.offline_share * top:
                text = (
                    f"the Offline run has under {rules.offline_share:.0%} of the highest point's "
                    "throughput. --offline elected lets that point stand for it"
                )
                warnings.append(Finding("offline_point", text))
        record.warnings = list(dict.fromkeys(warnings))


def _at(point: CurvePoint, finding: Finding) -> Finding:
    is_general = finding.code in OF_THE_DATA
    return finding if is_general else finding.prefixed(f"at concurrency {point.concurrency}: ")


def longer_run(
    plan: CurvePlan, planned: PlannedPoint, result: RunResult, passes: float
) -> PlannedPoint | None:
    """Plan a run twice as long, if that may have the steady window which this one lacks."""
    steady = result.steady_state
    if not (plan.min_window_s and steady) or result.status == "failed":
        return None
    window = steady.steady_window
    if (window and window.duration_s >= planned.min_duration_s) or 2 * passes <= FEWEST_BLOCKS:
        return None
    say(f"It has no steady window of {planned.min_duration_s:,g} s, so it runs twice as long")
    return replace(planned, run_s=2 * max(planned.run_s, result.last_reply_s or 0))


def point_of(plan: CurvePlan, planned: PlannedPoint, result: RunResult) -> CurvePoint:
    """Take Endpoints' figures from a run. An Offline run has only a throughput."""
    is_offline, steady = planned.offline == "dedicated", result.steady_state
    tpot, ttft = (None, None) if is_offline else (result.tpot_ms, result.ttft_ms)
    warnings = list(result.warnings)
    window = steady.steady_window if steady else None
    if window and plan.min_window_s and window.duration_s < planned.min_duration_s:
        text = f"the steady window lasts {window.duration_s:,.0f} s, under the rules'"
        warnings.append(Finding("too_short", f"{text} {planned.min_duration_s:,g} s"))
    return CurvePoint(
        folder=planned.folder,
        concurrency=planned.concurrency,
        region=planned.region,
        offline=planned.offline,
        status=result.status,
        reasons=result.reasons,
        warnings=warnings,
        requests_per_s=result.requests_per_s,
        system_tps=result.tokens_per_s,
        tps_per_user=1000 / tpot.p90 if tpot and tpot.p90 else None,
        ttft_p90_ms=ttft.p90 if ttft else None,
        e2e_avg_interactivity=result.e2e_avg_interactivity if plan.is_agentic else None,
        steady_state=steady,
        accuracy=result.accuracy,
    )


def failed_point(planned: PlannedPoint, reason: Finding) -> CurvePoint:
    return CurvePoint(
        folder=planned.folder,
        concurrency=planned.concurrency,
        region=planned.region,
        offline=planned.offline,
        status="failed",
        reasons=[reason],
    )


@contextmanager
def claimed(plan: CurvePlan, benchmark: str) -> Iterator[Path]:
    """Claim and lock the curve's folder. If nothing gets saved in it, give it up again."""
    spec = plan.spec
    resuming = bool(spec.resume and spec.output_dir and (spec.output_dir / Curve.FILE).is_file())
    if not resuming and spec.output_dir and (spec.output_dir / Curve.FILE).exists():
        raise SetupError(
            f"{spec.output_dir} already holds a curve. --resume continues it; otherwise choose "
            "another --output-dir."
        )
    label = f"{benchmark}-pareto"
    output = OutputDir(
        spec.output_dir, label, ["performance"], resuming=resuming, marker=Curve.FILE
    )
    try:
        with ExitStack() as stack:
            stack.enter_context(locked(output.path, LOCK))
            stack.callback((output.path / LOCK).unlink, missing_ok=True)
            yield output.path
    finally:
        if not (output.path / Curve.FILE).stat().st_size:
            output.release()


@contextmanager
def recording(
    plan: CurvePlan,
    path: Path,
    work: dict[str, Any],
    *,
    benchmark: str,
    backend: str,
    model: str,
    deviations: Iterable[Finding] = (),
) -> Iterator[CurveFolder]:
    """Start or resume the record, and save and report it however the block ends."""
    spec = plan.spec
    work = work | {
        "client": bool(spec.client),
        "--duration": spec.duration,
        "list of points": [[each.concurrency, each.offline, each.run_s] for each in plan.points],
        "seed set": plan.rules.seeds,
    }
    record = Curve(
        benchmark=benchmark,
        scenario="Endpoints",
        backend=backend,
        model=model,
        work=work,
        measured_by="reference client" if spec.client else "rehearsal",
        rules=plan.rules.version,
        min_concurrency=spec.min_concurrency,
        max_concurrency=spec.max_concurrency,
        is_agentic=plan.is_agentic,
        deviations=[each for each in deviations if each.code not in _OF_INFERENCE],
    )
    if (path / Curve.FILE).stat().st_size:
        earlier = read_json(path / Curve.FILE, Curve)
        check_same(path, dict.fromkeys(("client", "--duration")) | earlier.work, work)
        say(f"Resuming {path}")
        record = replace(record, points=earlier.points, title=earlier.title)
    record.title = spec.title or record.title
    if spec.rules:
        record.deviations.append(Finding("load", f"the rules are changed by {spec.rules.name}"))
    if spec.duration:
        text = f"--duration {spec.duration:g} replaces the rules' durations and steady window"
        record.deviations.append(Finding("load", text))
    folder = CurveFolder(plan, path, record)
    folder.save()
    try:
        yield folder
    finally:
        folder.save()
        show(as_terminal(curve_page(record)))
        report_after_run(path)
        if record.status in ("interrupted", "failed"):
            say(f"The same command with --resume --output-dir {path} continues from here.")
