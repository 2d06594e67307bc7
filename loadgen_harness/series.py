"""The schemas of `peak.json` and `sweep.json`. docs/results.md defines each field."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from loadgen_harness.findings import Finding
from loadgen_harness.result import (
    FORMAT,
    Energy,
    Goodput,
    LatencyStats,
    PerAccelerator,
    PrefixCacheStats,
    Status,
    Window,
)

Cause = Literal["TTFT", "TPOT", "latency", "failures"]
ProbeOutcome = Literal["valid", "promising", "over", "unfinished"]
"""A full run that LoadGen accepts; a short one that held the limits; one that cannot pass; one
that says nothing about its rate."""


@dataclass(kw_only=True)
class SeriesRecord:
    """What a search and a sweep share. It says `interrupted` until the series has ended."""

    FILE: ClassVar[str]

    format: int = FORMAT
    benchmark: str
    scenario: str
    backend: str
    model: str
    status: Status = "interrupted"
    reasons: list[Finding] = field(default_factory=list)
    deviations: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    title: str | None = None
    work: dict[str, Any]
    """The fingerprint that --resume must find unchanged."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SingleRequest:
    """The median times of one request at a time on the idle backend."""

    ttft_ms: float
    tpot_ms: float
    latency_ms: float


@dataclass(frozen=True, slots=True, kw_only=True)
class _RunSummary:
    folder: str
    reasons: list[Finding]
    requests: int
    tokens_per_s: float | None
    ttft_ms: LatencyStats | None
    tpot_ms: LatencyStats | None
    deviations: list[Finding]
    warnings: list[Finding]


@dataclass(frozen=True, slots=True, kw_only=True)
class Probe(_RunSummary):
    """One run of a peak search."""

    target_qps: float
    outcome: ProbeOutcome
    cause: Cause | None
    planned_requests: int
    duration_s: float | None
    goodput_per_s: float | None


@dataclass(kw_only=True)
class Peak(SeriesRecord):
    FILE: ClassVar[str] = "peak.json"

    target_qps: float | None = None
    tokens_per_s: float | None = None
    run: str | None = None
    user_conf: str | None = None
    failing_qps: float | None = None
    binding_limit: Cause | None = None
    ttft_limit_ms: float
    tpot_limit_ms: float
    lone_request: SingleRequest | None = None
    estimate_qps: float | None = None
    probes: list[Probe] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Point(_RunSummary):
    """One level of a sweep."""

    concurrency: int
    status: Status
    mean_in_flight: float | None
    requests_per_s: float | None
    tokens_per_s_per_user: float | None
    decode_tokens_per_s_per_user: float | None
    tokens_per_step: float | None
    latency_ms: LatencyStats | None
    itl_ms: LatencyStats | None = None
    chunk_gap_ms: LatencyStats | None = None
    input_tokens_per_s: float | None = None
    total_tokens_per_s: float | None = None
    error_rate: float | None = None
    goodput: Goodput | None = None
    window: Window | None = None
    prefix_cache: PrefixCacheStats | None = None
    per_accelerator: PerAccelerator | None = None
    energy: Energy | None = None


@dataclass(kw_only=True)
class Sweep(SeriesRecord):
    FILE: ClassVar[str] = "sweep.json"

    limits: dict[str, float | None] = field(default_factory=dict)
    """As in a level's `settings`."""
    points: list[Point] = field(default_factory=list)
