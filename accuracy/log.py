"""Turn the replies in LoadGen's accuracy log into token ids, or into text where it holds that."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from accuracy.errors import ScoringError
from accuracy.scripts import Script
from accuracy.text.transcripts import SYMBOLS, only_symbols
from loadgen_harness.accuracy_log import read_accuracy_log
from loadgen_harness.errors import FileError

DTYPES = {"int32": "i", "int64": "q"}
_ENTRIES_SAMPLED = 200


@dataclass(frozen=True, slots=True)
class Entry:
    qsl_idx: int
    token_ids: tuple[int, ...]


def read_log(path: Path, dtype: str = "int32") -> Iterator[Entry]:
    for sample, data, place in _entries(path):
        yield Entry(sample, _token_ids(data, dtype, place))


def logged_text(text: str, script: Script) -> bytes:
    """Encode a reply for the log of a script that reads text rather than token ids."""
    if script.log_holds == "utf-8":
        return text.encode(errors="replace")
    symbols = only_symbols(text)
    return struct.pack(f"<{len(symbols)}q", *map(SYMBOLS.index, symbols))


def read_logged_texts(path: Path, script: Script) -> Iterator[tuple[int, str]]:
    """Yield each entry's sample and text, as `logged_text` encodes it."""
    dtype = detect_dtype(path) if script.log_holds == "characters" else None
    for sample, data, place in _entries(path):
        try:
            ids = _token_ids(data, dtype, place) if dtype else ()
            text = "".join(SYMBOLS[index] for index in ids) if dtype else data.decode()
            if "\0" in text:  # Small token ids are valid UTF-8.
                raise ValueError(text)
        except (IndexError, ValueError):
            wanted = f"indices of Whisper's {len(SYMBOLS)} characters" if dtype else "UTF-8 text"
            raise ScoringError(
                f"{place}: `data` is not {wanted}; name the log's own --benchmark or --scorer"
            ) from None
        yield sample, text


def _entries(path: Path) -> Iterator[tuple[int, bytes, str]]:
    try:
        for number, reply in enumerate(read_accuracy_log(path), start=1):
            yield reply.qsl_idx, reply.data, f"{path}: entry {number}"
    except FileError as error:
        raise ScoringError(str(error)) from error


def detect_dtype(path: Path) -> str:
    """Guess the type of the ids, which the log omits. Read as int32, every int64 ends in a zero."""
    replies = (entry.token_ids for entry in read_log(path) if entry.token_ids)
    narrow = (len(ids) % 2 or any(ids[1::2]) for ids in islice(replies, _ENTRIES_SAMPLED))
    return "int32" if any(narrow) else "int64"


def _token_ids(data: bytes, dtype: str, place: str) -> tuple[int, ...]:
    count, extra = divmod(len(data), struct.calcsize(DTYPES[dtype]))
    ids = struct.unpack_from(f"<{count}{DTYPES[dtype]}", data)
    if extra or (ids and not 0 <= min(ids) <= max(ids) < 1 << 31):
        raise ScoringError(f"{place}: `data` is not token ids as little-endian {dtype} in hex")
    return ids
