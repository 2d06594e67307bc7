"""Read LoadGen's mlperf_log_accuracy.json, an entry at a time."""

import json
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from accuracy.errors import ScoringError

DTYPES = {"int32": "i", "int64": "q"}

_CHUNK = 1 << 20
_LONGEST_ENTRY = 1 << 25
"""Characters: two million tokens as int64."""
_ENTRIES_TO_TELL_BY = 200
_SEPARATOR = re.compile(r"[\s,]*")


@dataclass(frozen=True, slots=True)
class Entry:
    qsl_idx: int
    token_ids: tuple[int, ...]


def read_log(path: Path, dtype: str = "int32") -> Iterator[Entry]:
    """The whole entries of a log, which may end anywhere if its run was stopped."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, item in enumerate(_items(file, path), start=1):
                yield _entry(item, dtype, f"{path}: entry {number}")
    except OSError as error:
        raise ScoringError(f"{path}: cannot be read: {error.strerror}") from error


def detect_dtype(path: Path) -> str:
    """The log does not say. Read as int32, int64 ids have a zero after each."""
    replies = (entry.token_ids for entry in read_log(path) if entry.token_ids)
    narrow = (len(ids) % 2 or any(ids[1::2]) for ids in islice(replies, _ENTRIES_TO_TELL_BY))
    return "int32" if any(narrow) else "int64"


def _items(file: TextIO, path: Path) -> Iterator[Any]:
    text = file.read(_CHUNK)
    start = text.lstrip()
    # Some harnesses write one entry a line, with no brackets.
    if start and not (start[0] == "[" or (start[0] == "{" and '"qsl_idx"' in start)):
        raise ScoringError(f"{path}: is not a LoadGen accuracy log, which is a JSON list")
    decoder, position, line = json.JSONDecoder(), len(text) - len(start.removeprefix("[")), 1
    while True:
        position = _skip_separator(text, position)
        try:
            item, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            line += text.count("\n", 0, position)
            text, position = text[position:], 0
            if len(text) < _LONGEST_ENTRY:
                if more := file.read(max(_CHUNK, len(text))):
                    text += more
                    continue
                rest = text.strip()
                if rest == "]" or not ("}" in rest or rest.endswith("]")):
                    return
            raise ScoringError(
                f"{path}:{line}: is damaged, or was shortened for a submission; "
                "scoring needs the log as LoadGen wrote it"
            ) from error
        else:
            yield item


def _skip_separator(text: str, position: int) -> int:
    match = _SEPARATOR.match(text, position)
    return match.end() if match else position


def _entry(item: Any, dtype: str, place: str) -> Entry:
    match item:
        case {"qsl_idx": int(qsl_idx), "data": str(data)}:
            return Entry(qsl_idx, _token_ids(data, dtype, place))
    raise ScoringError(f"{place} lacks the number `qsl_idx` or the text `data`")


def _token_ids(data: str, dtype: str, place: str) -> tuple[int, ...]:
    complaint = f"{place}: `data` is not token ids as little-endian {dtype} in hex"
    code = DTYPES[dtype]
    try:
        raw = bytes.fromhex(data)
        ids = struct.unpack(f"<{len(raw) // struct.calcsize(code)}{code}", raw)
    except (ValueError, struct.error) as error:
        raise ScoringError(complaint) from error
    if ids and not 0 <= min(ids) <= max(ids) < 1 << 31:
        raise ScoringError(complaint)
    return ids
