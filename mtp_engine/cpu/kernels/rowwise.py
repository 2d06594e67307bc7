"""Operations on one row at a time: RMS norm, copy and rounding for a dot product."""

from typing import Any

import numpy as np

from mtp_engine.cpu.kernels.memory import FLOAT, Record, floats, integer, kernel, layout, words
from mtp_engine.cpu.kernels.simd import (
    LANES,
    absolute,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store_bfloats,
    store_bytes,
    store_shorts,
)
from mtp_engine.cpu.kernels.tile import BF16_PAIRS, GROUP, INT8, W8A8

ROWWISE = layout(
    "kind", "rows", "x", "x_stride", "out", "out_stride", "size", "weight", "sources",
    "storage", "row_bytes", reals=("eps",),
)  # fmt: skip
"""With `storage` a row is rounded for such a panel, as `GROUP_BYTES` describes. With only
`weight` it is normed, and otherwise it is copied. With `sources`, output row i
comes from row sources[i]."""

ROWS_PER_TASK = 8


@kernel
def count_rows(op: Record) -> int:
    return int((integer(op.rows, 0) + ROWS_PER_TASK - 1) // ROWS_PER_TASK)


@kernel
def rms_norm(source: int, weight: int, out: int, size: int, eps: Any) -> None:
    x, scale, y = floats(source), floats(weight), floats(out)
    whole = size - size % LANES
    squares = splat(0.0)
    for i in range(0, whole, LANES):
        part = load(source + i * FLOAT)
        squares = squares + part * part
    total = lane_sum(squares)
    for i in range(whole, size):
        total += x[i] * x[i]
    factor = np.float32(1.0) / np.sqrt(total / np.float32(size) + eps)
    for i in range(size):
        y[i] = x[i] * factor * scale[i]


@kernel
def copy(source: int, out: int, size: int) -> None:
    x, y = floats(source), floats(out)
    for i in range(size):
        y[i] = x[i]


@kernel
def _round_bfloats(op: Record, source: int, out: int) -> None:
    """Whole groups are read, here and below: activations have zeros past their last column."""
    for first in range(0, op.size, GROUP):
        for i in range(0, GROUP, LANES):
            store_bfloats(out + 2 * i, load(source + (first + i) * FLOAT))
        out += op.out_stride


@kernel
def _gained(source: int, gains: int, index: int) -> Any:
    return load(source + index * FLOAT) * load(gains + index * FLOAT)


@kernel
def _round_shorts(op: Record, source: int, out: int) -> None:
    """Write a row times its gains as int16, and then its scale."""
    gains, largest, spoiled = op.weight, splat(1e-30), splat(0.0)
    for i in range(0, op.size, LANES):
        part = _gained(source, gains, i)
        largest = maximum(largest, absolute(part))
        spoiled = spoiled + part * splat(0.0)  # a NaN must reach the output, as it does in floats
    scale = lane_max(largest) / np.float32(32767) + lane_sum(spoiled)
    factor = splat(np.float32(1.0) / scale)
    for first in range(0, op.size, GROUP):
        for i in range(0, GROUP, LANES):
            store_shorts(out + 2 * i, _gained(source, gains, first + i) * factor)
        out += op.out_stride
    floats(out)[0] = scale


@kernel
def _round_bytes(op: Record, source: int, out: int) -> None:
    """Write each group of a row times its gains as int8, its scale, and -128 times its sum."""
    gains, stride, groups = op.weight, op.out_stride, (op.size + GROUP - 1) // GROUP
    for group in range(groups):
        largest = splat(1e-30)
        for i in range(0, GROUP, LANES):
            largest = maximum(largest, absolute(_gained(source, gains, group * GROUP + i)))
        floats(out + group * stride + GROUP)[0] = lane_max(largest) * np.float32(1 / 127)
    for group in range(groups):  # in a second loop, the CPU overlaps more groups
        end = out + group * stride + GROUP
        factor, total = splat(np.float32(1.0) / floats(end)[0]), splat(0.0)
        for i in range(0, GROUP, LANES):
            part = _gained(source, gains, group * GROUP + i) * factor
            total = total + store_bytes(end - GROUP + i, part)
        levels = lane_sum(total)
        if np.isnan(levels):
            floats(end)[0] = levels
        else:
            words(end)[1] = -128 * np.int32(levels)


@kernel
def run_rowwise(op: Record, task: int) -> None:
    first = task * ROWS_PER_TASK
    for row in range(first, min(first + ROWS_PER_TASK, integer(op.rows, 0))):
        source = op.x + (integer(op.sources, row) if op.sources else row) * op.x_stride
        out = op.out + row * (op.row_bytes or op.out_stride)
        if op.storage == BF16_PAIRS:
            _round_bfloats(op, source, out)
        elif op.storage == INT8:
            _round_shorts(op, source, out)
        elif op.storage == W8A8:
            _round_bytes(op, source, out)
        elif op.weight:
            rms_norm(source, op.weight, out, op.size, op.eps)
        else:
            copy(source, out, op.size)
