"""The runs under comparison."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.results.answers import read_prompts
from harness.results.stored_run import StoredRun, open_run
from loadgen_harness.client_events import is_client_run
from loadgen_harness.errors import SetupError
from loadgen_harness.folder import find_runs, is_curve, is_run, is_series, name_a_run, read_series
from loadgen_harness.result import MODES
from loadgen_harness.series import Sweep

_WHAT_PICKS_PROMPTS = ("dataset_sha256", "prompt_column", "benchmark", "skip_samples")


@dataclass(frozen=True)
class Side:
    """One folder of the command line, or one level of it. After `--mode both` it has two runs."""

    name: str
    runs: dict[str, StoredRun]
    level: int | None = None
    """Its concurrency, if it is a level of a sweep."""

    @property
    def timed(self) -> StoredRun:
        """The run whose speed is compared."""
        return self.runs.get("performance") or self.runs["accuracy"]

    @cached_property
    def prompts(self) -> list[bytes]:
        return [_digest(p.messages or p.input_ids) for _, p in read_prompts(self.runs["accuracy"])]

    @cached_property
    def ids(self) -> list[bytes]:
        return [_digest(p.input_ids or p.messages) for _, p in read_prompts(self.runs["accuracy"])]


def _digest(prompt: object) -> bytes:
    return hashlib.sha256(json.dumps(prompt).encode()).digest()


def read_sides(paths: Sequence[Path]) -> list[Side]:
    """Open the folders, keeping only the modes that all of them have."""
    found = [{run.result.mode: run for run in map(_read, find_runs(path))} for path in paths]
    shared = [mode for mode in MODES if all(mode in own for own in found)]
    if not shared:
        has = (f"{path} is {' and '.join(own)}" for path, own in zip(paths, found, strict=True))
        raise SetupError(f"the runs share no mode: {', '.join(has)}. Compare runs of one --mode.")
    return [
        Side(name, {mode: own[mode] for mode in shared})
        for name, own in zip(short_names(paths), found, strict=True)
    ]


def read_sweeps(paths: Sequence[Path]) -> dict[str, Sweep]:
    """Read the sweeps by name, or none unless every folder is one."""
    if not all((path / Sweep.FILE).is_file() for path in paths):
        return {}
    records = zip(short_names(paths), map(read_series, paths), strict=True)
    return {name: record for name, record in records if isinstance(record, Sweep)}


def read_levels(paths: Sequence[Path], sweeps: Mapping[str, Sweep]) -> list[list[Side]]:
    """Open, for each level that all the sweeps reached and the baseline finished, their runs."""
    folders = [
        {point.concurrency: path / point.folder for point in sweep.points}
        for path, sweep in zip(paths, sweeps.values(), strict=True)
    ]
    finished = (
        each.concurrency for each in next(iter(sweeps.values())).points if each.tokens_per_s
    )
    if not (shared := [level for level in finished if all(level in own for own in folders)]):
        raise SetupError("the sweeps share no finished level. Give them the same --concurrency.")
    return [
        [
            Side(name, {"performance": _read(own[level])}, level)
            for name, own in zip(sweeps, folders, strict=True)
        ]
        for level in shared
    ]


def same_samples(side: Side, base: Side) -> list[tuple[int, int]]:
    """Pair the indices of the samples that both accuracy runs have."""
    if (source := _source(side)) and source == _source(base):  # Tokenizers may differ.
        return [(index, index) for index in range(min(len(side.prompts), len(base.prompts)))]
    # Not every run stores its prompts as text, and runs on two tokenizers share no ids.
    return max(_matches(side.prompts, base.prompts), _matches(side.ids, base.ids), key=len)


def _matches(own: list[bytes], base: list[bytes]) -> list[tuple[int, int]]:
    places: dict[bytes, list[int]] = {}
    for index, prompt in reversed(list(enumerate(base))):
        places.setdefault(prompt, []).append(index)
    return [(i, places[prompt].pop()) for i, prompt in enumerate(own) if places.get(prompt)]


def have_same_samples(side: Side, base: Side) -> bool:
    return len(same_samples(side, base)) == len(side.prompts) == len(base.prompts)


def _source(side: Side) -> list[object]:
    """List the settings that decide which row each sample is, or none if that is unknown."""
    result = side.runs["accuracy"].result
    settings = result.settings | {"benchmark": result.benchmark}
    if not settings.get("dataset_sha256") or settings.get("overlong") == "skip":
        return []
    return [settings.get(key) or None for key in _WHAT_PICKS_PROMPTS]


def _read(folder: Path) -> StoredRun:
    if is_series(folder):
        raise SetupError(
            f"{folder}: holds a peak search or a sweep, not one run. A sweep can be compared only "
            f"with other sweeps. {name_a_run(folder)}"
        )
    if not folder.is_dir():
        raise SetupError(f"{folder}: is missing. Use the folder as the sweep wrote it.")
    if is_curve(folder):
        raise SetupError(f"{folder}: holds a curve, not one run. Name a point, such as r64 in it.")
    if not (is_run(folder) or is_client_run(folder)):
        raise SetupError(
            f"{folder}: holds only LoadGen's logs, which lack the requests that a comparison "
            "needs. `loadgen-harness report` shows what they hold."
        )
    return open_run(folder)


def short_names(paths: Sequence[Path]) -> list[str]:
    """Name each folder by the fewest trailing path parts that tell them apart."""
    parts = [path.resolve().parts[1:] for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["/".join(own[-depth:]) for own in parts]
        if len(set(names)) == len(set(parts)):
            break
    return [
        f"{name} ({index + 1})" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]
