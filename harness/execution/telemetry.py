"""Record the servers' metrics and the energy used while a run is timed."""

import asyncio
import math
import time
from array import array
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from backends import Backend
from backends.metering import BackendStats, Metered, Sampled
from harness.execution.energy import EnergyMeter, energy_source, open_meters
from harness.tasks import cancel_all, in_thread
from loadgen_harness.console import warn
from loadgen_harness.errors import Error, SetupError
from loadgen_harness.findings import Finding
from loadgen_harness.spec import TelemetrySpec
from loadgen_harness.stored import write_json
from loadgen_harness.telemetry import GAUGES, TELEMETRY, EnergySeries, ServerSeries, Telemetry

_ENERGY_INTERVAL_S = 0.25
_SHORTEST_INTERVAL_S = 0.01
_LEAST_COVERED = 0.8
"""The share of a time window that a meter's readings must span. The rest is at their mean power."""
_MOST_VALUES = 400_000
"""A longer record is thinned, so that its file stays within the size that can be read."""


def check_telemetry(spec: TelemetrySpec) -> None:
    """Raise `SetupError` if the flags ask for something that cannot be read."""
    if 0 < spec.metrics_interval < _SHORTEST_INTERVAL_S:
        raise SetupError(f"--metrics-interval needs 0, or {_SHORTEST_INTERVAL_S} or more.")
    devices = Counter(device for meter in open_meters(spec) for device in meter.read())
    for name, count in devices.items():
        if count > 1 and name.startswith("GPU-"):  # A UUID.
            raise SetupError(f"--dcgm-url: two exporters report {name}. Name each node once.")


class _Poller:
    """The readings of one source, as a column for each name. NaN is a gap."""

    def __init__(self, read: Callable[[], Awaitable[Mapping[Any, float]]], every_s: float) -> None:
        self._read, self._every_s = read, every_s
        self.times = array("d")
        self.columns: dict[str, array[float]] = {}
        self.failures, self.last_failure = 0, ""

    async def take(self) -> None:
        asked_at = time.monotonic()
        try:
            values = await self._read()
        except Error as error:
            values, self.last_failure = {}, str(error)
            self.failures += 1
        for name in values:
            if name not in self.columns:
                self.columns[name] = array("d", [math.nan]) * len(self.times)
        for name, column in self.columns.items():
            column.append(values.get(name, math.nan))
        self.times.append((asked_at + time.monotonic()) / 2)

    async def poll(self, stop: asyncio.Task[Any]) -> None:
        """Take a reading at each interval, and a last one once `stop` is done."""
        while not (await asyncio.wait([stop], timeout=self._every_s))[0]:
            await self.take()
        await self.take()


