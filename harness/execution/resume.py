"""`--resume`: find an unfinished accuracy run, and take over the replies that it has."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config.plan import RunPlan
from harness.execution.fingerprint import check_same
from harness.load.sut import Answered
from loadgen_harness.errors import FileError, SetupError
from loadgen_harness.files import write_lines
from loadgen_harness.folder import REQUESTS, RESUME, SAMPLES, read_result
from loadgen_harness.result import RequestRecord
from loadgen_harness.stored import read_json, read_lines


@dataclass(frozen=True, slots=True, kw_only=True)
class _RecordWithIds(RequestRecord):
    token_ids: list[int]


def folder_to_resume(plan: RunPlan) -> Path | None:
    """Return None if --output-dir holds no accuracy run, so a script can always say --resume."""
    if plan.spec.output_dir is None or "accuracy" not in plan.modes:
        raise SetupError("--resume needs --mode accuracy or both, and the run's --output-dir.")
    for folder in (plan.spec.output_dir, plan.spec.output_dir / "accuracy"):
        with suppress(FileError):
            if (result := read_result(folder)).mode != "accuracy":
                continue
            if result.is_finished:
                raise SetupError(
                    f"{folder} has all its replies, so there is nothing to resume. "
                    "`loadgen-harness score` scores it again."
                )
        requests = folder / REQUESTS
        never_began = requests.is_file() and not requests.stat().st_size
        if never_began or (folder / RESUME).exists():
            return folder
        if (folder / SAMPLES).is_file():
            raise SetupError(
                f"{folder} cannot be resumed: it has no {RESUME}, which says what work it holds. "
                "An older release wrote it, or the file was deleted. Run again with another "
                "--output-dir; `loadgen-harness score` scores the replies that it has."
            )
    return None


def note_work(folder: Path, work: Mapping[str, Any]) -> None:
    """Write the fingerprint in place, since the run holds a lock on this very file."""
    (folder / RESUME).write_text(json.dumps(work, indent=2) + "\n", encoding="utf-8")


def take_over(folder: Path, work: Mapping[str, Any]) -> Answered:
    """Return the requests that completed, and drop all others from requests.jsonl."""
    path = folder / REQUESTS
    if not (path.is_file() and path.stat().st_size):
        return {}
    check_same(folder, read_json(folder / RESUME, dict[str, Any]), work)
    answered: dict[int, tuple[RequestRecord, list[int], str]] = {}
    records = read_lines(path, _RecordWithIds, "Delete the line to generate it again")
    kept = []
    for record, line in zip(records, read_lines(path, dict[str, Any]), strict=False):
        if record.error is None and record.sample not in answered:
            answered[record.sample] = record, record.token_ids, line.get("text", "")
            kept.append(json.dumps(line))
    write_lines(kept, path)
    return answered
