"""Check the content of a benchmark file, and build the `Benchmark` for one round.

The keys, types and ranges are those of the fields in benchmark.py. msgspec checks each value.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Union, get_args, get_origin

from loadgen_harness.benchmarks.benchmark import (
    LENGTH_METRICS,
    SCENARIOS,
    TARGET_METRICS,
    Accuracy,
    Agentic,
    Benchmark,
    Bounds,
    Columns,
    ComplianceTest,
    Count,
    RawText,
    Sampling,
    ScenarioAccuracy,
    ScenarioRules,
    SpeculationRule,
    Text,
)
from loadgen_harness.benchmarks.rounds import LATEST_ROUND, ROUNDS
from loadgen_harness.errors import suggest

FORMAT = 1
MLPERF_MIN_DURATION_S = 600.0

_Table = dict[str, Any]


class InvalidKeyError(Exception):
    """A key is unknown or missing, or has a wrong value. The caller adds the file's name."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"`{key}` {problem}")


def _types(kind: type[Any], without: Collection[str] = (), **replaced: Any) -> _Table:
    return {each.name: each.type for each in fields(kind) if each.name not in without} | replaced


_REQUIRED = ("model", "dataset", "samples", "max_input_tokens", "max_new_tokens")
_REPLY_LENGTH = ("min_output_tokens", "max_output_tokens")
_THRESHOLDS = {"TEST01": (), "TEST06": (), "TEST07": ("min_score",), "TEST09": _REPLY_LENGTH}
_SINCE = tuple[Text, ...]
_SCENARIO = _types(
    ScenarioRules,
    since=_SINCE,
    speculation=_types(SpeculationRule, since=_SINCE),
    accuracy=_types(ScenarioAccuracy),
)
_SCHEMA = _types(
    Benchmark,
    without=["round"],
    format=Count,
    extends=Text,
    columns=_types(Columns),
    sampling=_types(Sampling),
    agentic=_types(Agentic),
    scenarios=dict.fromkeys(SCENARIOS, _SCENARIO),
    accuracy=_types(Accuracy, length=dict.fromkeys(LENGTH_METRICS, _types(Bounds))),
    compliance={
        name: _types(
            ComplianceTest, without={"is_full_run", "min_score", *_REPLY_LENGTH} - {*thresholds}
        )
        for name, thresholds in _THRESHOLDS.items()
    },
)
"""The type of each key that a file may have. A nested dict is a table."""


def check_file(content: _Table, *, trusted: bool = False) -> _Table:
    """Return the file's values, converted to the types of their fields.

    The values of a `trusted` file are not checked, so that the checker needs no msgspec for
    MLPerf's benchmarks.
    """
    # The format comes first: a newer file is expected to have keys that we do not know.
    if (found := _convert(content.get("format", FORMAT), Count, "format", trusted)) != FORMAT:
        raise InvalidKeyError(
            "format", f"is {found}, but this version reads only {FORMAT}; upgrade it"
        )
    values: _Table = _convert(content, _SCHEMA, "", trusted)
    if values.pop("format", None) is None:
        raise InvalidKeyError("format", f"is missing; start the file with `format = {FORMAT}`")
    return values


