"""Attention's matrix product: a few rows of float32 times one panel of a KV page.

Unlike a linear layer's tile it can resume each row's sum, so a sum over several pages is one chain
of multiply-adds, in which a weight of zero changes nothing wherever it stands.
"""

from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils

from mtp_engine.cpu.kernels.memory import FLOAT, HALF, kernel, pointer_to, primitive
from mtp_engine.cpu.kernels.simd import (
    FLOATS,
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
from mtp_engine.cpu.kernels.tile import PANEL, TILE_ROWS

_CACHE_LINE = 64
_I64 = ir.IntType(64)


def _emit(builder: ir.IRBuilder, rows: int, itemsize: int, *operands: ir.Value) -> None:
    depth, x, x_stride, panel, out, out_stride, resumes, *ahead = operands

    def at(base: ir.Value, stride: ir.Value, index: int) -> ir.Value:
        return builder.add(base, builder.mul(stride, _I64(index)))

    def load(address: ir.Value) -> ir.Value:
        if itemsize == FLOAT:
            return emit_load(builder, address)
        return emit_widen_fp16(builder, builder.load(pointer_to(builder, address, SHORTS), align=1))

    step_bytes = PANEL * itemsize
    places = list(product(range(rows), range(2)))
    outputs = [at(at(out, out_stride, row), _I64(VECTOR_BYTES), half) for row, half in places]
    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in places]
    with builder.if_then(builder.icmp_signed("!=", resumes, _I64(0))):
        for total, output in zip(sums, outputs, strict=True):
            builder.store(emit_load(builder, output), total)
    inputs = [pointer_to(builder, at(x, x_stride, row), ir.FloatType()) for row in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        with builder.if_then(builder.icmp_signed("!=", ahead[0], _I64(0))):
            for stream, offset in product(ahead, range(0, step_bytes, _CACHE_LINE)):
                line = builder.add(at(stream, loop.index, step_bytes), _I64(offset))
                emit_prefetch(builder, line)
        step = at(panel, loop.index, step_bytes)
        halves = [load(at(step, _I64(LANES * itemsize), half)) for half in range(2)]
        for (row, half), total in zip(places, sums, strict=True):
            factor = emit_splat(builder, builder.load(builder.gep(inputs[row], [loop.index])))
            builder.store(emit_fma(builder, factor, halves[half], builder.load(total)), total)
    for total, output in zip(sums, outputs, strict=True):
        emit_store(builder, output, builder.load(total))


@primitive(types.void, *[types.int64] * 11)
def _any_rows(
    builder: ir.IRBuilder, rows: ir.Value, itemsize: ir.Value, *operands: ir.Value
) -> None:
    for size in (FLOAT, HALF):
        with builder.if_then(builder.icmp_signed("==", itemsize, _I64(size))):
            for count in range(1, TILE_ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", rows, _I64(count))):
                    _emit(builder, count, size, *operands)


@kernel
def multiply_page(
    rows: int,
    depth: int,
    x: tuple[int, int],
    panel: tuple[int, int],
    out: tuple[int, int],
    resumes: int,
    ahead: tuple[int, int],
) -> None:
    """Compute out = x @ panel, starting from what `out` held if it `resumes`.

    `x` and `out` are (address, stride in bytes), and `panel` is (address, FLOAT or HALF). `ahead`
    is two panels to prefetch, or zeros.
    """
    _any_rows(
        rows, panel[1], depth, x[0], x[1], panel[0], out[0], out[1], resumes, ahead[0], ahead[1]
    )
