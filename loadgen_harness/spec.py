"""What a user can ask for: each field is a flag, a key of --config and a keyword in Python.

A spec holds only what the user said. None leaves a setting to user.conf or to the benchmark.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from loadgen_harness.benchmarks import COMPLIANCE_TESTS, DEFAULT_BENCHMARK, ROUNDS, SCENARIOS
from loadgen_harness.errors import SetupError
from loadgen_harness.flags import (
    LARGEST,
    Count,
    CountOrZero,
    Positive,
    PositiveOrZero,
    Spec,
    flag,
    spelled,
    switch,
)
from loadgen_harness.varied import parse_vary

MOST_DRAFT_NODES = 64  # so that the mask of a node fits in an int64
RUNNERS = ("cpu", "torch")
DEVICES = ("cpu", "cuda", "mps")
DTYPES = ("float32", "bfloat16", "float16")
QUANTIZATIONS = ("none", "int8", "w8a8")
DIVISIONS = ("closed", "open")

_SHORT_DTYPES = dict(zip(("fp32", "bf16", "fp16"), DTYPES, strict=True))
_MODES = ("performance", "accuracy", "both")


def _seed(value: Any) -> Any:
    """Check the upper bound, which is beyond those that msgspec takes."""
    if str(value).isdecimal() and int(value) >= 2**64:
        raise ValueError(f"needs a whole number from 0 to {2**64 - 1:,}, not {value!r:.80}")
    return value


def _headers(value: Any) -> list[str]:
    """Read NAME=VALUE, a list of those, or a table."""
    if isinstance(value, Mapping):
        value = [f"{name}={text}" if isinstance(text, str) else "" for name, text in value.items()]
    headers = []
    for text in value if isinstance(value, list) else [value]:
        if not (found := re.fullmatch(r"([\w.-]+) *[=:] *(.*)", str(text).strip(), re.ASCII)):
            raise ValueError("needs NAME=VALUE, on one line")
        if found[1].lower() in ("content-length", "transfer-encoding", "accept-encoding"):
            raise ValueError(f"cannot set {found[1]}, which the client sets itself")
        headers.append(f"{found[1]}={found[2]}")
    return headers


def _json_object(value: Any) -> dict[str, Any]:
    """Read JSON text, or a table."""
    try:
        value = json.loads(value if isinstance(value, str) else json.dumps(value))
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError("""needs a JSON object, such as '{"priority": 1}'""")
    return value


def _levels(value: Any) -> Any:
    """Read "1,2,4" as a list."""
    if not isinstance(value, str):
        return value
    parts = value.replace(",", " ").split() or [value]
    return [int(part) if part.isdecimal() else part for part in parts]


def _exporters(value: Any) -> list[str]:
    """Complete an address, or a list of them, as the URL of a Prometheus page."""
    urls = []
    for text in value if isinstance(value, list) else [value]:
        address = r"(https?://)?((?:[\w.-]+|\[[\da-fA-F:.]+\])(?::\d{1,5})?)(/[\w./%:~-]*)?"
        if not (found := re.fullmatch(address, str(text).strip(), re.ASCII)):
            raise ValueError("needs an address such as http://node1:9400, with no key or query")
        path = (found[3] or "").rstrip("/") or "/metrics"
        urls.append(f"{found[1] or 'http://'}{found[2]}{path}")
    return urls


def _ray_address(value: Any) -> Any:
    """Refuse Ray's other forms: `local` would start a cluster, and `ray://` adds a proxy."""
    if not re.fullmatch(r"auto|([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}", str(value), re.ASCII):
        raise ValueError("needs auto, or the head node's HOST:PORT, such as 10.0.0.1:6379")
    return value


def _lengths(value: Any) -> Any:
    """Check a length, a uniform range such as 512-1536, or a normal one such as 1024~200."""
    if not (found := re.fullmatch(r"(\d{1,9})(?: *([-~]) *(\d{1,9}))?", str(value).strip())):
        raise ValueError(
            "needs a length such as 1024, a range such as 512-1536, or a mean and a standard "
            f"deviation such as 1024~200, not {value!r:.80}"
        )
    if not int(found[1]) or (found[2] == "-" and int(found[3]) < int(found[1])):
        raise ValueError(f"needs lengths from 1 up, the shorter first, not {value!r}")
    return "".join(found.groups()) if found[2] else int(found[1])


