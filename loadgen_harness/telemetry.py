"""The schema of `telemetry.json`: the servers' metrics and the energy used, over a run's time."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from loadgen_harness.errors import FileError
from loadgen_harness.result import FORMAT
from loadgen_harness.stored import read_json

TELEMETRY = "telemetry.json"

ServerMetric = Literal[
    "running",
    "waiting",
    "kv_usage",
    "preemptions",
    "cached_tokens",
    "queried_tokens",
    "drafted_tokens",
    "accepted_tokens",
]
GAUGES: tuple[ServerMetric, ...] = ("running", "waiting", "kv_usage")
"""Requests, and the share of the KV cache from 0 to 1. The others count from the first reading."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerSeries:
    url: str
    time_s: list[float]
    """Seconds from the start of the run, as in requests.jsonl. The first is negative."""
    metrics: dict[str, list[float | None]]
    """Each `ServerMetric` that the server has, with a value for each time. None is a gap."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EnergySeries:
    meter: str
    """An exporter's URL, `nvml` or `rapl`."""
    devices: list[str]
    time_s: list[float]
    joules: list[float]
    """The energy that the devices have used since the first time."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Telemetry:
    format: int = FORMAT
    servers: list[ServerSeries] = field(default_factory=list)
    energy_source: str | None = None
    """`dcgm`, `nvml` or `rapl`."""
    energy: list[EnergySeries] = field(default_factory=list)


def read_telemetry(folder: Path) -> Telemetry | None:
    """Read a run's telemetry, or return None if it recorded none."""
    if not (path := folder / TELEMETRY).exists():
        return None
    stored = read_json(path, Telemetry)
    if any(len(each.joules) != len(each.time_s) for each in stored.energy) or any(
        len(values) != len(each.time_s)
        for each in stored.servers
        for values in each.metrics.values()
    ):
        raise FileError(f"{path}: lacks a value for some time. Use the file as the run wrote it.")
    return stored
