"""Read JSON Lines, however the file was saved."""

import codecs
import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dataset.errors import DatasetError
from dataset.files import unreadable

Record = dict[str, Any]

SURROGATE = re.compile("[\ud800-\udfff]")
_EXPECTED = 'a data set is JSONL: one object a line, such as {"prompt": "..."}'
_BINARY_FORMATS = {
    b"\x1f\x8b": "gzip",
    b"PAR1": "Parquet",
    b"PK\x03\x04": "zip or Excel",
    b"\x80\x04": "pickle",
    b"\x80\x05": "pickle",
}


class Number(float):
    """A JSON fraction that remembers how it was typed: `2.50` is not the answer `2.5`."""

    def __init__(self, typed: str) -> None:
        self.typed = typed

    def __str__(self) -> str:
        return self.typed


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    """Each object with the number of its line. Reads no further than the caller asks."""
    for number, line in _read_lines(path):
        if SURROGATE.search(line):
            raise DatasetError(f"{path}:{number}: is not UTF-8 text; save the file as UTF-8")
        # Files joined with `cat` have a byte order mark in front of each part.
        if line.lstrip("\ufeff").strip():
            yield number, _parse(line.lstrip("\ufeff").rstrip(), f"{path}:{number}")


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as file:
            encoding = _encoding(file.peek(4)[:4], path)
            # Bad bytes come through as surrogates, so that the complaint can name their line.
            errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
            with io.TextIOWrapper(file, encoding, errors) as text:
                yield from enumerate(text, start=1)
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path}: is damaged {error.encoding} text; save it as UTF-8") from error


def _encoding(start: bytes, path: Path) -> str:
    for magic, name in _BINARY_FORMATS.items():
        if start.startswith(magic):
            raise DatasetError(f"{path}: is a {name} file; {_EXPECTED}")
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith(codecs.BOM_UTF16_LE) or start[1:2] == b"\0":
        return "utf-16-le"
    if start.startswith((codecs.BOM_UTF16_BE, b"\0")):
        return "utf-16-be"
    return "utf-8"


def _parse(line: str, place: str) -> Record:
    if line.lstrip().startswith("["):
        raise DatasetError(f"{place}: is a JSON array; {_EXPECTED}. `jq -c '.[]'` converts it")
    if not line.lstrip().startswith("{"):
        looks = "looks like CSV or plain text" if re.search("[,;\t]", line) else "is not an object"
        raise DatasetError(f"{place}: {line[:40]!r} {looks}; {_EXPECTED}")
    try:
        record: Record = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise DatasetError(f"{place}: {_explain(error)}") from error
    except RecursionError as error:
        raise DatasetError(f"{place}: is nested too deeply; {_EXPECTED}") from error
    except ValueError as error:
        raise DatasetError(f"{place}: {error}") from error
    return record


def _explain(error: json.JSONDecodeError) -> str:
    if error.pos >= len(error.doc) or error.msg.startswith("Unterminated"):
        return "the object does not end on this line; put it on one line (`jq -c .` does)"
    near = error.doc[max(error.pos - 10, 0) : error.pos + 10]
    return f"is not valid JSON at column {error.colno}, near {near!r}: {error.msg}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"has the key {key!r} twice; keep one")
    return record


def _constant(typed: str) -> Number | None:
    number = Number(typed)
    return None if math.isnan(number) else number  # NaN is how pandas spells an empty cell


_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats, parse_float=Number, parse_constant=_constant, strict=False
)
