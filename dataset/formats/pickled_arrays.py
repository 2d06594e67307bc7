"""The values of the numpy, pandas and Arrow arrays that a pickle describes."""

import math
from typing import Any

from dataset.formats.unpickler import Call

_PLAIN_DTYPES = "biufUS"
_MOST_EMPTY_LISTS = 2**16


def values_of(value: Any) -> Any:
    """An array as lists, and a scalar as itself. What is not data, such as a date, stays a Call."""
    if isinstance(value, type):
        return None if value.__name__ == "NA" else Call()
    if not isinstance(value, Call):
        return value
    match value.name, value.args, _attributes(value):
        case "_reconstruct", _, _:
            _, shape, dtype, is_fortran, data = value.state
            return _numpy(data, dtype, shape, "F" if is_fortran else "C")
        case "_frombuffer", (data, dtype, shape, "C" | "F" as order, *_), _:
            return _numpy(data, dtype, shape, order)
        case "_frombuffer", (data, dtype, shape, "K", axes), _:
            return _numpy(data, dtype, shape, "C", axes)
        case "scalar", (dtype, data), _:
            return _numpy(data, dtype, (), "C") if _bytes(data) else ""
        case "_nat_unpickle" | "__nat_unpickle", _, _:
            return None
        case "_new_Index", (_, {"data": data}), _:
            return values_of(data)
        case "_new_Index", (_, {"start": start, "stop": stop, "step": step}), _:
            return range(start, stop, step)
        case "chunked_array", (chunks, *_), _:
            return [item for chunk in chunks for item in values_of(chunk)]
        case "_restore_array", (parts,), _:
            return _arrow(parts).to_pylist()
        case _, _, {"_dtype": Call(name="CategoricalDtype") as dtype, "_ndarray": codes}:
            labels = values_of(dtype.state.get("categories", dtype.state.get("_categories")))
            return [labels[code] if code >= 0 else None for code in values_of(codes)]
        case _, _, {"_data": data, "_mask": mask}:
            pairs = zip(values_of(data), values_of(mask), strict=True)
            return [None if is_absent else item for item, is_absent in pairs]
        case _, _, {"_ndarray": data} | {"_pa_array": data} | {"_data": data}:
            return values_of(data)
    return value


def _attributes(call: Call) -> dict[str, Any]:
    match call.state:
        case {"_codes": codes, "_dtype": dtype}:
            return {"_dtype": dtype, "_ndarray": codes}
        case dict():
            return call.state
        case (Call() as first, Call() as second, *_):
            dtype, data = (first, second) if "dtype" in first.name.lower() else (second, first)
            return {"_dtype": dtype, "_ndarray": data}
    return {}


def _numpy(data: Any, dtype: Call, shape: Any, order: Any, axes: Any = None) -> Any:
    import numpy

    code = str(dtype.args[0])
    if 0 in shape and math.prod(filter(None, shape)) > _MOST_EMPTY_LISTS:
        raise ValueError(f"an empty array of shape {shape!r:.40}")
    if isinstance(data, list):
        # pickle lists an array of objects in C order, whatever order it had in memory.
        return numpy.fromiter(data, object, len(data)).reshape(shape).tolist()
    if code[0] in "Mm":
        dates = len(_bytes(data)) // numpy.dtype("M8").itemsize
        return numpy.full(dates, type("date", (Call,), {})()).reshape(shape).tolist()
    if code[0] not in _PLAIN_DTYPES or not code[1:].isdecimal():
        raise ValueError(f"an array of type {code:.20}")
    byte_order = ">" if dtype.state[1] == ">" else "<"
    array = numpy.frombuffer(_bytes(data), byte_order + code).reshape(shape, order=order)
    return array.transpose(axes).tolist() if axes else array.tolist()


def _bytes(data: Any) -> bytes | bytearray | memoryview:
    match data:
        case bytes() | bytearray() | memoryview():
            return data
        case Call(name="encode", args=(str(text), _)):
            return text.encode("latin-1")
        case Call(name="bytes" | "bytearray" | "py_buffer", args=args):
            return _bytes(args[0]) if args else b""
    raise ValueError("an array with no bytes")


def _arrow(parts: Any) -> Any:
    import pyarrow

    kind, length, _, offset, buffers, children, _ = parts
    array = pyarrow.Array.from_buffers(
        _arrow_type(kind),
        length,
        [None if buffer is None else pyarrow.py_buffer(_bytes(buffer)) for buffer in buffers],
        offset=offset,
        children=[_arrow(child) for child in children] or None,
    )
    array.validate(full=True)
    return array


def _arrow_type(kind: Call) -> Any:
    import pyarrow

    match kind.name, kind.args:
        case "type_for_alias", (str(alias),) if alias != "null":
            return pyarrow.type_for_alias(alias)
        case "field", (_, inner, *_):
            return _arrow_type(inner)
        case "list_", (inner, *_):
            return pyarrow.list_(_arrow_type(inner))
        case "large_list", (inner, *_):
            return pyarrow.large_list(_arrow_type(inner))
    raise ValueError(f"an Arrow array of type {kind.args!r:.40}")
