"""What a benchmark is, and what each MLPerf round demands."""

from benchmarks.benchmark import (
    AUDIT_LOG_SEED,
    COMPLIANCE_TESTS,
    SCENARIOS,
    Accuracy,
    Benchmark,
    Bounds,
    Columns,
    ComplianceTest,
    Sampling,
    ScenarioRules,
    Speculation,
)
from benchmarks.loading import (
    DEFAULT_BENCHMARK,
    bundled_benchmarks,
    load_benchmark,
    official_benchmarks,
)
from benchmarks.rounds import LATEST_ROUND, ROUNDS, Round
from benchmarks.table import BenchmarkError

__all__ = [
    "AUDIT_LOG_SEED",
    "COMPLIANCE_TESTS",
    "DEFAULT_BENCHMARK",
    "LATEST_ROUND",
    "ROUNDS",
    "SCENARIOS",
    "Accuracy",
    "Benchmark",
    "BenchmarkError",
    "Bounds",
    "Columns",
    "ComplianceTest",
    "Round",
    "Sampling",
    "ScenarioRules",
    "Speculation",
    "bundled_benchmarks",
    "load_benchmark",
    "official_benchmarks",
]
