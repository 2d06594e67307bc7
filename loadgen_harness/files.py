"""Read and write text files: the one place that turns bytes into text. Errors name the file."""

import io
import math
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from loadgen_harness.errors import FileError

NOT_UTF8 = "is not UTF-8 text; save it as UTF-8"
JOINED_FILE_MARK = "\ufeff"
"""What `cat` leaves in the middle of a text, where it joined a file with a byte order mark."""
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_SAMPLE_BYTES = 256
_LARGEST_MIB = 16
_PLAIN_ASCII = re.compile(rb"[\t\n\r -~]*")
_WITHOUT_SURROGATES = bytes.maketrans(bytes(range(0xD8, 0xE0)), b"N" * 8)
"""charset-normalizer rules out UTF-16 if the sample ends in the middle of a surrogate pair."""


def _encoding(start: bytes) -> str:
    """Name the codec of a file that starts with these bytes: UTF-16, UTF-32 or else UTF-8."""
    if _PLAIN_ASCII.fullmatch(start[:_SAMPLE_BYTES]):
        return "utf_8"  # So the checker reads a tree that follows the rules with nothing installed.
    from charset_normalizer import from_bytes

    sample = start[: min(len(start), _SAMPLE_BYTES) // 4 * 4 or None].translate(_WITHOUT_SURROGATES)
    matches = from_bytes(sample, cp_isolation=_WIDE_ENCODINGS, threshold=math.inf)
    # Almost any bytes, Latin-1 and short UTF-8 included, also decode as Chinese in UTF-16.
    # So a match counts only if the file declares it, or starts with a Latin character in it.
    credible = (each.encoding for each in matches if each.bom or str(each) < "\u0100")
    return next(credible, "utf_8_sig")


def text_stream(file: "io.BufferedReader[Any]", errors: str = "strict") -> TextIO:
    """Decode a file, gzip stream or pipe as it is read, with every line end as `\\n`."""
    return io.TextIOWrapper(file, _encoding(file.peek(_SAMPLE_BYTES)), errors)


def decode(data: bytes, errors: str = "strict") -> str:
    """Decode bytes in whichever Unicode encoding they have, with every line end as `\\n`."""
    return io.TextIOWrapper(io.BytesIO(data), _encoding(data), errors).read()


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Open a text file in whichever Unicode encoding it has, with every line end as `\\n`."""
    try:
        with path.open("rb") as file, text_stream(file, errors) as text:
            yield text
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FileError(f"{path}: {NOT_UTF8}") from error


def read_text(path: Path, errors: str = "strict") -> str:
    """Read a file of settings or results whole."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_MIB * 2**20 + 1)
        if len(data) > _LARGEST_MIB * 2**20:
            raise FileError(f"{path}: is over {_LARGEST_MIB} MiB, the limit for this kind of file")
        return decode(data, errors)
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = decode(error.object[: error.start], "replace").count("\n") + 1
        raise FileError(f"{path}:{line}: {NOT_UTF8}") from error


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        # The line is quoted with escapes, because the culprit is often a curly quote or odd space.
        place, lines = re.search(r"at line (\d+), column \d+\)$", str(error)), text.split("\n")
        line = f": {lines[int(place[1]) - 1]!a:.80}" if place else ""
        raise FileError(f"{path}: is not valid TOML: {error}{line}") from error
    except RecursionError as error:
        raise FileError(f"{path}: is nested too deeply") from error


def csv_cell(text: str) -> str:
    """Quote a cell that a spreadsheet would run as a formula."""
    return f"'{text}" if len(text) > 1 and text[0] in "=+-@\t\r" else text


def write_lines(lines: Iterable[str], path: Path) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which replaces `path` in one step: nobody finds half a file there."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        if path.exists() and not path.is_file():
            raise FileError(f"{path}: is a folder or a device; name a file to write")
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
