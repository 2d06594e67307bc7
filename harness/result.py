"""`result.json`. docs/results.md defines each field."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from dataset import write_lines
from harness.load import Mode
from harness.metrics import EndpointFigures, Spread
from harness.speculation import Speculation

Status = Literal["valid", "invalid", "failed", "interrupted"]


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestCounts:
    issued: int
    completed: int
    failed: int


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenCounts:
    input: int
    output: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ClientCost:
    cpu_s: float
    peak_rss_mib: float
    send_lag_ms: Spread | None
    workers: int


@dataclass(frozen=True, slots=True, kw_only=True)
class RunResult:
    format: int = 1
    benchmark: str
    scenario: str
    mode: Mode
    compliance: str | None = None
    backend: str
    model: str
    status: Status
    reasons: list[str]
    deviations: list[str]
    warnings: list[str]
    requests: RequestCounts
    tokens: TokenCounts
    retokenized: int
    resumed: int
    duration_s: float | None
    last_reply_s: float | None
    tokens_per_s: float | None
    requests_per_s: float | None
    ttft_ms: Spread | None
    tpot_ms: Spread | None
    latency_ms: Spread | None
    endpoints: list[EndpointFigures]
    speculation: Speculation | None
    accuracy: dict[str, float] | None = None
    client: ClientCost
    settings: dict[str, Any]
    system: dict[str, Any]

    def save(self, path: Path) -> None:
        write_lines([json.dumps(asdict(self), indent=2, allow_nan=False)], path)
