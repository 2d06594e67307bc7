"""`find-peak`: estimate the peak, probe rates until the search ends, and keep the record."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from backends import Backend, BackendError
from harness.config.backend import BackendMaker
from harness.config.plan import RunPlan, announce, resolve
from harness.execution.execute import time_run
from harness.execution.run import Run
from harness.load.loadgen_settings import FEWEST_QUERIES, MOST_QUERIES
from harness.report.series_page import outcome_of, why_over
from harness.results.metrics import Limits, goodput
from harness.results.summary import format_ms
from harness.search.bisection import NextProbe, Search, bracket
from harness.search.capacity import CapacityEstimator, estimate_peak
from harness.search.series import Series, open_series, with_earlier_drafts
from harness.search.stop_condition import ProbeStop, margin_warnings, short_length
from harness.tasks import in_thread, run_interruptibly
from loadgen_harness.console import counted, say, warn
from loadgen_harness.errors import SetupError
from loadgen_harness.findings import Finding
from loadgen_harness.result import RunResult
from loadgen_harness.series import Cause, Peak, Probe, ProbeOutcome, SingleRequest
from loadgen_harness.spec import PeakSpec

_LEAST_OVERLAP = 0.05
"""At the lowest rate tried, this share of requests finds another in flight."""
_FURTHEST_ABOVE = 100
_MORE = "--resume with a higher --max-probes continues the search"


def find_peak(spec: PeakSpec, make_backend: BackendMaker) -> tuple[bool, Path]:
    """Return whether any rate is valid, and the search's folder."""
    # A Server run needs a rate, and each probe sets its own.
    announce([plan := resolve(spec.run(target_qps=spec.target_qps or 1.0))])
    if limit_ms := plan.load.latency_limit_ms:
        raise SetupError(
            f"find-peak searches by TTFT and TPOT, and {plan.benchmark.name} limits the whole "
            "latency. Try rates with `run --target-qps`, or levels with "
            f"`sweep --latency-limit-ms {limit_ms:g}`."
        )
    if plan.load.min_queries < (least := FEWEST_QUERIES["Server"]):
        warn(f"LoadGen needs at least {least} requests to trust a p99, so that is the minimum here")
        plan = replace(
            plan.with_spec(min_queries=least), load=replace(plan.load, min_queries=least)
        )
    plan = with_earlier_drafts(Peak, spec, plan)
    series = run_interruptibly(_find_peak(spec, plan, make_backend(plan)))
    return series.record.status == "valid", series.folder


async def _find_peak(spec: PeakSpec, plan: RunPlan, backend: Backend) -> Series[Peak]:
    limits = {"ttft_limit_ms": plan.load.ttft_limit_ms, "tpot_limit_ms": plan.load.tpot_limit_ms}
    async with open_series(Peak, spec, plan, backend, None, **limits) as series:
        try:
            await _Finder(series, spec).find()
        except BackendError as error:
            series.record.status, series.record.reasons = "failed", [Finding("aborted", str(error))]
        return series


