"""The rules of a performance run."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from loadgen_harness.mlperf_files import SUMMARY_LOG
from submission_checker import run_log
from submission_checker.case import Case
from submission_checker.descriptions import is_network
from submission_checker.detail_log import is_number
from submission_checker.files import read_text
from submission_checker.findings import Findings, Level, Rule, quoted
from submission_checker.run_log import COPY_AGAIN, RunLog

_ERROR, _SUSPICIOUS = Level.ERROR, Level.SUSPICIOUS
_SCORES = {
    "Offline": ("result_tokens_per_second", 1, "Tokens/s"),
    "Server": ("result_completed_tokens_per_second", 1, "Tokens/s"),
    "SingleStream": ("result_90.00_percentile_latency_ns", 1e6, "Latency (ms)"),
}
# The official checker reads these as well, before it turns to the score.
_ALSO_READ = {
    "Offline": "result_samples_per_second",
    "Server": "result_completed_samples_per_sec",
    "SingleStream": "early_stopping_latency_ss",
}
_SCORES_WITHOUT_TOKENS = _SCORES | {
    "Offline": (_ALSO_READ["Offline"], 1, "Samples/s"),
    "Server": (_ALSO_READ["Server"], 1, "Queries/s"),
}
_INFERRED_SCORE = ("result_qps_without_loadgen_overhead", 1, "Samples/s")
_CONDITIONS = {
    "result_min_duration_met": "raise target_qps, so that the run lasts long enough",
    "result_min_queries_met": "let the run issue all of its queries",
    "result_perf_constraints_met": "lower target_qps, so that latencies stay within the limits",
    "early_stopping_met": "run more queries, or lower target_qps, to satisfy early stopping",
}
TTFT_P99 = "result_first_token_99.00_percentile_latency_ns"
TPOT_P99 = "result_time_per_output_token_99.00_percentile_ns"

# The official checker bounds `target_latency`, although token latencies leave it unused.
_TARGET_LATENCY_CAP_S = 20
_LONGER_CAPS_S = {"llama3.1-405b": 60, "deepseek-r1": 60, "gpt-oss-120b": 60}
_ALWAYS = {
    "Scenario": "effective_scenario",
    "Mode": "effective_test_mode",
    "Result is": "result_validity",
}
_KEYS = _ALWAYS | {
    "Samples per second": "result_samples_per_second",
    "Tokens per second": "result_tokens_per_second",
    "Completed samples per second": "result_completed_samples_per_sec",
    "Completed tokens per second": "result_completed_tokens_per_second",
    "Mean latency (ns)": "result_mean_latency_ns",
    "Max latency (ns)": "result_max_latency_ns",
    "90.0th percentile latency (ns)": "result_90.00_percentile_latency_ns",
    "90.00 percentile latency (ns)": "result_90.00_percentile_latency_ns",
    "99.00 percentile latency (ns)": "result_99.00_percentile_latency_ns",
    "99.00 percentile first token latency (ns)": TTFT_P99,
    "99.00 percentile time to output token (ns)": TPOT_P99,
    "min_duration (ms)": "effective_min_duration_ms",
    "min_query_count": "effective_min_query_count",
    "performance_sample_count": "effective_performance_sample_count",
    "qsl_rng_seed": "effective_qsl_rng_seed",
    "sample_index_rng_seed": "effective_sample_index_rng_seed",
    "schedule_rng_seed": "effective_schedule_rng_seed",
}


class PerformanceScore(NamedTuple):
    value: float
    units: str
    logged_scenario: str


def check_performance(case: Case) -> PerformanceScore | None:
    log = run_log.open_run_log(case.paths.performance, case.findings)
    check_summary(case.paths.performance, log, case.findings)
    if log is None:
        return None
    run_log.check_run(case, log, "performance")
    _check_settings(case, log)
    _check_size(case, log)
    if log.get("result_validity") is None:
        found, expected = "no result_validity", "the log of a finished performance run"
        log.report(_ERROR, Rule.VALIDITY, found, expected, f"{COPY_AGAIN}, or run again")
        return None
    _check_validity(log)
    if log.get("effective_scenario") == "Server":
        _check_latency(case, log)
    return _score(case, log)


def _check_settings(case: Case, log: RunLog) -> None:
    remedy = f"Give LoadGen the model key {case.benchmark.loadgen_key}, and run again"
    if not case.benchmark.times_whole_replies:
        log.equal(_ERROR, Rule.SETTINGS, "requested_use_token_latencies", True, remedy)
    log.equal(_SUSPICIOUS, Rule.SETTINGS, "effective_sample_concatenate_permutation", True, remedy)
    for setting in ("performance_issue_same", "performance_issue_unique"):
        remedy = f"Take {setting} out of user.conf, and run again"
        log.equal(_SUSPICIOUS, Rule.SETTINGS, f"effective_{setting}", False, remedy)
    if is_network(case.system):
        mark, remedy = "Network SUT", "Rename the SUT, and run again"
        expected = f"a name with {mark!r} in it"
        log.expect(_ERROR, Rule.SETTINGS, "sut_name", lambda v: mark in str(v), expected, remedy)


def _check_size(case: Case, log: RunLog) -> None:
    samples, duration_ms = case.benchmark.samples, round(case.benchmark.min_duration_s * 1000)
    remedy = f"Run with min_duration = {duration_ms}"
    log.at_least(_ERROR, Rule.DURATION, "effective_min_duration_ms", duration_ms, remedy)

    remedy = f"Run on the whole data set, with performance_sample_count_override = {samples}"
    log.at_least(_ERROR, Rule.SAMPLE_COUNT, "effective_performance_sample_count", samples, remedy)
    log.at_least(_SUSPICIOUS, Rule.SAMPLE_COUNT, "qsl_reported_total_count", samples, remedy)

    rules = case.benchmark.scenarios.get(case.scenario)
    queries = (rules and rules.min_queries) or samples
    remedy = f"Run with min_query_count = {queries}"
    if log.get("effective_scenario") != "Offline":
        log.at_least(_SUSPICIOUS, Rule.QUERY_COUNT, "result_query_count", queries, remedy)
        return
    log.at_least(_ERROR, Rule.QUERY_COUNT, "effective_min_query_count", 1, remedy)
    binding = case.paths.submitter.division == "closed" or not case.benchmark.official
    level = _ERROR if binding else _SUSPICIOUS
    log.at_least(level, Rule.QUERY_COUNT, "effective_samples_per_query", queries, remedy)


def _check_validity(log: RunLog) -> None:
    unmet = [key for key in _CONDITIONS if key in log.detail.values and not log.get(key)]
    if log.get("effective_scenario") != "Offline" and "early_stopping_met" not in log.detail.values:
        unmet.append("early_stopping_met")
    if unmet or log.get("result_validity") != "VALID":
        found = ", ".join(f"{key} = {quoted(log.get(key))}" for key in ["result_validity", *unmet])
        advice = "; ".join(_CONDITIONS[key] for key in unmet) or "the summary says what failed"
        expected = "'VALID', with every condition met"
        log.report(_ERROR, Rule.VALIDITY, found, expected, f"Run again: {advice}")


def _score(case: Case, log: RunLog) -> PerformanceScore | None:
    scenario = str(log.get("effective_scenario"))
    if scenario not in _SCORES:
        return None
    log.expect(_ERROR, Rule.RESULT, _ALSO_READ[scenario], is_number, "a number", COPY_AGAIN)
    scores = _SCORES_WITHOUT_TOKENS if case.benchmark.times_whole_replies else _SCORES
    key, divisor, units = _INFERRED_SCORE if run_log.is_inferred(case, log) else scores[scenario]
    remedy = "Report each reply's token count to LoadGen, and run again"
    log.expect(_ERROR, Rule.RESULT, key, lambda v: is_number(v) and v > 0, "above 0", remedy)
    value = log.detail.number(key)
    return PerformanceScore(value / divisor, units, scenario) if value else None


def _check_latency(case: Case, log: RunLog) -> None:
    scenarios = case.benchmark.scenarios
    rules = scenarios.get(case.scenario) or scenarios.get("Server")
    if rules is None:
        return
    if rules.latency_limit_ms:
        most_ns = round(rules.latency_limit_ms * 1e6)
        remedy = f"Run with target_latency = {rules.latency_limit_ms:g}, and a rate that meets it"
        for key in ("effective_target_latency_ns", "result_99.00_percentile_latency_ns"):
            expected = f"at most {most_ns}"
            log.expect(
                _ERROR, Rule.LATENCY, key, lambda v: is_number(v) and v <= most_ns, expected, remedy
            )
        return
    _check_limit(case, log, "TTFT", TTFT_P99, rules.ttft_limit_ms)
    _check_limit(case, log, "TPOT", TPOT_P99, rules.tpot_limit_ms)
    if case.benchmark.official:
        cap_ns = _LONGER_CAPS_S.get(case.benchmark.name, _TARGET_LATENCY_CAP_S) * 10**9
        log.expect(
            Level.ERROR,
            Rule.LATENCY,
            "effective_target_latency_ns",
            lambda value: is_number(value) and value <= cap_ns,
            f"at most {cap_ns}",
            "Take target_latency out of user.conf, and run again",
        )


def _check_limit(case: Case, log: RunLog, name: str, key: str, limit_ms: float | None) -> None:
    report_tokens = "Report each first token to LoadGen as it arrives, and run again"
    if (value := log.detail.number(key)) is None:
        log.report(Level.ERROR, Rule.LATENCY, f"no {key}", f"the p99 {name}", report_tokens)
        return
    found = f"p99 {name} = {value / 1e6:.10g} ms"
    if value <= 0:
        log.report(Level.SUSPICIOUS, Rule.LATENCY, found, "above 0", report_tokens)
    elif limit_ms is not None and value >= limit_ms * 1e6:
        remedy = "Lower target_qps, and run again"
        if case.scenario == "Interactive":
            remedy += f" with the model key {case.benchmark.loadgen_key}-interactive"
        expected = f"under {limit_ms:g} ms in {case.scenario}"
        log.report(Level.ERROR, Rule.LATENCY, found, expected, remedy)


def check_summary(folder: Path, log: RunLog | None, findings: Findings) -> None:
    """Compare the summary, which people read, with the detail log, which is checked."""
    path = folder / SUMMARY_LOG
    text = read_text(path, findings, COPY_AGAIN, Level.SUSPICIOUS)
    if text is None or log is None:
        return
    pairs = (line.partition(":") for line in text.split("\n"))
    stated = [(label.strip(), value.strip()) for label, _, value in pairs]
    labels = {label for label, _ in stated}
    if log.get("result_validity"):
        stated += [(label, "") for label in _ALWAYS if label not in labels]
    differences = {
        label: (value, logged)
        for label, value in stated
        if label in _KEYS
        and (logged := log.get(_KEYS[label])) is not None
        and not _agrees(value, logged)
    }
    if differences:
        shown = list(differences.items())[:3]
        found = ", ".join(f"{label} = {quoted(value)}" for label, (value, _) in shown)
        expected = ", ".join(quoted(logged) for _, (_, logged) in shown)
        remedy = "Copy the summary and the detail log from the same run"
        findings.suspicious(Rule.SUMMARY, path, found, f"{expected}, as in the detail log", remedy)


def _agrees(stated: str, logged: Any) -> bool:
    if stated == str(logged):
        return True
    if not is_number(logged) or not re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", stated):
        return stated.replace(" ", "") == str(logged)
    if isinstance(logged, int) and stated.isdecimal():
        return False
    # One file rounds to six digits, the other to two decimals.
    return math.isclose(float(stated), logged, rel_tol=1e-5, abs_tol=0.0051)
