"""Read and write the JSON files of a run folder, whichever release wrote them.

A new optional field only needs a default in its schema. Any other change to a stored file needs a
step in `_migrate`, and a fixture in tests/harness/old_runs.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec

from loadgen_harness.errors import FileError
from loadgen_harness.files import open_text, read_text, write_lines
from loadgen_harness.findings import Code, Finding
from loadgen_harness.result import FORMAT
from loadgen_harness.secrets import hide

T = TypeVar("T")

_KEEP_AS_WRITTEN = "Use the file as the run wrote it"
_FINDING_LISTS = ("reasons", "deviations", "warnings")
_CODES_OF_OLD_TEXTS: dict[Code, str] = {
    "not_scored": r"the replies have not been scored",
    "scoring_failed": r"scoring failed: ",
    "missing_replies": r"[\d,]+ samples? ha(s|ve) (no|more than one) reply in the log",
    "accuracy_target": r"\w+ (has a (target|ceiling)|is \S+, (below|above) its \w+) of ",
    "closed_loop": r"requests are sent in a closed loop",
    "client_bottleneck": r"the harness was the bottleneck",
}
"""Releases up to 6bc14c2 stored no codes. These are their texts that our code must recognise."""


def write_json(value: object, path: Path) -> None:
    """Write a schema's value without secrets, and with its findings' codes under `findings`."""
    codes: dict[str, Code] = {}

    def as_text(finding: Finding) -> str:
        codes[str(finding)] = finding.code
        return str(finding)

    stored = msgspec.to_builtins(value, enc_hook=as_text)
    if "reasons" in stored:
        stored["findings"] = [{"code": code, "text": text} for text, code in codes.items()]
    write_lines([json.dumps(hide(stored), indent=2, allow_nan=False)], path)


def read_json(path: Path, kind: type[T]) -> T:
    """Read a file that has a `format`. That is checked first, since another has other fields."""
    try:
        stored = msgspec.convert(_DECODER.decode(read_text(path)), dict[str, Any])
        if (found := stored.get("format", FORMAT)) != FORMAT:
            raise FileError(f"{path}: has format {found!r}; this version reads only {FORMAT}.")
        return msgspec.convert(_migrate(stored), kind)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path}: is damaged ({error}). {_KEEP_AS_WRITTEN}.") from error


def read_lines(
    path: Path,
    kind: type[T],
    remedy: str = _KEEP_AS_WRITTEN,
    where: Callable[[dict[str, Any]], bool] | None = None,
) -> Iterator[T]:
    """Read a JSONL file, if there is one. A killed run may have cut its last line short."""
    if not path.exists():
        return
    decode = msgspec.json.Decoder(kind).decode
    with open_text(path, errors="replace") as file:
        for number, line in enumerate(file, start=1):
            try:
                # msgspec's own parser refuses half a surrogate pair, which a server can send.
                if line.strip() and (where or "\\ud" in line):
                    row = msgspec.convert(_DECODER.decode(line), dict)
                    if where is None or where(row):
                        yield msgspec.convert(row, kind)
                elif line.strip():
                    yield decode(line)
            except (ValueError, RecursionError) as error:
                if line.endswith("\n"):
                    raise FileError(f"{path}:{number}: is damaged ({error}). {remedy}.") from error


class _Coded(msgspec.Struct):
    code: Any
    text: str


def _migrate(stored: dict[str, Any]) -> dict[str, Any]:
    """Bring a file's content up to today's schemas, and give each finding its code."""
    if stored.get("mode") == "accuracy" and isinstance(stored.get("settings"), dict):
        stored["settings"].setdefault("scorer", "text")  # The only one in release c8d4b6b.
    coded = msgspec.convert(stored.pop("findings", []), list[_Coded])
    codes = {each.text: each.code for each in coded}
    runs = msgspec.convert(stored.get("probes", stored.get("points", [])), list[Any])
    for part in (stored, *(run for run in runs if isinstance(run, dict))):
        for key in part.keys() & _FINDING_LISTS:
            texts = msgspec.convert(part[key], list[str])
            part[key] = [Finding(codes.get(text) or _old_code(text), text) for text in texts]
    return stored


def _old_code(text: str) -> Code:
    known = (code for code, pattern in _CODES_OF_OLD_TEXTS.items() if re.match(pattern, text))
    return next(known, "unknown")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number")


_DECODER = json.JSONDecoder(parse_constant=_refuse)
