"""Records a run's requests in `requests.jsonl` as they end."""

import json
import resource
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Self

from harness.results.speculation import DraftTally
from loadgen_harness.result import RequestRecord
from loadgen_harness.secrets import hide
from loadgen_harness.stalls import StallMeter

_KEYS = tuple(field.name for field in fields(RequestRecord) if field.name != "measured")


class RequestLog:
    """Enter it for the timed part of the run. Without a `path`, it writes no file."""

    def __init__(self, path: Path | None = None, earlier: Sequence[RequestRecord] = ()) -> None:
        """The `earlier` records are in the file already, and stay. With none, it starts afresh."""
        self._path = path
        self.records = list(earlier)
        self.resumed = self.issued = len(earlier)
        self.failed = 0
        self.held_back = False
        """Whether a request had to wait for the limit on those in flight."""
        self.drafts = DraftTally()
        self.cpu_s = 0.0
        self.stalls = StallMeter()

    def __enter__(self) -> Self:
        if self._path:
            mode = "a" if self.resumed else "w"
            self._file = self._path.open(mode, encoding="utf-8", buffering=1)
        self._cpu_at_start = _cpu_s()
        self.stalls.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stalls.stop()
        self.cpu_s = _cpu_s() - self._cpu_at_start
        if self._path:
            with suppress(OSError):  # Each line was flushed, so `add` has raised this already.
                self._file.close()

    def add(self, record: RequestRecord, reply: Mapping[str, object]) -> None:
        """Add a record. What `reply` holds goes only to the file."""
        self.add_line(record, request_line(record, reply) if self._path else "")

    def add_line(self, record: RequestRecord, line: str) -> None:
        self.records.append(record)
        self.failed += record.error is not None
        if self._path:
            self._file.write(line + "\n")


def request_line(record: RequestRecord, reply: Mapping[str, object]) -> str:
    line = {key: getattr(record, key) for key in _KEYS} | {**reply}
    for key in ("audio_s", "turnaround_s"):
        if line[key] is None:
            del line[key]
    line |= {key: hide(line[key]) for key in ("error", "endpoint") if line[key]}
    return json.dumps(line)


def _cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime
