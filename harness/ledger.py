"""The record of a run's requests: `requests.jsonl`, written as the run goes."""

import json
import resource
from dataclasses import asdict, dataclass
from pathlib import Path
from types import TracebackType
from typing import Self

from harness.speculation import DraftTally


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    """One request that has ended. Times are seconds from the start of the run."""

    sample: int
    scheduled_s: float
    sent_s: float
    first_token_s: float | None
    done_s: float
    input_tokens: int
    output_tokens: int
    finish_reason: str | None
    endpoint: str | None = None
    error: str | None


class Ledger:
    """Entering it starts the file afresh; the block is the timed part of the run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rows: list[Row] = []
        self.issued = 0
        self.failed = 0
        self.drafts = DraftTally()
        self.cpu_s = 0.0

    def __enter__(self) -> Self:
        self._file = self._path.open("w", encoding="utf-8", buffering=1)
        self._cpu_at_start = _cpu_s()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.cpu_s = _cpu_s() - self._cpu_at_start
        self._file.close()

    def add(self, row: Row, text: str | None = None) -> None:
        self.rows.append(row)
        self.failed += row.error is not None
        fields = asdict(row) if text is None else asdict(row) | {"text": text}
        self._file.write(json.dumps(fields) + "\n")


def _cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime
