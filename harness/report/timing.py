"""Charts of a run's requests. Each holds a bounded number of points, however long the run was."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.report.charts import BAD, INK, Axis, Trace, chart, colour, limit_line, series
from harness.report.page import Chart
from harness.results.stored_run import Column, Requests
from harness.results.summary import format_ms
from loadgen_harness.result import TurnStats, Window

_BINS = 60
_WINDOWS = 120
_DOTS = 2000
_TIMELINE_ROWS = 240
_SIDE_MARGINS = {"l": 84, "r": 24}
_SHORTEST_MS = 0.01
"""Chunks that are read together have no gap, which a logarithmic axis cannot show."""
_MOST_TURNS = 200


@dataclass(frozen=True, slots=True)
class TimeAxis:
    """The time axis that the charts of a run share, so that they line up."""

    end_s: float
    window: Window | None = None

    @classmethod
    def of(cls, requests: Requests, window: Window | None = None) -> "TimeAxis":
        return cls(max(float(requests.done_s.max()), window.end_s if window else 1e-6), window)

    def align(self, drawn: Chart, span: tuple[float, float] | None = None) -> Chart:
        """Fix a chart's range and margins, and shade the measured window."""
        layout = drawn.figure["layout"]
        layout["xaxis"] |= {"range": span or (0, self.end_s), "autorange": False}
        layout["xaxis"]["automargin"] = layout["yaxis"]["automargin"] = False
        layout["margin"] |= _SIDE_MARGINS
        if window := self.window:
            box = {"x0": window.start_s, "x1": window.end_s, "y0": 0, "y1": 1, "yref": "paper"}
            layout["shapes"] = [
                box | {"fillcolor": "--window", "line": {"width": 0}, "layer": "below"}
            ]
        return drawn

    def strip(self, title: str, y: Axis, traces: Sequence[Trace], caption: str = "") -> Chart:
        drawn = self.align(chart(title, Axis(""), y, traces, caption, wide=True))
        layout = drawn.figure["layout"]
        layout["xaxis"]["ticksuffix"] = " s"
        layout["margin"] |= {"t": 6, "b": 22}
        layout["legend"] |= {"x": 1, "xanchor": "right"}
        return replace(drawn, low=True)


def distribution(
    name: str,
    ms: Column,
    p99_ms: float,
    limit_ms: float | None = None,
    *,
    unit: str = "requests",
    caption: str = "",
) -> Chart:
    ms = np.maximum(ms, _SHORTEST_MS)
    low, high = float(ms.min()), float(ms.max())
    axis = Axis.fitting(f"{name} (ms)", (low, high, limit_ms or high), from_zero=False)
    bins = int(np.clip(2 * np.sqrt(len(ms)), 4, _BINS))
    spaced = np.geomspace if axis.kind == "log" else np.linspace
    counts, edges = np.histogram(
        ms, spaced(low - 1e-9 * abs(low), high + 1e-3 * high + 1e-6, bins + 1)
    )
    height = (0, 1.05 * counts.max())
    traces = [
        series(unit, (edges[0], *edges), (0, *counts, 0), "steps"),
        series(f"p99 {format_ms(p99_ms)}", [p99_ms] * 2, height, "line", INK, width=1.5),
    ]
    if limit_ms:
        traces.append(series(f"limit {format_ms(limit_ms)}", [limit_ms] * 2, height, "dashed", BAD))
        over = int(np.sum(ms > limit_ms))
        caption = (
            f"{over:,} of {len(ms):,} requests ({100 * over / len(ms):.3g}%) are over the limit."
        )
    return chart(f"{name} distribution", axis, Axis(unit), traces, caption)


def over_time(requests: Requests, time: TimeAxis) -> Iterator[Chart]:
    count = int(np.clip(len(requests), 20, _WINDOWS))
    edges = np.linspace(0, time.end_s, count + 1)
    rate = np.diff(requests.tokens_by(edges)) / np.diff(edges)
    yield time.strip(
        "Output throughput",
        Axis("tokens/s"),
        [_stepped("tokens/s", edges, rate, colour(0))],
        f"Averaged over {format_ms(1000 * edges[1])}. A reply's tokens are spread evenly over its "
        "decoding.",
    )
    traces = [_stepped("in flight", edges, requests.mean_in_flight(edges), colour(2))]
    if (unsent := requests.mean_unsent(edges)).max() >= 0.5:
        traces.append(_stepped("scheduled, not yet sent", edges, unsent, colour(1)))
    yield time.strip("Requests in flight", Axis("requests"), traces)


