"""A run as its folder holds it, and the search for such folders."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from accuracy.run_files import ACCURACY_LOG, ACCURACY_TXT, RESULT
from accuracy.run_record import NOT_SCORED
from benchmarks import COMPLIANCE_TESTS, ROUNDS, SCENARIOS
from harness.console import warn
from harness.errors import SetupError
from harness.load import Mode
from harness.result import Status
from harness.run_folder import DETAIL_LOG

SET_ASIDE = "replaced"
"""The folder, beside a submission's runs, of those that newer ones have replaced."""


class Record(msgspec.Struct):
    """What a submission needs of result.json."""

    format: Literal[1]
    benchmark: str
    scenario: str
    mode: Mode
    backend: str
    model: str
    status: Status
    reasons: list[str]
    deviations: list[str]
    requests_per_s: float | None
    settings: dict[str, Any]
    system: dict[str, Any]
    compliance: str | None = None

    def __post_init__(self) -> None:
        for what, value, known in (
            ("scenario", self.scenario, SCENARIOS),
            ("round", self.settings.get("round"), tuple(ROUNDS)),
            ("test", self.compliance, (None, *COMPLIANCE_TESTS)),
        ):
            if value not in known:
                raise ValueError(f"there is no {what} {value!r}")


@dataclass(frozen=True, slots=True)
class SavedRun:
    folder: Path
    record: Record

    @property
    def kind(self) -> str:
        """Its mode, or the name of its test."""
        return self.record.compliance or self.record.mode

    @property
    def label(self) -> str:
        return f"{self.record.scenario} {self.kind}"

    @property
    def is_finished(self) -> bool:
        return self.record.status in ("valid", "invalid")

    @property
    def lacks_scores(self) -> bool:
        is_scored = (self.folder / ACCURACY_TXT).is_file() and NOT_SCORED not in self.record.reasons
        return self.kind == "accuracy" and not is_scored

    @property
    def has_logs(self) -> bool:
        return all((self.folder / name).is_file() for name in (DETAIL_LOG, ACCURACY_LOG))

    @property
    def backend_settings(self) -> dict[str, Any]:
        return self.record.settings.get("backend") or {}

    @property
    def endpoints(self) -> list[dict[str, Any]]:
        return self.backend_settings.get("endpoints") or []


def read_run(folder: Path) -> SavedRun:
    path = folder / RESULT
    try:
        return SavedRun(folder, msgspec.json.decode(path.read_text("utf-8-sig"), type=Record))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not the result of a run: {error}. Leave it out.") from error


def find_runs(folders: Sequence[Path]) -> list[SavedRun]:
    """The finished runs in or below the folders, which must belong in one submission."""
    runs: dict[str, SavedRun] = {}
    for run in (run for folder in folders for run in _runs_below(folder)):
        if not run.is_finished:
            warn(f"leaving out {run.folder}, whose status is {run.record.status}")
        elif not (first := runs.setdefault(run.label, run)).folder.samefile(run.folder):
            _check_alike(first, run)
            raise SetupError(
                f"{first.folder} and {run.folder} are both {run.label} runs. "
                "Give --from-runs only one of them."
            )
    if not runs:
        raise SetupError("--from-runs holds no finished run.")
    found = list(runs.values())
    for run in found:
        _check_alike(found[0], run)
    return found


def _runs_below(folder: Path) -> Iterator[SavedRun]:
    paths = sorted(folder.rglob(RESULT)) if folder.is_dir() else []
    if not paths:
        raise SetupError(f"--from-runs {folder}: no {RESULT} is in it or below it.")
    return (
        read_run(path.parent) for path in paths if SET_ASIDE not in path.relative_to(folder).parts
    )


def _check_alike(one: SavedRun, other: SavedRun) -> None:
    first, second = one.record, other.record
    for what, ours, theirs in (
        ("benchmark", first.benchmark, second.benchmark),
        ("round", first.settings["round"], second.settings["round"]),
        ("model", first.model, second.model),
        ("backend", first.backend, second.backend),
        ("processor", _engine_processor(first), _engine_processor(second)),
    ):
        if ours != theirs:
            raise SetupError(
                f"the {what} of {one.folder} is {ours}, and that of {other.folder} is {theirs}. "
                f"Package one {what} at a time."
            )


def _engine_processor(record: Record) -> object:
    """With a server, the processor on record is only the client's."""
    return record.system.get("cpu") if record.backend == "local" else None
