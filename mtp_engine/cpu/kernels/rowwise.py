"""Operations on one row at a time: RMS norm and copy."""

from typing import Any

import numpy as np

from mtp_engine.cpu.kernels.memory import FLOAT, Record, floats, integer, kernel, layout
from mtp_engine.cpu.kernels.simd import LANES, lane_sum, load, splat

ROWWISE = layout(
    "kind", "rows", "x", "x_stride", "out", "out_stride", "size", "weight", "sources",
    reals=("eps",),
)  # fmt: skip
"""Without `weight` a row is copied. With `sources`, output row i comes from row sources[i]."""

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
def run_rowwise(op: Record, task: int) -> None:
    first = task * ROWS_PER_TASK
    for row in range(first, min(first + ROWS_PER_TASK, integer(op.rows, 0))):
        source = op.x + (integer(op.sources, row) if op.sources else row) * op.x_stride
        out = op.out + row * op.out_stride
        if op.weight:
            rms_norm(source, op.weight, out, op.size, op.eps)
        else:
            copy(source, out, op.size)
