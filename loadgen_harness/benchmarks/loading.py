"""Find a benchmark's TOML file, and the bundled one that it extends."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from loadgen_harness.benchmarks.benchmark import Benchmark
from loadgen_harness.benchmarks.parsing import InvalidKeyError, build_benchmark, check_file, is_file
from loadgen_harness.benchmarks.rounds import ROUNDS
from loadgen_harness.errors import Error, FileError, suggest
from loadgen_harness.files import read_toml

DEFAULT_BENCHMARK = "smollm2-135m"

_FOLDER = Path(__file__).parent
_ALIASES = {
    "llama2-70b": "llama2-70b-99.9",  # Every round has it, and passing it passes both.
    "qwen3-vl": "qwen3-vl-235b-a22b",
}


class BenchmarkError(Error):
    """A benchmark cannot be found or read. The message says where, and what to do."""


def load_benchmark(name_or_toml_path: str, round: str | None = None) -> Benchmark:
    """Load a benchmark with the rules of `round`: by default, the newest round that has it."""
    if round is not None and round not in ROUNDS:
        raise BenchmarkError(f"`{round}` is not a round; {suggest(round, ROUNDS)}")
    if name := _bundled_name(name_or_toml_path):
        return _load_bundled(name, round)
    path = Path(name_or_toml_path)
    if path.suffix.lower() == ".toml" or is_file(path):
        return _load(path, round)
    raise BenchmarkError(
        f"`{name_or_toml_path}` is neither a benchmark nor a .toml file; "
        f"{suggest(name_or_toml_path, _bundled())}"
    )


def bundled_benchmarks(round: str | None = None) -> list[Benchmark]:
    """List the bundled benchmarks: the default first, and MLPerf's last."""
    return [_load_bundled(name, round) for name in _bundled()]


def official_benchmarks(round: str) -> dict[str, Benchmark]:
    """Return the round's benchmarks that LoadGen runs."""
    found = (each for each in bundled_benchmarks(round) if round in each.rounds)
    return {each.name: each for each in found if not each.reference_client}


@cache
def _bundled() -> dict[str, Path]:
    own = sorted(_FOLDER.glob("*.toml"), key=lambda path: (path.stem != DEFAULT_BENCHMARK, path))
    paths = [*own, *sorted(_FOLDER.glob("mlperf/*.toml"), key=lambda path: path.stem)]
    return {path.stem: path for path in paths if path.stem != "rounds"}


def _bundled_name(spelling: str) -> str | None:
    names = _ALIASES | {_folded(name): name for name in _bundled()}
    return names.get(_folded(spelling))


def _folded(name: str) -> str:
    return name.lower().replace("_", ".")  # LoadGen writes llama3_1-8b.


@cache
def _load_bundled(name: str, round: str | None) -> Benchmark:
    return _load(_bundled()[name], round)


def _load(path: Path, round: str | None) -> Benchmark:
    try:
        return build_benchmark(_read(path), path, round)
    except InvalidKeyError as error:
        raise BenchmarkError(f"{path}: {error}") from None
    except FileError as error:
        raise BenchmarkError(str(error)) from error


def _read(path: Path) -> dict[str, Any]:
    values = check_file(
        read_toml(path),
        trusted=path.parent == _FOLDER / "mlperf" or path == _bundled()[DEFAULT_BENCHMARK],
    )
    if (extends := values.pop("extends", None)) is None:
        return values
    if (name := _bundled_name(extends)) is None:
        advice = suggest(extends, _bundled())
        raise InvalidKeyError("extends", f"must name a bundled benchmark; {advice}")
    # A variant of an official benchmark is not official, and the base's download is not its data.
    own = {"name", "rounds", "reference_client"}
    own |= {"dataset_source"} if "dataset" in values else set()
    base = {key: value for key, value in _read(_bundled()[name]).items() if key not in own}
    return _merged(base, values)


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged
