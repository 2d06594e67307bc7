"""Read typed values from one record's columns. Errors name the file and the line."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from dataset import limits
from dataset.columns.cells import parse_cell
from dataset.formats.records import SURROGATE, Cells, Record, fold
from dataset.formats.unpickler import PickledCall
from dataset.types import DatasetError

_ON = ("true", "t", "yes", "y", "on", "1", "1.0")
_OFF = ("false", "f", "no", "n", "off", "0", "0.0")
_UNSET = ("none", "null", "nan", "na", "n/a", "<na>", "\\n", "-")
"""The ways that tools write an empty cell."""


class RecordColumns:
    """A record whose keys are found whatever their case and separators."""

    def __init__(
        self, record: Record, path: Path, line: int, row: int | None = None, *, media: bool = True
    ) -> None:
        self.path, self.line, self._row = path, line, row
        self.reads_media = media
        """Whether its images and audio are opened. Scoring does not need them."""
        self.is_all_text = isinstance(record, Cells)
        self.roles: dict[str, str] = {}
        """What each column that has been used became."""
        self.has_later_turns = False
        self._hold(record)

    def _hold(self, record: Record) -> None:
        self.record = record
        self._keys: dict[str, list[str]] = {}
        for key in record:
            self._keys.setdefault(fold(key), []).append(key)

    def unwrap(self, column: str, fields: Record) -> None:
        """Replace a column with the fields of an object in it."""
        gone = {fold(column), *map(fold, fields)}
        self._hold({k: v for k, v in self.record.items() if fold(k) not in gone} | fields)

    def use(self, role: str, *columns: str) -> None:
        for column in self.filled(columns):
            key = column if column in self.record else self._keys[fold(column)][0]
            self.roles.setdefault(key, role)

    def inner(self, record: Record) -> "RecordColumns":
        return RecordColumns(record, self.path, self.line, self._row, media=self.reads_media)

    @property
    def listing(self) -> str:
        return f"its columns are {list(self.record)!r:.300}"

    def fail(self, problem: str) -> NoReturn:
        row = f"row {self._row}: " if self._row else ""
        raise DatasetError(f"{self.path}:{self.line}: {row}{problem}")

    def has(self, column: str) -> bool:
        return fold(column) in self._keys

    def present(self, columns: Iterable[str]) -> list[str]:
        return [column for column in columns if self.has(column)]

    def filled(self, columns: Iterable[str]) -> list[str]:
        return [column for column in self.present(columns) if not is_empty(self.get(column))]

    def get(self, column: str) -> Any:
        keys = [column] if column in self.record else self._keys.get(fold(column), [])
        if len(keys) > 1:
            self.fail(f"both {keys[0]!r} and {keys[1]!r} could be `{column}`; rename one")
        return self.record[keys[0]] if keys else None

    def nested(self, column: str) -> Any:
        """Return the value, parsed if it is a list or object written as text, as in a CSV cell."""
        value = self.get(column)
        if isinstance(value, str) and (typed := value.strip()).startswith(("[", "{")):
            return parse_cell(typed)
        return value

    def text(self, column: str) -> str | None:
        return self.as_text(self.get(column), column)

    def first_text(self, columns: Iterable[str], role: str | None = None) -> str | None:
        """Return the first of these optional columns that holds text, and skip any other."""
        for column in self.filled(columns):
            if is_scalar(self.get(column)):
                if role:
                    self.use(role, column)
                return self.text(column)
        return None

    def as_text(self, value: Any, column: str) -> str | None:
        if is_empty(value):
            return None
        if not is_scalar(value):
            self.fail(f"`{column}` must be text or a number, not {value!r:.60}")
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        if type(value) is float and value.is_integer() and abs(value) < 2**53:
            value = int(value)  # pandas stores whole numbers so, in a column that has a gap
        text = json.dumps(value) if isinstance(value, bool) else str(value)
        self.check_encodable(text, column)
        return text

    def length(self, column: str, least: int = 0) -> int | None:
        typed = self.text(column)
        if typed is None:
            return None
        with suppress(ValueError):
            # 1.000 is a thousand in much of the world. 1.6E+01 is how a spreadsheet may show 16.
            digits = typed.strip().lower().removesuffix(".0").removesuffix(".00")
            number = float(digits) if "e" in digits else int(digits)
            if least <= number <= limits.STATED_TOKENS and number == int(number):
                return int(number)
        self.fail(
            f"`{column}` must be a whole number from {least} to {limits.STATED_TOKENS}, "
            f"in digits only, not {typed!r:.40}"
        )

    def switch(self, column: str) -> bool:
        typed = (self.text(column) or "false").strip().lower()
        if typed not in _ON + _OFF + _UNSET:
            self.fail(f"`{column}` must be true or false, not {typed!r:.40}")
        return typed in _ON

    def check_encodable(self, text: str, column: str) -> None:
        if not text.isascii() and (half := SURROGATE.search(text)):
            self.fail(f"`{column}` holds {half[0]!a}, half of a surrogate pair; remove it")


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def is_scalar(value: Any) -> bool:
    return not isinstance(value, list | dict | range | set | frozenset | PickledCall)
