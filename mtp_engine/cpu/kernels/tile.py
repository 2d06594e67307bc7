"""The matrix product of linear layers.

A tile is up to `TILE_ROWS` rows times a panel of `PANEL` columns. The sums stay in registers as
the panel streams past. Every sum runs over the depth in order, so a row's result does not depend
on which rows share its tile. The code for each kind of panel is compiled when it is first needed.

A lone row has only two vectors of sums, and each multiply-add waits for the last. With narrow
vectors that is slower than memory, so such a row takes a pair of panels at once.
"""

from collections.abc import Set
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic

from mtp_engine.cpu.kernels import dot
from mtp_engine.cpu.kernels.memory import FLOAT, kernel, pointer_to, primitive, source_digest
from mtp_engine.cpu.kernels.simd import (
    FEATURES,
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

FP32, FP16, BF16, BF16_PAIRS, INT8, W8A8 = range(6)
"""How a panel is stored. A step takes 32 bits of each row, and as many weights of each column.

FP32, FP16 and BF16 take rows of float32. BF16 has column j and column j + LANES in each 32-bit
word. BF16_PAIRS takes rows of bfloat16, INT8 of int16, and W8A8 of int8. The scales of int8
weights follow the panel's biases, group by group."""
GROUP = 64
"""Neighbouring int8 weights of one column, or int8 inputs, that share a scale."""
DOTS = {BF16_PAIRS: dot.BFLOAT_PAIRS, INT8: dot.SHORT_PAIRS, W8A8: dot.BYTE_QUADS}
GROUP_STEPS = {BF16_PAIRS: GROUP // 2, INT8: GROUP // 2, W8A8: GROUP // 4}
GROUP_BYTES = {BF16_PAIRS: 2 * GROUP, INT8: 2 * GROUP, W8A8: GROUP + 2 * FLOAT}
"""Rounded rows lie as [group, row, GROUP_BYTES], so that one register addresses a tile's rows.

In W8A8 a group ends with its scale and its `Dot.offset` start. In INT8 one more holds the scale."""
_BYTE_PAIRS = ir.VectorType(ir.IntType(8), 2 * LANES)
_ELEMENTS = {
    FP32: FLOATS,
    FP16: SHORTS,
    BF16: SHORTS,
    BF16_PAIRS: INTS,
    INT8: _BYTE_PAIRS,
    W8A8: INTS,
}
_ELEMENT_BYTES = {FP32: 4, FP16: 2, BF16: 2, BF16_PAIRS: 4, INT8: 2, W8A8: 4}

PLANES = 4
"""Step k of a panel lies in plane k % PLANES, at place k // PLANES. With the planes far apart a
core reads that many streams at once, which gets more from memory than one does."""

PAIRS_PANELS = LANES == 8
"""Whether a lone row takes panels in pairs."""
PAIRED = (FP16, BF16, BF16_PAIRS)
"""The kinds of panel for which that pays."""

_CACHE_LINE = 64
_SCALES_AHEAD = 8 * PANEL_BYTES
_I64 = ir.IntType(64)
_Sums = dict[tuple[int, int], ir.Value]
"""By row and half of the panel: the variable that holds a vector of sums."""


def tile_rows(storage: int) -> int:
    """Return the most rows of a tile. W8A8 is so fast that spilling its float sums shows."""
    return min(TILE_ROWS, 8) if storage == W8A8 else TILE_ROWS


class Operands(NamedTuple):
    """Addresses, and strides in bytes."""

    rows: ir.Value
    """0 stands for one row times a pair of panels."""
    depth: ir.Value
    x: ir.Value
    x_stride: ir.Value
    """Between rows, or between groups if the rows are rounded."""
    panel: ir.Value
    plane_stride: ir.Value
    bias: ir.Value
    out: ir.Value
    out_stride: ir.Value
    accumulate: ir.Value
    ahead: ir.Value
    ahead_stride: ir.Value
    panel_gap: ir.Value
    """From the first panel of a pair to the second, and from what is prefetched for each."""
    bias_gap: ir.Value


def _at(builder: ir.IRBuilder, base: ir.Value, offset: ir.Value, of: ir.Type) -> ir.Value:
    """Return a typed pointer `offset` bytes past an address."""
    start = pointer_to(builder, base, ir.IntType(8))
    return builder.bitcast(builder.gep(start, [offset]), of.as_pointer())


def _widen(
    builder: ir.IRBuilder, storage: int, base: ir.Value, offset: ir.Value, high: ir.Value
) -> list[ir.Value]:
    """Load one depth step of a panel as two vectors: of float32, or of a dot product's operands."""
    if storage == BF16:
        pairs = builder.load(_at(builder, base, offset, INTS), align=1)
        return dot.widen_bfloats(builder, pairs, high)
    first = _at(builder, base, offset, _ELEMENTS[storage])
    loaded = [builder.load(builder.gep(first, [I32(i)]), align=1) for i in range(2)]
    if storage == INT8:
        shorts = ir.VectorType(ir.IntType(16), 2 * LANES)
        return [builder.bitcast(builder.sext(half, shorts), INTS) for half in loaded]
    return [emit_widen_fp16(builder, half) for half in loaded] if storage == FP16 else loaded


def _row_of(builder: ir.IRBuilder, base: ir.Value, stride: ir.Value, row: int) -> ir.Value:
    return builder.add(base, builder.mul(stride, _I64(row)))


def _half_of(builder: ir.IRBuilder, address: ir.Value, half: int) -> ir.Value:
    return builder.add(address, _I64(half * VECTOR_BYTES))


class _Tile:
    """Writes the code for one kind of panel, and one number of rows or of panels."""

    def __init__(
        self, builder: ir.IRBuilder, storage: int, form: dot.Dot | None, op: Operands, rows: int
    ) -> None:
        rows, panels = (rows, 1) if rows else (1, 2)
        self._builder, self._storage, self._op, self._panels = builder, storage, op, panels
        self._dot, self._rows = form, rows
        self._places = list(product(range(rows * panels), range(2)))
        self._high = dot.high_mask(builder)

    def emit(self) -> None:
        builder, op = self._builder, self._op
        outputs = {
            (row, half): _half_of(builder, _row_of(builder, op.out, op.out_stride, row), half)
            for row, half in self._places
        }
        for address in outputs.values():
            emit_prefetch(builder, address)
        sums = self._sum_integers() if self._storage in (INT8, W8A8) else self._sum_floats()
        with builder.if_then(builder.icmp_signed("!=", op.accumulate, _I64(0))):
            for place, total in sums.items():
                before = emit_load(builder, outputs[place])
                builder.store(builder.fadd(before, builder.load(total)), total)
        for place, total in sums.items():
            emit_store(builder, outputs[place], builder.load(total))

    def _sum_floats(self) -> _Sums:
        builder, op, sums = self._builder, self._op, self._zeros(FLOATS)
        for (row, half), total in sums.items():
            bias = _row_of(builder, op.bias, op.bias_gap, row // self._rows)
            builder.store(emit_load(builder, _half_of(builder, bias, half)), total)
        if self._dot:
            with cgutils.for_range(builder, self._groups()) as group:
                self._sum_group(group.index, sums)
            return sums
        places = builder.udiv(op.depth, _I64(PLANES))
        self._stream(_I64(0), places, op.x, sums)
        with cgutils.for_range(builder, builder.urem(op.depth, _I64(PLANES))) as loop:
            step = builder.add(builder.mul(places, _I64(PLANES)), loop.index)
            for panel in range(self._panels):
                self._step(places, loop.index, panel, (op.x, step), sums)
        return sums

    def _sum_integers(self) -> _Sums:
        """Sum int8 products by group. A group's sums are exact, and too small to overflow."""
        builder, op = self._builder, self._op
        sums = self._zeros(FLOATS)
        with cgutils.for_range(builder, self._groups()) as group:
            exact, x = self._zeros(INTS), self._inputs_of(group.index)
            end = _I64(GROUP_STEPS[self._storage])
            if self._dot and self._dot.offset:
                for (row, _), total in exact.items():
                    builder.store(self._input(x, row, builder.add(end, _I64(1)), I32), total)
            self._sum_group(group.index, exact)
            offset = builder.mul(builder.add(group.index, _I64(1)), _I64(PANEL_BYTES))
            scales = builder.add(op.bias, offset)
            for line in range(0, PANEL_BYTES, _CACHE_LINE):
                emit_prefetch(builder, builder.add(scales, _I64(_SCALES_AHEAD + line)))
            by_half = [emit_load(builder, _half_of(builder, scales, half)) for half in range(2)]
            for (row, half), total in sums.items():
                part = builder.sitofp(builder.load(exact[row, half]), FLOATS)
                if self._storage == W8A8:
                    part = builder.fmul(part, self._input(x, row, end, ir.FloatType()))
                builder.store(emit_fma(builder, part, by_half[half], builder.load(total)), total)
        for (row, half), total in sums.items():
            scale = FLOATS(1.0)
            if self._storage == INT8:
                scale = self._input(self._inputs_of(self._groups()), row, _I64(0), ir.FloatType())
            bias = emit_load(builder, _half_of(builder, op.bias, half))
            builder.store(emit_fma(builder, builder.load(total), scale, bias), total)
        return sums

    def _zeros(self, vector: ir.Type) -> _Sums:
        builder = self._builder
        sums = {place: cgutils.alloca_once(builder, vector) for place in self._places}
        for total in sums.values():
            builder.store(vector(None), total)
        return sums

    def _groups(self) -> ir.Value:
        return self._builder.udiv(self._op.depth, _I64(GROUP_STEPS[self._storage]))

    def _inputs_of(self, group: ir.Value) -> ir.Value:
        return self._builder.add(self._op.x, self._builder.mul(group, self._op.x_stride))

    def _input(self, x: ir.Value, row: int, step: ir.Value, of: ir.Type) -> ir.Value:
        builder, offset = self._builder, self._builder.mul(step, _I64(FLOAT))
        if self._dot:
            offset = builder.add(offset, _I64(row * GROUP_BYTES[self._storage]))
        else:
            x = _row_of(builder, x, self._op.x_stride, row)
        return emit_splat(builder, builder.load(_at(builder, x, offset, of)))

    def _sum_group(self, group: ir.Value, sums: _Sums) -> None:
        places = _I64(GROUP_STEPS[self._storage] // PLANES)
        self._stream(self._builder.mul(group, places), places, self._inputs_of(group), sums)

    def _stream(self, first: ir.Value, count: ir.Value, x: ir.Value, sums: _Sums) -> None:
        """Add the products at `count` places. `x` is the input of the first."""
        builder = self._builder
        with cgutils.for_range(builder, count) as loop:
            place = builder.add(first, loop.index)
            for plane, panel in product(range(PLANES), range(self._panels)):
                step = builder.add(builder.mul(loop.index, _I64(PLANES)), _I64(plane))
                self._prefetch(place, plane, panel)
                self._step(place, _I64(plane), panel, (x, step), sums)

    def _step(
        self,
        place: ir.Value,
        plane: ir.Value,
        panel: int,
        x: tuple[ir.Value, ir.Value],
        sums: _Sums,
    ) -> None:
        builder, op = self._builder, self._op
        start = builder.add(op.panel, builder.mul(plane, op.plane_stride))
        start = _row_of(builder, start, op.panel_gap, panel)
        offset = builder.mul(place, _I64(PANEL * _ELEMENT_BYTES[self._storage]))
        weights = _widen(builder, self._storage, start, offset, self._high)
        for row in range(self._rows):
            value = self._input(x[0], row, x[1], I32 if self._dot else ir.FloatType())
            for half, weight in enumerate(weights):
                total = builder.load(sums[row + panel, half])
                total = (self._dot or emit_fma)(builder, value, weight, total)
                builder.store(total, sums[row + panel, half])

    def _prefetch(self, place: ir.Value, plane: int, panel: int) -> None:
        builder, op = self._builder, self._op
        start = _row_of(builder, op.ahead, op.plane_stride, plane)
        start = _row_of(builder, start, op.panel_gap, panel)
        first = _at(builder, start, builder.mul(place, op.ahead_stride), ir.IntType(8))
        for offset in range(0, PANEL * _ELEMENT_BYTES[self._storage], _CACHE_LINE):
            line = builder.gep(first, [_I64(offset)])
            emit_prefetch(builder, builder.ptrtoint(line, _I64))


def emit_tiles(builder: ir.IRBuilder, storage: int, features: Set[str], op: Operands) -> None:
    """Write the code for one kind of panel and any number of rows, for a CPU with `features`."""
    form = dot.best_dot(DOTS[storage], features) if storage in DOTS else None
    done = builder.append_basic_block("done")
    switch = builder.switch(op.rows, done)
    for rows in range(0 if PAIRS_PANELS and storage in PAIRED else 1, tile_rows(storage) + 1):
        block = builder.append_basic_block()
        switch.add_case(_I64(rows), block)
        builder.position_at_end(block)
        _Tile(builder, storage, form, op, rows).emit()
        builder.branch(done)
    builder.position_at_end(done)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _tiles(context: Any, storage: Any, operands: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        fields = (builder.gep(values[1], [I32(i)]) for i in range(len(Operands._fields)))
        op = Operands(*map(builder.load, fields))
        emit_tiles(builder, storage.literal_value, FEATURES, op)
        return context.get_dummy_value()

    return types.void(storage, operands), generate


_OPERAND_TYPES = [types.int64] * len(Operands._fields)
_DIGEST = f"{source_digest()} {sorted(FEATURES)}"
_TABLE_NAME = "mtp_engine_tiles"
_TABLE = np.zeros(len(_ELEMENTS), np.int64)
"""Where the code for each kind of panel is. Kernels that call through this compile none of it."""
binding.add_symbol(_TABLE_NAME, _TABLE.ctypes.data)


@cache
def compile_tiles(storage: int) -> object:
    """Make a kind of panel ready to multiply. The result is cached, which keeps its code alive."""
    digest = _DIGEST

    def tiles(operands: Any) -> None:
        _tiles(storage, operands)
        _ = digest

    tiles.__qualname__ += f"_{storage}_x{LANES}"  # gives each its own cache files
    compiled = cfunc(types.void(types.CPointer(types.int64)), cache=True)(tiles)
    _TABLE[storage] = compiled.address
    return compiled


@primitive(types.void, types.int64, *_OPERAND_TYPES)
def _call_tiles(builder: ir.IRBuilder, storage: ir.Value, *operands: ir.Value) -> None:
    table = builder.module.globals.get(_TABLE_NAME) or ir.GlobalVariable(
        builder.module, ir.ArrayType(_I64, len(_TABLE)), _TABLE_NAME
    )
    code = builder.load(builder.gep(table, [I32(0), storage]))
    # As stack arguments, Numba's wrapper would copy them as vectors, which stalls store forwarding.
    array = cgutils.alloca_once(builder, _I64, len(operands))
    for index, operand in enumerate(operands):
        builder.store(operand, builder.gep(array, [I32(index)]))
    builder.call(pointer_to(builder, code, ir.FunctionType(ir.VoidType(), [array.type])), [array])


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
    """Compute out = bias + x @ panel, added to what `out` held if `accumulate`.

    Pairs are (address, stride in bytes), and a panel's stride is that of its planes. `ahead` is
    where to prefetch meanwhile in the first plane, and how far to move on at each place.
    """
    _call_tiles(
        storage, rows, depth, x[0], x[1], panel[0], panel[1], bias,
        out[0], out[1], accumulate, ahead[0], ahead[1], 0, 0,
    )  # fmt: skip


@kernel
def multiply_pair(
    storage: int,
    depth: int,
    x: tuple[int, int],
    panel: tuple[int, int],
    bias: int,
    out: tuple[int, int],
    accumulate: int,
    ahead: tuple[int, int],
    gaps: tuple[int, int],
) -> None:
    """Multiply one row by two `PAIRED` panels, giving two rows of `out`.

    `gaps` lead from the first panel and its bias to the second's.
    """
    _call_tiles(
        storage, 0, depth, x[0], x[1], panel[0], panel[1], bias,
        out[0], out[1], accumulate, ahead[0], ahead[1], gaps[0], gaps[1],
    )  # fmt: skip
