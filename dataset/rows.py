"""Make rows of a file's records: find the columns and check what they hold."""

import json
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from dataset.errors import DatasetError
from dataset.jsonl import SURROGATE, Record, read_records
from dataset.row import Message, Prompt, Row

ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_KEYS = ("role", "content")


def read_rows(
    path: Path,
    *,
    limit: int | None = None,
    prompt_column: str | None = None,
    reference_column: str | None = None,
) -> list[Row]:
    """The first `limit` rows of a JSONL file, or as many as it has; never none."""
    if limit is not None and limit < 1:
        raise DatasetError(f"the number of samples must be 1 or more, not {limit}")
    records = [_Columns(record, path, line) for line, record in islice(read_records(path), limit)]
    if not records:
        raise DatasetError(f'{path}: has no rows; write one a line, such as {{"prompt": "..."}}')
    if reference_column and not any(record.find(reference_column) for record in records):
        records[0].fail(f"has no --reference-column `{reference_column}`; {records[0].listing}")
    return [_row(record, prompt_column, reference_column) for record in records]


@dataclass(frozen=True, slots=True)
class _Columns:
    """A record whose keys are found whatever their case and separators."""

    record: Record
    path: Path
    line: int

    @property
    def listing(self) -> str:
        return f"its columns are {list(self.record)!r:.200}"

    def fail(self, complaint: str) -> NoReturn:
        raise DatasetError(f"{self.path}:{self.line}: {complaint}")

    def find(self, column: str) -> str | None:
        if column in self.record:
            return column
        keys = [key for key in self.record if _fold(key) == _fold(column)]
        if len(keys) > 1:
            self.fail(f"both {keys[0]!r} and {keys[1]!r} could be `{column}`; rename one")
        return keys[0] if keys else None

    def get(self, column: str) -> Any:
        key = self.find(column)
        return None if key is None else self.record[key]

    def text(self, column: str) -> str | None:
        value = self.get(column)
        if isinstance(value, list | dict):
            self.fail(f"`{column}` must be text or a number, not {value!r:.60}")
        if value is None:
            return None
        text = json.dumps(value) if isinstance(value, bool) else str(value)
        self.check_encodable(text, column)
        return text if text.strip() else None

    def check_encodable(self, text: str, column: str) -> None:
        if half := SURROGATE.search(text):
            self.fail(f"`{column}` holds {half[0]!a}, half of a surrogate pair; remove it")


def _fold(column: str) -> str:
    return re.sub(r"[\s_-]", "", column).casefold()


def _row(columns: _Columns, prompt_column: str | None, reference_column: str | None) -> Row:
    return Row(
        prompt=_prompt(columns, prompt_column or _usual_prompt_column(columns)),
        reference=columns.text(reference_column or "reference"),
        key_phrase=columns.text("key_phrase"),
        subset=columns.text("subset"),
        path=columns.path,
        line=columns.line,
    )


def _usual_prompt_column(columns: _Columns) -> str:
    usual = ("input_ids", "prompt", "messages")
    filled = [column for column in usual if columns.get(column) not in (None, "", [])]
    if filled == ["prompt", "messages"]:
        columns.fail("has both `prompt` and `messages`; choose one with --prompt-column")
    if present := filled or [column for column in usual if columns.find(column)]:
        return present[0]
    columns.fail(
        f"has no `prompt`, `messages` or `input_ids`; {columns.listing}. "
        "Name the right one with --prompt-column"
    )


def _prompt(columns: _Columns, column: str) -> Prompt:
    if columns.find(column) is None:
        columns.fail(f"has no --prompt-column `{column}`; {columns.listing}")
    value = columns.get(column)
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        columns.fail(f"`{column}` is empty; fill it in or remove the row")
    is_list = isinstance(value, list)
    if column == "input_ids" or (is_list and type(value[0]) is int and column != "messages"):
        return _token_ids(columns, column)
    if column == "messages" or is_list:
        return _conversation(columns, column)
    return columns.text(column) or ""


def _token_ids(columns: _Columns, column: str) -> tuple[int, ...]:
    ids = columns.get(column)
    if not isinstance(ids, list) or set(map(type, ids)) != {int} or min(ids) < 0:
        columns.fail(f"`{column}` must be a list of whole numbers, 0 or more, not {ids!r:.60}")
    return tuple(ids)


def _conversation(columns: _Columns, column: str) -> list[Message]:
    turns = columns.get(column)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        columns.fail(f'`{column}` must be a list of {{"role": ..., "content": ...}} objects')
    messages = [_message(_Columns(turn, columns.path, columns.line)) for turn in turns]
    columns.check_encodable(json.dumps(messages, ensure_ascii=False), column)
    if messages[-1]["role"] == "assistant":
        columns.fail(f"`{column}` ends with the assistant's answer; move that to `reference`")
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        columns.fail(f"`{column}` has no text from the user; add it or remove the row")
    return messages


def _message(turn: _Columns) -> Message:
    role, content = str(turn.get("role")).strip().lower(), turn.get("content")
    if role not in ROLES:
        turn.fail(f"a message's `role` must be one of {', '.join(ROLES)}, not {role!r:.40}")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        turn.fail(f"a message's `content` must be text, not {content!r:.60}")
    others = {key: value for key, value in turn.record.items() if _fold(key) not in _MESSAGE_KEYS}
    return {"role": role, "content": content, **others}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
