"""Lay out an experiment, as a page and for the terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness.report.charts import FAINT, Axis, Trace, chart, colour, series
from harness.report.heading import STATUS_TONES, finding_notes, shared_facts
from harness.report.page import (
    Block,
    Cell,
    Chart,
    ReportPage,
    Section,
    Table,
    Tiles,
    Tone,
    clipped,
    notes,
)
from harness.report.text import as_terminal
from harness.results.stored_run import open_run
from harness.results.summary import format_ms, what_ran
from loadgen_harness.console import counted
from loadgen_harness.experiment import (
    BestVariant,
    Experiment,
    LosslessVerdict,
    RatioToBaseline,
    Variant,
    VariantLevel,
)
from loadgen_harness.folder import REPORT, is_run, read_experiment

_METRICS = {
    "tokens_per_s": "Output tokens/s",
    "tokens_per_s_per_user": "Tokens/s per user",
    "ttft_ms_p50": "TTFT p50",
    "ttft_ms_p99": "TTFT p99",
    "tpot_ms_p50": "TPOT p50",
    "latency_ms_p50": "Latency p50",
}
_RATIO_TONES: dict[str | None, Tone] = {"better": "good", "worse": "bad"}
_LOSSLESS: dict[LosslessVerdict, Cell] = {
    "identical": Cell("lossless", tone="good"),
    "near ties": Cell("lossless up to near ties", tone="good"),
    "undecided": Cell("undecided", tone="caution"),
    "not checked": Cell("not checked", tone="caution"),
    "lossy": Cell("LOSSY", tone="bad"),
}
"""From the mildest to the gravest."""
_DIVERGENCES_SHOWN = 5
_LONGEST_VALUE = 300
_ENOUGH_REPEATS = 3
_HEADROOM = 1.2


def experiment_page(folder: Path) -> ReportPage:
    record = read_experiment(folder)
    runs = {
        each.label: open_run(path)
        for each in record.variants
        if each.levels and is_run(path := folder / each.levels[0].runs[0])
    }
    facts = shared_facts(runs, is_level=True)
    if "Date" in facts:
        facts["Date"] = min(run.date for run in runs.values())
    if record.switches_speculation:
        lookups = {each.prompt_lookup for each in record.variants if each.speculates}
        if lookups in ({True}, {False}):
            facts["Prompt lookup"] = "on" if True in lookups else "off"
    return ReportPage(
        title=_title(record),
        subtitle=_size(record),
        facts=facts,
        verdict=Cell(record.status.upper(), tone=STATUS_TONES[record.status]),
        opening=[*_tiles(record), *_answer(record), *_values_table(record), *finding_notes(record)],
        sections=[
            Section(_METRICS[record.metric], [*_charts(record), *_main_table(record)]),
            Section("Best at each load", _best_table(record)),
            Section("Acceptance by position", _acceptance_table(record)),
            Section("Losslessness", list(_lossless_blocks(record))),
            Section("Other metrics", _other_metrics(record)),
            Section("Runs", _runs_table(record)),
        ],
    ).titled(record.title)


def experiment_text(record: Experiment, folder: Path) -> str:
    """Format for the terminal, with the answer last, where it stays in view."""
    page = ReportPage(
        title=f"{_title(record)}, {record.status.upper()}",
        subtitle=what_ran(record.model, record.backend, record.benchmark),
        opening=[
            *_values_table(record),
            *_main_table(record),
            *_acceptance_table(record),
            *_best_table(record),
            *finding_notes(record),
            *_answer(record),
        ],
    )
    return f"\n{as_terminal(page)}\n\n  Saved in {folder}"


def _title(record: Experiment) -> str:
    if record.switches_speculation:
        return "Speculation experiment"
    return "Experiment" if len(record.variants) > 1 else "Repeated sweep"


def _size(record: Experiment) -> str:
    names = " and ".join(record.variants[0].values)
    return (f"Varying {names}, " if names else "") + counted(record.repeats, "repeat")


def _tiles(record: Experiment) -> list[Block]:
    """Name the best variant at the lowest and the highest load, and the gravest lossless check."""
    cells = {}
    if len({best.baseline for best in record.best}) == 1:
        for best in (record.best[0], record.best[-1]):
            variant, _, ratio = _best(record, best)
            if variant.baseline:
                cell = replace(ratio, detail=f"{variant.label}; {ratio.detail}")
            elif best.as_good:
                cell = Cell("no clear gain", detail=f"over {variant.label}")
            else:
                cell = replace(ratio, detail=variant.label)
            cells[f"Best at concurrency {best.concurrency:,}"] = cell
    if checks := [each.lossless for each in record.variants if each.lossless]:
        worst = max(checks, key=lambda each: list(_LOSSLESS).index(each.verdict))
        same = sum(each.replies - len(each.divergences) for each in checks)
        detail = f"{same:,} of {sum(each.replies for each in checks):,} are identical"
        cells["Greedy replies"] = replace(_LOSSLESS[worst.verdict], detail=detail)
    return [Tiles(cells)] if cells else []


def _answer(record: Experiment) -> Sequence[Block]:
    lines = []
    for variant in record.variants:
        if not variant.baseline:
            continue
        if gain := _where_it_pays(record, variant):
            lines.append(
                f"{variant.label} against {record.variant(variant.baseline).label}: {gain}"
            )
        if check := variant.lossless:
            lines.append(f"{variant.label}: {_LOSSLESS[check.verdict].text}; {check.summary}")
    return notes("Answer", lines)


def _where_it_pays(record: Experiment, variant: Variant) -> str:
    ratios = {
        each.concurrency: r for each in variant.levels if (r := each.ratios.get(record.metric))
    }
    if not ratios:
        return ""

    def at(level: int) -> str:
        ratio = ratios[level]
        interval = " ({:.2f} to {:.2f})".format(*ratio.interval) if ratio.interval else ""
        return f"{ratio.ratio:.2f}x{interval} at concurrency {level:,}"

    name = _METRICS[record.metric].lower()
    gains = [level for level, ratio in ratios.items() if ratio.verdict == "better"]
    worse = f" It is worse from concurrency {variant.loses_from:,}." if variant.loses_from else ""
    if not gains:
        level = variant.loses_from or min(ratios)
        why = f", {ratios[level].reason}" if ratios[level].reason else ""
        return f"no clear gain at any level; {name} is {at(level)}{why}.{worse}"
    peak = max(gains, key=lambda level: max(ratios[level].ratio, 1 / ratios[level].ratio))
    text = f"at best, {name} is {at(peak)}. "
    if losses := [n for n, ratio in ratios.items() if ratio.verdict == "worse" and n < max(gains)]:
        text += f"It is worse at {', '.join(map(str, losses))}. "
    if later := [level for level in ratios if level > max(gains)]:
        if later[0] == variant.loses_from:
            return f"{text}It pays up to {max(gains):,}, and is worse at {later[0]:,}."
        return f"{text}It pays up to {max(gains):,}, with no clear gain at {later[0]:,}.{worse}"
    return f"{text}It still pays at {max(gains):,}, the highest level measured."


def _levels(record: Experiment) -> list[int]:
    return sorted({level.concurrency for each in record.variants for level in each.levels})


def _at(variant: Variant, concurrency: int) -> VariantLevel | None:
    return next((each for each in variant.levels if each.concurrency == concurrency), None)


def _rows(record: Experiment) -> Iterator[tuple[Cell, Variant, VariantLevel]]:
    """Yield each variant at each level, after the cell that names the two."""
    for concurrency in _levels(record):
        for variant in record.variants:
            if level := _at(variant, concurrency):
                name = ", ".join(filter(None, (f"Concurrency {concurrency:,}", variant.label)))
                over = f"over a limit in {level.over_limit} of {len(level.runs)}"
                yield Cell(name, over, "bad") if level.over_limit else Cell(name), variant, level


def _main_table(record: Experiment) -> list[Block]:
    key, has_ratios = record.metric, any(each.baseline for each in record.variants)
    rows = [
        [name, _figure(level, key), *[_ratio(level.ratios.get(key), variant)] * has_ratios]
        for name, variant, level in _rows(record)
    ]
    header = "", _METRICS[key], *["Ratio"] * has_ratios
    return [Table(header, rows), _about_intervals(record)] if rows else []


def _about_intervals(record: Experiment) -> str:
    counts = {
        ratio.repeats if (ratio := level.ratios.get(record.metric)) else len(level.runs)
        for each in record.variants
        for level in each.levels
    }
    fewest, most = min(counts), max(counts)
    within = (
        "from the variation within each run, and leaves out that between runs, such as another "
        "process or a hot chip"
    )
    advice = f" Add --resume --repeats {_ENOUGH_REPEATS} or more." * (most < _ENOUGH_REPEATS)
    if most == 1:
        return f"With one repeat, a ratio's 95% interval comes {within}.{advice}"
    count = f"{most}" if fewest == most else f"up to {most}"
    text = f"Figures are geometric means of {count} repeats, with 95% intervals from their spread."
    text += f" Where only one repeat was measured, a ratio's comes {within}." * (fewest == 1)
    return text + " Two repeats give wide intervals." * (most == 2) + advice


def _other_metrics(record: Experiment) -> list[Block]:
    def cell(level: VariantLevel, key: str, variant: Variant) -> Cell:
        if (found := level.ratios.get(key)) is None:
            return replace(_figure(level, key), detail="")
        ratio = _ratio(found, variant)
        return Cell(_figure(level, key).text, ratio.text, ratio.tone)

    keys = [key for key in _METRICS if key != record.metric]
    rows = [[name, *(cell(x, key, variant) for key in keys)] for name, variant, x in _rows(record)]
    note = "A figure is coloured where its ratio to the baseline is clearly better or worse."
    legend = [note] * any(each.baseline for each in record.variants)
    return [Table(("", *map(_METRICS.__getitem__, keys)), rows), *legend] if rows else []


def _figure(level: VariantLevel, key: str) -> Cell:
    if (figure := level.figures.get(key)) is None:
        return Cell("-")
    shown = format_ms if "_ms_" in key else "{:,.1f}".format
    return Cell(shown(figure.mean), " to ".join(map(shown, figure.interval or ())))


def _ratio(ratio: RatioToBaseline | None, variant: Variant) -> Cell:
    if ratio is None:
        return Cell("-" if variant.baseline else "baseline")
    interval = "{:.2f} to {:.2f}".format(*ratio.interval) if ratio.interval else ""
    verdict = f"{ratio.verdict}: {ratio.reason}" if ratio.reason else ratio.verdict
    detail = ", ".join(filter(None, (interval, verdict)))
    return Cell(f"{ratio.ratio:.2f}x", detail, _RATIO_TONES.get(ratio.verdict, "plain"))


def _best(record: Experiment, best: BestVariant) -> tuple[Variant, VariantLevel, Cell]:
    variant = record.variant(best.variant)
    level = _at(variant, best.concurrency)
    assert level
    return variant, level, _ratio(level.ratios.get(record.metric), variant)


def _best_table(record: Experiment) -> list[Block]:
    rows: list[Sequence[str | Cell]] = []
    for best in record.best:
        variant, level, ratio = _best(record, best)
        name = Cell(variant.label, "over a limit, as all are" * bool(level.over_limit))
        others = "; ".join(record.variant(each).label for each in best.as_good)
        rows.append([f"{best.concurrency:,}", name, replace(ratio, detail=""), others or "-"])
    header = "Concurrency", "Best", "Ratio", "Not clearly behind it"
    return [Table(header, rows, numeric=False)] if rows else []


def _acceptance_table(record: Experiment) -> list[Block]:
    levels = [(v, level) for v in record.variants for level in v.levels if level.tokens_per_step]
    if not levels:
        return []
    depth = max(len(level.acceptance_by_position) for _, level in levels)
    rows = [
        [
            ", ".join(filter(None, (variant.label, f"concurrency {level.concurrency:,}"))),
            f"{level.tokens_per_step:.2f}",
            *(f"{rate:.0%}" for rate in level.acceptance_by_position),
            *["-"] * (depth - len(level.acceptance_by_position)),
        ]
        for variant, level in levels
    ]
    drafts = (f"Draft {position + 1} accepted" for position in range(depth))
    return [Table(("", "Tokens per step", *drafts), rows)]


def _lossless_blocks(record: Experiment) -> Iterator[Block]:
    checks = [(each.label, each.lossless) for each in record.variants if each.lossless]
    if not checks:
        return
    rows: list[Sequence[str | Cell]] = [
        (label, _LOSSLESS[check.verdict], check.summary) for label, check in checks
    ]
    yield Table(("Variant", "Verdict", "Against the baseline"), rows, numeric=False)
    rows = [
        (
            label,
            f"{each.sample}" + ("" if each.position is None else f", token {each.position + 1:,}"),
            *map(repr, (each.context, each.expected, each.got)),
            Cell(each.kind, each.detail, "bad" if each.kind == "fault" else "plain"),
        )
        for label, check in checks
        for each in check.divergences[:_DIVERGENCES_SHOWN]
    ]
    if rows:
        header = "Variant", "Sample", "After", "Baseline's token", "Its token", "Cause"
        yield Table(header, rows, numeric=False)
    yield (
        "The workload's first prompts were answered greedily, outside the timed runs, and each "
        "reply is compared up to its first difference. Sampled replies are not checked."
    )


def _values_table(record: Experiment) -> list[Block]:
    """Spell out the values that are too long for a label."""
    rows = {
        (label, clipped(value, _LONGEST_VALUE)): None
        for each in record.variants
        for name, value in each.values.items()
        for label in each.label.split(", ")
        if label.startswith(f"{name} #")
    }
    return [Table(("Label", "Value"), list(rows), numeric=False)] if rows else []


def _runs_table(record: Experiment) -> list[Block]:
    measured = {r.rpartition("/")[0] for v in record.variants for x in v.levels for r in x.runs}
    rows = [
        [Cell(folder, link=f"{folder}/{REPORT}" * (folder in measured))] for folder in record.order
    ]
    return [Table(("Sweeps, in the order in which they ran",), rows, numeric=False)] if rows else []


def _charts(record: Experiment) -> Iterator[Chart]:
    gains, curves, levels = [], [], _levels(record)
    for index, variant in enumerate(record.variants):
        name, paint = variant.label or "mean", colour(index)
        ratios = {x.concurrency: r for x in variant.levels if (r := x.ratios.get(record.metric))}
        if ratios:
            line = series(name, ratios, [each.ratio for each in ratios.values()], "joined", paint)
            gains.append(line | {"error_y": _whiskers(list(ratios.values()), paint)})
        if own := [each for each in variant.levels if "tokens_per_s_per_user" in each.figures]:
            x = [each.figures["tokens_per_s_per_user"].mean for each in own]
            y = [each.figures["tokens_per_s"].mean for each in own]
            labels: Trace = {"text": [f"{each.concurrency:,}" for each in own], "cliponaxis": False}
            labels |= {"mode": "lines+markers+text", "textfont": {"color": paint}}
            symbols = ["x" if each.over_limit else "circle" for each in own]
            labels["marker"] = {"size": 8, "color": paint, "symbol": symbols}
            curves.append(series(name, x, y, "joined", paint) | labels)
    if gains:
        even = series("baseline", (levels[0], levels[-1]), (1, 1), "dashed", FAINT)
        side = "Above" if record.metric == "tokens_per_s" else "Below"
        drawn = chart(
            f"{_METRICS[record.metric]}, as a ratio to the baseline",
            Axis("concurrency", "log", from_zero=False),
            Axis("ratio", from_zero=False),
            [*gains, even],
            f"{side} the dashed line is better. Whiskers are 95% intervals.",
        )
        drawn.figure["layout"]["xaxis"]["tickvals"] = levels
        yield drawn
    if curves:
        is_over = any(level.over_limit for _, _, level in _rows(record))
        drawn = chart(
            "Total throughput against speed per user",
            Axis("output tokens/s per user"),
            Axis("total output tokens/s"),
            curves,
            "Up and to the right is better. A label is the concurrency."
            + " A cross is over a limit." * is_over,
            wide=not gains,
        )
        top = _HEADROOM * max(value for curve in curves for value in curve["y"])
        drawn.figure["layout"]["yaxis"] |= {"range": (0, top), "autorange": False}
        yield drawn


def _whiskers(ratios: Sequence[RatioToBaseline], paint: str) -> Trace:
    return {
        "array": [each.interval and each.interval[1] - each.ratio for each in ratios],
        "arrayminus": [each.interval and each.ratio - each.interval[0] for each in ratios],
        "color": paint,
        "thickness": 1,
    }
