"""Benchmark definitions, read from TOML files, and the rules of each MLPerf round."""

from loadgen_harness.benchmarks.benchmark import (
    AUDIT_LOG_SEED,
    COMPLIANCE_TESTS,
    ERROR_RATES,
    SCENARIOS,
    Accuracy,
    Agentic,
    Benchmark,
    Bounds,
    Columns,
    ComplianceTest,
    Sampling,
    ScenarioRules,
    SpeculationRule,
)
from loadgen_harness.benchmarks.loading import (
    DEFAULT_BENCHMARK,
    BenchmarkError,
    bundled_benchmarks,
    load_benchmark,
    official_benchmarks,
)
from loadgen_harness.benchmarks.rounds import LATEST_ROUND, ROUNDS, Round

__all__ = [
    "AUDIT_LOG_SEED",
    "COMPLIANCE_TESTS",
    "DEFAULT_BENCHMARK",
    "ERROR_RATES",
    "LATEST_ROUND",
    "ROUNDS",
    "SCENARIOS",
    "Accuracy",
    "Agentic",
    "Benchmark",
    "BenchmarkError",
    "Bounds",
    "Columns",
    "ComplianceTest",
    "Round",
    "Sampling",
    "ScenarioRules",
    "SpeculationRule",
    "bundled_benchmarks",
    "load_benchmark",
    "official_benchmarks",
]