class _Finder:
    def __init__(self, series: Series[Peak], spec: PeakSpec) -> None:
        self._series, self._peak, self._spec = series, series.record, spec
        self._load = series.plan.load
        self._total = len(series.workload.samples)
        in_use = self._load.samples_in_use("performance", self._total)
        self._estimator = CapacityEstimator(series.session.client, series.workload, in_use)

    async def find(self) -> None:
        peak = self._peak
        if peak.estimate_qps is None:
            await self._estimate()
        if peak.lone_request is None or peak.estimate_qps is None:
            peak.status = "invalid"
            return
        search = self._search(peak.lone_request, peak.estimate_qps)
        while step := search.next_step([(each.target_qps, each.outcome) for each in peak.probes]):
            await self._probe(step, peak.lone_request)
        peak.status = "valid" if peak.target_qps else "invalid"
        self._sum_up()
        if peak.target_qps:
            peak.warnings += (Finding("imprecise_peak", t) for t in self._gap(peak.target_qps))
        else:
            peak.reasons = list(self._why_none(search))

    async def _estimate(self) -> None:
        """Record an estimate, unless even a single request is over a limit."""
        peak, series = self._peak, self._series
        say("Timing single requests")
        single = await self._estimator.single_request()
        peak.lone_request, peak.binding_limit = single, None
        times: dict[Cause, tuple[float, float]] = {
            "TTFT": (single.ttft_ms, peak.ttft_limit_ms),
            "TPOT": (single.tpot_ms, peak.tpot_limit_ms),
        }
        for name, (ms, limit_ms) in times.items():
            if ms > limit_ms:
                peak.binding_limit = peak.binding_limit or name
                text = (
                    f"no rate passes: a single request's {name} is {format_ms(ms)}, over the "
                    f"limit of {format_ms(limit_ms)}. Raise --{name.lower()}-limit-ms, or use a "
                    "faster backend"
                )
                peak.reasons.append(Finding("no_valid_rate", text))
        if peak.reasons:
            return
        say("Raising the concurrency, to see where to start")
        most = series.plan.most_in_flight(series.session.info)
        capacity = await self._estimator.capacity(single, peak.tpot_limit_ms, most)
        peak.estimate_qps = await in_thread(
            lambda: estimate_peak(
                self._load,
                self._total,
                capacity_qps=capacity,
                ttft_s=single.ttft_ms / 1000,
                latency_s=single.latency_ms / 1000,
            )
        )
        series.save()

    def _search(self, single: SingleRequest, estimate_qps: float) -> Search:
        most_qps = MOST_QUERIES / max(self._load.min_duration_s, 1)
        return Search(
            estimate_qps=estimate_qps,
            lowest_qps=_LEAST_OVERLAP * 1000 / single.latency_ms,
            highest_qps=min(_FURTHEST_ABOVE * estimate_qps, most_qps),
            most_probes=self._spec.max_probes,
            precision=self._spec.precision / 100,
            first_qps=self._spec.target_qps,
        )

    async def _probe(self, step: NextProbe, single: SingleRequest) -> None:
        series, number = self._series, len(self._peak.probes) + 1
        load = replace(self._load, target_qps=step.qps)
        plan = replace(series.plan.with_spec(target_qps=step.qps), load=load)
        run = series.new_run(f"probe-{number}", plan, plan.spec)
        planned = load.planned_queries("performance", self._total)
        short = short_length(load, planned, single.latency_ms / 1000) if step.short else None
        run.stop_condition = stop = ProbeStop(load, planned, series.workload.longest_reply, short)
        length = f"a short run of {short:,}" if short else f"a full run of {planned:,}"
        about_s = (short or planned) / step.qps
        say(f"Probe {number}: {step.qps:g} requests/s, {length} requests, about {about_s:,.0f} s")
        outcome: ProbeOutcome = "unfinished"
        result = None
        try:
            result = await time_run(series.session, run)
            logged = [reason for reason in result.reasons if reason.code == "loadgen_error"]
            if run.is_aborted or logged:
                raise BackendError((logged or result.reasons)[0])
            # An overloaded server may turn requests away. A dead one says nothing about the rate.
            if run.log.failed and (error := await self._estimator.refusal()):
                raise BackendError(f"the backend no longer answers: {error}")
            outcome = self._outcome(run, result, stop)
        except asyncio.CancelledError:
            result = result or run.interrupted()
            raise
        finally:
            if result:
                self._keep(run, result, outcome, stop, planned)

    def _outcome(self, run: Run, result: RunResult, stop: ProbeStop) -> ProbeOutcome:
        if result.status == "valid":
            return "valid"
        stop.count(run.log.records)
        return "promising" if stop.was_cut_short and not stop.cause else "over"

    def _keep(
        self, run: Run, result: RunResult, outcome: ProbeOutcome, stop: ProbeStop, planned: int
    ) -> None:
        peak, records = self._peak, run.log.records
        limits = peak.ttft_limit_ms, peak.tpot_limit_ms
        margins = margin_warnings(records, *limits) if outcome == "valid" else ()
        probe = Probe(
            folder=run.folder.name,
            target_qps=run.load.qps,
            outcome=outcome,
            cause=(stop.cause or self._tightest(result)) if outcome == "over" else None,
            reasons=result.reasons,
            requests=len(records),
            planned_requests=planned,
            duration_s=result.last_reply_s,
            tokens_per_s=result.tokens_per_s,
            goodput_per_s=None if outcome == "unfinished" else goodput(records, Limits(*limits))[1],
            ttft_ms=result.ttft_ms,
            tpot_ms=result.tpot_ms,
            deviations=result.deviations,
            warnings=[*result.warnings, *margins],
        )
        peak.probes.append(probe)
        self._sum_up()
        self._series.save()
        ended = counted(len(records), "request")
        text = f"Probe {len(peak.probes)}: {outcome_of(probe).text}, after {ended}"
        say(f"{text}: {why}" if (why := why_over(probe, peak)) else text)

    def _tightest(self, result: RunResult) -> Cause:
        """Name the nearer limit, for a run that is over only by LoadGen's slightly later clock."""
        assert result.ttft_ms and result.tpot_ms
        ttft = result.ttft_ms.p99 / self._peak.ttft_limit_ms
        return "TTFT" if ttft >= result.tpot_ms.p99 / self._peak.tpot_limit_ms else "TPOT"

    def _sum_up(self) -> None:
        peak = self._peak
        valid, over = bracket([(each.target_qps, each.outcome) for each in peak.probes])
        by_rate = {(each.target_qps, each.outcome): each for each in peak.probes}
        best, failing = by_rate.get((valid or 0, "valid")), by_rate.get((over or 0, "over"))
        peak.target_qps, peak.failing_qps = valid, over
        peak.binding_limit = failing.cause if failing else None
        if best:
            peak.run, peak.tokens_per_s = best.folder, best.tokens_per_s
            peak.user_conf = f"{self._load.model_key}.Server.target_qps = {best.target_qps:.12g}"
        peak.deviations = (best or peak.probes[-1]).deviations
        peak.warnings = list(best.warnings) if best else []
        # If it was the harness that could not keep up there, the peak is not the backend's.
        for warning in failing.warnings if failing else []:
            if warning.code == "client_bottleneck":
                peak.warnings.append(warning.prefixed(f"at {over:g} requests/s "))

    def _gap(self, valid_qps: float) -> Iterator[str]:
        failing_qps = self._peak.failing_qps
        if failing_qps is None:
            yield f"no probe failed, so the peak may be higher. {_MORE}"
        elif failing_qps > valid_qps * (1 + self._spec.precision / 100):
            yield f"the peak may be anywhere up to {failing_qps:g} requests/s. {_MORE}"

    def _why_none(self, search: Search) -> Iterator[Finding]:
        failed = [probe for probe in self._peak.probes if probe.outcome == "over"]
        lowest = min(failed, key=lambda probe: probe.target_qps, default=None)
        text = f"the probes ran out before a full run was valid. {_MORE}"
        if lowest and lowest.target_qps <= search.lowest_qps * 1.01:
            text = f"no rate passes, down to {lowest.target_qps:g}, where requests seldom overlap"
        yield Finding("no_valid_rate", text)
        if lowest:
            yield from (
                each.prefixed(f"at {lowest.target_qps:g} requests/s: ") for each in lowest.reasons
            )
