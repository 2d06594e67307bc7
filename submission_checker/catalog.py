"""Map a folder's name to a benchmark, and check which scenarios it must and may have."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from loadgen_harness.benchmarks import (
    ROUNDS,
    SCENARIOS,
    Benchmark,
    BenchmarkError,
    Round,
    bundled_benchmarks,
    load_benchmark,
    official_benchmarks,
)
from loadgen_harness.benchmarks.endpoints import ENDPOINTS
from submission_checker.case import is_waived
from submission_checker.client_result import is_from_client
from submission_checker.descriptions import SYSTEM_TYPES
from submission_checker.files import is_file
from submission_checker.findings import Findings, Rule, quoted
from submission_checker.layout import SubmitterPaths

_SPELLINGS = {
    "llama3_1-8b": "llama3.1-8b",
    "llama3_1-8b-edge": "llama3.1-8b-edge",
    "ssd-resnet34": "retinanet",
}
_FOR_ANY_SYSTEM = ("whisper",)
_FRAGMENTS = {
    "mobilenet": "resnet",
    "efficientnet": "resnet",
    "resnet50": "resnet",
    "bert-99": "bert-99",
    "llama3_1-405b": "llama3.1-405b",
}


def find_benchmark(
    paths: SubmitterPaths, system: str, name: str, mapping: Mapping[str, Any], findings: Findings
) -> Benchmark | None:
    """Find the benchmark. If it is unknown or not one we check, add a finding and return None."""
    folder, round_ = paths.results / system / name, paths.round
    official = official_benchmarks(round_.name)
    meant = _official_name(name, mapping, round_)
    if meant in official:
        return official[meant]
    is_clients = meant in ENDPOINTS.inference.get(round_.name, ())
    if is_clients and any(map(is_from_client, folder.glob("*"))):
        return load_benchmark(meant, round_.name)
    if meant in round_.other_benchmarks:
        findings.not_checked(Rule.BENCHMARK, folder, f"results for {meant}")
        return None

    definition = paths.definition(name)
    rounds = [other for other in ROUNDS if meant in official_benchmarks(other)]
    bundled = {each.name: each for each in bundled_benchmarks(round_.name) if not each.official}
    if rounds:
        remedy = f"It is a benchmark of {' and '.join(rounds)}: check --version"
    elif paths.division != "open":
        remedy = "Rename the folder, or move the results to the open division"
    elif name in bundled:
        return bundled[name]
    elif is_file(definition):
        try:
            return replace(load_benchmark(str(definition), round_.name), name=name, rounds=())
        except BenchmarkError as error:
            found = str(error).removeprefix(f"{definition}:").strip()
            findings.error(Rule.BENCHMARK, definition, found, "a benchmark", "Fix the file")
            return None
    else:
        remedy = (
            f"Map it to one in {paths.model_mapping.name}, or put its own rules in "
            f"{definition.relative_to(paths.folder)}"
        )
    expected = f"a benchmark of {round_.name}: {', '.join(official)}"
    findings.error(Rule.BENCHMARK, folder, quoted(meant), expected, remedy)
    return None


def _official_name(name: str, mapping: Mapping[str, Any], round_: Round) -> str:
    if name in official_benchmarks(round_.name) or name in round_.other_benchmarks:
        return name
    if meant := _SPELLINGS.get(name) or mapping.get(name):
        return str(meant)
    return next((meant for part, meant in _FRAGMENTS.items() if part in name), name)


def allowed_scenarios(benchmark: Benchmark, division: str) -> list[str]:
    """List the scenarios. The open division takes any that the official checker has limits for."""
    if not is_waived(benchmark, division):
        return list(benchmark.scenarios)
    return list(SCENARIOS) if "Server" in benchmark.scenarios else ["Offline", "SingleStream"]


def check_required(
    benchmark: Benchmark, folder: Path, present: Sequence[str], findings: Findings
) -> None:
    names = {name.lower() for name in present}
    for group in benchmark.required_scenarios:
        if not any(scenario.lower() in names for scenario in group):
            found = f"only {', '.join(present)}" if present else "no scenario"
            remedy = "Run it, and add its results"
            findings.error(Rule.SCENARIO, folder, found, " or ".join(group), remedy)


def check_system_type(
    benchmark: Benchmark, folder: Path, system: Mapping[str, Any], findings: Findings
) -> None:
    needed, stated = "edge" if benchmark.edge else "datacenter", system.get("system_type", "")
    is_bound = benchmark.official and benchmark.name not in _FOR_ANY_SYSTEM
    if is_bound and stated in SYSTEM_TYPES and needed not in stated:
        found, expected = f"system_type = {quoted(stated)}", f"{needed} for {benchmark.name}"
        remedy = "Correct the system's JSON, or move the results to the open division"
        findings.error(Rule.BENCHMARK, folder, found, expected, remedy)
