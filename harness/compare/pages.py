"""Lay out a comparison as a page, which is then written as text, Markdown or HTML."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from harness.compare.comparison import Change, Changes, Comparison
from harness.compare.gate import Gate
from harness.compare.ratios import ERROR_RATE, GOODPUT, THROUGHPUT, MetricRatio, Verdict
from harness.compare.sides import Side
from harness.compare.work import missing_levels, work_differences
from harness.report.accuracy import LONGEST_PASSAGE, MOST_CARDS, cards_that_fit, prompt_texts
from harness.report.charts import Axis, chart, colour, series
from harness.report.heading import STATUS_TONES, shared_facts, warning_notes
from harness.report.page import (
    Block,
    Card,
    Cards,
    Cell,
    Chart,
    Passage,
    ReportPage,
    Section,
    Table,
    Tone,
    clipped,
    flattened,
    notes,
)
from harness.report.sweep_page import pareto_chart
from loadgen_harness.console import counted
from loadgen_harness.series import Sweep

_CHANGES_LISTED = 10
_REGRESSIONS_LISTED = 10
_UNPROVEN_LISTED = 5
_CONTEXT = 12
_SPEED_NOTE = (
    "Ratios are to the baseline, with 95% confidence intervals from the variation within each run. "
    "They do not cover variation from run to run (another process, a warm cache, a hot chip), or "
    "other prompts and arrivals. To see that, add a second run of the baseline."
)
_REPEATS_NOTE = (
    "Figures are geometric means of {} repeats, and the 95% confidence intervals come from their "
    "spread. Statuses and limits are judged on the middle repeat, and the curves show the first."
)
_ACCURACY_NOTE = (
    "These intervals are over questions: what other questions of the same kind might give. They do "
    "not cover other seeds, if the replies were sampled."
)
_POINTS = 400
_TONES: dict[int, Tone] = {-1: "bad", 0: "plain", 1: "good"}
_VERDICT_TONES: dict[Verdict, Tone] = {
    "better": "good",
    "worse": "bad",
    "no clear difference": "plain",
}
_OF_SWEEPS = (THROUGHPUT, GOODPUT, ERROR_RATE, "TTFT p50", "TTFT p99", "TPOT p50", "ITL p99")


def comparison_page(comparisons: Sequence[Comparison], gate: Gate | None) -> ReportPage:
    sides = [comparisons[0].base, *(one.side for one in comparisons)]
    speed = _ratio_table(sides, [one.speed for one in comparisons])
    accuracy = _ratio_table(sides, [one.accuracy for one in comparisons])
    sections = [
        Section("Speed", speed and [*speed, _SPEED_NOTE]),
        Section("Accuracy", accuracy and [*accuracy, _ACCURACY_NOTE]),
        *(
            Section(f"Answers of {one.side.name}", list(_answers(one, one.changes)))
            for one in comparisons
            if one.changes
        ),
    ]
    return _page(sides, gate, [_statuses(sides), *warning_notes(warnings(comparisons))], sections)


def _page(
    sides: Sequence[Side], gate: Gate | None, opening: list[Block], sections: list[Section]
) -> ReportPage:
    verdict = None
    if gate:
        found, unproven = gate.messages("failed"), gate.messages("unproven")
        verdict = Cell(
            f"NO REGRESSION OVER {gate.percent:g}%", tone="caution" if unproven else "good"
        )
        verdict = Cell("REGRESSION", tone="bad") if found else verdict
        opening = [
            *notes("Regressions", _first(found, _REGRESSIONS_LISTED), "bad"),
            *notes("Not proven", _first(unproven, _UNPROVEN_LISTED), "caution", folded=True),
            *opening,
        ]
    return ReportPage(
        title="Comparison",
        subtitle=f"{', '.join(side.name for side in sides[1:])} against {sides[0].name}",
        facts=shared_facts({side.name: side.timed for side in sides}, bool(sides[0].level)),
        verdict=verdict,
        opening=opening,
        sections=[*sections, Section("Settings that differ", [_settings_that_differ(sides)])],
    )


def _first(messages: list[str], most: int) -> list[str]:
    if (more := len(messages) - most) < 2:
        return messages
    return [*messages[:most], f"and {more:,} more, which --json and --junit list"]


def _statuses(sides: Sequence[Side]) -> Table:
    rows: list[list[str | Cell]] = []
    for mode in sides[0].runs:
        cells = []
        for run in (side.runs[mode] for side in sides):
            status, size = run.result.status, run.result.request_counts.completed
            detail = ", ".join(filter(None, (run.load_text, counted(size, "request"))))
            cells.append(Cell(status.upper(), detail, STATUS_TONES[status]))
        rows.append([mode, *cells])
    return Table(("Run", *(side.name for side in sides)), rows, numeric=False)


def warnings(comparisons: Sequence[Comparison]) -> list[str]:
    return list(dict.fromkeys(text for each in comparisons for text in _warnings(each)))


def _warnings(comparison: Comparison) -> Iterator[str]:
    side, base = comparison.side, comparison.base
    yield from (f"{side.name} did other work: {text}" for text in work_differences(side, base))
    if base.timed.arrival_rate and base.timed.arrival_rate == side.timed.arrival_rate:
        yield "throughput follows the arrival rate, so a change of speed shows in latency"
    if base.timed.concurrency and bool(base.timed.result.window) != bool(side.timed.result.window):
        yield "one run is from an earlier release, whose throughput includes the drain"
    if side.timed.limits != base.timed.limits:
        yield "the latency limits differ, so goodput is not judged"
    if "performance" not in base.runs:
        yield "speed is that of the accuracy runs; to measure it, use --mode performance"
    for each in (base, side):
        for result in (run.result for run in each.runs.values()):
            if result.compliance:
                yield f"{each.name}: is a run of {result.compliance}, which does not measure speed"
            causes = result.reasons if result.status != "invalid" else []
            yield from (f"{each.name}: {text}" for text in (*causes, *result.warnings))


def _ratio_table(sides: Sequence[Side], columns: Sequence[Sequence[MetricRatio]]) -> list[Block]:
    by_name = [{metric.name: metric for metric in column} for column in columns]
    rows = []
    for name, some in {one.name: one for column in columns for one in column}.items():
        row: list[str | Cell] = [name, some.shown(some.base)]
        for metrics in by_name:
            metric = metrics.get(name)
            row += (metric.shown(metric.value), _ratio(metric)) if metric else ("-", "-")
        rows.append(row)
    header = ("", sides[0].name, *(text for side in sides[1:] for text in (side.name, "ratio")))
    return [Table(header, rows)] if rows else []


def _ratio(metric: MetricRatio) -> Cell:
    text = "-" if metric.ratio is None else f"{metric.ratio:.3f}x"
    if metric.verdict is None:
        return Cell(text)
    reason = metric.why_unclear
    detail = f"{metric.verdict}: {reason}" if reason else str(metric.verdict)
    if metric.evidence and not reason and (metric.is_noise or not metric.interval):
        detail += f": {metric.evidence}"
    elif metric.interval:
        detail = "{:.3f} to {:.3f}, ".format(*metric.interval) + detail
    return Cell(text, detail, _VERDICT_TONES[metric.verdict])


def _answers(comparison: Comparison, changes: Changes) -> Iterator[Block]:
    base, side, changed = comparison.base, comparison.side, changes.changed
    if not changes.compared:
        yield "The runs answered no prompt in common."
        return
    if changed:
        lost = sum(one.gain < 0 for one in changed)
        won = sum(one.gain > 0 for one in changed)
        text = f"{len(changed):,} of {changes.compared:,} answers changed."
        text += f" {lost:,} went from right to wrong, and {won:,} the other way." * bool(lost + won)
    else:
        how = "token for token" if changes.by_tokens else "as text"
        text = f"All {changes.compared:,} answers are identical, {how}."
    if (most := max(len(base.prompts), len(side.prompts))) > changes.compared:
        text += f" The larger run has {most - changes.compared:,} more samples, not compared."
    if len(changed) > _CHANGES_LISTED:
        text += f" {_CHANGES_LISTED} are listed; --html shows more."
    yield text
    if changed:
        header = ("Sample", "Verdict", "First differs at", base.name, side.name)
        yield Table(header, [_row(one) for one in changed[:_CHANGES_LISTED]], numeric=False)


def _row(change: Change) -> list[str]:
    start = max(change.same_characters - _CONTEXT, 0)
    end = change.same_characters + 2 * _CONTEXT
    excerpts = (
        "…" * (start > 0)
        + json.dumps(text[start:end], ensure_ascii=False)
        + "…" * (len(text) > end)
        for text in (change.before, change.after)
    )
    return [str(change.sample), change.verdict, change.place, *excerpts]


def _settings_that_differ(sides: Sequence[Side]) -> Block:
    rows: dict[tuple[str, ...], None] = {}
    for mode in sides[0].runs:
        each = [_described(side, mode) for side in sides]
        for key in {key: None for own in each for key in own}:
            if len(set(values := [own.get(key, "-") for own in each])) > 1:
                rows[key, *(clipped(value, 300) for value in values)] = None
    if not rows:
        return "None."
    return Table(("Setting", *(side.name for side in sides)), list(rows), numeric=False)


def _described(side: Side, mode: str) -> dict[str, str]:
    run = side.runs[mode]
    result = run.result
    names = {key: getattr(result, key) for key in ("benchmark", "scenario", "backend", "model")}
    described = names | flattened(result.settings) | flattened(result.system, "system.")
    if result.settings.get("self_sized"):  # Then it is a measurement, and differs every time.
        described.pop("loadgen.target_qps", None)
    described.pop("title", None)
    return described


def with_charts(page: ReportPage, comparisons: Sequence[Comparison]) -> ReportPage:
    """Add what only HTML can show: charts, and the changed answers in full."""
    sides = [comparisons[0].base, *(one.side for one in comparisons)]
    speed, *middle, settings = page.sections
    changed = [
        Section(f"Changed in {one.side.name}", [Cards(cards)])
        for one in comparisons
        if (cards := cards_that_fit(_cards(one), 1 / len(comparisons)))
    ]
    speed = replace(speed, blocks=[*speed.blocks, *_distributions(sides)])
    return replace(page, sections=[speed, *middle, *changed, settings])


def _distributions(sides: Sequence[Side]) -> Iterator[Chart]:
    for name, key in (("TTFT", "ttft_ms"), ("TPOT", "tpot_ms"), ("ITL", "itl_ms")):
        traces = []
        ends: list[float] = []
        for index, side in enumerate(sides):
            if len(ms := np.sort(side.timed.times_ms(key))):
                ranks = np.linspace(0, len(ms) - 1, min(len(ms), _POINTS)).round().astype(int)
                shares = 100 * (ranks + 1) / len(ms)
                traces.append(
                    series(side.name, (ms[0], *ms[ranks]), (0, *shares), paint=colour(index))
                )
                ends += ms[0], ms[-1]
        if traces:
            x, y = Axis.fitting(f"{name} (ms)", ends, from_zero=False), Axis("percentile")
            yield chart(f"{name} distribution", x, y, traces, "Further left is faster.")


def _cards(comparison: Comparison) -> Iterator[Card]:
    changed = comparison.changes.changed[:MOST_CARDS] if comparison.changes else []
    if not changed:
        return
    run = comparison.base.runs["accuracy"]
    prompts = prompt_texts(run, {change.sample for change in changed})
    for change in changed:
        text, prompt = prompts[change.sample]
        yield Card(
            title=f"Sample {change.sample}",
            state=change.verdict,
            tone=_TONES[change.gain],
            subset=(prompt.subset or "")[:200],
            summary=f"{change.place} · {text[:200]}",
            passages=[
                Passage("Prompt", text),
                _marked(comparison.base.name, change.before, change),
                _marked(comparison.side.name, change.after, change),
            ],
        )


def _marked(name: str, text: str, change: Change) -> Passage:
    parts = text[: change.same_characters], text[change.same_characters :]
    return Passage(name, *(clipped(part, LONGEST_PASSAGE // 2) for part in parts))


def sweeps_page(
    sweeps: Mapping[str, Sweep], comparisons: Sequence[Comparison], gate: Gate | None
) -> ReportPage:
    """Lay out the sweeps' Pareto curves, and the main metrics at each shared concurrency."""
    first = [each for each in comparisons if each.side.level == comparisons[0].side.level]
    sides = [first[0].base, *(each.side for each in first)]
    repeats = max(each.repeats for each in comparisons)
    note = _REPEATS_NOTE.format(repeats) if repeats > 1 else _SPEED_NOTE
    sections = []
    for name in _OF_SWEEPS:
        columns = [
            [
                replace(metric, name=f"Concurrency {each.side.level:,}")
                for each in comparisons
                for metric in each.speed
                if (each.side.name, metric.name) == (side.name, name)
            ]
            for side in sides[1:]
        ]
        table = _ratio_table(sides, columns)
        sections.append(Section(name, [*table, note] if name == THROUGHPUT else table))
    found = [*warnings(comparisons), *missing_levels(sweeps)]
    return _page(sides, gate, [pareto_chart(sweeps), *warning_notes(found)], sections)
