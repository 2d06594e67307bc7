"""The state of a bench run or of a sweep's level, and the result that it amounts to."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from msgspec import structs

from backends import BackendInfo
from harness.config.bench import BenchPlan
from harness.execution.agentic import judge_replay
from harness.execution.hosts.driver import ShardedRun
from harness.execution.run import Run
from harness.execution.telemetry import TelemetryRecorder
from harness.load.conversations import ConversationSource
from harness.load.source import LoadVerdict
from harness.load.traffic import ConversationTraffic, SampleTraffic, Traffic
from harness.results.bench_metrics import (
    agentic_window,
    choose_window,
    missed_limits,
    prefix_cache_stats,
    steady_window,
    ttft_by_turn,
)
from harness.results.findings import failure_reasons
from harness.results.metrics import Limits, Metrics, measure, per_user
from loadgen_harness.benchmarks.endpoints import ENDPOINTS
from loadgen_harness.console import counted
from loadgen_harness.findings import Finding
from loadgen_harness.result import (
    BENCH,
    Energy,
    PerAccelerator,
    RunResult,
    SpeculationStats,
    Status,
    Window,
)
from loadgen_harness.spec import TrafficSpec
from loadgen_harness.steady import SteadyState, block_size, find_steady_state

_DEFAULT_PERCENTILE = 99.0
_NOTABLE_SHARE, _NOTABLE_HOLD_S = 0.02, 0.005
_NOT_OF_A_BENCH = ("round", "scorer", "accuracy_targets", "accuracy_ceilings", "self_sized")
_STILL_MATTER = ("overlong", "refused_field")
"""The deviations that would distort any measurement, and not only break a benchmark's rules."""


