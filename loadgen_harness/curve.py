"""The schema of `pareto.json`. docs/endpoints.md defines each field."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from loadgen_harness.findings import Finding
from loadgen_harness.result import Status
from loadgen_harness.series import SeriesRecord
from loadgen_harness.steady import SteadyState

Offline = Literal["none", "elected", "dedicated"]


@dataclass(frozen=True, slots=True, kw_only=True)
class CurvePoint:
    folder: str
    concurrency: int
    region: str
    offline: Offline = "none"
    status: Status
    reasons: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    requests_per_s: float | None = None
    system_tps: float | None = None
    tps_per_user: float | None = None
    ttft_p90_ms: float | None = None
    e2e_avg_interactivity: float | None = None
    steady_state: SteadyState | None = None
    accuracy: dict[str, float] | None = None
    accuracy_status: Status | None = None
    """None if no accuracy run has judged the point. A bundle's checker judges the client's."""


@dataclass(kw_only=True)
class Curve(SeriesRecord):
    FILE: ClassVar[str] = "pareto.json"

    measured_by: Literal["rehearsal", "reference client"]
    rules: str
    min_concurrency: int
    max_concurrency: int
    is_agentic: bool = False
    bundle: str | None = None
    points: list[CurvePoint] = field(default_factory=list)
