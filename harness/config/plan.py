"""Resolve a `RunSpec` into a `RunPlan`. The spec beats user.conf, which beats the benchmark."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from accuracy.questions import check_targets
from accuracy.scorer import ScoringOptions
from accuracy.sources.run import check_scorable
from backends import BackendInfo
from harness.config.backend import Serving, flags_without_effect, resolve_serving
from harness.config.data import Data, name_or_folder, resolve_data
from harness.config.user_conf import read_user_conf
from harness.load.loadgen_settings import FEWEST_QUERIES, MOST_QUERIES, LoadGenSettings
from harness.load.workload import TEXT_ONLY
from loadgen_harness.benchmarks import (
    ROUNDS,
    Benchmark,
    ComplianceTest,
    Sampling,
    ScenarioRules,
    load_benchmark,
)
from loadgen_harness.console import say, warn
from loadgen_harness.errors import SetupError
from loadgen_harness.flags import spelled
from loadgen_harness.mlperf_files import AUDIT_CONFIG, USER_CONF
from loadgen_harness.result import MODES, Mode
from loadgen_harness.spec import DataSpec, LoadSpec, RunSpec, SessionSpec

S = TypeVar("S", bound=SessionSpec)
DataReader = Callable[[DataSpec, Benchmark], Data]
_NO_FILE = Path(os.devnull)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunPlan:
    """A spec, with what its benchmark, user.conf and data file add to it."""

    spec: RunSpec
    benchmark: Benchmark
    serving: Serving
    model: str
    data: Data
    """The first mode's."""
    later_data: Data | None = None
    """The accuracy run's, where that follows a performance run on other data."""
    load: LoadGenSettings
    user_conf: Path | None
    prefix_cache: bool = False
    """Whether the backend may use its prefix cache, which only `bench` and `sweep` allow."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def modes(self) -> tuple[Mode, ...]:
        return _modes(self.spec)

    @property
    def mode(self) -> Mode:
        return self.modes[0]

    @property
    def label(self) -> str:
        return f"{self.spec.scenario} {self.spec.compliance or self.mode}"

    @property
    def rules(self) -> ScenarioRules:
        return self.benchmark.scenarios.get(self.spec.scenario, ScenarioRules())

    @property
    def sampling(self) -> Sampling:
        return replace(self.benchmark.sampling, **self.spec.sampling_options())

    def with_spec(self, **changes: Any) -> "RunPlan":
        return replace(self, spec=replace(self.spec, **changes))

    def for_mode(self, mode: Mode) -> "RunPlan":
        plan = self.with_spec(mode=mode)
        if mode == "performance" or self.later_data is None:
            return plan
        data = replace(self.later_data, tokenizer=self.data.tokenizer)
        return replace(plan, data=data, later_data=None)

    def most_in_flight(self, info: BackendInfo | None) -> int | None:
        limits = (self.spec.max_concurrency, info.max_concurrency if info else None)
        return min(filter(None, limits), default=None)

    def pinned(self, spec: S) -> S:
        """Add to `spec` the defaults that may be different when it is repeated."""
        urls = spec.url if spec.launch else self.serving.urls
        benchmark, file = self.benchmark, self.data.source.file
        uses = (benchmark.for_accuracy(), *map(benchmark.for_test, benchmark.compliance))
        has_one_file = all(each.dataset == benchmark.dataset for each in uses)
        if file and benchmark.dataset_source and has_one_file:  # Found from the working folder.
            spec = replace(spec, dataset=str(file.path))
        if isinstance(spec, LoadSpec):
            spec = replace(spec, round=benchmark.round, user_conf=self.user_conf or _NO_FILE)
        return replace(spec, url=urls)


def resolve(spec: RunSpec, read: DataReader = resolve_data) -> RunPlan:
    """Check a spec and read its files, without printing or starting anything."""
    serving = resolve_serving(spec)
    spec = _with_template_kwargs_of_the_body(spec)
    benchmark = load_benchmark(spec.benchmark, spec.round).for_scenario(spec.scenario)
    if own := benchmark.chat_template_kwargs:
        spec = replace(spec, chat_template_kwargs={**own, **(spec.chat_template_kwargs or {})})
    user_conf = spec.user_conf or (Path(USER_CONF) if Path(USER_CONF).exists() else None)
    user_conf = None if user_conf == _NO_FILE else user_conf
    load, notes = _resolve_load(spec, benchmark, user_conf)
    if test := spec.compliance:
        if "accuracy" in _modes(spec):
            raise SetupError(f"--compliance is not allowed with --mode {spec.mode}. Keep one.")
        load = load.audited(_compliance_rules(benchmark, test))
    data = _resolve_data(spec, benchmark.for_test(test or ""), read)
    if serving.backend == "local" and any(each.source.has_media for each in data):
        raise SetupError(TEXT_ONLY)
    plan = RunPlan(
        spec=spec,
        benchmark=benchmark,
        serving=serving,
        model=name_or_folder(spec.model or benchmark.model),
        data=data[0],
        later_data=next(iter(data[1:]), None),
        load=load,
        user_conf=user_conf,
        notes=(*notes, *(text for each in data for text in each.source.notes)),
    )
    _check_load(plan)
    warnings = [text for each in data for text in each.source.warnings]
    warnings += [*_ignored(plan), *flags_without_effect(spec, serving)]
    return replace(_speculating_by_the_rules(plan), warnings=tuple(warnings))


def announce(plans: Iterable[RunPlan]) -> None:
    """Print the notes and warnings of the plans, each once."""
    lines = (
        (show, text)
        for plan in plans
        for show, texts in ((say, plan.notes), (warn, plan.warnings))
        for text in texts
    )
    for show, text in dict.fromkeys(lines):
        show(text)


def _modes(spec: RunSpec) -> tuple[Mode, ...]:
    return tuple(mode for mode in MODES if spec.mode in (mode, "both"))


def _with_template_kwargs_of_the_body(spec: RunSpec) -> RunSpec:
    """Move `chat_template_kwargs` out of --extra-body: beside token ids it would do nothing."""
    body, given = dict(spec.extra_body or {}), spec.chat_template_kwargs or {}
    if (moved := body.pop("chat_template_kwargs", None)) is None:
        return spec
    if not isinstance(moved, dict) or given | moved != moved | given:
        raise SetupError(
            "`chat_template_kwargs` in --extra-body must be a JSON object that agrees with "
            "--chat-template-kwargs. Give only the flag."
        )
    return replace(spec, extra_body=body or None, chat_template_kwargs=moved | given or None)


def _speculating_by_the_rules(plan: RunPlan) -> RunPlan:
    """Turn the local engine's default of a tree into what the benchmark allows: a chain or none."""
    spec, benchmark = plan.spec, plan.benchmark
    if plan.serving.backend != "local" or spec.draft_tree:
        return plan
    is_asked_for = spec.speculative_steps is not None or spec.draft_head or spec.prompt_lookup
    if benchmark.restricts_speculation and not plan.rules.speculation and not is_asked_for:
        return plan.with_spec(speculative_steps=0)
    if (benchmark.official or benchmark.restricts_speculation) and spec.speculative_steps is None:
        return plan.with_spec(draft_tree=0)
    return plan


