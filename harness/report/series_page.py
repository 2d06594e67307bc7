"""Lay out a peak search or a sweep, as a page and for the terminal."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.report.charts import BAD, FAINT, INK, Axis, Trace, chart, colour, limit_line, series
from harness.report.heading import STATUS_TONES, finding_notes, run_facts
from harness.report.page import (
    Block,
    Cell,
    ReportPage,
    Section,
    Table,
    Tiles,
    notes,
    settings_table,
)
from harness.report.run_page import limit_cell, p99_cell
from harness.report.sweep_page import level_table, sweep_charts, sweep_headlines
from harness.report.text import as_terminal
from harness.results.stored_run import open_run
from harness.results.summary import format_ms, what_ran
from loadgen_harness.folder import REPORT, is_run, read_series
from loadgen_harness.series import Peak, Point, Probe, Sweep

_LABEL = 28
_RATE = "target rate (requests/s)"


def series_page(folder: Path) -> ReportPage:
    record = read_series(folder)
    title, headlines, charts, table = _parts(record)
    return ReportPage(
        title=title,
        subtitle=f"Benchmark {record.benchmark}" if isinstance(record, Peak) else "",
        facts=_facts(record, folder),
        verdict=Cell(record.status.upper(), tone=STATUS_TONES[record.status]),
        opening=[
            *([Tiles(headlines)] if headlines else []),
            *notes("For user.conf", _user_conf(record), "good"),
            *finding_notes(record),
        ],
        sections=[charts, table, Section("Settings", settings_table("Setting", record.work))],
    ).titled(record.title)


def _facts(record: Peak | Sweep, folder: Path) -> dict[str, str]:
    """Say what was measured, from the shortest of the runs that finished."""
    runs: Sequence[Probe | Point] = record.probes if isinstance(record, Peak) else record.points
    kept = [each for each in runs if each.tokens_per_s and is_run(folder / each.folder)]
    if not kept:
        return {"Model": f"{record.model} ({record.backend})"}
    shortest = min(kept, key=lambda each: each.requests)
    return run_facts(open_run(folder / shortest.folder), is_level=True)


def series_text(record: Peak | Sweep, folder: Path) -> str:
    """Format for the terminal, with the headline numbers last, where they stay in view."""
    title, headlines, _, table = _parts(record)
    page = ReportPage(
        title=f"{title}, {record.status.upper()}",
        subtitle=what_ran(record.model, record.backend, record.benchmark),
        opening=[*table.blocks, *finding_notes(record)],
    )
    lines = {label: f"{cell.text} ({cell.detail})" for label, cell in headlines.items()}
    lines["Saved in"] = str(folder)
    text = "\n".join(f"  {label:<{_LABEL}}{value}" for label, value in lines.items())
    conf = (f"For user.conf:\n{line}" for line in _user_conf(record))
    return "\n" + "\n\n".join([as_terminal(page), text, *conf])


def _parts(record: Peak | Sweep) -> tuple[str, dict[str, Cell], Section, Section]:
    if isinstance(record, Peak):
        charts = Section("Latency by request rate", list(_peak_charts(record)))
        table = Section("Probes", list(_probes(record)))
        return f"{record.scenario} peak", _peak_headlines(record), charts, table
    charts = Section("Pareto curve", list(sweep_charts(record)))
    table = Section("Concurrency levels", [level_table(record)] if record.points else [])
    return "Concurrency sweep", sweep_headlines(record), charts, table


def _user_conf(record: Peak | Sweep) -> list[str]:
    return [record.user_conf] if isinstance(record, Peak) and record.user_conf else []


def _peak_headlines(peak: Peak) -> dict[str, Cell]:
    cells = {}
    if peak.target_qps:
        label = "Peak, requests/s" if peak.status == "valid" else "Best so far, requests/s"
        cells[label] = Cell(f"{peak.target_qps:g}", f"valid in a full run, {peak.run}")
        cells["Output tokens/s"] = Cell(f"{peak.tokens_per_s or 0:,.1f}", "in that run")
    if peak.binding_limit:
        where = f"{peak.failing_qps:g} requests/s" if peak.failing_qps else "a single request"
        cells["Limiting factor"] = Cell(peak.binding_limit, f"fails at {where}")
    if single := peak.lone_request:
        for name, ms, limit_ms in (
            ("TTFT", single.ttft_ms, peak.ttft_limit_ms),
            ("TPOT", single.tpot_ms, peak.tpot_limit_ms),
        ):
            cells[f"Single request {name}"] = limit_cell(ms, limit_ms)
    return cells


def outcome_of(probe: Probe) -> Cell:
    match probe.outcome:
        case "valid":
            return Cell("valid", tone="good")
        case "promising":
            return Cell("short run passed")
        case "over":
            text = (
                "requests failed" if probe.cause == "failures" else f"over the {probe.cause} limit"
            )
            return Cell(text, tone="bad")
    return Cell("unfinished", tone="caution")


def why_over(probe: Probe, peak: Peak) -> str | None:
    """Explain a probe that is over a limit although its p99 is under it."""
    times = {
        "TTFT": (probe.ttft_ms, peak.ttft_limit_ms),
        "TPOT": (probe.tpot_ms, peak.tpot_limit_ms),
    }
    stats, limit_ms = times.get(probe.cause or "", (None, 0))
    if stats is None or stats.p99 > limit_ms:
        return None
    text = (
        f"its p99 {probe.cause} of {format_ms(stats.p99)} is under the limit of "
        f"{format_ms(limit_ms)}, but its slowest request took {format_ms(stats.max)}, and to trust "
        "a p99 LoadGen needs clearly fewer than 1% of requests over the limit"
    )
    return f"{text} ({probe.reasons[0]})" if probe.reasons else text


def _probes(peak: Peak) -> Iterator[Block]:
    if peak.probes:
        yield _probe_table(peak)
    whys = ((probe.folder, why_over(probe, peak)) for probe in peak.probes)
    yield from notes(
        "Over a limit with a p99 under it", (f"{name}: {why}" for name, why in whys if why)
    )


def _probe_table(peak: Peak) -> Table:
    rows: list[Sequence[str | Cell]] = [
        (
            Cell(probe.folder, link=f"{probe.folder}/{REPORT}"),
            f"{probe.target_qps:g}",
            outcome_of(probe),
            f"{probe.requests:,} of {probe.planned_requests:,}",
            p99_cell(probe.ttft_ms, peak.ttft_limit_ms),
            p99_cell(probe.tpot_ms, peak.tpot_limit_ms),
            "-" if probe.goodput_per_s is None else f"{probe.goodput_per_s:,.2f}",
        )
        for probe in peak.probes
    ]
    return Table(
        (
            "Probe",
            "Target, requests/s",
            "Outcome",
            "Requests sent",
            "TTFT p99",
            "TPOT p99",
            "Goodput, requests/s",
        ),
        rows,
    )


def _peak_charts(peak: Peak) -> Iterator[Block]:
    probes = [each for each in peak.probes if each.outcome != "unfinished" and each.ttft_ms]
    if not (probes := sorted(probes, key=lambda probe: probe.target_qps)):
        return
    rates = [probe.target_qps for probe in probes]
    x = Axis.fitting(_RATE, rates, from_zero=False)
    for name, key, limit_ms in (
        ("TTFT", "ttft_ms", peak.ttft_limit_ms),
        ("TPOT", "tpot_ms", peak.tpot_limit_ms),
    ):
        p50, p99 = ([getattr(getattr(p, key), rank) for p in probes] for rank in ("p50", "p99"))
        traces = [
            series("p50", rates, p50, "joined", FAINT),
            series("p99", rates, p99, "line", INK, width=1),
            *_by_outcome(probes, p99),
            limit_line(limit_ms, (0.99 * rates[0], 1.01 * rates[-1])),
        ]
        yield chart(name, x, Axis.fitting(f"{name} (ms)", [*p50, *p99, limit_ms]), traces)
    goodputs = [probe.goodput_per_s or 0 for probe in probes]
    yield chart(
        "Goodput",
        x,
        Axis("requests/s"),
        [series("target rate", rates, rates, "dashed", FAINT), *_by_outcome(probes, goodputs)],
        "Requests within both limits, divided by the time up to the probe's last reply.",
        wide=True,
    )
    yield (
        "A probe is one run at a fixed rate. One that was stopped shows only the requests that "
        "it sent, so a full run would most likely look worse. To trust a p99, LoadGen needs "
        "clearly fewer than 1% of requests over a limit, so a probe can fail below the line."
    )


def _by_outcome(probes: Sequence[Probe], values: Sequence[float]) -> Iterator[Trace]:
    for outcome, name, paint in (
        ("valid", "valid", colour(2)),
        ("promising", "short run passed", colour(0)),
        ("over", "failed", BAD),
    ):
        if own := [pair for pair in zip(probes, values, strict=True) if pair[0].outcome == outcome]:
            rates, labels = [p.target_qps for p, _ in own], [p.folder for p, _ in own]
            dots = series(name, rates, [value for _, value in own], "dots", paint, labels=labels)
            yield dots | {"marker": {"size": 10, "color": paint}}
