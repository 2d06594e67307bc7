"""What a benchmark is, and what each MLPerf round demands."""

from benchmarks.benchmark import SCENARIOS, Accuracy, Benchmark, Sampling, ScenarioRules
from benchmarks.loading import DEFAULT_BENCHMARK, load_benchmark
from benchmarks.rounds import LATEST_ROUND, ROUNDS, Round
from benchmarks.table import BenchmarkError

__all__ = [
    "DEFAULT_BENCHMARK",
    "LATEST_ROUND",
    "ROUNDS",
    "SCENARIOS",
    "Accuracy",
    "Benchmark",
    "BenchmarkError",
    "Round",
    "Sampling",
    "ScenarioRules",
    "load_benchmark",
]