def _resolve_data(spec: RunSpec, benchmark: Benchmark, read: DataReader) -> list[Data]:
    """Read the data of each mode, or once for both."""
    modes = _modes(spec)
    defined = [benchmark.for_accuracy() if mode == "accuracy" else benchmark for mode in modes]
    each = [read(spec, one) for one in defined[: 1 if defined[0] == defined[-1] else 2]]
    if "accuracy" in modes or spec.compliance == "TEST07":
        scorer, options = spec.scorer or each[-1].scorer, ScoringOptions.of(spec)
        check_targets(benchmark)
        check_scorable(each[-1].rows, scorer, options)
        each[-1] = replace(each[-1], scorer=scorer, scoring=options)
    return each


def _resolve_load(
    spec: RunSpec, benchmark: Benchmark, user_conf: Path | None
) -> tuple[LoadGenSettings, tuple[str, ...]]:
    """Return LoadGen's settings, and a note on what user.conf gave."""
    interactive = spec.scenario == "Interactive"
    scenario = "Server" if interactive else spec.scenario
    model_key = benchmark.loadgen_key + ("-interactive" if interactive else "")
    rules = benchmark.scenarios.get(spec.scenario, ScenarioRules())
    file = read_user_conf(user_conf, model_key, scenario) if user_conf else None
    conf = file.values if file else {}
    used = ", ".join(f"{key} = {value:.12g}" for key, value in conf.items())
    note = f"Read {user_conf}: {used or 'no overrides'}"
    if file and file.skipped:
        lines = ", ".join(str(entry.line) for entry in file.skipped)
        note += f" (not for {model_key}.{scenario}: line {lines})"

    conf_qps = 1000 / conf["target_latency"] if "target_latency" in conf else conf.get("target_qps")
    min_duration_ms = conf.get("min_duration", 1000 * benchmark.min_duration_s)
    if spec.min_duration is not None:
        min_duration_ms = 1000 * spec.min_duration
    min_queries = spec.min_queries or conf.get("min_query_count") or rules.min_queries
    ttft_limit_ms = spec.ttft_limit_ms or conf.get("ttft_latency") or rules.ttft_limit_ms
    tpot_limit_ms = spec.tpot_limit_ms or conf.get("tpot_latency") or rules.tpot_limit_ms
    has_token_limits = scenario == "Server" and not benchmark.times_whole_replies
    seeds = ROUNDS[benchmark.round]
    load = LoadGenSettings(
        scenario=scenario,
        model_key=model_key,
        target_qps=spec.target_qps or conf_qps or rules.target_qps,
        min_duration_ms=round(min_duration_ms),
        min_queries=int(min_queries or FEWEST_QUERIES[scenario]),
        performance_samples=int(conf.get("performance_sample_count_override", 0)) or None,
        ttft_limit_ms=ttft_limit_ms if has_token_limits else None,
        tpot_limit_ms=tpot_limit_ms if has_token_limits else None,
        latency_limit_ms=rules.latency_limit_ms if scenario == "Server" else None,
        times_whole_replies=benchmark.times_whole_replies,
        qsl_rng_seed=seeds.qsl_rng_seed,
        sample_index_rng_seed=seeds.sample_index_rng_seed,
        schedule_rng_seed=seeds.schedule_rng_seed,
    )
    return load, (note,) if file else ()


