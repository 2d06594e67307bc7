"""What scoring needs from a run's result.json."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accuracy.errors import ScoringError

FORMAT = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class RunRecord:
    folder: Path
    status: str
    tokenizer: str
    targets: dict[str, float]


def read_run_record(run_dir: Path) -> RunRecord:
    """Of the accuracy run in `run_dir`, or in its accuracy/ after `--mode both`."""
    path = _find(run_dir)
    match _parse(path):
        case {"format": int(found)} if found != FORMAT:
            raise ScoringError(f"{path}: has format {found}; this version reads only {FORMAT}")
        case {"mode": str(mode)} if mode != "accuracy":
            raise ScoringError(
                f"{path.parent}: is a {mode} run, which keeps no replies; "
                "run again with --mode accuracy"
            )
        case {
            "format": int(),
            "mode": "accuracy",
            "status": str(status),
            "settings": {"tokenizer": str(tokenizer), "accuracy_targets": dict(targets)},
        } if all(map(_is_number, targets.values())):
            return RunRecord(
                folder=path.parent, status=status, tokenizer=tokenizer, targets=targets
            )
    raise ScoringError(
        f"{path}: is not a run's result; it needs `format`, `mode`, `status`, "
        "`settings.tokenizer` and numbers in `settings.accuracy_targets`"
    )


def _find(run_dir: Path) -> Path:
    try:
        for folder in (run_dir, run_dir / "accuracy", run_dir / "performance"):
            if (folder / "result.json").is_file():
                return folder / "result.json"
        cause = "holds no result.json" if run_dir.is_dir() else "is not a folder"
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    raise ScoringError(f"{run_dir}: {cause}; name the folder of a run with --mode accuracy or both")


def _parse(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ScoringError(f"{path}: cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ScoringError(f"{path}: is not valid JSON: {error}") from error


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
