"""Raw addresses in compiled code: views, records and atomics.

Kernels take addresses rather than arrays, so that a whole forward pass can be a table of integers
which any thread may pick up without Python.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

FLOAT, HALF = 4, 2
"""Bytes in a float32 and in a float16."""

F = TypeVar("F", bound=Callable[..., Any])
Record = Any
"""A Numba record: one element of a structured array, with its fields as attributes."""

int64 = cast(Callable[[int], int], np.int64)
"""Hides that an argument is a constant, for each of which Numba would compile the callee anew."""


def source_digest(folder: Path = Path(__file__).parent) -> str:
    """Hash the Python files under a folder, by default the kernels.

    Numba's disk cache watches only a function's own file, but its key covers a closure's values.
    """
    sources = b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()


def kernel(function: F) -> F:
    """Compile a function that only other kernels call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(F, njit(function, error_model="numpy", **options))


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *values)`, which writes LLVM IR, into a function for kernels."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], strict=True)
            converted = [
                context.cast(builder, value, actual, wanted)
                for (value, actual), wanted in zip(given, parameters, strict=True)
            ]
            value = emit(builder, *converted)
            return context.get_dummy_value() if result is types.void else value

        def typer(context: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        typer.__name__ = emit.__name__
        return cast(Callable[..., Any], intrinsic(typer))

    return define


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C library function, declaring it on first use."""
    declared = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result, [value.type for value in values]), name
    )
    return builder.call(declared, values)


def pointer_to(builder: ir.IRBuilder, address: ir.Value, target: ir.Type) -> ir.Value:
    return builder.inttoptr(address, target.as_pointer())


@primitive(types.CPointer(types.float32), types.int64)
def floats(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """View `address` as a float32 array. Indexing it is not checked."""
    return pointer_to(builder, address, ir.FloatType())


@primitive(types.CPointer(types.int32), types.int64)
def words(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """View `address` as an int32 array. Indexing it is not checked."""
    return pointer_to(builder, address, ir.IntType(32))


@primitive(types.CPointer(types.int16), types.int64)
def shorts(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """View `address` as an int16 array. Indexing it is not checked."""
    return pointer_to(builder, address, ir.IntType(16))


@primitive(types.int64, types.int64, types.int64)
def integer(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
    """Load element `index` of the int64 array at `address`."""
    return builder.load(builder.gep(pointer_to(builder, address, address.type), [index]))


def _record(context: Any, address: Any, layout: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(layout.dtype))

    return layout.dtype(types.int64, layout), generate


record = intrinsic(_record)
"""record(address, layout): the record of that layout at that address."""


def layout(*integers: str, reals: tuple[str, ...] = ()) -> np.dtype[Any]:
    """Define a record type of int64 fields, then float32 ones."""
    return np.dtype([*((name, np.int64) for name in integers), *((n, np.float32) for n in reals)])


@primitive(types.int64, types.int64)
def atomic_load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(pointer_to(builder, address, address.type), "acquire", 8)


@primitive(types.void, types.int64, types.int64)
def atomic_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, pointer_to(builder, address, value.type), "release", 8)


@primitive(types.int64, types.int64, types.int64)
def atomic_add(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
    """Add, and return the value from before."""
    return builder.atomic_rmw("add", pointer_to(builder, address, value.type), value, "acq_rel")