@dataclass(kw_only=True)
class BenchRun(Run):
    bench: BenchPlan
    traffic: Traffic | None = None
    source: ConversationSource | None = None
    telemetry: TelemetryRecorder | None = None
    shards: ShardedRun | None = None
    min_window_s: float | None = None
    """Set to find the steady window by Endpoints' rules, whose blocks are whole passes."""
    steady: SteadyState | None = None

    @classmethod
    def of(
        cls,
        bench: BenchPlan,
        folder: Path,
        info: BackendInfo | None = None,
        traffic: Traffic | None = None,
    ) -> Self:
        samples = traffic.workload if isinstance(traffic, SampleTraffic) else None
        plan = bench.run.with_spec(max_concurrency=bench.spec.max_concurrency)
        run = cls(plan, folder, plan.load, info, samples, bench=bench, traffic=traffic)
        run.quiet = bench.sweep is not None
        return run

    @property
    def limits(self) -> Limits:
        return self.bench.limits

    @property
    def is_paced(self) -> bool:
        return bool(self.bench.spec.users) or self.bench.spec.request_rate != float("inf")

    def metrics(self, *, whole: bool) -> Metrics:
        return measure(self.log.records, whole=whole, issued=self.log.issued, window=self._window())

    def judged(self) -> RunResult:
        """Return the result of a run that has sent all its requests."""
        self.steady = self._find_steady_state() if self.bench.spec.steady_state else None
        spec, log, window = self.bench.spec, self.log, self._window()
        assert window and self.source
        is_tolerable = log.failed <= spec.max_error_rate * log.issued * (1 + 1e-9)
        is_tolerable &= not log.failed or log.failed < log.issued
        measured = [record for record in log.records if window.holds(record.scheduled_s)]
        rank = spec.limit_percentile or _DEFAULT_PERCENTILE
        reasons = list(missed_limits(measured, self.limits, rank))
        if not is_tolerable and spec.max_error_rate:
            text = f"the error rate is {log.failed / log.issued:.2%}, over --max-error-rate"
            reasons.append(Finding("error_rate", f"{text} {spec.max_error_rate:g}"))
        elif is_tolerable and not any(record.completed for record in measured):
            text = (
                f"no request was due and completed in the window from {window.start_s:g} to "
                f"{window.end_s:g} s. Make the run longer, or --warmup and --ramp shorter"
            )
            reasons.append(Finding("too_short", text))
        status: Status = "failed" if not is_tolerable else "invalid" if reasons else "valid"
        verdict = LoadVerdict(
            metrics=self.metrics(whole=is_tolerable), warnings=list(self._load_warnings(window))
        )
        result = self._result(status, reasons, verdict)
        if is_tolerable and log.failed:
            warnings = [*failure_reasons(log.records), *result.warnings]
            result = structs.replace(result, reasons=reasons, warnings=warnings)
        if self.bench.is_agentic:
            found = [*super()._deviations(result.speculation)]
            return judge_replay(result, self.bench, self.source, self.folder, found)
        return result

    def aborted(self, cause: Exception) -> RunResult:
        self.is_aborted = True
        return self._result("failed", self._abort_reasons(cause))

    def _find_steady_state(self) -> SteadyState:
        """Search the run's usual window. By default a steady one must last a third of that."""
        window = self._window()
        assert self.traffic and window
        good = [r for r in self.log.records if r.completed and window.holds(r.scheduled_s)]
        turns = len(good) / max(len({record.conversation for record in good}), 1)
        per_pass = self.traffic.count and round(self.traffic.count * turns)
        size = block_size(len(good), per_pass, whole_passes=bool(self.min_window_s))
        least_s = self.min_window_s or min(ENDPOINTS.window_s, window.duration_s / 3)
        return find_steady_state(good, size, least_s)

    def _window(self) -> Window | None:
        if (source := self.source) is None:
            return None
        length, records, by_rules = source.length, self.log.records, bool(self.min_window_s)
        if self.steady and (steady := steady_window(records, self.steady, or_whole_run=by_rules)):
            return steady
        if self.bench.is_agentic and self.bench.spec.users:
            return agentic_window(records, length.start_s, source.closed_s)
        is_timed_out = source.closed_s == length.end_s and source.has_ended
        return choose_window(records, length.start_s, source.closed_s, is_timed_out=is_timed_out)

    def _with_figures(self, result: RunResult) -> RunResult:
        result = super()._with_figures(result)
        spec, window, records = self.bench.spec, result.window, self.log.records
        is_sweep, uses_benchmark = bool(self.bench.sweep), self.bench.workload is None
        uses_benchmark |= self.bench.is_agentic
        added: dict[str, Any] = {
            "steady_state": self.steady,
            "scenario": result.scenario if is_sweep else BENCH,
            "benchmark": result.benchmark if is_sweep or uses_benchmark else "",
        }
        if window:
            measured = [record for record in records if window.holds(record.scheduled_s)]
            added["ttft_by_turn"] = ttft_by_turn(measured)
            added["prefix_cache"] = prefix_cache_stats(records, window.start_s, self.backend_stats)
        if window and result.tokens_per_s is not None:
            added |= vars(per_user(records, window))
            if not self.log.failed:
                added["e2e_avg_interactivity"] = added["tokens_per_s_per_user"]
            if count := spec.accelerators:
                added["per_accelerator"] = PerAccelerator(
                    accelerators=count,
                    tokens_per_s=result.tokens_per_s / count,
                    total_tokens_per_s=(result.total_tokens_per_s or 0) / count,
                    requests_per_s=(result.requests_per_s or 0) / count,
                    goodput_per_s=result.goodput.requests_per_s / count if result.goodput else None,
                )
            added["energy"] = self._energy(window, result.tokens_per_s)
        if self.shards:
            added["hosts"] = self.shards.by_host(window, whole=result.tokens_per_s is not None)
        if self.telemetry:
            added["warnings"] = [*result.warnings, *self.telemetry.warnings()]
        return structs.replace(result, **added)

    def _energy(self, window: Window, tokens_per_s: float) -> Energy | None:
        telemetry = self.telemetry
        if not telemetry or (joules := telemetry.joules(window.start_s, window.end_s)) is None:
            return None
        watts = joules / window.duration_s
        return Energy(
            source=str(telemetry.energy_source),
            joules=joules,
            watts=watts,
            joules_per_token=watts / tokens_per_s if tokens_per_s else None,
        )

    def _load_warnings(self, window: Window) -> Iterator[Finding]:
        assert self.source
        users, started = self.bench.spec.users, self.source.conversations
        remedy = "Raise --requests, or give --duration"
        if users and started < users:
            text = f"only {started:,} of the {users:,} users had a conversation. {remedy}"
            yield Finding("low_concurrency", text)
        elif window.includes_drain and window.requests > 1 and self.is_paced:
            in_flight = per_user(self.log.records, window).mean_in_flight or 0
            yield Finding(
                "low_concurrency",
                "the last replies took longer than the rest of the run, so its figures include the "
                f"drain, and on average {in_flight:,.1f} requests were in flight. "
                + (remedy if users else "It was too short, or its rate is beyond the backend"),
            )
        held_s, records = self.source.held_back_s, self.log.records
        busy_s = sum(record.latency_ms for record in records) / 1000
        if held_s > max(_NOTABLE_SHARE * busy_s, _NOTABLE_HOLD_S * len(records)):
            yield Finding(
                "client_bottleneck",
                f"the harness was the bottleneck: making and sending requests delayed them by "
                f"{held_s:,.1f} s in all, beside {busy_s:,.1f} s of latency, so the load was "
                "lighter than asked. Give it cores of its own"
                + (", or use --history recorded" if self.source.traffic.is_live else ""),
            )
        if self.steady and self.steady.problem:
            yield Finding("not_steady", self.steady.problem)
        if causes := self.source.cut_short:
            yield Finding(
                "conversation_cut",
                f"{counted(len(causes), 'conversation')} with a live history ended early, "
                f"the first because {causes[0]}",
            )

    def _deviations(self, speculation: SpeculationStats | None) -> Iterator[Finding]:
        return iter(())

    def _warnings(self, speculation: SpeculationStats | None) -> Iterator[Finding]:
        # Without LoadGen, the figures wait for no count and use no ids.
        of_loadgen = ("late_usage", "revised_count", "retokenized")
        warnings, departures = (
            [*super()._warnings(speculation)],
            [*super()._deviations(speculation)],
        )
        yield from (each for each in warnings if each.code not in (*of_loadgen, "prefix_cache"))
        yield from (each for each in departures if each.code in _STILL_MATTER)
        if not self.plan.prefix_cache:
            of_the_cache = [each for each in warnings + departures if each.code == "prefix_cache"]
            yield from of_the_cache[:1] or self._unchecked_cache()
        for setup in self.info.draft_setups if self.info else ():
            if setup.inexact:
                text = f"drafts are accepted without exact verification: {', '.join(setup.inexact)}"
                yield Finding("speculation", text)
        if isinstance(self.traffic, ConversationTraffic):
            yield from self.traffic.conversations.findings

    def _unchecked_cache(self) -> Iterator[Finding]:
        """Warn if an unknown server, which is sent no salts, does not count its cache hits."""
        if self.info and self.info.name == "openai" and not self.reply_checks.counts_cache_hits:
            yield Finding(
                "prefix_cache",
                "the server is sent no cache_salt and reports no cached tokens, so its prefix "
                "cache may have been used. Switch that off in the server",
            )

    def _effective_settings(self) -> dict[str, Any]:
        bench, spec, settings = self.bench, self.bench.spec, super()._effective_settings()
        for name in (*_NOT_OF_A_BENCH, "loadgen", "livecodebench_tests"):
            del settings[name]
        if bench.workload:
            lengths = {"samples": self.traffic and self.traffic.count}
            settings |= lengths | {"max_input_tokens": spec.max_input_tokens}
            settings |= bench.workload.settings
        shape = {each.name: getattr(spec, each.name) for each in fields(TrafficSpec)}
        limits = {f"{name[:-3]}_limit_ms": ms for name, ms in asdict(self.limits).items()}
        return settings | {
            "prompt_form": self.traffic and self.traffic.prompt_form,
            "load": bench.load,
            **{name: "inf" if value == float("inf") else value for name, value in shape.items()},
            "concurrency": spec.users or (spec.max_concurrency if bench.sweep else None),
            "prefix_cache": self.plan.prefix_cache,
            "limits": limits
            | {
                "percentile": spec.limit_percentile or _DEFAULT_PERCENTILE,
                "max_error_rate": spec.max_error_rate,
            },
        }