class TelemetryRecorder:
    def __init__(self, spec: TelemetrySpec, backend: Backend) -> None:
        self.energy_source = energy_source(spec)
        self.stats = BackendStats()
        """What the backend counted. It is set when `record_telemetry` ends without an error."""
        every_s = spec.metrics_interval
        samplers = backend.samplers() if every_s and isinstance(backend, Sampled) else {}
        self._servers = {url: _Poller(read, every_s) for url, read in samplers.items()}
        self._meters = {
            meter: _Poller(partial(in_thread, meter.read), _ENERGY_INTERVAL_S)
            for meter in open_meters(spec)
        }
        self.pollers = [*self._servers.values(), *self._meters.values()]
        self._start: float | None = None
        self._uncovered: dict[EnergyMeter, None] = {}

    async def take_first_readings(self) -> None:
        await asyncio.gather(*(poller.take() for poller in self.pollers))
        if silent := [each for each in self._servers.values() if each.failures]:
            warn(f"{silent[0].last_failure}, or give --metrics-interval 0")

    def save(self, folder: Path, start_monotonic: float) -> None:
        """Write telemetry.json, if anything was read. Its times count from `start_monotonic`."""
        self._start = start_monotonic
        count = sum(len(each.times) * (len(each.columns) + 1) for each in self.pollers)
        stride = math.ceil(count / _MOST_VALUES) or 1

        def stored(values: Any, digits: int) -> list[Any]:
            kept = [*values[:-1][::stride], *values[-1:]]
            return [None if math.isnan(each) else round(float(each), digits) for each in kept]

        servers = [
            ServerSeries(
                url=url,
                time_s=stored(np.array(poller.times) - start_monotonic, 4),
                metrics={
                    name: stored(column if name in GAUGES else _growth(column), 6)
                    for name, column in poller.columns.items()
                },
            )
            for url, poller in self._servers.items()
            if poller.columns
        ]
        energy = []
        for meter, poller in self._meters.items():
            times, joules = _energy_curve(meter, poller)
            energy.append(
                EnergySeries(
                    meter=meter.name,
                    devices=list(poller.columns),
                    time_s=stored(times - start_monotonic, 4),
                    joules=stored(joules, 3),
                )
            )
        if servers or energy:
            telemetry = Telemetry(servers=servers, energy_source=self.energy_source, energy=energy)
            write_json(telemetry, folder / TELEMETRY)

    def joules(self, from_s: float, to_s: float) -> float | None:
        """Return the energy used between two times of the run. Call it after `save`.

        None if it was not asked for, or if a meter's readings span too little of that time.
        """
        assert self._start is not None
        if not self._meters or to_s <= from_s:
            return None
        total = 0.0
        for meter, poller in self._meters.items():
            times, joules = _energy_curve(meter, poller)
            times = times - self._start
            first, last = np.clip([from_s, to_s], times[0], times[-1]) if len(times) else (0, 0)
            if (covered := (last - first) / (to_s - from_s)) < _LEAST_COVERED:
                self._uncovered[meter] = None
                return None
            total += float(np.diff(np.interp([first, last], times, joules))[0] / covered)
        return total

    def warnings(self) -> Iterator[Finding]:
        """Say which readings failed, and why `joules` has returned None."""
        for poller in self.pollers:
            # Many servers run without /metrics, which says nothing about the result.
            if poller.failures and (poller.columns or poller in self._meters.values()):
                share = f"{poller.failures:,} of {len(poller.times):,}"
                yield Finding("telemetry", f"{share} readings failed: {poller.last_failure}")
        for meter in self._uncovered:
            remedy = ", or start the exporter with --collect-interval 500" if meter.lags else ""
            yield Finding(
                "telemetry",
                f"the energy is not known, since the readings of {meter.name} span too little of "
                f"the measured time. Run for longer{remedy}",
            )


def _growth(counter: Sequence[float]) -> Sequence[float]:
    """Count from a counter's first reading. After a reset, what is below that is a gap."""
    first = next(value for value in counter if not math.isnan(value))
    return [value - first if value >= first else math.nan for value in counter]


def _energy_curve(meter: EnergyMeter, poller: _Poller) -> tuple[Any, Any]:
    """Return the times at which the devices' total was seen to grow, and the joules by then."""
    totals = sum(map(np.array, poller.columns.values()), np.zeros(len(poller.times)))
    is_read = ~np.isnan(totals) & bool(poller.columns)
    times, totals = np.array(poller.times)[is_read], totals[is_read]
    growth = np.diff(totals, prepend=totals[:1] - (0 if meter.lags else 1))
    is_kept = (growth > 0) & (np.cumsum(growth < 0) == 0)  # A reset ends the curve.
    return times[is_kept], totals[is_kept] - totals[is_kept][:1].sum()


@asynccontextmanager
async def record_telemetry(
    spec: TelemetrySpec, backend: Backend
) -> AsyncIterator[TelemetryRecorder]:
    """Record during the block. It calls a `Metered` backend's `begin_run` and `end_run`.

    What was read can be saved even if the block raises.
    """
    recorder = TelemetryRecorder(spec, backend)
    if isinstance(backend, Metered):
        await backend.begin_run()
    await recorder.take_first_readings()
    ended = asyncio.Event()
    stop = asyncio.create_task(ended.wait())
    polling = [asyncio.create_task(poller.poll(stop)) for poller in recorder.pollers]
    try:
        yield recorder
        if isinstance(backend, Metered):
            recorder.stats = await backend.end_run()
        ended.set()
        await asyncio.gather(*polling)
    finally:
        await cancel_all(stop, *polling)
