"""Operations on one row at a time: RMS norm, copy and rounding to int16."""

from typing import Any

import numpy as np

from mtp_engine.cpu.kernels.memory import FLOAT, Record, floats, integer, kernel, layout
from mtp_engine.cpu.kernels.simd import (
    LANES,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store_shorts,
)

ROWWISE = layout(
    "kind", "rows", "x", "x_stride", "out", "out_stride", "size", "weight", "sources", "pairs",
    reals=("eps",),
)  # fmt: skip
"""With `pairs` a row is rounded, with only `weight` it is normed, and otherwise it is copied.
With `sources`, output row i comes from row sources[i]."""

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
def _round(source: int, gains: int, out: int, size: int, pairs: int) -> None:
    """Write a row times its gains as int16, followed after `pairs` of them by its scale.

    Whole vectors are read: activations have zeros past their last column.
    """
    largest, spoiled = splat(1e-30), splat(0.0)
    for i in range(0, size, LANES):
        part = load(source + i * FLOAT) * load(gains + i * FLOAT)
        largest = maximum(largest, maximum(part, splat(0.0) - part))
        spoiled = spoiled + part * splat(0.0)  # a NaN must reach the output, as it does in floats
    scale = lane_max(largest) / np.float32(32767) + lane_sum(spoiled)
    factor = splat(np.float32(1.0) / scale)
    for i in range(0, size, LANES):
        store_shorts(out + 2 * i, load(source + i * FLOAT) * load(gains + i * FLOAT) * factor)
    floats(out)[pairs] = scale


@kernel
def run_rowwise(op: Record, task: int) -> None:
    first = task * ROWS_PER_TASK
    for row in range(first, min(first + ROWS_PER_TASK, integer(op.rows, 0))):
        source = op.x + (integer(op.sources, row) if op.sources else row) * op.x_stride
        out = op.out + row * op.out_stride
        if op.pairs:
            _round(source, op.weight, out, op.size, op.pairs)
        elif op.weight:
            rms_norm(source, op.weight, out, op.size, op.eps)
        else:
            copy(source, out, op.size)
