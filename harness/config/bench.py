"""Resolve the spec of `bench` or `sweep` into a workload, a load shape and a length."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path

from dataset import DatasetError
from dataset.workloads import WorkloadSource, read_agentic, read_workload
from harness.config.data import Data, Source, resolve_data, with_source
from harness.config.data_files import find_data_file, is_named_as_defined
from harness.config.plan import RunPlan, resolve
from harness.load.conversations import RunLength
from harness.results.metrics import Limits
from loadgen_harness.benchmarks import Benchmark, Columns
from loadgen_harness.errors import SetupError
from loadgen_harness.flags import spelled
from loadgen_harness.spec import BenchSpec, DataSpec, SweepSpec, WorkloadSpec

_CONVERSATIONS_PER_USER = 8
"""Concurrency falls at the end of a run, and that must be a small part of it."""
_FEWEST_CONVERSATIONS = 32
_DEFAULT_ARRIVALS_S = 10
_MOST_CONVERSATIONS = 20_000_000
_WORKLOAD_FLAGS = {each.name for each in fields(WorkloadSpec)} - {
    each.name for each in fields(DataSpec)
}


@dataclass(frozen=True, slots=True, kw_only=True)
class BenchPlan:
    spec: BenchSpec
    run: RunPlan
    """The backend, the model, the sampling and the lengths, resolved as they are for `run`."""
    workload: WorkloadSource | None
    """None if the workload is the samples of `run.data`."""
    sweep: SweepSpec | None = None
    """The sweep that this is a level of, which has other defaults."""

    @property
    def is_agentic(self) -> bool:
        """Whether it replays an agentic benchmark's conversations by MLPerf's rules."""
        return bool(self.run.benchmark.agentic) and not _is_synthetic(self.spec)

    @property
    def limits(self) -> Limits:
        return Limits(self.spec.ttft_limit_ms, self.spec.tpot_limit_ms, self.spec.latency_limit_ms)

    @property
    def load(self) -> str:
        """The load shape, in words."""
        spec = self.spec
        if spec.users:
            return f"concurrency {spec.users:,}"
        if spec.request_rate is None:
            return "trace replay" + (f" at {spec.speedup:g}x" if spec.speedup else "")
        if spec.request_rate == math.inf:
            return "all requests at once"
        kinds = {None: "Poisson", 1: "Poisson", math.inf: "even"}
        kind = kinds.get(spec.burstiness) or f"gamma (burstiness {spec.burstiness:g})"
        return f"{kind} arrivals at {spec.request_rate:g} a second"

    def length(self, count: int | None) -> RunLength:
        """Decide how long the run is. `count` is the workload's number of conversations."""
        spec = self.spec
        length = RunLength(start_s=spec.ramp + spec.warmup)
        if spec.requests or spec.duration or spec.replay:
            most, duration_s = spec.requests or math.inf, spec.duration or math.inf
            return replace(length, conversations=most, duration_s=duration_s)
        users = spec.users or spec.max_concurrency or 1
        if self.sweep:
            load = self.run.load
            least = users * (1 if self.sweep.min_queries else _CONVERSATIONS_PER_USER)
            return replace(
                length,
                conversations=max(load.min_queries, least),
                min_duration_s=load.min_duration_s,
                multiple_of=count or 1,
            )
        if self.is_agentic and count:
            return replace(length, conversations=math.ceil(users / count) * count)
        rate = spec.request_rate if spec.request_rate and spec.request_rate < math.inf else 0
        enough = (_FEWEST_CONVERSATIONS, _CONVERSATIONS_PER_USER * users)
        arrivals = min(math.ceil(_DEFAULT_ARRIVALS_S * rate), _MOST_CONVERSATIONS)
        return replace(length, conversations=count or max(*enough, arrivals))


