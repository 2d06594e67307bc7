"""The one matrix product, shared by linear layers and attention.

A tile is up to `TILE_ROWS` rows of float32 times a panel of `PANEL` columns. The sums stay in
registers and the panel is widened to float32 as it streams past. Every sum runs over the depth in
order, so a row's result does not depend on which rows share its tile.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from mtp_engine.cpu.kernels.memory import FLOAT, call, kernel, pointer_to, primitive
from mtp_engine.cpu.kernels.simd import (
    FLOATS,
    I32,
    INTS,
    LANES,
    SHORTS,
    VECTOR_BYTES,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    emit_widen_fp16,
)

PANEL = 2 * LANES
PANEL_BYTES = PANEL * FLOAT
TILE_ROWS = 12 if LANES == 16 else 6
"""Two vectors of sums per row take three quarters of the registers."""

FP32, FP16, BF16 = range(3)
"""How a panel is stored. A bf16 panel has column j and column j + LANES in each 32-bit word."""

_UNROLL = 4
_CACHE_LINE = 64
_I64 = ir.IntType(64)


class _Operands(NamedTuple):
    """Addresses, and strides in bytes."""

    depth: ir.Value
    x: ir.Value
    x_stride: ir.Value
    panel: ir.Value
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
    first = _at(builder, base, offset, FLOATS if storage == FP32 else SHORTS)
    loaded = [builder.load(builder.gep(first, [I32(i)]), align=1) for i in range(2)]
    return loaded if storage == FP32 else [emit_widen_fp16(builder, half) for half in loaded]


def _emit_tile(builder: ir.IRBuilder, storage: int, rows: int, op: _Operands) -> None:
    def row_of(base: ir.Value, stride: ir.Value, row: int, half: int = 0) -> ir.Value:
        offset = builder.add(builder.mul(stride, _I64(row)), _I64(half * VECTOR_BYTES))
        return builder.add(base, offset)

    sums = {(r, h): cgutils.alloca_once(builder, FLOATS) for r in range(rows) for h in range(2)}
    for (_, half), total in sums.items():
        builder.store(emit_load(builder, row_of(op.bias, _I64(0), 0, half)), total)
    inputs = [row_of(op.x, op.x_stride, row) for row in range(rows)]
    step_bytes = PANEL_BYTES if storage == FP32 else PANEL_BYTES // 2
    panel_stride = op.panel_stride if storage == FP32 else _I64(step_bytes)

    def multiply(k: ir.Value) -> None:
        weights = _widen(builder, storage, op.panel, builder.mul(k, panel_stride))
        for row in range(rows):
            element = _at(builder, inputs[row], builder.mul(k, _I64(FLOAT)), ir.FloatType())
            x = emit_splat(builder, builder.load(element))
            for half, weight in enumerate(weights):
                total = sums[row, half]
                builder.store(emit_fma(builder, x, weight, builder.load(total)), total)

    def prefetch(k: ir.Value) -> None:
        start = _at(builder, op.ahead, builder.mul(k, op.ahead_stride), ir.IntType(8))
        for offset in range(0, _UNROLL * step_bytes, _CACHE_LINE):
            line = builder.gep(start, [_I64(offset)])
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))

    whole = builder.and_(op.depth, _I64(-_UNROLL))
    with cgutils.for_range_slice(builder, _I64(0), whole, _I64(_UNROLL)) as (k, _):
        prefetch(k)
        for step in range(_UNROLL):
            multiply(builder.add(k, _I64(step)))
    with cgutils.for_range_slice(builder, whole, op.depth, _I64(1)) as (k, _):
        multiply(k)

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
    for kind in (FP32, FP16, BF16):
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
    panel: tuple[int, int],
    bias: int,
    out: tuple[int, int],
    accumulate: int,
    ahead: tuple[int, int],
) -> None:
    """out = bias + x @ panel, added to what `out` held if `accumulate`.

    Pairs are (address, stride in bytes). `ahead` is prefetched, one stride per step of depth.
    """
    _any_tile(
        storage, rows, depth, x[0], x[1], panel[0], panel[1], bias,
        out[0], out[1], accumulate, ahead[0], ahead[1],
    )  # fmt: skip