def _convert(value: Any, hint: Any, key: str, trusted: bool) -> Any:
    """Convert one value at a time: msgspec's own errors name no key of a mapping."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Union:  # TOML has no None.
        return _convert(value, arguments[0], key, trusted)
    if origin is tuple:  # A single item needs no brackets.
        items = value if isinstance(value, list) else [value]
        return tuple(_convert(item, arguments[0], key, trusted) for item in items)
    if origin is Mapping or isinstance(hint, dict):
        if not isinstance(value, dict):
            raise _wrong_value(key, f"a table, written [{key}]", value)
        types, prefix = dict.fromkeys(value, arguments[1]) if origin else hint, key and f"{key}."
        _check_keys(value, types, prefix)
        return {
            name: _convert(item, types[name], prefix + name, trusted)
            for name, item in value.items()
        }
    if not trusted:
        value = _checked(value, arguments[0], arguments[1], key)
    elif arguments[0] is float:
        value = float(value)
    return value.strip() if isinstance(value, str) and hint != RawText else value


def _checked(value: Any, kind: Any, valid: Any, key: str) -> Any:
    import msgspec

    try:
        return msgspec.convert(value, Annotated[kind, msgspec.Meta(**valid.constraints)])
    except msgspec.ValidationError:
        raise _wrong_value(key, valid.description, value) from None


def _wrong_value(key: str, wanted: str, value: Any) -> InvalidKeyError:
    found = f"the text {value!r:.60}" if isinstance(value, str) else f"{value!r:.60}"
    return InvalidKeyError(key, f"must be {wanted}, not {found}")


def _check_keys(table: _Table, known: Collection[str], prefix: str) -> None:
    for key in table:
        if key not in known:
            raise InvalidKeyError(prefix + key, f"is not a known key; {suggest(key, known)}")


def _check_choices(values: Iterable[str], choices: Collection[str], key: str) -> None:
    for value in values:
        if value not in choices:
            raise InvalidKeyError(key, f"cannot hold `{value}`; {suggest(value, choices)}")


def _require(table: _Table, keys: Iterable[str], prefix: str = "") -> None:
    for key in keys:
        if key not in table:
            where = f"under [{prefix[:-1]}]" if prefix else "above the first [table]"
            raise InvalidKeyError(prefix + key, f"is missing; add it {where}")


def _check_order(table: _Table, least: str, most: str, prefix: str) -> None:
    if least in table and most in table and table[least] > table[most]:
        raise InvalidKeyError(prefix + least, f"is above `{most}`, so nothing could pass")


def build_benchmark(values: _Table, path: Path, round: str | None) -> Benchmark:
    """Build a benchmark from what `check_file` returned, with defaults for the rest."""
    _require(values, _REQUIRED)
    _check_choices(values.get("rounds", ()), ROUNDS, "rounds")
    rounds = tuple(known for known in ROUNDS if known in values.get("rounds", ()))
    round = round or (rounds[-1] if rounds else LATEST_ROUND)
    accuracy, tests = values.get("accuracy", {}), values.get("compliance", {})
    own_sets = [each.get("accuracy", {}) for each in values.get("scenarios", {}).values()]
    for table in (values, accuracy, *tests.values(), *own_sets):
        if "dataset" in table:
            table["dataset"] = _dataset(table["dataset"], path, "dataset_source" in values)
    defined = values.get("scenarios") or {name: {} for name in SCENARIOS}
    rules = {name: _scenario(defined[name], name, round) for name in SCENARIOS if name in defined}
    scenarios = {name: each for name, each in rules.items() if each}
    _check_limits(scenarios)
    values.setdefault("name", path.stem)
    values.setdefault("min_duration_s", MLPERF_MIN_DURATION_S)
    values |= {
        "rounds": rounds,
        "round": round,
        "loadgen_key": _loadgen_key(values),
        "columns": Columns(**values.get("columns", {})),
        "sampling": _sampling(values.get("sampling", {})),
        "agentic": Agentic(**values["agentic"]) if "agentic" in values else None,
        "scenarios": scenarios,
        "required_scenarios": _required_scenarios(values, defined, list(scenarios)),
        "accuracy": _accuracy(accuracy),
        "compliance": {name: _test(tests[name], name) for name in _THRESHOLDS if name in tests},
    }
    return Benchmark(**values)


def _check_limits(scenarios: Mapping[str, ScenarioRules]) -> None:
    has_token_limit = any(each.ttft_limit_ms or each.tpot_limit_ms for each in scenarios.values())
    for name, rules in scenarios.items():
        if rules.latency_limit_ms and has_token_limit:
            problem = "cannot go with a limit on TTFT or TPOT, since LoadGen applies one kind"
            raise InvalidKeyError(f"scenarios.{name}.latency_limit_ms", problem)


def _loadgen_key(values: _Table) -> str:
    # LoadGen splits the lines of user.conf at dots and spaces.
    usable = re.sub(r"[^A-Za-z0-9_-]", "_", values.get("loadgen_key") or values["name"])
    if values.get("loadgen_key", usable) != usable:
        raise InvalidKeyError(
            "loadgen_key", f"may hold only letters, digits, - and _; try `{usable}`"
        )
    return usable


def _dataset(value: str, file: Path, has_source: bool) -> str:
    path = file.parent / value
    is_elsewhere = has_source or re.fullmatch(r"[\w-]+", value)
    return value if is_elsewhere and not is_file(path) else str(path.absolute())


def _sampling(table: _Table) -> Sampling:
    stops = {subset: ids for subset, ids in table.pop("stop_sequences", {}).items() if ids}
    return Sampling(**table, stop_sequences=stops)


def _scenario(table: _Table, name: str, round: str) -> ScenarioRules | None:
    """Return None if `round` does not have the scenario."""
    if speculation := table.pop("speculation", None):
        prefix = f"scenarios.{name}.speculation."
        _require(speculation, ("head", "steps"), prefix)
        if _applies(speculation.pop("since", ()), round, prefix):
            table["speculation"] = SpeculationRule(**speculation)
    if "accuracy" in table:
        _require(table["accuracy"], _types(ScenarioAccuracy), f"scenarios.{name}.accuracy.")
        table["accuracy"] = ScenarioAccuracy(**table["accuracy"])
    applies = _applies(table.pop("since", ()), round, f"scenarios.{name}.")
    return ScenarioRules(**table) if applies else None


def _applies(since: Collection[str], round: str, prefix: str) -> bool:
    order = list(ROUNDS)
    _check_choices(since, order, f"{prefix}since")
    return all(order.index(first) <= order.index(round) for first in since)


def _required_scenarios(
    values: _Table, defined: Collection[str], in_round: list[str]
) -> tuple[tuple[str, ...], ...]:
    groups = values.get("required_scenarios", [in_round[:1]])
    _check_choices((name for group in groups for name in group), defined, "required_scenarios")
    kept = (tuple(name for name in group if name in in_round) for group in groups)
    return tuple(filter(None, kept))


def _accuracy(table: _Table) -> Accuracy:
    scores, lengths = table.pop("reference", {}), table.pop("length", {})
    # A scorer that the file names may have metrics of its own, which scoring checks.
    taken = [*map(str.lower, TARGET_METRICS), *LENGTH_METRICS]
    own = [name for name in scores if name.isidentifier() and name.lower() not in taken]
    metrics = [*TARGET_METRICS, *(own if "scorer" in table else ())]
    _check_keys(scores, metrics, "accuracy.reference.")
    for metric, bounds in lengths.items():
        _check_order(bounds, "least", "most", f"accuracy.length.{metric}.")
    return Accuracy(
        **table,
        reference={metric: scores[metric] for metric in metrics if metric in scores},
        length={metric: Bounds(**bounds) for metric, bounds in lengths.items()},
    )


def _test(table: _Table, name: str) -> ComplianceTest:
    _require(table, _THRESHOLDS[name], f"compliance.{name}.")
    _check_order(table, *_REPLY_LENGTH, f"compliance.{name}.")
    if "min_queries" in table:
        table.setdefault("logged_samples", table["min_queries"])
    if name == "TEST01" and (others := sorted(table.keys() - {"logged_samples"})):
        raise InvalidKeyError(f"compliance.{name}.{others[0]}", "has no effect; remove it")
    return ComplianceTest(**table, is_full_run=name == "TEST01")


def is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name too long, or a folder that we may not enter
        return False
