"""Read LoadGen's log of a run: its figures, and each reason why the run is invalid."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from harness.load.loadgen_settings import FEWEST_QUERIES, LoadGenSettings, poisson_offsets_ns
from harness.load.source import LoadVerdict
from harness.results.findings import MOST_LISTED
from harness.results.metrics import Metrics
from loadgen_harness.findings import Finding
from loadgen_harness.result import PERCENTILES, LatencyStats, Mode
from submission_checker.detail_log import DetailLog

LOGGED_TIMES = {
    "TTFT": ("result_first_token_{}_latency_ns", "result_first_token_{}_percentile_latency_ns"),
    "TPOT": ("result_time_to_output_token_{}", "result_time_per_output_token_{}_percentile_ns"),
    "Latency": ("result_{}_latency_ns", "result_{}_percentile_latency_ns"),
}
"""LoadGen's keys for each time: of a statistic such as `mean`, and of a rank such as `99.00`."""


def read_verdict(log: DetailLog, load: LoadGenSettings, mode: Mode, ours: Metrics) -> LoadVerdict:
    """LoadGen's figures and rules count only in a performance run without failures."""
    verdict = LoadVerdict(metrics=ours, warnings=list(_schedule_warnings(load, log)))
    if ours.request_counts.failed:
        return verdict
    errors = [
        Finding(
            "loadgen_error", f"LoadGen logged {'an error' if n == 1 else f'{n} errors'}: {text}"
        )
        for text, n in Counter(log.errors).most_common(MOST_LISTED)
    ]
    if mode == "accuracy":
        return replace(verdict, reasons=errors)
    logged = (_with_logged_rate if load.times_whole_replies else _with_logged_figures)(ours, log)
    duration_s = logged.duration_s or 1
    audio_s = (ours.audio_s_per_s or 0) * (ours.duration_s or 0)
    return replace(
        verdict,
        metrics=replace(
            logged,
            input_tokens_per_s=ours.tokens.input / duration_s,
            audio_s_per_s=audio_s / duration_s or None,
        ),
        reasons=errors if load.is_short_audit else _missed_rules(log, load) + errors,
        reached_qps=None if log["result_min_duration_met"] else _reached_qps(log),
    )


def _with_logged_figures(ours: Metrics, log: DetailLog) -> Metrics:
    """Replace our figures with LoadGen's. In Offline it reports no TTFT or TPOT."""
    ours = replace(ours, latency_ms=_logged_stats(log, "Latency"))
    if log["effective_scenario"] == "Offline":
        return replace(
            ours,
            duration_s=log["result_max_latency_ns"] / 1e9,
            tokens_per_s=log["result_tokens_per_second"],
            requests_per_s=log["result_samples_per_second"],
        )
    tokens_per_s = log["result_completed_tokens_per_second"]
    server = log["effective_scenario"] == "Server"
    return replace(
        ours,
        duration_s=round(ours.tokens.output / tokens_per_s, 6),  # LoadGen logs only the quotient.
        tokens_per_s=tokens_per_s,
        requests_per_s=log[
            "result_completed_samples_per_sec" if server else "result_qps_with_loadgen_overhead"
        ],
        ttft_ms=_logged_stats(log, "TTFT"),
        tpot_ms=_logged_stats(log, "TPOT"),
    )


def _with_logged_rate(ours: Metrics, log: DetailLog) -> Metrics:
    """Take the latency and the samples a second, which are all that LoadGen has without tokens."""
    duration_s = round(ours.request_counts.completed / (qps := _reached_qps(log)), 6)
    return replace(
        ours,
        latency_ms=_logged_stats(log, "Latency"),
        duration_s=duration_s,
        requests_per_s=qps,
        tokens_per_s=ours.tokens.output / duration_s,
    )


def _logged_stats(log: DetailLog, name: str) -> LatencyStats:
    statistic, percentile = LOGGED_TIMES[name]
    keys = {name: statistic.format(name) for name in ("mean", "max")}
    keys |= {name: percentile.format(f"{100 * share:.2f}") for name, share in PERCENTILES.items()}
    return LatencyStats(**{name: log[key] / 1e6 for name, key in keys.items()})


