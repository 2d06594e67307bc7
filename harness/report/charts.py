"""Build plotly.js figures. A colour is the name of a CSS variable in page.css."""

import html
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from harness.report.page import Chart
from harness.results.summary import format_ms

Trace = dict[str, Any]
Values = Iterable[float | None]

INK, FAINT, BAD = "--ink", "--faint", "--bad"
_SERIES_COLOURS = 6
_SPAN_FOR_LOG = 30
_LONGEST_LABEL = 40
_STYLES: dict[str, Trace] = {
    "line": {"mode": "lines"},
    "dashed": {"mode": "lines", "line": {"dash": "dash", "width": 1.5}},
    "dots": {"mode": "markers", "marker": {"size": 5, "opacity": 0.6}},
    "joined": {"mode": "lines+markers", "marker": {"size": 7}},
    "steps": {"mode": "lines", "fill": "tozeroy", "line": {"shape": "hv", "width": 1.5}},
}


@dataclass(frozen=True, slots=True)
class Axis:
    title: str
    kind: Literal["linear", "log", "category"] = "linear"
    from_zero: bool = True
    downwards: bool = False

    @classmethod
    def fitting(cls, title: str, values: Iterable[float], *, from_zero: bool = True) -> "Axis":
        """Make an axis that is logarithmic if a linear one would hide the small values."""
        low, high = min(listed := list(values), default=0), max(listed, default=0)
        return cls(title, "log" if 0 < low < high / _SPAN_FOR_LOG else "linear", from_zero)


CATEGORIES = Axis("", "category", downwards=True)


def colour(index: int) -> str:
    return f"--series-{index % _SERIES_COLOURS}"


def series(
    name: str,
    x: Values,
    y: Values,
    style: Literal["line", "dashed", "dots", "joined", "steps"] = "line",
    paint: str = colour(0),
    *,
    labels: Iterable[str] = (),
    width: float | None = None,
) -> Trace:
    """Make a scatter trace. None breaks a line, and `labels` are the points' hover texts."""
    look = _STYLES[style]
    return look | {
        "type": "scatter",
        "name": _label(name),
        "x": _rounded(x),
        "y": _rounded(y),
        "hovertext": [_label(label) for label in labels],
        "line": look.get("line", {}) | {"color": paint} | ({"width": width} if width else {}),
        "marker": look.get("marker", {}) | {"color": paint},
    }


def limit_line(ms: float, x: Sequence[float]) -> Trace:
    """Draw a limit as a horizontal line across the span of `x`."""
    return series(f"limit {format_ms(ms)}", (min(x), max(x)), (ms, ms), "dashed", BAD)


def bars(
    name: str, labels: Sequence[str], values: Sequence[float], paint: str = colour(0)
) -> Trace:
    """Make horizontal bars, so that long labels fit. Their y axis is `CATEGORIES`."""
    return {
        "type": "bar",
        "orientation": "h",
        "name": _label(name),
        "y": _distinct(map(_label, labels)),
        "x": _rounded(values),
        "marker": {"color": paint},
        "texttemplate": "%{x:,.3~r}",
        "hovertemplate": "%{y}: %{x}",
    }


def estimates(
    name: str,
    labels: Sequence[str],
    values: Sequence[float],
    paint: str,
    intervals: Sequence[tuple[float, float] | None],
) -> Trace:
    """Make dots with whiskers. Beside bars, the whisker of a score of 0 would pass for a bar."""
    # Whiskers have no caps, or a missing interval would be drawn as one of no width.
    ends = [(v, each or (math.nan, math.nan)) for v, each in zip(values, intervals, strict=True)]
    return bars(name, labels, values) | {
        "type": "scatter",
        "mode": "markers",
        "marker": {"color": paint, "size": 10},
        "cliponaxis": False,
        "error_x": {
            "array": _rounded(high - value for value, (_, high) in ends),
            "arrayminus": _rounded(value - low for value, (low, _) in ends),
            "color": paint,
            "thickness": 1,
            "width": 0,
        },
    }


def chart(
    title: str, x: Axis, y: Axis, traces: Sequence[Trace], caption: str = "", *, wide: bool = False
) -> Chart:
    layout = {
        "xaxis": _axis(x),
        "yaxis": _axis(y),
        "margin": {"l": 48, "r": 12, "t": 14, "b": 42},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": FAINT},
        "paper_bgcolor": "--card",
        "plot_bgcolor": "--card",
        "hovermode": "closest",
        "scattermode": "group" if y.kind == "category" else "overlay",
        "hoverlabel": {"namelength": -1},
        "showlegend": len(traces) > 1,
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
    }
    return Chart(title, {"data": list(traces), "layout": layout}, caption, wide)


def add_right_axis(drawn: Chart, title: str, top: float) -> None:
    """Add a second scale from 0 to `top` for the same points."""
    scale = {"overlaying": "y", "side": "right", "range": (0, top), "autorange": False}
    drawn.figure["layout"]["yaxis2"] = (
        _axis(Axis(title)) | scale | {"showgrid": False, "tickmode": "auto"}
    )
    # plotly.js draws an axis only if a trace uses it.
    drawn.figure["data"].append({"x": [None], "y": [None], "yaxis": "y2", "showlegend": False})


def _axis(axis: Axis) -> dict[str, Any]:
    layout: dict[str, Any] = {
        "title": {"text": _label(axis.title), "standoff": 6},
        "type": axis.kind,
        "rangemode": "tozero" if axis.from_zero else "normal",
        "autorange": "reversed" if axis.downwards else True,
        "automargin": True,
        "ticklabelstandoff": 4,
        "gridcolor": "--rule",
        "zerolinecolor": "--rule",
    }
    if axis.kind == "category":
        return layout
    if axis.kind == "log":
        layout["nticks"] = 4  # With more, plotly.js labels every digit, and the labels overlap.
    return layout | {"tickformat": ",~r", "hoverformat": ",.5~r", "tickangle": 0}


def _label(text: str) -> str:
    """Shorten and escape a label, since plotly.js interprets HTML tags and entities."""
    if len(text) > _LONGEST_LABEL:
        text = f"{text[: _LONGEST_LABEL // 2]}…{text[-_LONGEST_LABEL // 2 :]}"
    return html.escape(text, quote=False)


def _distinct(labels: Iterable[str]) -> list[str]:
    """Number repeated labels, since two that were shortened alike would share a bar."""
    seen: Counter[str] = Counter()
    distinct = []
    for label in labels:
        seen[label] += 1
        distinct.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return distinct


def _rounded(values: Values) -> list[float | None]:
    return [None if v is None or not math.isfinite(v) else float(f"{v:.7g}") for v in values]