def timeline(requests: Requests, time: TimeAxis) -> Chart:
    rows, caption = _timeline_rows(requests)
    shown = requests[rows]
    first = np.where(np.isnan(shown.first_token_s), shown.done_s, shown.first_token_s)
    failed, width = ~shown.completed, float(np.clip(200 / len(rows), 1.2, 10))
    traces = [
        series(
            name,
            (x for i in picked for x in (start[i], end[i], None)),
            (y for i in picked for y in (rows[i] + 1, rows[i] + 1, None)),
            paint=paint,
            labels=(label for i in picked for label in [f"sample {shown.sample[i]}"] * 2 + [""]),
            width=width,
        )
        for name, start, end, picked, paint in (
            ("not yet sent", shown.scheduled_s, shown.sent_s, np.arange(len(rows)), colour(5)),
            ("until the first token", shown.sent_s, first, np.flatnonzero(~failed), colour(1)),
            ("decoding", first, shown.done_s, np.flatnonzero(~failed), colour(0)),
            ("failed", shown.sent_s, shown.done_s, np.flatnonzero(failed), BAD),
        )
        if len(picked)
    ]
    order = Axis("request, in order of arrival", from_zero=False, downwards=True)
    drawn = chart("Request timeline", Axis("time (s)"), order, traces, caption, wide=True)
    is_excerpt = len(rows) < len(requests) and rows[-1] - rows[0] < len(rows)
    span = float(shown.scheduled_s.min()), float(shown.done_s.max())
    return time.align(drawn, span if is_excerpt else None)


def _timeline_rows(requests: Requests) -> tuple[Column, str]:
    """Choose the requests to draw, with a caption. In a long run each is under a pixel wide."""
    count, failed = len(requests), ~requests.completed
    if (
        count <= _TIMELINE_ROWS
        or np.median(requests.latency_ms) / 1000 > requests.done_s.max() / 100
    ):
        rows = _downsample(np.where(failed, np.inf, requests.latency_ms), _TIMELINE_ROWS)
        return rows, _sample_caption(len(rows), count, "slowest or failed")
    worst = int(np.argmax(failed if failed.any() else requests.ttft_ms))
    start = min(max(worst - _TIMELINE_ROWS // 2, 0), count - _TIMELINE_ROWS)
    around = "first failure" if failed.any() else "longest TTFT"
    rows = np.arange(start, start + _TIMELINE_ROWS)
    return rows, f"{len(rows)} of {count:,} requests, around the {around}."


def ttft_against(
    title: str, axis: Axis, x: Column, completed: Requests, limit_ms: float | None
) -> Chart:
    ms = completed.ttft_ms
    dots = _downsample(ms, _DOTS)
    labels = (f"sample {sample}" for sample in completed.sample[dots])
    traces = [series("request", x[dots], ms[dots], "dots", labels=labels)]
    if limit_ms:
        traces.append(limit_line(limit_ms, (x.min(), x.max())))
    y = Axis.fitting("TTFT (ms)", (ms.min(), ms.max(), limit_ms or ms.max()))
    return chart(title, axis, y, traces, _sample_caption(len(dots), len(ms), "slowest"))


def ttft_by_turn(turns: Sequence[TurnStats]) -> Chart:
    shown = turns[:_MOST_TURNS]
    numbers = [each.turn + 1 for each in shown]
    labels = [f"{each.requests:,} prompts, {each.mean_input_tokens:,.0f} tokens" for each in shown]
    traces = [
        series(
            rank,
            numbers,
            [getattr(each.ttft_ms, rank) for each in shown],
            "joined",
            colour(index),
            labels=labels,
        )
        for index, rank in enumerate(("p50", "p90"))
    ]
    first, last = shown[0], shown[-1]
    caption = (
        f"Prompts average {first.mean_input_tokens:,.0f} tokens in turn {first.turn + 1}, and "
        f"{last.mean_input_tokens:,.0f} in turn {last.turn + 1}."
    )
    if len(shown) < len(turns):
        caption += f" result.json has {len(turns) - len(shown):,} more turns."
    drawn = chart("TTFT by turn", Axis("turn", from_zero=False), Axis("TTFT (ms)"), traces, caption)
    drawn.figure["layout"]["xaxis"]["dtick"] = len(shown) // 12 + 1
    return drawn


def send_lag(requests: Requests) -> Chart:
    lag = requests.send_lag_ms
    dots = _downsample(lag, _DOTS)
    traces = [series("request", requests.sent_s[dots], lag[dots], "dots", colour(3))]
    caption = "The time from scheduling a request to sending it. It is part of TTFT. "
    caption += _sample_caption(len(dots), len(lag), "most delayed")
    return chart("Send lag", Axis("time (s)"), Axis("send lag (ms)"), traces, caption)


def _stepped(name: str, edges: Column, values: Column, paint: str) -> Trace:
    """Draw steps with no fill, which would hide the shaded window."""
    return series(name, edges, np.round([*values, values[-1]], 4), "steps", paint) | {
        "fill": "none"
    }


def _downsample(values: Column, most: int) -> Column:
    """Pick evenly spaced indices, and those of the largest values, so that no outlier is lost."""
    if len(values) <= most:
        return np.arange(len(values))
    worst = np.argsort(values)[-(most // 20) :]
    return np.union1d(np.linspace(0, len(values) - 1, most - len(worst)).astype(int), worst)


def _sample_caption(shown: int, total: int, worst: str) -> str:
    if shown == total:
        return ""
    return f"{shown:,} of {total:,} requests: an even sample, and the {worst}."
