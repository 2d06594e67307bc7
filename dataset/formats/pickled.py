"""A pickle of a pandas DataFrame, or of a list of rows."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from dataset import limits
from dataset.errors import DatasetError
from dataset.formats.pickled_arrays import values_of
from dataset.formats.records import Record, Records, check_unique
from dataset.formats.unpickler import Call, load_calls

_SCALARS = {str, int, float, bool, type(None)}


def read_pickle(file: IO[bytes], path: Path) -> Records:
    try:
        whole = load_calls(file)
    except DatasetError as error:
        raise DatasetError(f"{path}: {error}") from error
    try:
        for number, row in enumerate(_rows(whole), start=1):
            plain = _Plain(f"{path}:{number}").of(row)
            yield number, plain if isinstance(plain, dict) else {"prompt": plain}
    except DatasetError:
        raise
    except Exception as error:  # the pickle may hold anything where a part of a table belongs
        raise DatasetError(
            f"{path}: the pickle is not a DataFrame of text, numbers and lists ({error!s:.100}); "
            "save the table as Parquet or JSONL"
        ) from error


def _rows(whole: Any) -> Iterable[Any]:
    match whole:
        case list() | tuple():
            return whole
        case Call(state={"_typ": "dataframe"}):
            columns = _columns(whole)
        case dict() if all(isinstance(values_of(column), list) for column in whole.values()):
            columns = {name: values_of(column) for name, column in whole.items()}
        case _:
            raise ValueError(f"it holds a {type(whole).__name__}")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _columns(frame: Call) -> Record:
    """pandas keeps the columns of one type together in a block, with the place of each."""
    manager = frame.state.get("_mgr") or frame.state["_data"]
    if manager.state is None:
        calls, axes = manager.args[:2]
        blocks = [call.args[:2] for call in calls]
    else:
        layout = manager.state[3]["0.14.1"]
        axes = layout["axes"]
        blocks = [(block["values"], block["mgr_locs"]) for block in layout["blocks"]]
    names = values_of(axes[0])
    columns: dict[int, Any] = {}
    for array, where in blocks:
        is_slice = where.name == "slice"
        places = range(len(names))[slice(*where.args)] if is_slice else values_of(where)
        values = values_of(array)
        columns |= dict(zip(places, values if _is_2d(array) else [values], strict=True))
    check_unique(str(names[place]) for place in columns)
    return {str(names[place]): columns[place] for place in sorted(columns)}


def _is_2d(array: Call) -> bool:
    """A block of one of pandas' own types is a single column, unless it wraps a numpy block."""
    match array.name, array.state:
        case "_reconstruct", (_, shape, *_):
            return len(shape) == 2
        case "_frombuffer", _:
            return len(array.args[2]) == 2
        case _, tuple(parts):
            return any(isinstance(part, Call) and _is_2d(part) for part in parts)
        case _, dict(parts):
            return any(isinstance(part, Call) and _is_2d(part) for part in parts.values())
    return False


class _Plain:
    """Makes lists and dicts of one row. A pickle can repeat a value, or put it inside itself."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._room = limits.ROW_CHARACTERS

    def of(self, value: Any, depth: int = 0) -> Any:
        value = values_of(value)
        is_nested = isinstance(value, dict | list | tuple)
        self._room -= len(value) if is_nested or isinstance(value, str) else 0
        self._room -= 256 * is_nested  # about the bytes that an empty one costs
        if self._room < 0:
            raise limits.too_long(self._place)
        if not is_nested:
            return value
        if depth >= limits.NESTING:
            raise limits.too_deep(self._place)
        if isinstance(value, dict):
            return {_key(key): self.of(item, depth + 1) for key, item in value.items()}
        if _SCALARS.issuperset(map(type, value)):
            return list(value)
        return [self.of(item, depth + 1) for item in value]


def _key(key: Any) -> str:
    name = values_of(key)
    return str(name) if type(name) in _SCALARS else type(name).__name__
