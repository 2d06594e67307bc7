"""Whether two commands do the same work: one fingerprint, made of named fields.

Stored fingerprints must keep matching, so a field of a dataclass counts only if it is named here.
To hold runs to something new, add a `_Field` and change no existing one. Its value is None for what
earlier releases did, or else it is `optional`.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from backends import BackendInfo, Request
from harness.config.bench import BenchPlan
from harness.config.plan import RunPlan
from harness.load.loadgen_settings import LoadGenSettings
from harness.load.workload import Workload
from harness.results.engines import precision, servers_in
from harness.results.system import describe_system, is_this_machine
from loadgen_harness import benchmarks
from loadgen_harness.errors import SetupError
from loadgen_harness.result import FORMAT
from loadgen_harness.secrets import hide
from loadgen_harness.spec import LimitSpec, TrafficSpec

# fmt: off
NAMED: dict[type, tuple[str, ...]] = {
    Request: (
        "input_ids", "max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "seed",
        "stop_token_ids", "ignore_eos", "stop_sequence", "messages", "text",
    ),
    LoadGenSettings: (
        "scenario", "model_key", "target_qps", "min_duration_ms", "min_queries",
        "performance_samples", "ttft_limit_ms", "tpot_limit_ms", "qsl_rng_seed",
        "sample_index_rng_seed", "schedule_rng_seed", "audit",
    ),
    benchmarks.Benchmark: (
        "name", "rounds", "round", "edge", "model", "eos_token_ids", "loadgen_key",
        "dataset_source", "samples", "columns", "prompt_format", "chat_template",
        "max_input_tokens", "max_new_tokens", "min_duration_s", "sampling", "required_scenarios",
        "accuracy", "compliance",
    ),
    benchmarks.Columns: ("input_ids", "prompt", "reference"),
    benchmarks.Sampling: ("temperature", "top_k", "top_p", "min_new_tokens", "stop_sequences"),
    benchmarks.Agentic: ("salt", "delays"),
    benchmarks.Bounds: ("least", "most"),
    benchmarks.Accuracy: (
        "reference", "target_fraction", "length", "scorer", "dataset", "samples", "max_new_tokens",
    ),
    benchmarks.ComplianceTest: (
        "min_queries", "logged_samples", "issue_unique", "dataset", "samples", "min_score",
        "min_output_tokens", "max_output_tokens",
    ),
}
_NAMED_IF_SET: dict[type, tuple[str, ...]] = {
    Request: ("tools", "presence_penalty"),
    benchmarks.Benchmark: ("agentic", "chat_template_kwargs"),
    benchmarks.Sampling: ("presence_penalty",),
    LoadGenSettings: ("latency_limit_ms", "times_whole_replies"),
    benchmarks.ComplianceTest: ("is_full_run",),
}
"""Fields that the first release lacks. They count only where they are set."""
_DATA = (
    "prompt_column", "reference_column", "samples", "skip_samples", "tokenizer",
    "max_input_tokens", "max_new_tokens", "overlong", "scorer",
)
# fmt: on

REPLIES, SPEED, SUBMISSION = "resume.json", "peak.json and sweep.json", "submit.json"
"""The uses of a fingerprint. An accuracy run must get the same replies, so its load may change. A
search or a sweep must be as fast too. A submission decides before its backend has started."""
_ABSENT = object()
_SERVERS = "servers' settings"
_LATER_ENGINE_OPTIONS = frozenset(
    ("revision", "draft_layers", "draft_vocab_size", "prefix_cache", "draft_tree")
)
"""What `serve` did not report in the first release. A fingerprint without them still matches."""
_BENCH = "workload, load and limits"


@dataclass(frozen=True, slots=True)
class _Field:
    key: str
    uses: tuple[str, ...]
    value: Callable[[RunPlan, BackendInfo, Workload], object]
    optional: bool = False
    """Whether a stored fingerprint that lacks it still matches."""


def _of_the_load(name: str) -> _Field:
    return _Field(name, (SPEED,), lambda plan, *_: getattr(plan.load, name))


_STARTED, _PLANNED = (REPLIES, SPEED), (SUBMISSION,)
_FIELDS = (
    _Field("format", (REPLIES, SUBMISSION), lambda *_: FORMAT),
    _Field("benchmark", _STARTED, lambda plan, *_: plan.benchmark.name),
    _Field("backend", _STARTED, lambda _, info, __: info.name),
    _Field("model", _STARTED, lambda _, info, __: info.model),
    _Field(
        "model's commit", _STARTED, lambda _, info, __: info.settings.get("revision"), optional=True
    ),
    _Field("tokenizer", _STARTED, lambda plan, *_: plan.data.tokenizer),
    _Field("sample count", _STARTED, lambda _, __, workload: workload and len(workload.samples)),
    _Field("max new tokens", _STARTED, lambda plan, *_: plan.data.max_new_tokens),
    _Field("extra body", _STARTED, lambda _, info, __: info.settings.get("extra_body")),
    _Field("dtype", _STARTED, lambda _, info, __: info.settings.get("dtype")),
    _Field("quantization", _STARTED, lambda _, info, __: info.settings.get("quantization")),
    _Field(
        "servers' precision",
        _STARTED,
        lambda _, info, __: precision(servers_in(info.settings)),
        optional=True,
    ),
    _Field(
        "hash of prompts and sampling",
        _STARTED,
        lambda _, __, workload: workload and _hash(workload),
    ),
    *(_of_the_load(name) for name in NAMED[LoadGenSettings] if name not in ("target_qps", "audit")),
    _Field("max_concurrency", (SPEED,), lambda plan, *_: plan.spec.max_concurrency),
    _Field("speculative_steps", (SPEED,), lambda _, info, __: info.speculative_steps),
    _Field("hash of --launch", (SPEED,), lambda plan, *_: _sha256(plan.spec.launch)),
    _Field(
        _SERVERS,
        (SPEED,),
        lambda _, info, __: list(map(_lasting, servers_in(info.settings))),
        optional=True,
    ),
    _Field(
        "--chat-template-kwargs",
        _STARTED + _PLANNED,
        lambda plan, *_: plan.spec.chat_template_kwargs,
    ),
    _Field("sampling flags", _PLANNED, lambda plan, *_: plan.spec.sampling_options() or None),
    _Field("round", _PLANNED, lambda plan, *_: plan.benchmark.round),
    _Field("LoadGen", _PLANNED, lambda *_: metadata.version("mlcommons-loadgen")),
    _Field("benchmark", _PLANNED, lambda plan, *_: _digest(plan.benchmark)),
    _Field("model", _PLANNED, lambda plan, *_: [plan.model, plan.spec.api_model_name]),
    _Field("data", _PLANNED, lambda plan, *_: _data(plan.data.as_settings())),
    _Field("images or audio", _PLANNED, lambda plan, *_: _media(plan)),
    _Field("--seed", _PLANNED, lambda plan, *_: plan.spec.seed),
    _Field("--ignore-eos", _PLANNED, lambda plan, *_: plan.spec.ignore_eos),
    _Field(
        "backend",
        _PLANNED,
        lambda plan, *_: [plan.serving.backend, plan.spec.api, len(plan.serving.urls)],
    ),
    _Field("--launch", _PLANNED, lambda plan, *_: _digest(plan.spec.launch)),
    _Field("--extra-body", _PLANNED, lambda plan, *_: _digest(plan.spec.extra_body)),
    _Field("engine flags", _PLANNED, lambda plan, *_: _engine_flags(plan)),
    _Field("processor", _PLANNED, lambda plan, *_: _processor(plan)),
    _Field("load", _PLANNED, lambda plan, *_: _if_timed(plan, plan.load)),
    _Field(
        "--max-concurrency", _PLANNED, lambda plan, *_: _if_timed(plan, plan.spec.max_concurrency)
    ),
)
_REQUIRED = {field.key for field in _FIELDS if not field.optional} | {_BENCH}


def fingerprint(
    use: str, plan: RunPlan, info: Any = None, workload: Any = None, bench: BenchPlan | None = None
) -> dict[str, Any]:
    """Describe a run's work as JSON. Only `SUBMISSION` does without `info`.

    A sweep gives `bench`, and has a `workload` only if it sends a benchmark's samples.
    """
    values = {each.key: each.value(plan, info, workload) for each in _FIELDS if use in each.uses}
    if use == SPEED:
        backend = _lasting(info.settings)
        if servers := servers_in(info.settings):
            backend["endpoints"] = [{"version": each.get("version")} for each in servers]
        values |= {f"backend's {name}": value for name, value in backend.items()}
    if bench:
        values[_BENCH] = _bench_flags(bench) or None
    present = {key: value for key, value in values.items() if value is not _ABSENT}
    return dict(hide(json.loads(json.dumps(present, default=_named))))


def differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """List the keys whose values have changed."""
    held_to, stored = _REQUIRED | stored.keys(), hide(dict(stored))
    if earlier := stored.get(_SERVERS):
        unknown = _LATER_ENGINE_OPTIONS.difference(*earlier)
        servers = [{k: v for k, v in each.items() if k not in unknown} for each in now[_SERVERS]]
        now = {**now, _SERVERS: servers}
    return [key for key, value in now.items() if key in held_to and stored.get(key) != value]


def check_same(folder: Path, stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for key in differences(stored, now):
        raise SetupError(
            f"{folder} cannot be resumed with these flags: its {key} is {stored.get(key)}, "
            f"and now it would be {now[key]}. Repeat the first command."
        )


def _bench_flags(bench: BenchPlan) -> dict[str, Any]:
    """Describe what a sweep was given beyond the flags that it shares with `run`."""
    spec = bench.spec
    given = {
        each.name: str(value)
        for each in (*fields(TrafficSpec), *fields(LimitSpec))
        if (value := getattr(spec, each.name)) != each.default
    }
    if bench.workload:
        sampling = {"seed": spec.seed, "ignore_eos": spec.ignore_eos, **spec.sampling_options()}
        given["workload"] = _digest([bench.workload.settings, sampling])
    return given | ({"prefix_cache": "on"} if spec.prefix_cache else {})


def _named(value: object) -> dict[str, Any]:
    later = [name for name in _NAMED_IF_SET.get(type(value), ()) if getattr(value, name)]
    return {name: getattr(value, name) for name in (*NAMED[type(value)], *later)}


def _hash(workload: Workload) -> str:
    digest = hashlib.sha256()
    for request in map(workload.request, range(len(workload.samples))):
        seed = request.seed if request.temperature else 0
        named = _named(request) | {"seed": seed}
        digest.update(msgspec.json.encode(named, enc_hook=lambda media: media.sha256))
    return digest.hexdigest()


def _sha256(text: str | None) -> str | None:
    return text and hashlib.sha256(text.encode()).hexdigest()


def _digest(value: object) -> str:
    """Hash what is long, or may hold a secret."""
    return str(_sha256(json.dumps(value, sort_keys=True, default=_named)))[:16]


def _lasting(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out a server's address, which may change, and a cache size that follows free memory."""
    return {key: value for key, value in settings.items() if key not in ("url", "cache_tokens")}


def _engine_flags(plan: RunPlan) -> dict[str, Any]:
    """Leave out a `draft_tree` of 0, which the rules set and the first release implied."""
    options = plan.spec.engine_options()
    return {name: value for name, value in options.items() if (name, value) != ("draft_tree", 0)}


def _data(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Identify a data file by its content, since it may move."""
    dataset = settings["dataset_sha256"] or settings["dataset"]
    return {"dataset": dataset} | {name: settings[name] for name in _DATA}


def _media(plan: RunPlan) -> object:
    hashes = [each.sha256 for row in plan.data.rows for each in row.media]
    return _digest(hashes) if hashes else _ABSENT


def _processor(plan: RunPlan) -> object:
    return describe_system()["cpu"] if all(map(is_this_machine, plan.serving.urls)) else _ABSENT


def _if_timed(plan: RunPlan, value: object) -> object:
    return value if plan.modes[0] == "performance" else _ABSENT
