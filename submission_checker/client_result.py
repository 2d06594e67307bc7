"""The rules of an Inference result that the reference client made in place of LoadGen."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loadgen_harness.benchmarks.endpoints import ENDPOINTS
from loadgen_harness.client_events import (
    ACCURACY_RESULTS,
    AGENTIC,
    CLIENT_CONFIG,
    SUMMARY,
    nested,
    read_json_object,
    read_scores,
    read_yaml_object,
)
from loadgen_harness.errors import FileError
from loadgen_harness.mlperf_files import DETAIL_LOG
from submission_checker.case import Case
from submission_checker.detail_log import is_number
from submission_checker.files import is_file, read_object, require
from submission_checker.findings import Level, Rule, quoted
from submission_checker.performance import PerformanceScore

_COPY = "Copy it from the client's run folder"
_PATTERNS = {"Offline": "max_throughput", "SingleStream": "concurrency"}


def is_from_client(folder: Path) -> bool:
    """Whether a scenario's folder has the client's summary, and no log of LoadGen."""
    summaries = (folder / SUMMARY, folder / SUMMARY.name)
    logs = (folder / part / DETAIL_LOG for part in ("performance/run_1", "accuracy"))
    return any(map(is_file, summaries)) and not any(map(is_file, logs))


def check_client_result(case: Case) -> tuple[PerformanceScore | None, Mapping[str, str]]:
    """Check the client's three files, and return the score and the accuracy."""
    folder, findings = case.paths.folder, case.findings
    if case.benchmark.name not in (allowed := ENDPOINTS.inference.get(case.round.name, [])):
        found = f"a result of the reference client for {case.benchmark.name}"
        expected = f"one of {', '.join(allowed)}" if allowed else f"none in {case.round.name}"
        findings.error(Rule.BENCHMARK, folder, found, expected, "Run it with LoadGen")
    accuracy: Mapping[str, str] = {}
    for name in (CLIENT_CONFIG, ACCURACY_RESULTS):
        try:
            if not require(path := folder / name, findings, _COPY):
                continue
            if name == CLIENT_CONFIG:
                _check_config(case, path, read_yaml_object(path))
            else:
                accuracy = _check_accuracy(case, path)
        except FileError as error:
            found = str(error).removeprefix(f"{path}: ")
            findings.error(Rule.UNREADABLE_FILE, path, found, "the client's file", _COPY)
    for path in sorted(folder.glob("audit/audit_*.json")):
        if (audit := read_object(path, findings, _COPY)) is not None and not audit.get("passed"):
            findings.error(Rule.COMPLIANCE, path, "a failed audit", "one that passed", "Run again")
    summary = read_object(folder / SUMMARY, findings, _COPY)
    return None if summary is None else _check_summary(case, folder / SUMMARY, summary), accuracy


def _check_config(case: Case, path: Path, config: Mapping[str, Any]) -> None:
    findings, runtime = case.findings, nested(config, "settings", "runtime")
    kind = "offline" if case.scenario == "Offline" else "online"
    if config.get("type") != kind:
        found, remedy = f"type = {quoted(config.get('type'))}", "Put the run in its own scenario"
        findings.error(Rule.SCENARIO, path, found, f"{kind} in {case.scenario}", remedy)
    pattern = nested(config, "settings", "load_pattern", "type")
    if pattern not in (expected := _PATTERNS.get(case.scenario, "poisson"), AGENTIC):
        found = f"load_pattern = {quoted(pattern)}"
        findings.suspicious(Rule.SETTINGS, path, found, expected, "Run again with that one")
    for key, seed in {
        "dataloader_random_seed": case.round.sample_index_rng_seed,
        "scheduler_random_seed": case.round.schedule_rng_seed,
    }.items():
        if (used := nested(runtime, key)) != seed:
            found = f"{key} = {quoted(used)}"
            findings.error(Rule.SEEDS, path, found, str(seed), "Set it, and run again")
    least_ms = round(1000 * case.benchmark.min_duration_s)
    given = nested(runtime, "min_duration_ms")
    if not (is_number(given) and given >= least_ms):
        found = f"min_duration_ms = {quoted(given)}"
        findings.error(Rule.DURATION, path, found, f"at least {least_ms}", "Set it, and run again")


