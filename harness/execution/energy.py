"""Read energy counters: a DCGM exporter's, NVML's or RAPL's. A reading blocks."""

import re
import urllib.request
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from pathlib import Path

from backends.http.counters import find_metric
from loadgen_harness.errors import SetupError
from loadgen_harness.spec import TelemetrySpec

POWERCAP = Path("/sys/class/powercap")
_DCGM_ENERGY = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
_TIMEOUT_S = 5.0
_LARGEST_PAGE = 16 * 2**20
_LABEL = re.compile(r'(\w+)="([^"]*)"')

Joules = Mapping[str, float]
"""Each device's energy since some earlier moment."""


@dataclass(frozen=True, slots=True)
class EnergyMeter:
    name: str
    read: Callable[[], Joules]
    """Raises `SetupError` if the counters cannot be read."""
    lags: bool = False
    """Whether a reading is a copy, as old as the last time that it changed."""


def energy_source(spec: TelemetrySpec) -> str | None:
    return spec.power or ("dcgm" if spec.dcgm_url else None)


def open_meters(spec: TelemetrySpec) -> list[EnergyMeter]:
    """Make the meters that the flags ask for."""
    source, gpus = energy_source(spec), set(spec.power_gpus)
    if spec.dcgm_url and source != "dcgm":
        raise SetupError(f"--dcgm-url is not allowed with --power {source}. Keep one.")
    if gpus and source not in ("dcgm", "nvml"):
        raise SetupError("--power-gpus needs --dcgm-url or --power nvml.")
    if source == "dcgm" and not spec.dcgm_url:
        raise SetupError("--power dcgm needs --dcgm-url, such as http://node1:9400.")
    if source == "nvml":
        return [EnergyMeter("nvml", _open_nvml(gpus))]
    if source == "rapl":
        return [EnergyMeter("rapl", _Rapl().read)]
    urls = dict.fromkeys(spec.dcgm_url)
    return [EnergyMeter(url, partial(_read_dcgm, url, gpus), lags=True) for url in urls]


def _read_dcgm(url: str, gpus: set[int]) -> Joules:
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_S) as response:
            page = response.read(_LARGEST_PAGE).decode(errors="replace")
    except (OSError, HTTPException, ValueError, OverflowError) as error:
        cause = getattr(error, "reason", error)
        raise SetupError(f"--dcgm-url: cannot read {url}: {cause}. Check the address.") from error
    found = [(dict(_LABEL.findall(text)), mj) for text, mj in find_metric(page, _DCGM_ENERGY)]
    if not found:
        raise SetupError(
            f"--dcgm-url: {url} has no {_DCGM_ENERGY}. Add it to the exporter's list of counters."
        )
    chosen = _choose(gpus, {labels.get("gpu", "") for labels, _ in found}, url)
    # A GPU has a line for each of its MIG instances and pods, all with the whole GPU's energy.
    return {
        labels.get("UUID") or f"GPU {labels.get('gpu')}": millijoules / 1000
        for labels, millijoules in found
        if labels.get("gpu", "") in chosen
    }


def _open_nvml(gpus: set[int]) -> Callable[[], Joules]:
    try:
        import pynvml
    except ImportError:
        raise SetupError("--power nvml needs a package: pip install nvidia-ml-py") from None

    def unreadable(error: Exception) -> SetupError:
        return SetupError(
            f"--power nvml: {error}. It needs NVIDIA's driver and a GPU of Volta or later on this "
            "host. For another host, use --dcgm-url."
        )

    def read() -> Joules:
        try:
            return {
                name: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000
                for name, handle in handles.items()
            }
        except pynvml.NVMLError as error:
            raise unreadable(error) from error

    try:
        pynvml.nvmlInit()
        chosen = _choose(gpus, list(map(str, range(pynvml.nvmlDeviceGetCount()))), "this host")
        handles = {f"GPU {each}": pynvml.nvmlDeviceGetHandleByIndex(int(each)) for each in chosen}
    except pynvml.NVMLError as error:
        raise unreadable(error) from error
    if not handles:
        raise unreadable(LookupError("there is no GPU"))
    return read


def _choose(gpus: set[int], present: Collection[str], where: str) -> Collection[str]:
    if missing := [gpu for gpu in sorted(gpus) if str(gpu) not in present]:
        there = ", ".join(sorted(present)) or "none"
        raise SetupError(f"--power-gpus: {where} has no GPU {missing[0]}. It has {there}.")
    return list(map(str, sorted(gpus))) or present


class _Rapl:
    """The CPU packages and their memory. The other zones are parts or sums of these."""

    def __init__(self) -> None:
        names = {zone: _read_zone(zone / "name") for zone in sorted(POWERCAP.glob("intel-rapl:*"))}
        self._zones = {
            f"{name} ({zone.name})": zone
            for zone, name in names.items()
            if name.startswith(("package", "dram"))
        }
        if not self._zones:
            raise SetupError(
                f"--power rapl: {POWERCAP} has no CPU package. It needs Linux on an Intel or AMD "
                "CPU, and virtual machines seldom have it. Leave out --power."
            )
        self._last_uj: dict[str, int] = {}
        self._total_uj = dict.fromkeys(self._zones, 0)

    def read(self) -> Joules:
        for name, zone in self._zones.items():
            now_uj = int(_read_zone(zone / "energy_uj"))
            used_uj = now_uj - self._last_uj.get(name, now_uj)
            if used_uj < 0:  # The counter wraps, every few minutes under load.
                used_uj += int(_read_zone(zone / "max_energy_range_uj"))
            self._last_uj[name] = now_uj
            self._total_uj[name] += used_uj
        return {name: total / 1e6 for name, total in self._total_uj.items()}


def _read_zone(path: Path) -> str:
    try:
        return path.read_text("ascii").strip()
    except OSError as error:
        raise SetupError(
            f"--power rapl: cannot read {path}: {error.strerror}. By default only root may: "
            "have it made readable, or leave out --power."
        ) from error
