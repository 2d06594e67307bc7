"""What scoring reads from a run's result.json, and what it writes back."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accuracy.errors import ScoringError
from accuracy.run_files import RESULT, format_problem
from accuracy.score import Bounds, Score
from dataset import write_lines

NOT_SCORED = "the replies have not been scored; `loadgen-harness score` does that"

_REASON_OF_SCORING = re.compile(
    rf"{re.escape(NOT_SCORED)}|scoring failed: "
    r"|[\d,]+ samples? ha(s|ve) (no|more than one) reply in the log"
    r"|\w+ (has a (target|ceiling) of|is \S+, (below its target|above its ceiling) of) "
)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunRecord:
    folder: Path
    status: str
    tokenizer: str | None
    scorer: str
    bounds: Bounds
    retokenized: bool
    """Whether the log's ids were made from a server's text, so that their count is not its own."""
    result: dict[str, Any]


def read_run_record(run_dir: Path) -> RunRecord:
    """Of the accuracy run in `run_dir`, or in its accuracy/ after `--mode both`."""
    path = _find(run_dir)
    match result := _parse(path):
        case {"format": int(found)} if problem := format_problem(found):
            raise ScoringError(f"{path}: {problem}")
        case {"mode": str(mode)} if mode != "accuracy":
            raise ScoringError(
                f"{path.parent}: is a {mode} run, which keeps no replies; "
                "run again with --mode accuracy"
            )
        case {
            "format": int(),
            "mode": "accuracy",
            "status": str(status),
            "settings": {"tokenizer": str() | None as tokenizer, "accuracy_targets": targets},
        } if _are_numbers(targets) and _are_numbers(
            ceilings := result["settings"].get("accuracy_ceilings", {})
        ):
            return RunRecord(
                folder=path.parent,
                status=status,
                tokenizer=tokenizer,
                # A run that names no scorer is from when `text` was the only one.
                scorer=str(result["settings"].get("scorer", "text")),
                bounds=Bounds(targets, ceilings),
                retokenized=bool(result.get("retokenized")),
                result=result,
            )
    raise ScoringError(
        f"{path}: is not a run's result; it needs `format`, `mode`, `status`, "
        "`settings.tokenizer` and numbers in `settings.accuracy_targets`"
    )


def record_score(record: RunRecord, score: Score) -> None:
    """Put the score in a finished run's result.json, in place of any earlier one."""
    earlier = record.result.get("reasons") or []
    reasons = [reason for reason in earlier if not _REASON_OF_SCORING.match(str(reason))]
    reasons += score.problems
    status = "invalid" if reasons else "valid"
    result = record.result | {"status": status, "reasons": reasons, "accuracy": score.metrics}
    if result != record.result:
        write_lines([json.dumps(result, indent=2)], record.folder / RESULT)


def _find(run_dir: Path) -> Path:
    try:
        for folder in (run_dir, run_dir / "accuracy", run_dir / "performance"):
            if (folder / RESULT).is_file():
                return folder / RESULT
        cause = f"holds no {RESULT}" if run_dir.is_dir() else "is not a folder"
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


def _are_numbers(bounds: Any) -> bool:
    return isinstance(bounds, dict) and all(
        type(value) in (int, float) and math.isfinite(value) for value in bounds.values()
    )
