"""Read LoadGen's mlperf_log_accuracy.json."""

import json
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accuracy.errors import ScoringError

_SEPARATOR = re.compile(r"[\s,]*")


@dataclass(frozen=True, slots=True)
class Entry:
    qsl_idx: int
    token_ids: tuple[int, ...]


def read_log(path: Path) -> Iterator[Entry]:
    """The whole entries of a log, which may end anywhere if its run was stopped."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ScoringError(f"{path}: cannot be read: {error.strerror}") from error
    for number, item in enumerate(_items(text, path), start=1):
        yield _entry(item, f"{path}: entry {number}")


def _items(text: str, path: Path) -> Iterator[Any]:
    if text and not text.startswith("["):
        raise ScoringError(f"{path}: is not a LoadGen accuracy log, which is a JSON list")
    decoder, position = json.JSONDecoder(), 1
    while (position := _skip_separator(text, position)) < len(text) - text.endswith("]"):
        try:
            item, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            if "}" not in text[position:] and not text.endswith("]"):
                return
            line = text.count("\n", 0, position) + 1
            raise ScoringError(
                f"{path}:{line}: is damaged, or was shortened for a submission; "
                "scoring needs the log as LoadGen wrote it"
            ) from error
        yield item


def _skip_separator(text: str, position: int) -> int:
    match = _SEPARATOR.match(text, position)
    return match.end() if match else position


def _entry(item: Any, place: str) -> Entry:
    match item:
        case {"qsl_idx": int(qsl_idx), "data": str(data)}:
            return Entry(qsl_idx, _token_ids(data, place))
    raise ScoringError(f"{place} lacks the number `qsl_idx` or the text `data`")


def _token_ids(data: str, place: str) -> tuple[int, ...]:
    complaint = f"{place}: `data` is not token ids as little-endian int32 in hex"
    try:
        raw = bytes.fromhex(data)
        ids = struct.unpack(f"<{len(raw) // 4}i", raw)
    except (ValueError, struct.error) as error:
        raise ScoringError(complaint) from error
    if ids and min(ids) < 0:
        raise ScoringError(complaint)
    return ids