@dataclass(frozen=True, kw_only=True)
class DataSpec(Spec):
    GROUP = "benchmark and data", "The benchmark is the source of every default."

    benchmark: str = flag(
        "NAME|FILE.toml", f"(default: {DEFAULT_BENCHMARK})", DEFAULT_BENCHMARK, is_path=Path.is_file
    )
    model: str | None = flag(
        "NAME|DIR",
        "a Hugging Face name or a folder; with --url, the served name",
        is_path=Path.is_dir,
    )
    dataset: str | None = flag(
        "FILE",
        "JSONL, JSON, CSV, .xlsx, Parquet, pickle or text; or the folder of an MLPerf download",
        is_path=Path.exists,
    )
    prompt_column: str | None = flag("NAME", "the column that holds the prompt")
    reference_column: str | None = flag("NAME", "the column of right answers")
    samples: Count | None = flag("N", "use the first N rows")
    skip_samples: CountOrZero = flag("N", "leave out N rows first", 0)
    input_len: Count | None = flag("N", "use synthetic prompts of N tokens", aliases=["isl"])
    output_len: Count | None = flag("N", "and run each reply to N tokens", aliases=["osl"])
    tokenizer: str | None = flag("NAME|DIR", "if it is not the model's own", is_path=Path.is_dir)
    max_input_tokens: Count | None = flag("N", "longest prompt, template included")
    max_new_tokens: Count | None = flag("N", "longest reply; 2 or more")
    overlong: Literal["refuse", "truncate", "skip"] = flag(
        None, "what to do with a prompt over the length budget (default: refuse)", "refuse"
    )
    chat_template_kwargs: dict[str, Any] | None = flag(
        "JSON",
        """variables for the chat template, such as '{"enable_thinking": false}'""",
        secret=True,
        parse=_json_object,
    )
    seed: Annotated[int, Meta(ge=0)] = flag(
        "N", "for synthetic prompts, and a benchmark that samples (default: 0)", 0, parse=_seed
    )


@dataclass(frozen=True, kw_only=True)
class WorkloadSpec(DataSpec):
    GROUP = "workload", "Synthetic prompts, or a --dataset of prompts, conversations or a trace."

    input_len: Count | str | None = flag(  # type: ignore[assignment]
        "N|MIN-MAX|MEAN~SD", "use synthetic prompts of N tokens", aliases=["isl"], parse=_lengths
    )
    output_len: Count | str | None = flag(  # type: ignore[assignment]
        "N|MIN-MAX|MEAN~SD", "and run each reply to N tokens", aliases=["osl"], parse=_lengths
    )
    shared_prefix_len: CountOrZero | None = flag(
        "N", "tokens before each synthetic conversation that its group shares, on top of --isl"
    )
    prefix_groups: Count | None = flag("G", "how many such prefixes there are (default: 1)")
    turns: Annotated[int, Meta(ge=1, le=10_000)] | None = flag(
        "T", "of each synthetic conversation (default: 1), or the most to take of a file's"
    )
    system_prompt: str | None = flag("TEXT", "put before each conversation")
    think_time: PositiveOrZero | None = flag(
        "SECONDS", "from a reply's end to the next turn (default: the file's, or 0)"
    )
    history: Literal["recorded", "live"] | None = flag(
        None,
        "whose replies enter the next prompt: the file's or the backend's "
        "(default: recorded where the file has replies)",
    )
    block_size: Count | None = flag("N", "a trace's tokens for each hash id (default: detected)")
    shrink: Count | None = flag("K", "divide a trace's lengths and its block size by K")
    images: Annotated[int, Meta(ge=1, le=100)] | None = flag(
        "N", "add N synthetic images to each request, no two alike"
    )
    image_size: str | None = flag("WxH", "their size in pixels (default: 512x512)")


