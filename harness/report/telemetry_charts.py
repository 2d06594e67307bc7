"""Charts of the servers' own metrics and of power, on the time axis of the run's timeline."""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.report.charts import BAD, Axis, Trace, colour, series
from harness.report.page import Chart
from harness.report.timing import TimeAxis
from harness.results.stored_run import Column
from loadgen_harness.telemetry import ServerMetric, ServerSeries, Telemetry

_MOST_POINTS = 400


def telemetry_charts(telemetry: Telemetry, time: TimeAxis) -> Iterator[Chart]:
    """Draw each metric that was ever above zero. A fleet's are summed."""
    if servers := [server for server in telemetry.servers if len(server.time_s) > 1]:
        yield from _server_charts(servers, time)
    if meters := [meter for meter in telemetry.energy if len(meter.time_s) > 1]:
        times = _thinned(meters[0].time_s)
        joules = np.sum([np.interp(times, each.time_s, each.joules) for each in meters], axis=0)
        watts = _between_readings("power", times, np.diff(joules) / np.diff(times), colour(4))
        caption = f"Read by {str(telemetry.energy_source).upper()}."
        yield time.strip("Power", Axis("watts"), [watts], caption)


def _server_charts(servers: Sequence[ServerSeries], time: TimeAxis) -> Iterator[Chart]:
    times = _thinned(max((server.time_s for server in servers), key=len))

    def readings(metric: ServerMetric) -> Column:
        """Return a row for each server that has the metric, with NaN where it gave no value."""
        own = ((each.time_s, each.metrics.get(metric)) for each in servers)
        rows = [np.interp(times, at, np.array(values, float)) for at, values in own if values]
        return np.array(rows or [np.full(len(times), np.nan)])

    def line(name: str, values: Column, paint: str) -> list[Trace]:
        return [series(name, times, values, paint=paint)] if np.any(values > 0) else []

    def share(name: str, part: ServerMetric, whole: ServerMetric, paint: str) -> list[Trace]:
        top, bottom = (np.diff(readings(each).sum(axis=0)) for each in (part, whole))
        percent = 100 * top / np.where(bottom > 0, bottom, np.nan)
        return [_between_readings(name, times, percent, paint)] if np.any(percent > 0) else []

    requests = line("running", readings("running").sum(axis=0), colour(2))
    requests += line("waiting", readings("waiting").sum(axis=0), colour(1))
    for title, unit, traces in (
        ("requests", "requests", requests),
        ("KV cache", "% used", line("used", 100 * readings("kv_usage").mean(axis=0), colour(3))),
        ("preemptions", "so far", line("preemptions", readings("preemptions").sum(axis=0), BAD)),
        ("prefix cache", "% hit", share("hits", "cached_tokens", "queried_tokens", colour(0))),
        ("drafts", "% accepted", share("accepted", "accepted_tokens", "drafted_tokens", colour(2))),
    ):
        if traces:
            drawn = time.strip(f"Server: {title}", Axis(unit), traces)
            drawn.figure["layout"]["showlegend"] = traces is requests
            yield drawn


def _thinned(times: Sequence[float]) -> Column:
    picked = np.linspace(0, len(times) - 1, min(len(times), _MOST_POINTS)).round().astype(int)
    return np.unique(np.array(times)[picked])


def _between_readings(name: str, times: Column, values: Column, paint: str) -> Trace:
    """Draw each value as a level line over the time between two readings."""
    return series(name, np.repeat(times, 2)[1:-1], np.repeat(values, 2), paint=paint)