def _schedule_warnings(load: LoadGenSettings, log: DetailLog) -> Iterator[Finding]:
    """Warn if this build of LoadGen draws its arrivals in another way than we reproduce them."""
    if load.scenario != "Server":
        return
    offsets = poisson_offsets_ns(load.schedule_rng_seed, load.qps)
    end_ns = next(islice(offsets, log["generated_query_count"], None))
    if abs(end_ns - log["generated_query_duration"]) > 1_000_000:
        yield Finding(
            "schedule",
            "this LoadGen's schedule is not the one that the harness expects. "
            "Trust only the times in LoadGen's own logs",
        )


def _missed_rules(log: DetailLog, load: LoadGenSettings) -> list[Finding]:
    if log["result_validity"] == "VALID":
        return []
    over_limits = list(_over_limits(log, load))
    reasons = [*over_limits, *_too_short(log, load), *_too_few(log, load, bool(over_limits))]
    text = "LoadGen found the run invalid: "
    return reasons or [Finding("loadgen_invalid", f"{text}{log['result_invalid_reason']}")]


def _over_limits(log: DetailLog, load: LoadGenSettings) -> Iterator[Finding]:
    for name, limit_ms in (("TTFT", load.ttft_limit_ms), ("TPOT", load.tpot_limit_ms)):
        if limit_ms and (p99_ms := _logged_stats(log, name).p99) > limit_ms:
            yield Finding(
                "over_limit",
                f"p99 {name} is {p99_ms:,.1f} ms, over the limit of {limit_ms:,g} ms. "
                f"Lower --target-qps (now {load.qps:g}), or raise --{name.lower()}-limit-ms",
            )
    limit_ms = load.latency_limit_ms
    if limit_ms and (p99_ms := _logged_stats(log, "Latency").p99) > limit_ms:
        yield Finding(
            "over_limit",
            f"p99 latency is {p99_ms:,.1f} ms, over the limit of {limit_ms:,g} ms. "
            f"Lower --target-qps (now {load.qps:g})",
        )


def _too_short(log: DetailLog, load: LoadGenSettings) -> Iterator[Finding]:
    if not log["result_min_duration_met"]:
        yield Finding(
            "too_short",
            f"the run ended before the minimum duration of {load.min_duration_s:g} s: it was "
            f"sized for {load.qps:.4g} requests/s, and the backend did {_reached_qps(log):.4g}. "
            "Raise --target-qps above that, or set no target and the run sizes itself",
        )


def _reached_qps(log: DetailLog) -> float:
    keys = {"Offline": "result_samples_per_second", "Server": "result_completed_samples_per_sec"}
    return float(log[keys.get(log["effective_scenario"], "result_qps_without_loadgen_overhead")])


def _too_few(log: DetailLog, load: LoadGenSettings, over_limits: bool) -> Iterator[Finding]:
    count, least = log["result_query_count"], FEWEST_QUERIES[load.scenario]
    # LoadGen logs this number only within a sentence.
    kinds = [""] if load.times_whole_replies else ["tpot_", "ttft_"]
    advice = "".join(log[f"early_stopping_{kind}result"] for kind in kinds)
    shortfall = re.search(r"at least (\d+) more", advice)
    if shortfall and not over_limits and (needed := count + int(shortfall[1])) > least:
        yield Finding(
            "too_few_requests",
            f"some requests were over a limit, so LoadGen needs at least {needed} to trust a p99, "
            f"and the run had {count}. Raise --min-queries to {needed} or more, or lower "
            "--target-qps",
        )
    elif count < least:
        rank = "p99" if load.scenario == "Server" else "p90"
        yield Finding(
            "too_few_requests",
            f"LoadGen needs at least {least} requests to trust a {rank}, and the run had {count}. "
            f"Raise --min-queries to {least}",
        )
