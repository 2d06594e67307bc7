"""The one matrix product, shared by linear layers and attention.

A tile is up to `TILE_ROWS` rows of float32 times a panel of `PANEL` columns. The sums stay in
registers and the panel is widened as it streams past. Every sum runs over the depth in order,
so a row's result does not depend on which rows share its tile.

A lone row has only two vectors of sums, and each multiply-add waits for the last. With narrow
vectors that is slower than memory, so such a row takes a pair of panels at once.
"""

from itertools import product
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
    SHORT_PAIRS,
    SHORTS,
    VECTOR_BYTES,
    emit_fma,
    emit_load,
    emit_pair_dot,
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

A step of an int8 panel takes two weights of each column, and two int16 of each row. A row's scale
follows its last step. The scales of the weights follow the panel's biases, group by group."""
GROUP = 64
"""Neighbouring int8 weights of one column that share a scale."""
_BYTE_PAIRS = ir.VectorType(ir.IntType(8), 2 * LANES)
_ELEMENTS = {FP32: FLOATS, FP16: SHORTS, BF16: SHORTS, INT8: _BYTE_PAIRS}
_ELEMENT_BYTES = {FP32: 4, FP16: 2, BF16: 2, INT8: 2}

PLANES = 4
"""Step k of a panel lies in plane k % PLANES, at place k // PLANES. With the planes far apart a
core reads that many streams at once, which gets more from memory than one does."""

PAIRS_PANELS = LANES == 8
"""Whether a lone row takes 16-bit panels in pairs."""

_CACHE_LINE = 64
_SCALES_AHEAD = 8 * PANEL_BYTES
_I64 = ir.IntType(64)
_Sums = dict[tuple[int, int], ir.Value]
"""By row and half of the panel: the variable that holds a vector of sums."""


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
    ahead_plane_stride: ir.Value
    ahead_stride: ir.Value
    panel_gap: ir.Value
    """From the first panel of a pair to the second, and from what is prefetched for each."""
    bias_gap: ir.Value


def _at(builder: ir.IRBuilder, base: ir.Value, offset: ir.Value, of: ir.Type) -> ir.Value:
    """Return a typed pointer `offset` bytes past an address."""
    start = pointer_to(builder, base, ir.IntType(8))
    return builder.bitcast(builder.gep(start, [offset]), of.as_pointer())


def _high_mask(builder: ir.IRBuilder) -> ir.Value:
    """Hide the constant: LLVM would use a blend, which takes a port from the multiply-adds."""
    bits = builder.asm(ir.FunctionType(I32, [I32]), "", "=r,0", [I32(-(1 << 16))], False)
    return emit_splat(builder, bits)


def _widen(
    builder: ir.IRBuilder, storage: int, base: ir.Value, offset: ir.Value, high: ir.Value
) -> list[ir.Value]:
    """Load one depth step of a panel as two vectors: of float32, or of pairs of int16."""
    if storage == BF16:
        pairs = builder.load(_at(builder, base, offset, INTS), align=1)
        halves = builder.shl(pairs, INTS(16)), builder.and_(pairs, high)
        return [builder.bitcast(half, FLOATS) for half in halves]
    first = _at(builder, base, offset, _ELEMENTS[storage])
    loaded = [builder.load(builder.gep(first, [I32(i)]), align=1) for i in range(2)]
    if storage == INT8:
        return [builder.sext(half, SHORT_PAIRS) for half in loaded]
    return loaded if storage == FP32 else [emit_widen_fp16(builder, half) for half in loaded]


def _row_of(builder: ir.IRBuilder, base: ir.Value, stride: ir.Value, row: int) -> ir.Value:
    return builder.add(base, builder.mul(stride, _I64(row)))


def _half_of(builder: ir.IRBuilder, address: ir.Value, half: int) -> ir.Value:
    return builder.add(address, _I64(half * VECTOR_BYTES))


