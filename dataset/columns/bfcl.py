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


def is_bfcl_folder(path: Path) -> bool:
    return path.is_dir() and any(path.glob("BFCL_v4_*.json"))


def answers_path(questions: Path) -> Path:
    return questions.parent / "possible_answer" / questions.name


def read_answers(questions: Path) -> dict[str, Any] | None:
    """Read a file's answers by id, or return None if it has no possible_answer/ beside it."""
    if not (path := answers_path(questions)).is_file():
        return None
    return {str(record.get("id")): record.get("ground_truth") for _, record in read_records(path)}


def bfcl_row(columns: RecordColumns, answers: dict[str, Any] | None) -> Row:
    """Make a question's row. Its reference is None if it needs an answer and there are none."""
    record = columns.record
    subset = subset_of(str(record.get("id"))) or columns.fail(
        f"the id {record.get('id')!r:.60} is not from one of BFCL's single-turn sets, "
        f"which are {', '.join(SUBSETS)}"
    )
    # Through JSON, so that numbers lose the spelling that the reader keeps with them.
    columns.check_encodable(text := json.dumps(record, ensure_ascii=False, default=str), "question")
    try:
        row = msgspec.convert(json.loads(text), _Question)
        tools = as_tools(row.function)
    except (msgspec.ValidationError, AttributeError, KeyError, TypeError) as error:
        columns.fail(f"is not a question as BFCL writes them ({error!r}); copy the file again")
    needs_answer = CATEGORY_OF.get(subset) not in ("irrelevance", None)
    answer: list[Any] | None = None if needs_answer else []
    if needs_answer and answers is not None:
        answer = answers.get(row.id) or columns.fail(
            f"{answers_path(columns.path)} has no `ground_truth` for {row.id}; "
            "take both from one release"
        )
    if not (messages := [message for turn in row.question for message in turn]):
        columns.fail("`question` has no message; copy the file again")
    for role, column in (("prompt", "question"), ("tools", "function"), ("scoring data", "id")):
        columns.use(role, column)
    return Row(
        prompt=[{"role": each.role, "content": each.content or ""} for each in messages],
        tools=tools or None,
        reference=None if answer is None else json.dumps(answer),
        subset=subset,
        task=TASK,
        extra={"id": row.id, "function": row.function},
        path=columns.path,
        line=columns.line,
    )


def read_bfcl(path: Path) -> Iterator[Row]:
    """Yield a file's questions, with the answers from possible_answer/ beside it."""
    answers = read_answers(path)
    for line, record in read_records(path):
        row = bfcl_row(RecordColumns(record, path, line), answers)
        if row.reference is None:
            raise DatasetError(
                f"{answers_path(path)}: is missing; copy BFCL's possible_answer/ beside its "
                "questions"
            )
        yield row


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
