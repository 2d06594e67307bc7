"""Linear layers over packed weights. A task multiplies a range of rows by a range of panels."""

from mtp_engine.cpu.kernels.memory import FLOAT, Record, int64, integer, kernel, layout
from mtp_engine.cpu.kernels.simd import VECTOR_BYTES, exp, load, splat, store
from mtp_engine.cpu.kernels.tile import (
    PAIRED,
    PAIRS_PANELS,
    PANEL_BYTES,
    PLANES,
    TILE_ROWS,
    multiply_pair,
    multiply_tile,
)

STORE, ADD, SWIGLU = range(3)
"""What becomes of a product. For SWIGLU each panel holds gate columns, then their up columns."""

LINEAR = layout(
    "kind", "rows", "x", "x_stride", "row_bytes", "out", "out_stride",
    "weights", "weights_stride", "storage", "panels", "depth", "step_bytes",
    "bias", "bias_stride", "mode", "tile_rows",
)  # fmt: skip

_BLOCK_BYTES = 256 * 1024
"""Rows are taken in blocks of about this size, which stay in the second-level cache."""
_STREAM_AHEAD = 1024
"""With one tile of rows, memory sets the pace: prefetch this many bytes down the same stream."""


@kernel
def count_linear(op: Record, threads: int) -> int:
    """Count the tasks. More balance better, but each starts on a panel that is not prefetched."""
    per_thread = 1
    if integer(op.rows, 0) > 4 * TILE_ROWS:
        per_thread = min(max(op.panels // (16 * threads), 1), 8)
    return int(min(op.panels, threads * per_thread))


@kernel
def _swiglu(sums: int, rows: int, out: int, out_stride: int) -> None:
    for row in range(rows):
        gate = load(sums + row * PANEL_BYTES)
        up = load(sums + row * PANEL_BYTES + VECTOR_BYTES)
        store(out + row * out_stride, gate / (splat(1.0) + exp(splat(0.0) - gate)) * up)


@kernel
def _multiply_panel(op: Record, index: int, first: int, last: int, scratch: int) -> None:
    panel_bytes = (op.depth + PLANES - 1) // PLANES * op.step_bytes  # in each plane
    panel = op.weights + index * panel_bytes
    tiles = (last - first + op.tile_rows - 1) // op.tile_rows
    least, longer = divmod(last - first, tiles)
    share, row = (op.step_bytes + tiles - 1) // tiles, first
    part = (panel_bytes + tiles - 1) // tiles
    for tile in range(tiles):
        rows = least + (tile < longer)
        if tiles == 1:
            ahead = panel + _STREAM_AHEAD, op.step_bytes
        else:  # each tile fetches its share of the next panel
            ahead = panel + panel_bytes + part * tile, share
        out = op.out + row * op.out_stride
        gated = op.mode == SWIGLU
        multiply_tile(
            op.storage,
            rows,
            op.depth,
            (op.x + row * op.row_bytes, op.x_stride),
            (panel, op.weights_stride),
            op.bias + index * op.bias_stride,
            (scratch, PANEL_BYTES) if gated else (out + index * PANEL_BYTES, op.out_stride),
            int64(op.mode == ADD),
            ahead,
        )
        if gated:
            _swiglu(scratch, rows, out + index * VECTOR_BYTES, op.out_stride)
        row += rows


@kernel
def _multiply_pair(op: Record, index: int, gap: int, scratch: int) -> None:
    """Multiply a lone row by panel `index` and by the one `gap` further on."""
    panel_bytes = (op.depth + PLANES - 1) // PLANES * op.step_bytes
    panel, gated = op.weights + index * panel_bytes, op.mode == SWIGLU
    multiply_pair(
        op.storage,
        op.depth,
        (op.x, op.x_stride),
        (panel, op.weights_stride),
        op.bias + index * op.bias_stride,
        (scratch, PANEL_BYTES) if gated else (op.out + index * PANEL_BYTES, gap * PANEL_BYTES),
        int64(op.mode == ADD),
        (panel + _STREAM_AHEAD, op.step_bytes),
        (gap * panel_bytes, gap * op.bias_stride),
    )
    if gated:
        _swiglu(scratch, int64(2), op.out + index * VECTOR_BYTES, gap * VECTOR_BYTES)


@kernel
def multiply_rows(op: Record, rows: tuple[int, int], panels: tuple[int, int], scratch: int) -> None:
    """Multiply a range of rows by a range of panels."""
    block = max(_BLOCK_BYTES // (op.depth * FLOAT * TILE_ROWS), 4) * TILE_ROWS
    for first in range(rows[0], rows[1], block):
        for index in range(panels[0], panels[1]):
            _multiply_panel(op, index, first, min(first + block, rows[1]), scratch)


@kernel
def run_linear(op: Record, task: int, tasks: int, scratch: int) -> None:
    rows = integer(op.rows, 0)
    start, end = op.panels * task // tasks, op.panels * (task + 1) // tasks
    if PAIRS_PANELS and rows == 1 and op.storage in PAIRED:
        half = (end - start) // 2  # pairs from the two halves keep every stream unbroken
        for index in range(start, start + half):
            _multiply_pair(op, index, half, scratch)
        start += 2 * half
    multiply_rows(op, (int64(0), rows), (start, end), scratch)
