"""Read the single-turn files of the Berkeley Function Calling Leaderboard (BFCL), version 4."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from dataset.columns.record import RecordColumns
from dataset.formats.reader import read_records
from dataset.types import DatasetError, Row

TASK = "bfcl"
MLPERF_ROWS = {
    "non_live": {
        **{"simple_python": 248, "simple_java": 62, "simple_javascript": 31},
        **{"multiple": 124, "parallel": 124, "parallel_multiple": 124},
    },
    "live": {
        **{"live_simple": 25, "live_multiple": 105},
        **{"live_parallel": 16, "live_parallel_multiple": 24},
    },
    "irrelevance": {"irrelevance": 24, "live_irrelevance": 88},
}
"""By category, how many rows MLPerf takes from the start of each subset: 62% of a non-live one,
10% of any other, and all of one that has 25 or fewer."""
CATEGORY_OF = {subset: category for category, rows in MLPERF_ROWS.items() for subset in rows}
RELEVANCE = "live_relevance"
"""The subset in which any call is right. It belongs to no category, and MLPerf leaves it out."""
SUBSETS = (*CATEGORY_OF, RELEVANCE)

_JSON_TYPES = {
    "integer": ("integer", "byte", "short", "long", "Bigint"),
    "number": ("number", "float", "double"),
    "boolean": ("boolean", "bool"),
    "array": ("array", "list", "tuple", "Array", "ArrayList", "Queue", "Stack"),
    "object": ("object", "dict", "HashMap", "Hashtable"),
}
"""Any other type is sent as a string, even JavaScript's `Boolean`."""


class _Message(msgspec.Struct):
    role: str
    content: str | None = None


class _Question(msgspec.Struct):
    id: str
    question: list[list[_Message]]
    function: list[dict[str, Any]]


def is_bfcl(columns: RecordColumns) -> bool:
    """Tell whether a record is one of BFCL's questions, which are lists of turns."""
    match columns.record:
        case {"id": str(), "question": [list(), *_]}:
            return True
    return False


def subset_of(name: str) -> str | None:
    """Return the single-turn subset that a row's id, such as `live_simple_3-2-1`, starts with."""
    subset = re.sub(r"_[\d-]+$", "", name.strip().lower())
    return subset if subset in SUBSETS else None


def read_bfcl(path: Path) -> Iterator[Row]:
    """Yield a file's questions, with the answers from possible_answer/ beside it.

    A row's functions are in `extra["function"]`; `as_tools` gives the form in which they are sent.
    """
    answers_path = path.parent / "possible_answer" / path.name
    answers = None
    for line, record in read_records(path):
        columns = RecordColumns(record, path, line)
        subset = subset_of(str(record.get("id"))) or columns.fail(
            f"the id {record.get('id')!r:.60} is not from one of BFCL's single-turn sets, "
            f"which are {', '.join(SUBSETS)}"
        )
        try:
            # Through JSON, so that numbers lose the spelling that the reader keeps with them.
            row = msgspec.convert(json.loads(json.dumps(record, default=str)), _Question)
            as_tools(row.function)
        except (msgspec.ValidationError, AttributeError, KeyError, TypeError) as error:
            columns.fail(f"is not a question as BFCL writes them ({error!r}); copy the file again")
        answer = []
        if CATEGORY_OF.get(subset) not in ("irrelevance", None):
            answers = _read_answers(answers_path) if answers is None else answers
            answer = answers.get(row.id) or columns.fail(
                f"{answers_path} has no `ground_truth` for {row.id}; take both from one release"
            )
        messages = (message for turn in row.question for message in turn)
        yield Row(
            prompt=[{"role": each.role, "content": each.content or ""} for each in messages],
            reference=json.dumps(answer),
            subset=subset,
            task=TASK,
            extra={"id": row.id, "function": row.function},
            path=path,
            line=line,
        )


def _read_answers(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise DatasetError(f"{path}: is missing; copy BFCL's possible_answer/ beside its questions")
    return {str(record.get("id")): record.get("ground_truth") for _, record in read_records(path)}


def read_mlperf_selection(folder: Path) -> Iterator[Row]:
    """Yield MLPerf's 995 rows from BFCL's data folder, in the reference client's order."""
    for subset, category in sorted(CATEGORY_OF.items()):
        path, count = folder / f"BFCL_v4_{subset}.json", MLPERF_ROWS[category][subset]
        rows = list(islice(read_bfcl(path), count))
        if len(rows) < count:
            raise DatasetError(
                f"{path}: has {len(rows)} rows, and MLPerf takes the first {count}; copy it again"
            )
        yield from rows


def tool_name(name: str) -> str:
    """Replace the dots in a function's name, which OpenAI's API forbids."""
    return name.replace(".", "_")


def as_tools(functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Convert BFCL's functions to OpenAI's `tools`, exactly as MLPerf's client sends them."""
    tools = []
    for function in functions:
        parameters = _with_json_properties(function["parameters"]) | {"type": "object"}
        converted = function | {"name": tool_name(function["name"]), "parameters": parameters}
        tools.append({"type": "function", "function": converted})
    return tools


def _with_json_properties(schema: dict[str, Any]) -> dict[str, Any]:
    properties = {name: _property(each) for name, each in schema["properties"].items()}
    return schema | {"properties": properties}


def _property(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type") == "float":
        description = schema.get("description", "") + " This is a float type value."
        schema = schema | {"format": "float", "description": description}
    schema = _with_json_type(schema)
    if schema["type"] not in ("array", "object"):
        return schema
    if "properties" in schema:
        return _with_json_properties(schema)
    if "items" not in schema:
        return schema
    items = _with_json_type(schema["items"])
    if items["type"] == "array" and "items" in items:  # Deeper types are sent unconverted.
        items["items"] = _with_json_type(items["items"])
    elif items["type"] == "object" and "properties" in items:
        items = _with_json_properties(items)
    return schema | {"items": items}


def _with_json_type(schema: dict[str, Any]) -> dict[str, Any]:
    found = (name for name, own in _JSON_TYPES.items() if schema.get("type") in own)
    return schema | {"type": next(found, "string")}