@dataclass(frozen=True, kw_only=True)
class LoadSpec(Spec):
    GROUP = "load", "A flag beats --config, which beats user.conf, which beats the benchmark."

    round: str | None = flag(
        None,
        "the MLPerf round, for its rules and seeds (default: the benchmark's newest)",
        choices=ROUNDS,
    )
    user_conf: Path | None = flag(
        "FILE", "load settings in LoadGen's format (default: ./user.conf, if there is one)"
    )
    target_qps: Annotated[float, Meta(ge=0.0001, le=LARGEST)] | None = flag(
        "X",
        "requests a second: the arrival rate in Server and Interactive; elsewhere the rate "
        "you expect, which sizes the run (default there: measured by a probe)",
    )
    min_duration: PositiveOrZero | None = flag("SECONDS", "the shortest valid run")
    min_queries: Count | None = flag("N", "the fewest requests, in whole passes")
    ttft_limit_ms: Positive | None = flag("X", "on p99 time to first token")
    tpot_limit_ms: Positive | None = flag("X", "on p99 time per output token")
    max_concurrency: Count | None = flag(
        "N", "the most requests in flight; waiting is counted in latency (default: no limit)"
    )


@dataclass(frozen=True, kw_only=True)
class TrafficSpec(Spec):
    GROUP = "load shape and length", "Times count from when a request was due."

    request_rate: Annotated[float, Meta(ge=0.0001)] | None = flag(
        "X", "start X conversations a second, whatever the backend does; inf is all at once"
    )
    burstiness: Annotated[float, Meta(ge=0.01)] | None = flag(
        "B", "the shape of the gamma-distributed gaps: 1 is Poisson (default), inf is even"
    )
    replay: bool = switch("send each request at its timestamp in the trace")
    speedup: Positive | None = flag("X", "replay X times as fast")
    requests: Count | None = flag(
        "N", "conversations to start after the warm-up (default: one pass over a file)"
    )
    duration: Positive | None = flag("SECONDS", "how long to measure, after the warm-up")
    warmup: PositiveOrZero = flag("SECONDS", "full load that is not measured, after the ramp", 0.0)
    ramp: PositiveOrZero = flag("SECONDS", "first raise the load from nothing, unmeasured", 0.0)
    steady_state: bool = switch("measure only the steady window, found as MLPerf Endpoints does")


@dataclass(frozen=True, kw_only=True)
class LimitSpec(Spec):
    GROUP = "service level", "With no limit, any run without failures is valid."

    ttft_limit_ms: Positive | None = flag("X", "on time to first token")
    tpot_limit_ms: Positive | None = flag("X", "on time per output token")
    latency_limit_ms: Positive | None = flag("X", "on the time to the last token")
    limit_percentile: Annotated[float, Meta(ge=1, le=100)] | None = flag(
        "P", "the percentile that must be within each limit (default: 99)"
    )
    max_error_rate: Annotated[float, Meta(ge=0, le=1)] = flag(
        "R", "the share of requests that may fail, such as 0.01 (default: 0)", 0.0
    )
    accelerators: Count | None = flag("N", "how many serve the model; adds figures for each")


