"""The one matrix product, shared by linear layers and attention.

A tile is up to `TILE_ROWS` rows of float32 times a panel of `PANEL` columns. The sums stay in
registers and the panel is widened to float32 as it streams past. Every sum runs over the depth in
order, so a row's result does not depend on which rows share its tile.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from mtp_engine.cpu.kernels.memory import FLOAT, kernel, pointer_to, primitive
from mtp_engine.cpu.kernels.simd import (
    FLOATS,
    I32,
    INTS,
    LANES,
    SHORTS,
    VECTOR_BYTES,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    emit_widen_fp16,
)

PANEL = 2 * LANES
PANEL_BYTES = PANEL * FLOAT
TILE_ROWS = 12 if LANES == 16 else 6
"""Two vectors of sums per row take three quarters of the registers."""

FP32, FP16, BF16, INT8 = range(4)
"""How a panel is stored. A bf16 panel has column j and column j + LANES in each 32-bit word.
An int8 panel has a scale for each column, after its biases and applying to them too."""
_ELEMENTS = {FP32: FLOATS, FP16: SHORTS, BF16: SHORTS, INT8: ir.VectorType(ir.IntType(8), LANES)}
_ELEMENT_BYTES = {FP32: 4, FP16: 2, BF16: 2, INT8: 1}

PLANES = 4
"""Step k of a panel lies in plane k % PLANES, at place k // PLANES. With the planes far apart a
core reads that many streams at once, which gets more from memory than one does."""

_CACHE_LINE = 64
_I64 = ir.IntType(64)


class _Operands(NamedTuple):
    """Addresses, and strides in bytes."""

    depth: ir.Value
    x: ir.Value
    x_stride: ir.Value
    panel: ir.Value
    plane_stride: ir.Value
    panel_stride: ir.Value
    bias: ir.Value
    out: ir.Value
    out_stride: ir.Value
    accumulate: ir.Value
    ahead: ir.Value
    ahead_stride: ir.Value


def _at(builder: ir.IRBuilder, base: ir.Value, offset: ir.Value, of: ir.Type) -> ir.Value:
    """A typed pointer `offset` bytes past an address."""
    start = pointer_to(builder, base, ir.IntType(8))
    return builder.bitcast(builder.gep(start, [offset]), of.as_pointer())


def _widen(builder: ir.IRBuilder, storage: int, base: ir.Value, offset: ir.Value) -> list[ir.Value]:
    """One depth step of a panel, as two float32 vectors."""
    if storage == BF16:
        pairs = builder.load(_at(builder, base, offset, INTS), align=1)
        halves = builder.shl(pairs, INTS(16)), builder.and_(pairs, INTS(-(1 << 16)))
        return [builder.bitcast(half, FLOATS) for half in halves]
    first = _at(builder, base, offset, _ELEMENTS[storage])
    loaded = [builder.load(builder.gep(first, [I32(i)]), align=1) for i in range(2)]
    if storage == INT8:
        return [builder.sitofp(half, FLOATS) for half in loaded]
    return loaded if storage == FP32 else [emit_widen_fp16(builder, half) for half in loaded]


def _emit_tile(builder: ir.IRBuilder, storage: int, rows: int, op: _Operands) -> None:
    def row_of(base: ir.Value, stride: ir.Value, row: int, half: int = 0) -> ir.Value:
        offset = builder.add(builder.mul(stride, _I64(row)), _I64(half * VECTOR_BYTES))
        return builder.add(base, offset)

    sums = {(r, h): cgutils.alloca_once(builder, FLOATS) for r in range(rows) for h in range(2)}
    for (_, half), total in sums.items():
        builder.store(emit_load(builder, row_of(op.bias, _I64(0), 0, half)), total)
    inputs = [row_of(op.x, op.x_stride, row) for row in range(rows)]
    step_bytes = PANEL * _ELEMENT_BYTES[storage]

    def multiply(place: ir.Value, plane: ir.Value) -> None:
        start = builder.add(op.panel, builder.mul(plane, op.plane_stride))
        weights = _widen(builder, storage, start, builder.mul(place, op.panel_stride))
        k = builder.add(builder.mul(place, _I64(PLANES)), plane)
        for row in range(rows):
            element = _at(builder, inputs[row], builder.mul(k, _I64(FLOAT)), ir.FloatType())
            x = emit_splat(builder, builder.load(element))
            for half, weight in enumerate(weights):
                total = sums[row, half]
                builder.store(emit_fma(builder, x, weight, builder.load(total)), total)

    def prefetch(place: ir.Value, plane: int) -> None:
        start = row_of(op.ahead, op.plane_stride, plane)
        first = _at(builder, start, builder.mul(place, op.ahead_stride), ir.IntType(8))
        for offset in range(0, step_bytes, _CACHE_LINE):
            line = builder.gep(first, [_I64(offset)])
            emit_prefetch(builder, builder.ptrtoint(line, _I64))

    places = builder.udiv(op.depth, _I64(PLANES))
    with cgutils.for_range(builder, places) as loop:
        for plane in range(PLANES):
            prefetch(loop.index, plane)
            multiply(loop.index, _I64(plane))
    with cgutils.for_range(builder, builder.urem(op.depth, _I64(PLANES))) as loop:
        multiply(places, loop.index)

    if storage == INT8:
        for (_, half), total in sums.items():
            scale = emit_load(builder, row_of(op.bias, _I64(PANEL_BYTES), 1, half))
            builder.store(builder.fmul(scale, builder.load(total)), total)
    outputs = {place: row_of(op.out, op.out_stride, *place) for place in sums}
    with builder.if_then(builder.icmp_signed("!=", op.accumulate, _I64(0))):
        for place, total in sums.items():
            before = emit_load(builder, outputs[place])
            builder.store(builder.fadd(before, builder.load(total)), total)
    for place, total in sums.items():
        emit_store(builder, outputs[place], builder.load(total))


@primitive(types.void, *[types.int64] * (2 + len(_Operands._fields)))
def _any_tile(builder: ir.IRBuilder, storage: ir.Value, rows: ir.Value, *rest: ir.Value) -> None:
    done = builder.append_basic_block("done")
    switch = builder.switch(builder.add(builder.mul(storage, _I64(TILE_ROWS)), rows), done)
    for kind in _ELEMENTS:
        for count in range(1, TILE_ROWS + 1):
            block = builder.append_basic_block()
            switch.add_case(_I64(kind * TILE_ROWS + count), block)
            builder.position_at_end(block)
            _emit_tile(builder, kind, count, _Operands(*rest))
            builder.branch(done)
    builder.position_at_end(done)


@kernel
def multiply_tile(
    storage: int,
    rows: int,
    depth: int,
    x: tuple[int, int],
    panel: tuple[int, int, int],
    bias: int,
    out: tuple[int, int],
    accumulate: int,
    ahead: tuple[int, int],
) -> None:
    """out = bias + x @ panel, added to what `out` held if `accumulate`.

    Pairs are (address, stride in bytes), and the panel is (address, plane stride, place stride).
    `ahead` is prefetched as if it were a panel with a place stride of its own.
    """
    _any_tile(
        storage, rows, depth, x[0], x[1], panel[0], panel[1], panel[2], bias,
        out[0], out[1], accumulate, ahead[0], ahead[1],
    )  # fmt: skip
