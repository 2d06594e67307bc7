"""Find a benchmark's TOML file and turn it into a `Benchmark`."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.benchmark import (
    SCENARIOS,
    TARGET_METRICS,
    Accuracy,
    Benchmark,
    Sampling,
    ScenarioRules,
)
from benchmarks.table import BenchmarkError, Table, read_table, suggest

DEFAULT_BENCHMARK = "smollm2-135m"
MLPERF_MIN_DURATION_S = 600.0

T = TypeVar("T")


def load_benchmark(name_or_toml_path: str) -> Benchmark:
    table = read_table(_find(name_or_toml_path), _keys(Benchmark))
    name = table.text("name") or table.path.stem
    return Benchmark(
        name=name,
        model=table.text("model") or table.missing("model"),
        loadgen_key=_loadgen_key(table, name),
        dataset=_dataset(table),
        samples=table.integer("samples") or table.missing("samples"),
        max_input_tokens=table.integer("max_input_tokens") or table.missing("max_input_tokens"),
        max_new_tokens=table.integer("max_new_tokens") or table.missing("max_new_tokens"),
        min_duration_s=_or(table.number("min_duration_s", allow_zero=True), MLPERF_MIN_DURATION_S),
        sampling=_sampling(table.table("sampling", _keys(Sampling))),
        scenarios=_scenarios(table.table("scenarios", SCENARIOS)),
        accuracy=_accuracy(table.table("accuracy", _keys(Accuracy))),
    )


def _find(name_or_path: str) -> Path:
    bundled = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
    if name_or_path.lower() in bundled:
        return bundled[name_or_path.lower()]
    path = Path(name_or_path)
    if path.suffix.lower() == ".toml" or _is_file(path):
        return path
    raise BenchmarkError(
        f"`{name_or_path}` is neither a benchmark nor a .toml file; "
        f"{suggest(name_or_path, bundled)}"
    )


def _loadgen_key(table: Table, name: str) -> str:
    # LoadGen splits the lines of user.conf at dots and spaces.
    key = table.text("loadgen_key") or name
    usable = re.sub(r"[^A-Za-z0-9_-]", "_", key)
    if key != usable and "loadgen_key" in table.values:
        table.fail("loadgen_key", f"may hold only letters, digits, - and _; try `{usable}`")
    return usable


def _dataset(table: Table) -> str:
    value = table.text("dataset") or table.missing("dataset")
    path = table.path.parent / value
    is_bundled_name = re.fullmatch(r"[\w-]+", value) and not _is_file(path)
    return value if is_bundled_name else str(path.absolute())


def _sampling(table: Table) -> Sampling:
    greedy = Sampling()
    return Sampling(
        temperature=_or(table.number("temperature", allow_zero=True), greedy.temperature),
        top_k=_or(table.integer("top_k", least=0), greedy.top_k),
        top_p=_or(table.number("top_p", most=1), greedy.top_p),
    )


def _scenarios(table: Table) -> dict[str, ScenarioRules]:
    names = [name for name in SCENARIOS if name in table.values] or SCENARIOS
    return {name: _scenario_rules(table.table(name, _keys(ScenarioRules))) for name in names}


def _scenario_rules(table: Table) -> ScenarioRules:
    return ScenarioRules(
        ttft_limit_ms=table.number("ttft_limit_ms"),
        tpot_limit_ms=table.number("tpot_limit_ms"),
        target_qps=table.number("target_qps"),
        min_queries=table.integer("min_queries"),
    )


def _accuracy(table: Table) -> Accuracy:
    scores = table.table("reference", TARGET_METRICS)
    return Accuracy(
        reference={
            metric: score
            for metric in TARGET_METRICS
            if (score := scores.number(metric, allow_zero=True, most=100)) is not None
        },
        target_fraction=_or(table.number("target_fraction", most=1), Accuracy().target_fraction),
    )


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name too long, or a folder that we may not enter
        return False


def _keys(definition: type[Any]) -> list[str]:
    return [field.name for field in fields(definition)]


def _or(value: T | None, default: T) -> T:
    return default if value is None else value
