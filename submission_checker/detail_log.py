"""LoadGen's `mlperf_log_detail.txt`: one `:::MLLOG {json}` record a line."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_MARK = ":::MLLOG "
_ENVELOPE = re.compile(
    r'\{"key": "(?P<key>[^"]*)", "value": (?P<value>.*)(?P<rest>, "time_ms": .*)'
)
_NOT_FINITE = re.compile(r"-?(nan|inf)")


class LogError(Exception):
    """A log is missing or damaged. The message names the file."""


@dataclass(frozen=True, slots=True)
class DetailLog:
    path: Path
    values: dict[str, Any] = field(default_factory=dict)
    """The first value of each key, which is the one that the official checker reads."""
    errors: list[str] = field(default_factory=list)
    """LoadGen's verdict takes no notice of these."""
    warnings: list[str] = field(default_factory=list)
    irregular_lines: list[int] = field(default_factory=list)
    """Lines that we can read or skip, but at which the official checker stops."""

    def __getitem__(self, key: str) -> Any:
        if key not in self.values:
            raise LogError(f"{self.path} has no {key}: the run did not finish, or is another kind")
        return self.values[key]


def read_detail_log(path: Path) -> DetailLog:
    try:
        text = path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise LogError(f"cannot read {path}: {error.strerror}") from error

    log = DetailLog(path)
    if not text.startswith(_MARK):
        log.irregular_lines.append(1)
    for number, line in enumerate(text.removeprefix("\ufeff").split("\n"), 1):
        if not line.startswith(_MARK):
            continue
        try:
            record, is_json = _decode(line.removeprefix(_MARK))
            _add(log, record)
            if not is_json or "is_error" not in record.get("metadata", {}):
                log.irregular_lines.append(number)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise LogError(f"{path}, line {number}: the record is damaged or cut off") from error
    if not log.values:
        raise LogError(f"{path} holds no LoadGen records")
    return log


def _add(log: DetailLog, record: Any) -> None:
    log.values.setdefault(record["key"], record["value"])
    metadata = record.get("metadata", {})
    if metadata.get("is_error"):
        log.errors.append(str(record["value"]))
    if metadata.get("is_warning"):
        log.warnings.append(str(record["value"]))


def _decode(text: str) -> tuple[Any, bool]:
    """The record, and whether it was JSON."""
    try:
        return json.loads(text), True
    except ValueError:
        return _decode_loosely(text), False


def _decode_loosely(text: str) -> Any:
    """LoadGen does not escape its strings, and prints 0/0 as C does, so not all of it is JSON."""
    try:
        return json.loads(text, strict=False)
    except ValueError:
        if not (match := _ENVELOPE.match(text)):
            raise
    value = match["value"]
    return json.loads('{"value": null' + match["rest"]) | {
        "key": match["key"],
        "value": float(value) if _NOT_FINITE.fullmatch(value) else value[1:-1],
    }
