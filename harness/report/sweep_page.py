"""The parts of a sweep's page: its headline numbers, the Pareto curve, and the levels."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from harness.report.charts import (
    BAD,
    Axis,
    Trace,
    add_right_axis,
    chart,
    colour,
    limit_line,
    series,
)
from harness.report.heading import STATUS_TONES
from harness.report.page import Block, Cell, Chart, Table
from harness.report.run_page import hit_rate_cell, limit_cell
from harness.results.summary import format_ms
from loadgen_harness.folder import REPORT
from loadgen_harness.result import PERCENTILES
from loadgen_harness.series import Point, Sweep

_TIMES = ("TTFT", "TPOT", "ITL", "Latency")
_HEADROOM = 1.12


def sweep_headlines(sweep: Sweep) -> dict[str, Cell]:
    if not (points := _measured(sweep)):
        return {}
    cells = {}
    if _limits(sweep):
        cells["Highest load within limits"] = Cell("none", _limits_text(sweep), "bad")
        if best := _highest_within_limits(sweep):
            detail = f"{_number(best.tokens_per_s)} tokens/s; {_limits_text(sweep)}"
            cells["Highest load within limits"] = Cell(
                f"concurrency {best.concurrency:,}", detail, "good"
            )
    if goodputs := [(p.goodput.requests_per_s, p.concurrency) for p in points if p.goodput]:
        rate, level = max(goodputs)
        cells["Best goodput, requests/s"] = Cell(_number(rate, 2), f"at concurrency {level:,}")
    most = max(points, key=lambda point: point.tokens_per_s or 0)
    fastest = max(points, key=lambda point: point.tokens_per_s_per_user or 0)
    detail = f"at concurrency {most.concurrency:,}; {_number(most.tokens_per_s_per_user)} per user"
    if most.per_accelerator:
        detail += f", {_number(most.per_accelerator.tokens_per_s)} per accelerator"
    return cells | {
        "Best tokens/s": Cell(_number(most.tokens_per_s), detail),
        "Best tokens/s per user": Cell(
            _number(fastest.tokens_per_s_per_user), f"at concurrency {fastest.concurrency:,}"
        ),
    }


def _limits(sweep: Sweep) -> dict[str, float]:
    return {name: ms for name in _TIMES if (ms := sweep.limits.get(f"{name.lower()}_limit_ms"))}


def _limits_text(sweep: Sweep) -> str:
    limits = (f"{name} {ms:,g} ms" for name, ms in _limits(sweep).items())
    return f"p{sweep.limits.get('percentile') or 99:g} limits: {', '.join(limits)}"


def _highest_within_limits(sweep: Sweep) -> Point | None:
    valid = [point for point in _measured(sweep) if point.status == "valid" and _limits(sweep)]
    return max(valid, key=lambda point: point.concurrency, default=None)


def _tail(sweep: Sweep) -> str:
    """Name the percentile to show: that of the limits, if the levels store it."""
    rank = f"p{sweep.limits.get('percentile') or 99:g}"
    return rank if rank in PERCENTILES else "p99"


def _tail_limit(sweep: Sweep, name: str) -> float | None:
    is_shown = _tail(sweep) == f"p{sweep.limits.get('percentile') or 99:g}"
    return _limits(sweep).get(name) if is_shown else None


def _time_ms(point: Point, name: str, rank: str) -> float | None:
    return getattr(getattr(point, f"{name.lower()}_ms"), rank, None)


def pareto_chart(sweeps: Mapping[str, Sweep]) -> Chart:
    """Draw each sweep's Pareto curve, by name, with its limits and the levels that miss them."""
    counts = [_accelerators(sweep) for sweep in sweeps.values()]
    is_divided = all(counts) and len(set(counts)) > 1  # One axis cannot serve for both.
    traces: list[Trace] = []
    missed: list[tuple[float | None, float]] = []
    for index, (name, sweep) in enumerate(sweeps.items()):
        points, divisor = _measured(sweep), counts[index] if is_divided else 1
        x = [point.tokens_per_s_per_user for point in points]
        y = [(point.tokens_per_s or 0) / divisor for point in points]
        hovers = (f"concurrency {point.concurrency:,}" for point in points)
        labels = {"text": [_label(point) for point in points], "textfont": {"color": colour(index)}}
        curve = series(name, x, y, "joined", colour(index), labels=hovers)
        traces.append(curve | labels | {"mode": "lines+markers+text", "cliponaxis": False})
        if len(sweeps) == 1 or "TPOT" in _limits(sweep):
            decoding = (point.decode_tokens_per_s_per_user for point in points)
            faint = series("decode only", decoding, y, "joined", colour(index), width=1)
            traces.append(
                faint | {"opacity": 0.4, "legendgroup": "decode", "showlegend": not index}
            )
        if best := _highest_within_limits(sweep):
            at = points.index(best)
            text = f"{name}: " * (len(sweeps) > 1) + f"within limits up to {best.concurrency:,}"
            traces.append(_rings(text, [(x[at], y[at])], "--good"))
        missed += ((x[at], y[at]) for at, point in enumerate(points) if _is_over(point))
    top = _HEADROOM * max((value or 0 for trace in traces for value in trace["y"]), default=1)
    traces += [_rings("over a limit", missed, BAD)] if missed else []
    for ms in {ms for sweep in sweeps.values() if (ms := _limits(sweep).get("TPOT"))}:
        traces.append(
            series(
                f"TPOT limit {format_ms(ms)}, for decode only",
                [1000 / ms] * 2,
                (0, top),
                "dashed",
                BAD,
            )
        )
    caption = (
        "Up and to the right is better. A label is the concurrency, and the share of requests "
        "within the limits if some were not. Speed per user is over the end-to-end latency; decode "
        "only leaves out TTFT."
    )
    y_title = "output tokens/s per accelerator" if is_divided else "total output tokens/s"
    title, x_axis = "Total throughput against speed per user", Axis("output tokens/s per user")
    drawn = chart(title, x_axis, Axis(y_title), traces, caption, wide=True)
    layout = drawn.figure["layout"]
    layout["yaxis"] |= {"range": (0, top), "autorange": False}
    if all(counts) and not is_divided:
        add_right_axis(drawn, "output tokens/s per accelerator", top / counts[0])
    return drawn


def _accelerators(sweep: Sweep) -> int:
    return next((p.per_accelerator.accelerators for p in sweep.points if p.per_accelerator), 0)


def _is_over(point: Point) -> bool:
    return any(reason.code == "over_limit" for reason in point.reasons)


def _label(point: Point) -> str:
    share = point.goodput.share if point.goodput else 1
    return f"{point.concurrency:,}" + (f" ({int(100 * share)}%)" if share < 1 else "")


def _rings(name: str, places: Sequence[tuple[float | None, float]], paint: str) -> Trace:
    x, y = zip(*places, strict=True)
    marker = {"symbol": "circle-open", "size": 15, "color": paint, "line": {"width": 2}}
    return series(name, x, y, "dots") | {"marker": marker, "hoverinfo": "skip"}


def sweep_charts(sweep: Sweep) -> Iterator[Block]:
    if not (points := _measured(sweep)):
        return
    yield pareto_chart({"end to end": sweep})
    if len(levels := [point.concurrency for point in points]) < 2:
        return

    def line(name: str, values: Sequence[float | None], index: int) -> Trace:
        return series(name, levels, values, "joined", colour(index))

    def by_level(title: str, y: Axis, traces: Sequence[Trace], caption: str = "") -> Chart:
        drawn = chart(title, Axis("concurrency", "log"), y, traces, caption)
        drawn.figure["layout"]["xaxis"]["tickvals"] = levels
        return drawn

    for name in _TIMES:
        ranks = dict.fromkeys(("p50", _tail(sweep)))
        traces = [
            line(rank, [_time_ms(point, name, rank) for point in points], index)
            for index, rank in enumerate(ranks)
        ]
        if (name == "Latency" and name not in _limits(sweep)) or not any(traces[-1]["y"]):
            continue
        if limit_ms := _tail_limit(sweep, name):
            traces.append(limit_line(limit_ms, levels))
        values = (ms for trace in traces for ms in trace["y"] if ms is not None)
        yield by_level(name, Axis.fitting(f"{name} (ms)", values), traces)
    if any(point.goodput for point in points):
        traces = [
            line("all", [point.requests_per_s for point in points], 5),
            line(
                "within the limits",
                [p.goodput.requests_per_s if p.goodput else None for p in points],
                2,
            ),
        ]
        yield by_level("Goodput", Axis("requests/s"), traces)
    if any(steps := [point.tokens_per_step for point in points]):
        traces = [line("tokens per step", steps, 2)]
        yield by_level("Speculation", Axis("tokens per step"), traces, "1 with no drafts.")


def level_table(sweep: Sweep) -> Table:
    """Tabulate the levels, leaving out the columns that have nothing to show."""
    tail = _tail(sweep)
    has_hits = any(point.prefix_cache and point.prefix_cache.hit_rate for point in sweep.points)

    def time_of(name: str) -> Callable[[Point], Cell | None]:
        def cell(point: Point) -> Cell | None:
            if (ms := _time_ms(point, name, tail)) is None:
                return None
            return Cell(format_ms(ms), tone=limit_cell(ms, _tail_limit(sweep, name)).tone)

        return cell

    times = (name for name in _TIMES if name != "Latency" or name in _limits(sweep))
    columns: dict[str, Callable[[Point], str | Cell | float | None]] = {
        "Tokens/s": lambda p: p.tokens_per_s,
        "Tokens/s per accelerator": lambda p: (
            p.per_accelerator.tokens_per_s if p.per_accelerator else None
        ),
        "Tokens/s per user": lambda p: p.tokens_per_s_per_user,
        "Decode tokens/s per user": lambda p: p.decode_tokens_per_s_per_user,
        **{f"{name} {tail}": time_of(name) for name in times},
        "Goodput, requests/s": lambda p: (
            _number(p.goodput.requests_per_s, 2) if p.goodput else None
        ),
        "Tokens/step": lambda p: _number(p.tokens_per_step, 2) if p.tokens_per_step else None,
        "Cache hits": lambda p: hit_rate_cell(p.prefix_cache) if has_hits else None,
        "Joules/token": lambda p: _number(p.energy.joules_per_token, 3) if p.energy else None,
        "Errors": lambda p: f"{p.error_rate:.1%}" if p.error_rate else None,
        "Requests": lambda p: f"{p.requests:,}",
        "Status": lambda p: Cell(p.status, tone=STATUS_TONES[p.status]),
    }
    shown = {
        name: values
        for name, value_of in columns.items()
        if any(values := [value_of(point) for point in sweep.points])
    }
    rows = [
        (
            Cell(f"{point.concurrency:,}", link=f"{point.folder}/{REPORT}"),
            *(each if isinstance(each, str | Cell) else _number(each) for each in values),
        )
        for point, *values in zip(sweep.points, *shown.values(), strict=True)
    ]
    return Table(("Concurrency", *shown), rows)


def _measured(sweep: Sweep) -> list[Point]:
    return [each for each in sweep.points if each.tokens_per_s and each.ttft_ms]


def _number(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"