def _check_summary(case: Case, path: Path, summary: Mapping[str, Any]) -> PerformanceScore | None:
    findings, benchmark = case.findings, case.benchmark
    if summary.get("n_samples_failed") or summary.get("complete") is False:
        found = ", ".join(
            f"{k} = {quoted(summary.get(k))}" for k in ("n_samples_failed", "complete")
        )
        findings.suspicious(Rule.VALIDITY, path, found, "a whole run with no failure", "Run again")
    # The client stops at a count of samples, so its min_duration_ms proves nothing.
    for rule, key, least in (
        (Rule.DURATION, "duration_ns", round(1e9 * benchmark.min_duration_s)),
        (Rule.QUERY_COUNT, "n_samples_completed", benchmark.samples),
    ):
        if not (is_number(value := summary.get(key, "")) and value >= least):
            found, remedy = f"{key} = {quoted(value)}", "Raise n_samples_to_issue, and run again"
            findings.suspicious(rule, path, found, f"at least {least}", remedy)
    rules = benchmark.scenarios.get(case.scenario)
    for name in ("ttft", "tpot", "latency") if case.scenario in ("Server", "Interactive") else ():
        limit_ms = getattr(rules, f"{name}_limit_ms", None)
        ns = nested(summary, name, "early_stopping_percentiles", "99.0")
        if limit_ms and not (is_number(ns) and ns < 1e6 * limit_ms):
            found = f"p99 {name} = {ns / 1e6:.10g} ms" if is_number(ns) else f"no p99 {name}"
            expected = f"an early-stopping estimate under {limit_ms:g} ms"
            remedy = "Run again, streaming, with a lower target_qps or more samples"
            findings.error(Rule.LATENCY, path, found, expected, remedy)
    if (test := benchmark.compliance.get("TEST09")) and not case.is_waived:
        low, high = test.min_output_tokens, test.max_output_tokens
        mean = nested(summary, "output_sequence_lengths", "avg")
        if not (is_number(mean) and (low or 0) <= mean <= (high or mean)):
            found, remedy = f"a mean of {quoted(mean)} tokens", "Check the output limit"
            findings.error(Rule.COMPLIANCE, path, found, f"{low} to {high} for TEST09", remedy)
    keys, divisor, units = ["tps"], 1.0, "Tokens/s"
    if benchmark.times_whole_replies:
        keys, units = ["qps"], "Samples/s" if case.scenario == "Offline" else "Queries/s"
    if case.scenario == "SingleStream":
        statistic = ["avg"] if benchmark.agentic else ["early_stopping_percentiles", "90.0"]
        keys, divisor, units = ["latency", *statistic], 1e6, "Latency (ms)"
    if not (is_number(value := nested(summary, *keys)) and value > 0):
        findings.error(Rule.RESULT, path, f"{'.'.join(keys)} = {quoted(value)}", "above 0", _COPY)
        return None
    return PerformanceScore(value / divisor, units, case.scenario)


def _check_accuracy(case: Case, path: Path) -> Mapping[str, str]:
    findings, benchmark, scores = case.findings, case.benchmark, read_scores(path)
    if not scores:
        findings.error(Rule.ACCURACY, path, "no score", "one for each data set", "Run --mode both")
    entries = read_json_object(path)["accuracy_scores"]
    counts = (e.get("total_samples") for e in entries if e.get("dataset_type") != "performance")
    if (total := sum(filter(is_number, counts))) != (due := benchmark.for_accuracy().samples):
        findings.error(Rule.SAMPLE_COUNT, path, f"{total} samples", str(due), "Score all the data")
    if "score" in scores and len(metrics := list(benchmark.accuracy.reference)) == 1:
        scores[metrics[0]] = scores.pop("score")
    for metric, least in {} if case.is_waived else benchmark.accuracy_targets.items():
        most = benchmark.accuracy_ceilings.get(metric, math.inf)
        if metric not in scores:
            findings.add(Level.NOT_CHECKED, Rule.ACCURACY, path, metric, "", "Compare it by hand")
        elif not least <= scores[metric] <= most:
            found, remedy = f"{metric} = {scores[metric]:.6g}", "Check the weights, and run again"
            expected = (
                f"at least {least:.12g}" if scores[metric] < least else f"at most {most:.12g}"
            )
            findings.suspicious(Rule.ACCURACY, path, found, expected, remedy)
    return {metric: f"{value:.4f}" for metric, value in scores.items()}
