"""The rules of MLPerf Endpoints: its regions of concurrency, its durations and its seeds."""

import math
import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True, kw_only=True)
class EndpointsRules:
    """rules/endpoints.toml explains the fields."""

    format: int
    version: str
    fewest_points: int
    most_points: int
    ultra_low_end: int
    margin: float
    offline_share: float
    ultra_low_duration_s: float
    duration_s: float
    agentic_duration_s: float
    window_s: float
    cohort: str
    seed_set: str
    seeds: dict[str, str]
    models: dict[str, str]
    inference: dict[str, list[str]]

    def regions(self, lowest: int, highest: int) -> dict[str, range]:
        """Divide the concurrencies of a curve, by the names that a bundle uses."""
        third = math.log2(highest - lowest) / 3
        ends = {
            "low_latency": lowest,
            "low_concurrency": round(lowest + 2**third),
            "med_concurrency": round(lowest + 2 ** (2 * third)),
            "high_concurrency": highest,
            "margin": math.ceil(self.margin * highest),
        }
        starts = (0, *ends.values())
        return {name: range(starts[at] + 1, ends[name] + 1) for at, name in enumerate(ends)}

    def min_duration_s(self, concurrency: int, *, is_agentic: bool) -> float:
        if concurrency <= self.ultra_low_end:
            return self.ultra_low_duration_s
        return self.agentic_duration_s if is_agentic else self.duration_s


_FILE = Path(__file__).parent / "rules" / "endpoints.toml"
ENDPOINTS = EndpointsRules(**tomllib.loads(_FILE.read_text(encoding="utf-8")))