def resolve_bench(spec: BenchSpec, sweep: SweepSpec | None = None) -> BenchPlan:
    """Check a spec and read its files, without printing or starting anything."""
    workload = None

    def read(given: DataSpec, benchmark: Benchmark) -> Data:
        nonlocal workload
        own, refusal = replace(spec, chat_template_kwargs=given.chat_template_kwargs), None
        if benchmark.agentic and not _is_synthetic(spec):
            workload, data = _read_agentic(own, benchmark)
            return data
        if _takes_samples(spec, benchmark, is_sweep=bool(sweep)):
            try:
                return resolve_data(own, benchmark, for_loadgen=False)
            except DatasetError as error:  # It may be in a format that only workloads have.
                refusal = error
        try:
            path = None if _is_synthetic(spec) else find_data_file(spec.dataset, benchmark)
            workload = read_workload(own, path)
        except DatasetError as error:
            raise refusal or error from None
        source = Source(
            name=workload.name,
            rows=[],
            has_media=workload.has_media,
            warnings=workload.findings,
            findings=workload.findings,
            notes=workload.notes,
        )
        data = with_source(replace(own, input_len=None, output_len=None), benchmark, source)
        return replace(data, caps_inputs=bool(spec.max_input_tokens))

    # Only a sweep takes its minimums from user.conf, and LoadGen judges neither.
    run_spec = (sweep or spec).run(ttft_limit_ms=None, tpot_limit_ms=None, target_qps=None)
    if sweep is None:
        run_spec = replace(run_spec, user_conf=Path(os.devnull))
    run = resolve(run_spec, read)
    if spec.replay and not (workload and workload.is_timed):
        raise SetupError(
            f"--replay needs a trace with timestamps, and {run.data.source.name} has none. "
            "Give --request-rate or --concurrency."
        )
    notes = run.notes
    if workload and workload.is_timed and not spec.replay:
        notes += ("The trace's timestamps are not used; --replay follows them",)
    warnings = (*run.warnings, *_without_effect(spec, sweep))
    run = replace(run, prefix_cache=bool(spec.prefix_cache), notes=notes, warnings=warnings)
    return BenchPlan(spec=spec, run=run, workload=workload, sweep=sweep)


def _read_agentic(spec: BenchSpec, benchmark: Benchmark) -> tuple[WorkloadSource, Data]:
    assert benchmark.agentic
    path = find_data_file(spec.dataset, benchmark)
    workload, rows = read_agentic(spec, path, benchmark.agentic)
    is_whole = benchmark.official and len(rows) == benchmark.samples and not spec.samples
    source = Source(
        name=workload.name,
        rows=rows,
        skipped_rows=spec.skip_samples,
        is_benchmarks_own=is_whole or is_named_as_defined(path, benchmark),
        warnings=workload.findings,
        findings=workload.findings,
        notes=workload.notes,
    )
    data = with_source(spec, benchmark, source)
    return workload, replace(data, caps_inputs=bool(spec.max_input_tokens))


def _is_synthetic(spec: BenchSpec) -> bool:
    return spec.input_len is not None and spec.dataset is None


def _takes_samples(spec: BenchSpec, benchmark: Benchmark, *, is_sweep: bool) -> bool:
    """Whether to read the data as `run` does: a benchmark's own, and a sweep's by default."""
    has_distribution = any(isinstance(each, str) for each in (spec.input_len, spec.output_len))
    is_shaped = any(getattr(spec, name) is not None for name in _WORKLOAD_FLAGS)
    if has_distribution or is_shaped or spec.replay:
        return False
    if is_sweep and not spec.prefix_cache:
        return True
    has_own_reading = benchmark.prompt_format or benchmark.columns != Columns()
    has_own_reading = has_own_reading or not benchmark.chat_template
    return spec.input_len is None and bool(spec.dataset is None or has_own_reading)


def _without_effect(spec: BenchSpec, sweep: SweepSpec | None) -> Iterator[str]:
    limits = (spec.ttft_limit_ms, spec.tpot_limit_ms, spec.latency_limit_ms)
    if spec.limit_percentile is not None and not any(limits):
        yield "--limit-percentile has no effect without a limit, such as --ttft-limit-ms"
    if sweep and sweep.target_qps:
        yield "--target-qps has no effect in a sweep, which sends a request whenever one ends"
    if sweep and (spec.requests or spec.duration or spec.replay):
        for name in ("min_duration", "min_queries"):
            if getattr(sweep, name) is not None:
                yield f"{spelled(name)} has no effect beside --requests, --duration or --replay"
