"""The page of an Endpoints curve."""

from collections.abc import Iterator

from harness.report.charts import Axis, chart, colour, series
from harness.report.heading import STATUS_TONES, finding_notes
from harness.report.page import Cell, Chart, ReportPage, Section, Table
from loadgen_harness.curve import Curve, CurvePoint

REGIONS = {
    "low_latency": "ultra low",
    "low_concurrency": "low",
    "med_concurrency": "medium",
    "high_concurrency": "high",
    "margin": "margin",
    "offline": "Offline",
}
_SOURCES = {
    "rehearsal": "A rehearsal: loadgen-harness sent these requests. MLPerf accepts only runs of "
    "its reference client, which pareto makes with --client.",
    "reference client": "The reference client sent these requests. The figures are recomputed "
    "from its events, and MLCommons has not verified them.",
}


def curve_page(curve: Curve) -> ReportPage:
    is_rehearsal = curve.measured_by == "rehearsal"
    title = "Endpoints rehearsal" if is_rehearsal else "Endpoints curve by the reference client"
    speed = "E2E tokens/s/user" if curve.is_agentic else "Tokens/s/user"
    header = ("Concurrency", "Tokens/s", speed, "p90 TTFT ms", "Steady window", "Accuracy")
    table = Table(header, [_row(curve, point) for point in curve.points])
    return ReportPage(
        title=title,
        subtitle=f"{curve.model} ({curve.backend}), benchmark {curve.benchmark}",
        facts={"Rules": f"Endpoints {curve.rules}"}
        | ({"Bundle": curve.bundle} if curve.bundle else {}),
        verdict=Cell(curve.status.upper(), tone=STATUS_TONES[curve.status]),
        opening=[_SOURCES[curve.measured_by]],
        sections=[
            Section("Curve", list(_charts(curve))),
            Section("Points", [table, *finding_notes(curve)]),
        ],
    ).titled(curve.title)


def _speed(curve: Curve, point: CurvePoint) -> float | None:
    return point.e2e_avg_interactivity if curve.is_agentic else point.tps_per_user


def _row(curve: Curve, point: CurvePoint) -> list[str | Cell]:
    region = REGIONS.get(point.region, point.region) + ", Offline" * (point.offline == "elected")
    link = f"{point.folder}/report.html"
    steady, window = point.steady_state, Cell("-")
    if steady and (found := steady.steady_window):
        span = f"{found.start_s:,.0f} to {found.start_s + found.duration_s:,.0f} s"
        window = Cell(span, tone="caution" if steady.problem else "plain")
    elif steady:
        window = Cell("none", tone="caution")
    name, score = next(iter((point.accuracy or {}).items()), ("", None))
    tone = STATUS_TONES.get(point.accuracy_status or "", "plain")
    figures = (point.system_tps, _speed(curve, point), point.ttft_p90_ms)
    return [
        Cell(f"{point.concurrency:,} ({region})", link=link),
        *("-" if value is None else f"{value:,.1f}" for value in figures),
        window,
        Cell("-" if score is None else f"{score:.4g}", name, tone),
    ]


def _charts(curve: Curve) -> Iterator[Chart]:
    points = [each for each in curve.points if _speed(curve, each) and each.system_tps]
    if not points:
        return
    pairs = [(_speed(curve, each) or 0, each.system_tps or 0) for each in points]
    labels = [f"concurrency {each.concurrency:,}" for each in points]
    x, y = zip(*pairs, strict=True)
    # At each speed, the most throughput of any point that is at least as fast.
    speeds = sorted({0.0, *x})
    best = [max(tps for own, tps in pairs if own >= speed) for speed in speeds]
    steps = series("curve", speeds, best)
    steps["line"]["shape"] = "vh"
    dots = series("points", x, y, "dots", colour(1), labels=labels)
    dots["marker"] |= {"size": 9, "opacity": 1}
    traces = [steps, dots]
    for each in curve.points:
        if each.offline == "dedicated" and each.system_tps:
            ends = (each.system_tps,) * 2
            traces.append(series("Offline", (0, max(x)), ends, "dashed", colour(2)))
    speed = "e2e_avg_interactivity" if curve.is_agentic else "1000 / p90 TPOT"
    yield chart(
        "Throughput against interactivity",
        Axis(f"tokens/s per user ({speed})"),
        Axis("system tokens/s"),
        traces,
        "Drawn as steps, since nothing was measured between two points.",
    )
    levels = [each.concurrency for each in points]
    ttft = series("p90 TTFT", levels, [each.ttft_p90_ms for each in points], "joined")
    yield chart("p90 TTFT", Axis("concurrency", "log"), Axis("ms"), [ttft])
