"""The schemas of `result.json` and `requests.jsonl`. docs/results.md defines each field."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import msgspec

from loadgen_harness.findings import Finding

Mode = Literal["performance", "accuracy"]
MODES: tuple[Mode, ...] = get_args(Mode)
Status = Literal["valid", "invalid", "failed", "interrupted"]

FORMAT = 1
_NOTABLE_OVERRUN = 1.01


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestRecord:
    """One request that has ended. Times are seconds from the start of the run.

    Its properties are the only definitions of a request's metrics.
    """

    sample: int
    scheduled_s: float
    sent_s: float
    first_token_s: float | None
    done_s: float
    input_tokens: int
    output_tokens: int
    finish_reason: str | None
    endpoint: str | None = None
    error: str | None
    attempts: int = 1
    retokenized: bool = False

    @property
    def completed(self) -> bool:
        return self.error is None and self.first_token_s is not None

    @property
    def ttft_ms(self) -> float | None:
        first_s = self.first_token_s
        return None if first_s is None else 1000 * (first_s - self.scheduled_s)

    @property
    def decode_ms(self) -> float | None:
        """The time from the first token to the last."""
        return None if self.first_token_s is None else 1000 * (self.done_s - self.first_token_s)

    @property
    def tpot_ms(self) -> float | None:
        decode_ms, gaps = self.decode_ms, self.output_tokens - 1
        return None if decode_ms is None or gaps < 1 else decode_ms / gaps

    @property
    def latency_ms(self) -> float:
        return 1000 * (self.done_s - self.scheduled_s)

    @property
    def send_lag_ms(self) -> float:
        return 1000 * (self.sent_s - self.scheduled_s)


REQUEST_METRICS = ("ttft_ms", "tpot_ms", "latency_ms", "send_lag_ms")
"""The properties of a record that are columns in a table of requests."""


@dataclass(frozen=True, slots=True)
class StoredReply:
    """The reply in a line of an accuracy run's requests.jsonl."""

    sample: int
    output_tokens: int
    text: str
    reasoning: str | None = None
    finish_reason: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    """In OpenAI's form: each has a `function`, with its `name` and its `arguments` as JSON."""

    @property
    def full_text(self) -> str:
        return f"{self.reasoning}\n{self.text}" if self.reasoning else self.text


@dataclass(frozen=True, slots=True)
class LatencyStats:
    """A distribution of times, in ms."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True, kw_only=True)
class EndpointMetrics:
    url: str
    completed: int
    failed: int
    output_tokens: int
    tokens_per_s: float | None
    ttft_ms: LatencyStats | None
    tpot_ms: LatencyStats | None


@dataclass(frozen=True, slots=True, kw_only=True)
class SpeculationStats:
    steps: int | None
    tokens_per_step: float
    acceptance_by_position: list[float]
    decode_steps: int | None
    drafts_by_position: list[int]

    def __str__(self) -> str:
        if self.decode_steps is None:
            return f"{self.tokens_per_step:.2f} tokens per step, by the server's latest gauge"
        if not self.drafts_by_position:
            drafted = self.tokens_per_step > 1
            return f"{self.tokens_per_step:.2f} tokens per step" if drafted else "no step drafted"
        rates = ", ".join(f"{rate:.0%}" for rate in self.acceptance_by_position)
        text = f"{self.tokens_per_step:.2f} tokens per step; accepted by position {rates}"
        share = self.drafts_by_position[0] / self.decode_steps
        return text if share > 0.9 else f"{text}, in the {100 * share:.2g}% of steps that drafted"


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
    send_lag_ms: LatencyStats | None
    workers: int = 0
    longest_stall_ms: float | None = None


class RunResult(msgspec.Struct, frozen=True, kw_only=True):
    """A field that is added needs a default, which older files then get."""

    format: int = FORMAT
    benchmark: str
    scenario: str
    mode: Mode
    compliance: str | None = None
    backend: str
    model: str
    status: Status
    reasons: list[Finding]
    deviations: list[Finding]
    warnings: list[Finding] = []
    request_counts: RequestCounts = msgspec.field(name="requests")
    tokens: TokenCounts
    retokenized: int = 0
    resumed: int = 0
    duration_s: float | None
    last_reply_s: float | None
    tokens_per_s: float | None
    requests_per_s: float | None
    ttft_ms: LatencyStats | None
    tpot_ms: LatencyStats | None
    latency_ms: LatencyStats | None
    endpoints: list[EndpointMetrics] = []
    speculation: SpeculationStats | None
    accuracy: dict[str, float] | None = None
    client: ClientCost
    settings: dict[str, Any]
    system: dict[str, Any]

    @property
    def is_timed(self) -> bool:
        """Whether the run's speed is a result: it is neither an accuracy nor a compliance run."""
        return self.mode == "performance" and not self.compliance

    @property
    def is_finished(self) -> bool:
        return self.status in ("valid", "invalid")

    @property
    def tokens_per_s_to_last_reply(self) -> float | None:
        """The throughput up to the last reply, where that is notably below LoadGen's.

        In Server, LoadGen stops its clock at the last query's reply, which others may outlast.
        """
        counted_s, whole_s = self.duration_s, self.last_reply_s
        if counted_s and whole_s and whole_s > counted_s * _NOTABLE_OVERRUN:
            return self.tokens.output / whole_s
        return None