def _compliance_rules(benchmark: Benchmark, test: str) -> ComplianceTest:
    """Find a test's rules. One that the benchmark lacks is held to its accuracy targets."""
    if test in benchmark.compliance:
        return benchmark.compliance[test]
    if test == "TEST06":
        return ComplianceTest()
    if test == "TEST01":
        return ComplianceTest(is_full_run=True)
    targets, ceilings = benchmark.accuracy_targets, benchmark.accuracy_ceilings
    bounds = {"min_score": targets.get("exact_match")}
    if test == "TEST09":
        bounds = {
            "min_output_tokens": targets.get("tokens_per_sample"),
            "max_output_tokens": ceilings.get("tokens_per_sample"),
        }
    if None in bounds.values() or benchmark.for_accuracy() != benchmark:
        raise SetupError(
            f"{benchmark.name} has nothing that {test} could hold a run to. Set "
            f"{' and '.join(bounds)} under [compliance.{test}] in a --benchmark file."
        )
    return ComplianceTest(
        min_queries=benchmark.samples,
        logged_samples=benchmark.samples,
        issue_unique=True,
        min_score=bounds.get("min_score"),
        min_output_tokens=bounds.get("min_output_tokens"),
        max_output_tokens=bounds.get("max_output_tokens"),
    )


def _check_load(plan: RunPlan) -> None:
    load, timed = plan.load, "performance" in plan.modes
    if load.scenario == "Server":
        needed = {"--target-qps": load.target_qps}
        if timed and not load.latency_limit_ms:
            needed |= {"--ttft-limit-ms": load.ttft_limit_ms, "--tpot-limit-ms": load.tpot_limit_ms}
        if missing := [flag for flag, value in needed.items() if value is None]:
            line = f" In user.conf, the rate is `{load.model_key}.Server.target_qps = X`."
            raise SetupError(
                f"{plan.spec.scenario} needs {' and '.join(missing)}, "
                f"for which {plan.benchmark.name} has no default."
                + (line if load.target_qps is None else "")
            )
    queries = max(load.min_queries, (load.target_qps or 0) * load.min_duration_s)
    if timed and queries > MOST_QUERIES:
        raise SetupError(
            f"this run would have {queries:,.0f} queries, and the most is {MOST_QUERIES:,}. "
            "Lower --target-qps, --min-duration or --min-queries."
        )


def _ignored(plan: RunPlan) -> Iterator[str]:
    if Path(AUDIT_CONFIG).exists():
        yield "ignoring ./audit.config, which would silently change the test"
    spec, test = plan.spec, plan.spec.compliance
    for key in (
        spec.sampling_options().keys() - {"temperature"} if not plan.sampling.temperature else ()
    ):
        yield f"{spelled(key)} has no effect in greedy decoding. Give a --temperature above 0"
    server, timed = plan.load.scenario == "Server", "performance" in plan.modes
    for key, applies in {
        "ttft_limit_ms": plan.load.ttft_limit_ms and timed,
        "tpot_limit_ms": plan.load.tpot_limit_ms and timed,
        "target_qps": server or timed,
        "min_duration": timed and not plan.load.is_short_audit,
        "min_queries": timed and not plan.load.is_short_audit,
        "scorer": "accuracy" in plan.modes or test == "TEST07",
    }.items():
        if getattr(spec, key) is not None and not applies:
            kind = test or " and ".join(plan.modes)
            of = f" of {plan.benchmark.name}" if plan.load.latency_limit_ms else ""
            yield f"{spelled(key)} has no effect in {spec.scenario} {kind} runs{of}"
