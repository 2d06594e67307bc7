"""The state of one run, and the result that it amounts to however it ends."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from backends import BackendInfo
from backends.metering import BackendStats
from backends.refusals import RefusedField
from harness.config.data import unused_kwargs_warning
from harness.config.deviations import (
    deviations,
    measured_speculation,
    speculation_warnings,
    targets_apply,
)
from harness.config.plan import RunPlan
from harness.load.loadgen_settings import LoadGenSettings
from harness.load.reply_checks import ReplyChecks
from harness.load.source import LoadVerdict, StopCondition
from harness.load.sut import Answered
from harness.load.workload import Workload
from harness.results.findings import (
    MOST_LISTED,
    NOTABLE_STALL_S,
    bottlenecks,
    failure_reasons,
    stall_warning,
)
from harness.results.gaps import read_gap_stats
from harness.results.metrics import (
    Limits,
    Metrics,
    by_endpoint,
    latency_stats,
    measure,
    measure_goodput,
)
from harness.results.request_log import RequestLog
from harness.results.system import describe_system, peak_rss_mib
from loadgen_harness.console import counted
from loadgen_harness.errors import FileError
from loadgen_harness.findings import Finding
from loadgen_harness.folder import REQUESTS
from loadgen_harness.mlperf_files import LOADGEN_LOGS
from loadgen_harness.result import ClientCost, RunResult, SpeculationStats, Status
from loadgen_harness.secrets import hide_in_command


@dataclass
class Run:
    plan: RunPlan
    folder: Path
    load: LoadGenSettings
    """The plan's, with the rate filled in where the run sized itself."""
    info: BackendInfo | None = None
    workload: Workload | None = None
    stop_condition: StopCondition | None = None
    quiet: bool = False
    """Whether it is one of a series, which prints a summary of its own."""
    is_aborted: bool = field(init=False, default=False)
    answered: Answered = field(init=False, default_factory=dict)
    log: RequestLog = field(init=False)
    reply_checks: ReplyChecks = field(init=False, default_factory=ReplyChecks)
    backend_stats: BackendStats = field(init=False, default_factory=BackendStats)
    refused_fields: Sequence[RefusedField] = field(init=False, default=())

    def __post_init__(self) -> None:
        self.log = RequestLog(self.folder / REQUESTS)

    @property
    def max_concurrency(self) -> int | None:
        return self.plan.most_in_flight(self.info)

    @property
    def limits(self) -> Limits:
        return Limits(self.load.ttft_limit_ms, self.load.tpot_limit_ms, self.load.latency_limit_ms)

    @property
    def is_paced(self) -> bool:
        """Whether requests fall due one by one."""
        return self.load.scenario != "Offline"

    @property
    def _longest_stall_s(self) -> float:
        return max(self.log.stalls.longest_s, self.backend_stats.longest_stall_s)

    def start_afresh(self) -> None:
        self.log, self.reply_checks = RequestLog(self.folder / REQUESTS), ReplyChecks()
        self.backend_stats = BackendStats()
        for log in self.folder.glob(LOADGEN_LOGS):
            log.unlink()

    def metrics(self, *, whole: bool) -> Metrics:
        own = measure(self.log.records, whole=whole, issued=self.log.issued)
        if not self.log.resumed:
            return own
        # Each command had a clock of its own.
        rates = ("tokens_per_s", "input_tokens_per_s", "audio_s_per_s", "requests_per_s")
        unknown: dict[str, Any] = dict.fromkeys(("duration_s", "last_reply_s", *rates))
        return replace(own, **unknown)

    def finished(self, verdict: LoadVerdict) -> RunResult:
        status: Status = "failed" if self.log.failed else "invalid" if verdict.reasons else "valid"
        return self._result(status, verdict.reasons, verdict)

    def stopped_early(self, reason: str) -> RunResult:
        status: Status = "failed" if self.log.failed else "invalid"
        return self._result(status, [Finding("stopped_early", reason)])

    def aborted(self, cause: Exception) -> RunResult:
        self.is_aborted = True
        # LoadGen's logs may be lost on a full disk, while our own records are whole.
        planned = self.workload and self.load.planned_queries(
            self.plan.mode, len(self.workload.samples)
        )
        is_whole = not self.log.failed and len(self.log.records) == self.log.issued == planned
        verdict = LoadVerdict(metrics=self.metrics(whole=is_whole))
        return self._result("failed", self._abort_reasons(cause), verdict)

    def _abort_reasons(self, cause: Exception) -> list[Finding]:
        errors = list(dict.fromkeys(record.error for record in self.log.records if record.error))
        return [] if str(cause) in errors[:MOST_LISTED] else [Finding("aborted", str(cause))]

    def interrupted(self) -> RunResult:
        reason = f"stopped by a signal after {counted(len(self.log.records), 'request')} had ended"
        return self._result("interrupted", [Finding("interrupted", reason)])

    def _result(
        self, status: Status, reasons: Sequence[Finding], verdict: LoadVerdict | None = None
    ) -> RunResult:
        plan, info, log, stats = self.plan, self.info, self.log, self.backend_stats
        verdict = verdict or LoadVerdict(metrics=self.metrics(whole=False))
        speculation = self._speculation()
        result = RunResult(
            benchmark=plan.benchmark.name,
            scenario=plan.spec.scenario,
            mode=plan.mode,
            compliance=plan.spec.compliance,
            backend=info.name if info else plan.serving.backend or "unknown",
            model=info.model if info else plan.model,
            status=status,
            reasons=[*reasons, *failure_reasons(log.records)],
            deviations=list(self._deviations(speculation)),
            warnings=[*verdict.warnings, *self._warnings(speculation)],
            faster=info.faster if info else None,
            resumed=log.resumed,
            **vars(verdict.metrics),
            endpoints=by_endpoint(log.records, verdict.metrics),
            speculation=speculation,
            client=ClientCost(
                cpu_s=round(log.cpu_s + stats.workers_cpu_s, 3),
                peak_rss_mib=round(peak_rss_mib() + stats.workers_rss_mib, 1),
                workers=stats.workers,
                longest_stall_ms=round(1000 * self._longest_stall_s, 1),
                send_lag_ms=latency_stats(record.send_lag_ms for record in log.records),
            ),
            settings=self._effective_settings(),
            system=describe_system(),
            date=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        return self._with_figures(result)

    def _with_figures(self, result: RunResult) -> RunResult:
        """Add the figures that no load source measures itself."""
        with suppress(FileError):
            itl_ms, chunk_gap_ms = read_gap_stats(self.folder, result.window)
            result = structs.replace(result, itl_ms=itl_ms, chunk_gap_ms=chunk_gap_ms)
        if result.tokens_per_s is None or result.input_tokens_per_s is None:
            return result
        goodput = None
        if result.limits_ms:
            goodput = measure_goodput(self.log.records, self.limits, result.window)
        total = result.tokens_per_s + result.input_tokens_per_s
        return structs.replace(result, total_tokens_per_s=total, goodput=goodput)

    def _speculation(self) -> SpeculationStats | None:
        steps = self.info.speculative_steps if self.info else 0
        return self.log.drafts.summary(steps, self.backend_stats.speculation)

    def _deviations(self, speculation: SpeculationStats | None) -> Iterator[Finding]:
        plan, info, workload = self.plan, self.info, self.workload
        yield from deviations(plan, workload.prepared if workload else None, info)
        if info is None:
            return
        yield from (Finding(getattr(text, "code", "backend"), text) for text in info.deviations)
        if workload and workload.prompt_form == "messages" and not workload.has_media:
            yield Finding("chat_template", "the server applies its own chat template")
        if self.reply_checks.saw_cache_hits or self.backend_stats.cached_tokens:
            yield Finding("prefix_cache", "prompts were served from a prefix cache")
        if speculation:
            yield from measured_speculation(plan, info, speculation, len(self.log.records))
        for refused in filter(self._deviates, self.refused_fields):
            yield refused.finding()

    def _deviates(self, refused: RefusedField) -> bool:
        """Whether doing without a field may change the work, and nothing else would show it."""
        hides_hits = refused.name == "cache_salt" and not self.reply_checks.counts_cache_hits
        return refused.changes_work or hides_hits

    def _warnings(self, speculation: SpeculationStats | None) -> Iterator[Finding]:
        plan = self.plan
        if self.info:
            yield from (Finding("backend", text) for text in self.info.warnings)
            yield from speculation_warnings(plan, self.info, speculation)
        for refused in self.refused_fields:
            if refused.side_effect and not self._deviates(refused):
                yield refused.finding()
        yield from plan.data.source.findings
        is_paused = self._longest_stall_s >= NOTABLE_STALL_S and plan.mode == "performance"
        if is_paused:
            yield stall_warning(self._longest_stall_s)
        # Tokens that arrived during a pause are read all at once, with no proxy to blame.
        yield from (
            w for w in self.reply_checks.warnings() if not (is_paused and w.code == "not_streamed")
        )
        if self.workload and (unused := self.workload.prepared.unused_template_kwargs):
            yield Finding("no_effect", unused_kwargs_warning(unused))
        if (cached := self.backend_stats.cached_tokens) and not self.reply_checks.saw_cache_hits:
            text = f"the server's metrics show {cached:,} prompt tokens from its prefix cache"
            yield Finding("prefix_cache", text)
        limit = "--max-concurrency" if self.log.held_back else None
        if limit and (most := self.max_concurrency) != plan.spec.max_concurrency:
            limit = "a connection"
            yield Finding(
                "connection_limit",
                f"requests waited, since this process can hold only {most:,} connections. "
                "If the server takes more at once, raise the hard limit on open files",
            )
        if plan.mode == "performance" and not plan.spec.compliance:
            stats = self.backend_stats
            yield from bottlenecks(self.log.records, stats, paced=self.is_paced, limit=limit)

    def _effective_settings(self) -> dict[str, Any]:
        plan, spec, benchmark = self.plan, self.plan.spec, self.plan.benchmark
        has_targets = targets_apply(plan, self.workload.prepared if self.workload else None)
        return {
            "title": spec.title,
            "round": benchmark.round,
            **plan.data.as_settings(),
            "ignore_eos": spec.ignore_eos,
            "sampling": msgspec.to_builtins(plan.sampling),
            "chat_template_kwargs": spec.chat_template_kwargs,
            "seed": spec.seed,
            "accuracy_targets": benchmark.accuracy_targets if has_targets else {},
            "accuracy_ceilings": benchmark.accuracy_ceilings if has_targets else {},
            "user_conf": plan.user_conf and str(plan.user_conf.absolute()),
            "loadgen": msgspec.to_builtins(self.load),
            "self_sized": self.load.target_qps != plan.load.target_qps,
            "max_concurrency": spec.max_concurrency,
            "concurrency": None,
            "stall_timeout_s": spec.stall_timeout,
            "context_length": self.info and self.info.context_length,
            "prompt_form": self.workload and self.workload.prompt_form,
            "refused_fields": {each.name: each.sent_as for each in self.refused_fields},
            "launch": spec.launch and hide_in_command(spec.launch),
            "backend": self.info and dict(self.info.settings),
        }
