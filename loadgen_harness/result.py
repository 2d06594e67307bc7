"""The schemas of `result.json` and `requests.jsonl`. docs/results.md defines each field."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

import msgspec

from loadgen_harness.findings import Finding
from loadgen_harness.steady import SteadyState

Mode = Literal["performance", "accuracy"]
MODES: tuple[Mode, ...] = get_args(Mode)
Status = Literal["valid", "invalid", "failed", "interrupted"]

FORMAT = 1
BENCH = "Bench"
"""The `scenario` of a bench run."""
PERCENTILES = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99}
STATISTICS = ("mean", *PERCENTILES, "max")
"""The fields of `LatencyStats`, in the order to show them."""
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
    conversation: int | None = None
    turn: int | None = None
    cached_tokens: int | None = None
    ideal_cached_tokens: int | None = None
    audio_s: float | None = None
    turnaround_s: float | None = None
    """In a closed loop, the client's delay before sending it, which its latency leaves out."""
    measured: bool = True
    """Whether it was due in the run's window. It is not stored: `read_requests` sets it."""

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
class StoredChunks:
    """The chunks of the reply in a line of requests.jsonl."""

    scheduled_s: float
    chunk_gaps_ms: list[float] = field(default_factory=list)
    chunk_tokens: list[Annotated[int, msgspec.Meta(ge=1)]] | None = None
    """The tokens in each chunk, the first included. None if each has one."""

    @property
    def tokens(self) -> list[int]:
        return self.chunk_tokens or [1] * (len(self.chunk_gaps_ms) + 1)


@dataclass(frozen=True, slots=True)
class LatencyStats:
    """A distribution of times, in ms."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float
    p95: float | None = None
    """None in the files of release 6bc14c2 and before."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Window:
    """The part of a bench run that its figures cover."""

    start_s: float
    end_s: float
    requests: int = 0
    """How many were due in it."""
    includes_drain: bool = False
    drained_s: float | None = None
    """When the last request due in it ended. It is set only in an agentic replay, whose rates
    count those requests whole, over the time until then."""

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s

    def holds(self, time_s: float) -> bool:
        return self.start_s <= time_s <= self.end_s

    def overlap_s(self, start_s: float, end_s: float) -> float:
        return max(min(end_s, self.end_s) - max(start_s, self.start_s), 0.0)

    def share_of(self, record: RequestRecord) -> float:
        """Return the share of a reply that came in the window, if its tokens were evenly spaced.

        In an agentic replay it is all or nothing, scaled to give a rate up to `drained_s`.
        """
        first_s, tokens = record.first_token_s, max(record.output_tokens, 1)
        if first_s is None or not record.completed:
            return 0.0
        if self.drained_s:
            scale = self.duration_s / (self.drained_s - self.start_s)
            return scale if self.holds(record.scheduled_s) else 0.0
        if (decode_s := record.done_s - first_s) <= 0:
            return float(self.holds(first_s))
        later = self.overlap_s(first_s, record.done_s) / decode_s
        return (self.holds(first_s) + (tokens - 1) * later) / tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Goodput:
    requests_per_s: float
    share: float


@dataclass(frozen=True, slots=True, kw_only=True)
class PrefixCacheStats:
    hit_rate: float | None
    ideal_hit_rate: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnStats:
    turn: int
    requests: int
    mean_input_tokens: float
    ttft_ms: LatencyStats


@dataclass(frozen=True, slots=True, kw_only=True)
class PerAccelerator:
    accelerators: int
    tokens_per_s: float
    total_tokens_per_s: float
    requests_per_s: float
    goodput_per_s: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Energy:
    source: str
    joules: float
    watts: float
    joules_per_token: float | None
    """For each output token."""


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


@dataclass(frozen=True, slots=True, kw_only=True)
class HostMetrics:
    """The part of a run that one node of a Ray cluster sent."""

    name: str
    completed: int
    failed: int
    output_tokens: int
    tokens_per_s: float | None
    ttft_ms: LatencyStats | None
    tpot_ms: LatencyStats | None
    client: ClientCost | None
    """None if it died."""
    clock_offset_s: float
    """How far its monotonic clock was ahead of the driver's, just before the run."""
    clock_error_ms: float
    """The most by which that is wrong: half of the quickest round trip."""


class RunResult(msgspec.Struct, frozen=True, kw_only=True):
    """A field that is added needs a default, which older files then get."""

    format: int = FORMAT
    benchmark: str
    scenario: str
    mode: Mode
    compliance: str | None = None
    date: str | None = None
    """When the run ended, in ISO 8601."""
    backend: str
    model: str
    status: Status
    reasons: list[Finding]
    deviations: list[Finding]
    warnings: list[Finding] = []
    faster: str | None = None
    """The backend's advice on settings that would be faster."""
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
    itl_ms: LatencyStats | None = None
    chunk_gap_ms: LatencyStats | None = None
    input_tokens_per_s: float | None = None
    total_tokens_per_s: float | None = None
    audio_s_per_s: float | None = None
    error_rate: float | None = None
    goodput: Goodput | None = None
    window: Window | None = None
    steady_state: SteadyState | None = None
    mean_in_flight: float | None = None
    tokens_per_s_per_user: float | None = None
    decode_tokens_per_s_per_user: float | None = None
    e2e_avg_interactivity: float | None = None
    """MLPerf's name for `tokens_per_s_per_user`. As there, a run with a failure has none."""
    prefix_cache: PrefixCacheStats | None = None
    ttft_by_turn: list[TurnStats] = []
    per_accelerator: PerAccelerator | None = None
    energy: Energy | None = None
    endpoints: list[EndpointMetrics] = []
    hosts: list[HostMetrics] = []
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
    def limits_ms(self) -> dict[str, float]:
        """The limits that the run is held to, by `ttft`, `tpot` and `latency`."""
        given = self.settings.get("limits") or self.settings.get("loadgen") or {}
        found = {name: given.get(f"{name}_limit_ms") for name in ("ttft", "tpot", "latency")}
        return {name: limit for name, limit in found.items() if limit and self.is_timed}

    @property
    def is_finished(self) -> bool:
        return self.status in ("valid", "invalid")

    @property
    def tokens_per_s_to_last_reply(self) -> float | None:
        """The throughput up to the last reply, where that is notably below LoadGen's.

        In Server, LoadGen stops its clock at the last query's reply, which others may outlast.
        """
        counted_s, whole_s = self.duration_s, self.last_reply_s
        if not self.window and counted_s and whole_s and whole_s > counted_s * _NOTABLE_OVERRUN:
            return self.tokens.output / whole_s
        return None
