"""The latency limits of Server and Interactive."""

from submission_checker.case import Case
from submission_checker.findings import Level, Rule
from submission_checker.run_log import RunLog, is_number

TTFT_P99 = "result_first_token_99.00_percentile_latency_ns"
TPOT_P99 = "result_time_per_output_token_99.00_percentile_ns"

# The official checker bounds `target_latency`, although token latencies leave it unused.
_TARGET_LATENCY_CAP_S = 20
_LONGER_CAPS_S = {"llama3.1-405b": 60, "deepseek-r1": 60, "gpt-oss-120b": 60}


def check_latency(case: Case, log: RunLog) -> None:
    scenarios = case.benchmark.scenarios
    rules = scenarios.get(case.scenario) or scenarios.get("Server")
    if rules is None:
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
    if (value := log.number(key)) is None:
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