@dataclass(frozen=True, kw_only=True)
class SamplingSpec(Spec):
    GROUP = "sampling", "A change from the benchmark's sampling is a deviation."

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = flag("T", "0 is greedy")
    top_p: Annotated[float, Meta(ge=0.000001, le=1)] | None = flag("P", "1 is off")
    top_k: CountOrZero | None = flag("K", "0 is off")
    ignore_eos: bool = switch("run every reply to --max-new-tokens")

    def sampling_options(self) -> dict[str, Any]:
        """Return the flags that were given in place of the benchmark's `[sampling]`."""
        options = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k")}
        return {name: value for name, value in options.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class BackendSpec(Spec):
    GROUP = "backend", "The local engine, unless a server or a plug-in is named."

    backend: str | None = flag(
        "NAME|FILE.py",
        "or a plug-in (default: local, or detected from --url)",
        is_path=Path.is_file,
    )
    url: tuple[str, ...] = flag(
        "URL",
        "a server, with or without /v1; repeat it for a fleet. The key is OPENAI_API_KEY",
        (),
        aliases=["api_server"],
        secret=True,
    )
    api_model_name: str | None = flag("NAME", None)
    api: Literal["completions", "chat"] | None = flag(
        None, "(default: completions of token ids where the server takes them, else chat)"
    )
    header: tuple[str, ...] = flag("K=V", "for every request", (), parse=_headers, secret=True)
    extra_body: dict[str, Any] | None = flag(
        "JSON", "fields for every request", parse=_json_object, secret=True
    )
    launch: str | None = flag("COMMAND", "start this server, and stop it at the end", secret=True)
    ready_timeout: PositiveOrZero | None = flag(
        "SECONDS",
        "the longest wait for a server (default: 5; 3600 if it is loading or was launched)",
    )
    stall_timeout: Positive = flag(
        "SECONDS", "fail when no waiting request gets a token for this long (default: 300)", 300.0
    )
    workers: Annotated[int, Meta(ge=0, le=256)] | None = flag(
        "N", "processes that read the streams; 0 is none (default: added as the load needs them)"
    )


@dataclass(frozen=True, kw_only=True)
class EngineSpec(Spec):
    """The fields of `mtp_engine.EngineConfig` that have a flag."""

    GROUP = "engine", "For the local engine."

    revision: str | None = flag("REV", "a branch, tag or commit of the model on the hub")
    max_batch_size: Count | None = flag("N", "the most requests in one step")
    context_length: Count | None = flag(
        "N", "room for a prompt and its reply (default: what the model or the server says)"
    )
    threads: Count | None = flag("N", "(default: the cores that we may use)")
    speculative_steps: Annotated[int, Meta(ge=0, le=64)] | None = flag(
        "K",
        "draft a chain of K tokens in each step; 0 is off (default: with a draft head, a tree "
        "or else a chain of up to 3, and less in a large batch). "
        "For a server that does not report its steps, this declares them",
    )
    draft_tree: Annotated[int, Meta(ge=0, le=MOST_DRAFT_NODES)] | None = flag(
        "N",
        "verify a tree of up to N drafts, no deeper than --speculative-steps; 0 is a chain "
        "(default: 16 on the cpu runner, but 0 with --speculative-steps or an MLPerf benchmark)",
    )
    draft_head: str | None = flag(
        "DIR",
        "an MTP layer or EAGLE-3 head (default: the model's own, or one shipped for it)",
        is_path=Path.is_dir,
    )
    draft_layers: tuple[CountOrZero, ...] | None = flag(
        "N,N,...",
        "the layers whose inputs an EAGLE-3 head reads (default: as its config.json says)",
        parse=_levels,
        repeats=False,
    )
    draft_vocab_size: Count | None = flag(
        "N", "draft among only N tokens (default: all, but 65536 for Qwen3.5's head on a CPU)"
    )
    delayed_sampling: bool | None = switch(
        "launch each step before reading the last one's tokens (default: off on a CPU)", None
    )
    prompt_lookup: bool | None = switch(
        "draft by copying where the text repeats (default: only beside a head from train-head)",
        None,
    )
    runner: str | None = flag(
        None,
        "(default: torch if there is a GPU or the cpu runner lacks the architecture)",
        choices=RUNNERS,
    )
    device: str | None = flag(None, "(default: a GPU, if torch finds one)", choices=DEVICES)
    dtype: str | None = flag(
        None,
        "of the arithmetic (default: float32 on a CPU, and the checkpoint's on a GPU)",
        choices=DTYPES,
        parse=lambda value: _SHORT_DTYPES.get(str(value), value),
    )
    quantization: str | None = flag(
        None,
        "for the cpu runner: int8 rounds the weights, and w8a8 their inputs too (default: none)",
        choices=QUANTIZATIONS,
    )

    def engine_options(self) -> dict[str, Any]:
        """Return the engine's flags that were given."""
        options = {each.name: getattr(self, each.name) for each in fields(EngineSpec)}
        return {name: value for name, value in options.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class TelemetrySpec(Spec):
    GROUP = "telemetry", "What to record over time, in telemetry.json."

    metrics_interval: PositiveOrZero = flag(
        "SECONDS", "between two readings of a server's /metrics; 0 is none (default: 1)", 1.0
    )
    power: Literal["dcgm", "nvml", "rapl"] | None = flag(
        None, "measure energy: by --dcgm-url, or of this host's NVIDIA GPUs or of its CPUs"
    )
    dcgm_url: tuple[str, ...] = flag(
        "URL", "a DCGM exporter; repeat it for each node", (), parse=_exporters, secret=True
    )
    power_gpus: tuple[CountOrZero, ...] = flag(
        "N,N,...",
        "the GPUs to count on each node, by nvidia-smi's index (default: all)",
        (),
        parse=_levels,
        repeats=False,
    )


@dataclass(frozen=True, kw_only=True)
class HostsSpec(Spec):
    GROUP = "several hosts", "Send the load from a Ray cluster. Needs loadgen-harness[ray]."

    ray_address: str | None = flag(
        "HOST:PORT|auto", "a running cluster, of which this host is a node", parse=_ray_address
    )
    hosts: Count | None = flag("N", "how many of its nodes send (default: all that have a CPU)")


@dataclass(frozen=True, kw_only=True)
class _OneHost(Spec):
    """Takes the flags of `HostsSpec` only to say why they do not apply."""

    ray_address: str | None = flag("ADDRESS", None)
    hosts: Count | None = flag("N", None)

    def __post_init__(self) -> None:
        if self.ray_address or self.hosts:
            raise SetupError(
                f"LoadGen stays on one host, so `{self.COMMAND}` takes no --ray-address or "
                "--hosts. Use `bench` or `sweep` to send from several."
            )


@dataclass(frozen=True, kw_only=True)
class ScoringSpec(Spec):
    GROUP = "scoring", "For accuracy runs."

    scorer: str | None = flag(
        "NAME",
        "a task for every row, such as math500 (default: the benchmark's, or by the columns)",
    )
    allow_code_execution: bool = switch("run the code that the model writes")
    livecodebench_tests: Path | None = flag("FILE|DIR", "LiveCodeBench's test*.jsonl files")


@dataclass(frozen=True, kw_only=True)
class SessionSpec(DataSpec, SamplingSpec, BackendSpec, EngineSpec):
    """The flags of every command that starts a backend and measures it."""

    output_dir: Path | None = flag(
        "DIR", "where to write the run (default: a fresh folder under results/)"
    )
    title: str | None = flag("TEXT", "what is being measured, for the top of the report")

    def run(self, **changes: Any) -> "RunSpec":
        """Derive the spec of one of this command's runs."""
        names = {each.name for each in fields(RunSpec)} & {each.name for each in fields(self)}
        names -= {each.name for each in fields(HostsSpec)}
        return RunSpec(**{name: getattr(self, name) for name in names} | changes)


@dataclass(frozen=True, kw_only=True)
class BenchmarkSpec(LoadSpec, SessionSpec):
    """The flags of the commands that take their load from a benchmark and user.conf."""

    resume: bool = switch("continue the unfinished accuracy run, search or sweep in --output-dir")


@dataclass(frozen=True, kw_only=True)
class _OneScenario(BenchmarkSpec):
    @classmethod
    def normalize(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Read the scenario and the mode where MLPerf's reference implementations put them."""
        values = dict(given)
        named = {values["scenario"]} if "scenario" in values else set()
        if values.get("mode") in SCENARIOS:
            named.add(values.pop("mode"))
        benchmark = values.get("benchmark", "")
        if benchmark.endswith("-interactive") and not Path(benchmark).is_file():
            values["benchmark"] = benchmark.removesuffix("-interactive")
            named = named - {"Server"} | {"Interactive"}
        if len(named) > 1:
            both = " and ".join(sorted(named))
            raise SetupError(f"the flags name two scenarios, {both}. Keep one.")
        if values.pop("accuracy", False) and values.setdefault("mode", "accuracy") != "accuracy":
            raise SetupError(f"--accuracy is not allowed with --mode {values['mode']}. Keep one.")
        return values | ({"scenario": named.pop()} if named else {})


@dataclass(frozen=True, kw_only=True)
class RunSpec(_OneScenario, ScoringSpec, _OneHost):
    """One run, or two with `mode="both"`. Sweeps, searches and submissions derive theirs."""

    COMMAND = "run"

    scenario: str = flag(
        None, "how LoadGen sends requests (default: Offline)", "Offline", choices=SCENARIOS
    )
    mode: str = flag(
        f"{{{','.join(_MODES)}}}",
        "measure speed, score the replies, or one after the other (default: performance)",
        "performance",
        choices=(*_MODES, *SCENARIOS),
    )
    accuracy: bool = switch("short for --mode accuracy")
    compliance: str | None = flag(
        None,
        "make the run one of MLPerf's compliance tests, and verify it",
        choices=COMPLIANCE_TESTS,
    )


@dataclass(frozen=True, kw_only=True)
class PeakSpec(_OneScenario, _OneHost):
    COMMAND = "find-peak"

    scenario: str = flag(
        None, "whose limits apply (default: Server)", "Server", choices=("Server", "Interactive")
    )
    mode: Literal["performance"] = flag(None, None, "performance")
    max_probes: Annotated[int, Meta(ge=1, le=100)] = flag(
        "N", "the most LoadGen runs, short and full (default: 8)", 8
    )
    precision: Annotated[float, Meta(ge=2, le=LARGEST)] = flag(
        "PERCENT", "stop once a rate that fails is this close above a valid one (default: 5)", 5.0
    )


@dataclass(frozen=True, kw_only=True)
class BenchSpec(TrafficSpec, WorkloadSpec, LimitSpec, SessionSpec, TelemetrySpec, HostsSpec):
    COMMAND = "bench"

    concurrency: Annotated[int, Meta(ge=1, le=1_000_000)] | None = flag(
        "N", "a closed loop of N users (default: 1, without --request-rate or --replay)"
    )
    max_concurrency: Count | None = flag(
        "N", "the most requests in flight; waiting is counted in latency (default: no limit)"
    )
    prefix_cache: bool | None = switch(
        "let shared prefixes hit the cache, though never a repeated row (default: on)", True
    )

    def __post_init__(self) -> None:
        shapes = [name for name in ("concurrency", "request_rate", "replay") if getattr(self, name)]
        if len(shapes) > 1:
            raise SetupError(
                f"{' and '.join(map(spelled, shapes))} are different loads. Keep one; "
                "--max-concurrency limits the requests in flight at a rate or in a replay."
            )
        if (self.hosts or 1) > 1 and not self.ray_address:
            raise SetupError("--hosts needs --ray-address.")
        if self.ray_address and not (self.url or self.launch or self.backend == "openai"):
            raise SetupError(
                "--ray-address needs a server's --url: the local engine stays on one host. "
                "`loadgen-harness serve` makes it a server."
            )
        if self.burstiness and not self.request_rate:
            raise SetupError("--burstiness needs --request-rate.")
        if self.speedup and not self.replay:
            raise SetupError("--speedup needs --replay.")
        if self.ramp and self.replay:
            raise SetupError("--ramp is not allowed with --replay. --warmup skips a trace's start.")
        if self.request_rate == math.inf and not self.users:
            for name in ("duration", "warmup", "ramp"):
                if getattr(self, name):
                    raise SetupError(
                        f"--request-rate inf sends everything at once, so it takes no "
                        f"{spelled(name)}. Give --concurrency instead."
                    )

    @property
    def users(self) -> int | None:
        """The size of the closed loop, if the load is one. vLLM's flags for one give one here."""
        if self.request_rate == math.inf:
            return self.max_concurrency
        if self.request_rate or self.replay:
            return None
        return self.concurrency or self.max_concurrency or 1


@dataclass(frozen=True, kw_only=True)
class SweepSpec(TrafficSpec, WorkloadSpec, LimitSpec, _OneScenario, TelemetrySpec, HostsSpec):
    COMMAND = "sweep"

    scenario: str = flag(None, None, "Offline", choices=["Offline"])
    mode: Literal["performance"] = flag(None, None, "performance")
    concurrency: tuple[Annotated[int, Meta(ge=1, le=1_000_000)], ...] = flag(
        "N,N,...",
        "the levels: how many requests a closed loop keeps in flight (default: 1,2,4,8,16)",
        (1, 2, 4, 8, 16),
        parse=_levels,
        repeats=False,
    )
    prefix_cache: bool | None = switch(
        "let shared prefixes hit the cache, though never a repeated row (default: off)", None
    )
    vary: tuple[str, ...] = flag(
        "FLAG=A,B,...",
        "sweep with each value of a flag, or of a {placeholder} in --launch; repeat it to run "
        "every combination. The first value of the first is the baseline",
        (),
        parse=parse_vary,
        secret=True,
    )
    repeats: Annotated[int, Meta(ge=1, le=1000)] | None = flag(
        "N", "run everything N times, interleaved, for intervals from the repeats (default: 1)"
    )
    lossless_prompts: CountOrZero | None = flag(
        "N", "greedy replies to compare, if --vary switches speculation; 0 is none (default: 32)"
    )

    def level(self, concurrency: int) -> BenchSpec:
        """Derive a level's spec. At a rate or in a replay, it limits the requests in flight."""
        given = {each.name: getattr(self, each.name) for each in fields(BenchSpec)}
        is_open = self.request_rate or self.replay
        key = "max_concurrency" if is_open else "concurrency"
        given |= {"concurrency": None, key: concurrency}
        return BenchSpec(**given)

    def __post_init__(self) -> None:
        if self.scenario != "Offline":
            raise SetupError(
                f"a sweep has no {self.scenario} scenario. Give --benchmark {self.benchmark}."
            )
        if self.lossless_prompts is not None and not self.vary:
            raise SetupError("--lossless-prompts needs --vary, such as speculative-steps=0,3.")


@dataclass(frozen=True, kw_only=True)
class ParetoSpec(BenchSpec, ScoringSpec):
    COMMAND = "pareto"

    max_concurrency: Annotated[int, Meta(ge=1, le=1_000_000)] = flag(
        "CMAX", "the highest point, over 32 (default: 64)", 64
    )
    min_concurrency: Count = flag("CMIN", "the lowest point, at most 32 (default: 1)", 1)
    concurrency: tuple[Count, ...] = flag(  # type: ignore[assignment]
        "N,N,...", "points of your own choice", (), parse=_levels, repeats=False
    )
    duration: Positive | None = flag("SECONDS", "of each point, in place of the rules' durations")
    offline: Literal["dedicated", "elected"] | None = flag(
        None, "a run of its own, or the highest point (default: its own, if the data is larger)"
    )
    accuracy: bool | None = switch("run accuracy in each region and Offline (default: on)", True)
    rules: Path | None = flag("FILE.toml", "later seeds, another cohort or other durations")
    dry_run: bool = switch("print the plan and its hours, and stop")
    resume: bool = switch("continue the unfinished curve in --output-dir")
    client: str | None = flag(
        "COMMAND", "make the runs with MLCommons' reference client, such as inference-endpoint"
    )
    client_config: Path | None = flag(
        "FILE.yaml", "the client's own settings for the model, its data and its scorers"
    )
    system: Path | None = flag("FILE.json", "the system_desc.json of the client's bundle")
    endpoints_checker: str | None = flag(
        "COMMAND", "MLCommons' checker, for the bundle (default: endpoints-submission-cli)"
    )
    request_rate: float | None = flag("X", None)
    burstiness: float | None = flag("B", None)
    speedup: float | None = flag("X", None)
    requests: int | None = flag("N", None)

    def __post_init__(self) -> None:
        for name in ("request_rate", "burstiness", "replay", "speedup", "requests"):
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise SetupError(
                    f"every point of a curve is a closed loop, so it takes no {spelled(name)}. "
                    "--duration shortens the points."
                )
        for name in ("client_config", "system", "endpoints_checker"):
            if getattr(self, name) and not self.client:
                raise SetupError(f"{spelled(name)} needs --client: a rehearsal makes no bundle.")
        if self.resume and self.output_dir is None:
            raise SetupError("--resume needs the --output-dir of the first command.")

    def point(self, concurrency: int) -> BenchSpec:
        """Derive a point's spec."""
        given = {each.name: getattr(self, each.name) for each in fields(BenchSpec)}
        given |= {"concurrency": concurrency, "max_concurrency": None}
        return BenchSpec(**given)


@dataclass(frozen=True, kw_only=True)
class SubmitSpec(BenchmarkSpec, ScoringSpec, _OneHost):
    COMMAND = "submit"

    system: Path | None = flag(
        "FILE.json", "fields of the system description; the file's name is the system's in the tree"
    )
    submitter: str | None = flag("NAME", "(default: the one in --system)")
    division: str | None = flag(
        None, "(default: closed for an MLPerf benchmark, else open)", choices=DIVISIONS
    )
    scenario: tuple[str, ...] = flag(
        None,
        "one to include; repeat it for more (default: those that the benchmark requires)",
        (),
        choices=SCENARIOS,
    )
    output_dir: Path = flag("DIR", "the root of the tree (default: submission)", Path("submission"))
    runs_dir: Path | None = flag("DIR", "for the whole runs (default: DIR-runs)")
    from_runs: tuple[Path, ...] = flag(
        "DIR", "package the runs in these folders, and run nothing", (), nargs="+"
    )
    dry_run: bool = switch("print the plan, and stop")
    retry_invalid: bool = switch("repeat the finished runs that are invalid")
    strict: bool = switch("fail on suspicious findings, and on deviations in the closed division")


@dataclass(frozen=True, kw_only=True)
class PrepareSpec(DataSpec):
    accuracy: bool = switch("use the accuracy run's data, where it has its own")
    context_length: Count | None = flag("N", "room for a prompt and its reply")
    output: Path | None = flag("FILE.jsonl", "write input_ids and reference here")


@dataclass(frozen=True, kw_only=True)
class TrainSpec(Spec):
    model: str | None = flag("NAME|DIR", "(default: the default benchmark's)", is_path=Path.is_dir)
    output_dir: Path | None = flag(
        "DIR", "required: a new folder, or that of a stopped training to continue"
    )
    minutes: Positive = flag("N", "for generating replies and training on them (default: 60)", 60.0)
    threads: Count | None = flag("N", "(default: the cores that we may use)")
    seed: CountOrZero = flag("N", "for prompts, replies and weights", 0)
    draft_head: str | None = flag(
        "DIR", "a head from train-head to start from", is_path=Path.is_dir
    )
    dataset: str | None = flag(
        "FILE", "prompts (default: the model writes them)", is_path=Path.exists
    )
    prompt_column: str | None = flag("NAME", "the column that holds the prompt")


@dataclass(frozen=True, kw_only=True)
class ServeSpec(EngineSpec):
    model: str = flag(
        "NAME|DIR",
        "(default: HuggingFaceTB/SmolLM2-135M-Instruct)",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        is_path=Path.is_dir,
    )
    host: str = flag("HOST", "(default: 127.0.0.1)", "127.0.0.1")
    port: Annotated[int, Meta(ge=0, le=65535)] = flag(
        "PORT", "0 is any free one (default: 8000)", 8000
    )
    api_key: str | None = flag("KEY", "every route but /health then needs it", secret=True)
    prefix_cache: bool = switch("reuse the KV cache of requests that begin alike (default: off)")
    enable_return_hidden_states: bool = switch("let requests ask for return_hidden_states")
    max_queue_length: CountOrZero = flag(
        "N", "choices that may wait beyond a full batch; more get HTTP 429 (default: 8192)", 8192
    )
    drain_timeout: CountOrZero = flag(
        "SECONDS", "after SIGTERM, the time that open requests have to end (default: 60)", 60
    )