class _Tile:
    """Writes the code for one kind of panel, and one number of rows or of panels."""

    def __init__(
        self, builder: ir.IRBuilder, storage: int, op: _Operands, rows: int = 1, panels: int = 1
    ) -> None:
        self._builder, self._storage, self._op, self._panels = builder, storage, op, panels
        self._inputs = [_row_of(builder, op.x, op.x_stride, row) for row in range(rows)]
        self._places = list(product(range(rows * panels), range(2)))
        self._high = _high_mask(builder)

    def emit(self) -> None:
        builder, op = self._builder, self._op
        sums = self._sum_integers() if self._storage == INT8 else self._sum_floats()
        outputs = {
            (row, half): _half_of(builder, _row_of(builder, op.out, op.out_stride, row), half)
            for row, half in self._places
        }
        with builder.if_then(builder.icmp_signed("!=", op.accumulate, _I64(0))):
            for place, total in sums.items():
                before = emit_load(builder, outputs[place])
                builder.store(builder.fadd(before, builder.load(total)), total)
        for place, total in sums.items():
            emit_store(builder, outputs[place], builder.load(total))

    def _sum_floats(self) -> _Sums:
        builder, op, sums = self._builder, self._op, self._zeros(FLOATS)
        for (row, half), total in sums.items():
            bias = _row_of(builder, op.bias, op.bias_gap, row // len(self._inputs))
            builder.store(emit_load(builder, _half_of(builder, bias, half)), total)
        places = builder.udiv(op.depth, _I64(PLANES))
        self._stream(_I64(0), places, sums)
        with cgutils.for_range(builder, builder.urem(op.depth, _I64(PLANES))) as loop:
            for panel in range(self._panels):
                self._step(places, loop.index, panel, sums)
        return sums

    def _sum_integers(self) -> _Sums:
        """Sum int8 products by group. A group's sums are exact, and too small to overflow."""
        builder, op, sums = self._builder, self._op, self._zeros(FLOATS)
        places = _I64(GROUP // 2 // PLANES)
        with cgutils.for_range(builder, builder.udiv(op.depth, _I64(GROUP // 2))) as group:
            exact = self._zeros(INTS)
            self._stream(builder.mul(group.index, places), places, exact)
            offset = builder.mul(builder.add(group.index, _I64(1)), _I64(PANEL_BYTES))
            scales = builder.add(op.bias, offset)
            emit_prefetch(builder, builder.add(scales, _I64(_SCALES_AHEAD)))
            for (row, half), total in sums.items():
                scale = emit_load(builder, _half_of(builder, scales, half))
                part = builder.sitofp(builder.load(exact[row, half]), FLOATS)
                builder.store(emit_fma(builder, part, scale, builder.load(total)), total)
        for (row, half), total in sums.items():
            scale = self._input(row, op.depth, ir.FloatType())
            bias = emit_load(builder, _half_of(builder, op.bias, half))
            builder.store(emit_fma(builder, builder.load(total), scale, bias), total)
        return sums

    def _zeros(self, vector: ir.Type) -> _Sums:
        sums = {place: cgutils.alloca_once(self._builder, vector) for place in self._places}
        for total in sums.values():
            self._builder.store(vector(None), total)
        return sums

    def _input(self, row: int, step: ir.Value, of: ir.Type) -> ir.Value:
        builder = self._builder
        element = _at(builder, self._inputs[row], builder.mul(step, _I64(FLOAT)), of)
        return emit_splat(builder, builder.load(element))

    def _stream(self, first: ir.Value, count: ir.Value, sums: _Sums) -> None:
        with cgutils.for_range(self._builder, count) as loop:
            place = self._builder.add(first, loop.index)
            for plane, panel in product(range(PLANES), range(self._panels)):
                self._prefetch(place, plane, panel)
                self._step(place, _I64(plane), panel, sums)

    def _step(self, place: ir.Value, plane: ir.Value, panel: int, sums: _Sums) -> None:
        builder, op = self._builder, self._op
        start = builder.add(op.panel, builder.mul(plane, op.plane_stride))
        start = _row_of(builder, start, op.panel_gap, panel)
        offset = builder.mul(place, op.panel_stride)
        weights = _widen(builder, self._storage, start, offset, self._high)
        step = builder.add(builder.mul(place, _I64(PLANES)), plane)
        for row in range(len(self._inputs)):
            x = self._input(row, step, I32 if self._storage == INT8 else ir.FloatType())
            for half, weight in enumerate(weights):
                total = builder.load(sums[row + panel, half])
                if self._storage == INT8:
                    total = emit_pair_dot(builder, builder.bitcast(x, SHORT_PAIRS), weight, total)
                else:
                    total = emit_fma(builder, x, weight, total)
                builder.store(total, sums[row + panel, half])

    def _prefetch(self, place: ir.Value, plane: int, panel: int) -> None:
        builder, op = self._builder, self._op
        start = _row_of(builder, op.ahead, op.ahead_plane_stride, plane)
        start = _row_of(builder, start, op.panel_gap, panel)
        first = _at(builder, start, builder.mul(place, op.ahead_stride), ir.IntType(8))
        for offset in range(0, PANEL * _ELEMENT_BYTES[self._storage], _CACHE_LINE):
            line = builder.gep(first, [_I64(offset)])
            emit_prefetch(builder, builder.ptrtoint(line, _I64))


@primitive(types.void, *[types.int64] * (2 + len(_Operands._fields)))
def _any_tile(builder: ir.IRBuilder, storage: ir.Value, rows: ir.Value, *rest: ir.Value) -> None:
    done = builder.append_basic_block("done")
    switch = builder.switch(builder.add(builder.mul(storage, _I64(TILE_ROWS)), rows), done)
    for kind in _ELEMENTS:
        for count in range(1, TILE_ROWS + 1):
            block = builder.append_basic_block()
            switch.add_case(_I64(kind * TILE_ROWS + count), block)
            builder.position_at_end(block)
            _Tile(builder, kind, _Operands(*rest), rows=count).emit()
            builder.branch(done)
    builder.position_at_end(done)


@primitive(types.void, *[types.int64] * (1 + len(_Operands._fields)))
def _any_pair(builder: ir.IRBuilder, storage: ir.Value, *rest: ir.Value) -> None:
    for kind in (FP16, BF16):
        with builder.if_then(builder.icmp_signed("==", storage, _I64(kind))):
            _Tile(builder, kind, _Operands(*rest), panels=2).emit()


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
    ahead: tuple[int, int, int],
) -> None:
    """Compute out = bias + x @ panel, added to what `out` held if `accumulate`.

    Pairs are (address, stride in bytes), and a panel is (address, plane stride, place stride).
    `ahead` is a panel to prefetch meanwhile.
    """
    _any_tile(
        storage, rows, depth, x[0], x[1], panel[0], panel[1], panel[2], bias,
        out[0], out[1], accumulate, ahead[0], ahead[1], ahead[2], 0, 0,
    )  # fmt: skip


@kernel
def multiply_pair(
    storage: int,
    depth: int,
    x: int,
    panel: tuple[int, int, int],
    bias: int,
    out: tuple[int, int],
    accumulate: int,
    ahead: int,
    gaps: tuple[int, int],
) -> None:
    """Multiply one row by two 16-bit panels, giving two rows of `out`.

    `gaps` lead from the first panel and its bias to the second's.
    """
    _any_pair(
        storage, depth, x, 0, panel[0], panel[1], panel[2], bias,
        out[0], out[1], accumulate, ahead, panel[1], panel[2], gaps[0], gaps[1],
    )  # fmt: skip
