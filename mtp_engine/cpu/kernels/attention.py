"""Attention over the paged KV cache.

A page holds `PAGE_SIZE` tokens of one KV head: keys as [head_dim, PAGE_SIZE], which is a panel,
and values as panels of [PAGE_SIZE, PANEL]. Both products are thus tiles. Keys and values lie in
separate arrays, so that a pass over either reads neighbouring pages as one stream.
"""

import numpy as np

from mtp_engine.cpu.kernels.memory import FLOAT, Record, floats, int64, integer, kernel, layout
from mtp_engine.cpu.kernels.rowwise import ROWS_PER_TASK, copy, rms_norm
from mtp_engine.cpu.kernels.simd import (
    VECTOR_BYTES,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    sigmoid,
    splat,
    store,
)
from mtp_engine.cpu.kernels.tile import FP32, PANEL, PANEL_BYTES, PLANES, TILE_ROWS, multiply_tile

PAGE_SIZE = PANEL

ATTENTION = layout(
    "kind", "rows",
    "positions", "table_starts", "tables",  # by row: its position, and where its page table starts
    "block_count", "block_starts",  # a block is a few neighbouring rows of one sequence
    "qkv", "qkv_stride", "queries", "queries_stride", "out", "out_stride",
    "keys", "keys_stride", "values", "values_stride", "zeros", "rotations", "q_norm", "k_norm",
    "gates",  # if there are any, they lie in the rows of `qkv`
    "kv_heads", "group", "head_dim", "rotary_dim", "value_width", "window",
    reals=("eps", "scale"),
)  # fmt: skip
"""`queries` is [kv_heads, rows * group, head_dim]; `keys` and `values` [kv_heads, pages, page]."""


@kernel
def _page(op: Record, row: int, kv_head: int, index: int) -> tuple[int, int]:
    """Return the addresses of the keys and values in page `index` of the sequence of `row`."""
    slots = integer(op.tables, integer(op.table_starts, row) + index) * PAGE_SIZE
    return (
        op.keys + kv_head * op.keys_stride + slots * op.head_dim * FLOAT,
        op.values + kv_head * op.values_stride + slots * op.value_width * FLOAT,
    )


@kernel
def _rotate(op: Record, head: int, norm: int, position: int, out: int) -> None:
    """Apply the head's norm, if it has one, then RoPE to its first `rotary_dim` elements."""
    if norm:
        rms_norm(head, norm, head, op.head_dim, op.eps)
    half, rotary_bytes = op.rotary_dim // 2, op.rotary_dim * FLOAT
    angles = op.rotations + position * rotary_bytes
    cos, sin = floats(angles), floats(angles + half * FLOAT)
    low, high = floats(head), floats(head + half * FLOAT)
    out_low, out_high = floats(out), floats(out + half * FLOAT)
    for i in range(half):
        out_low[i] = low[i] * cos[i] - high[i] * sin[i]
    for i in range(half):
        out_high[i] = high[i] * cos[i] + low[i] * sin[i]
    copy(head + rotary_bytes, out + rotary_bytes, op.head_dim - op.rotary_dim)


@kernel
def run_cache_write(op: Record, task: int, scratch: int) -> None:
    """Rotate queries and keys, and store keys and values in their pages."""
    head_bytes = op.head_dim * FLOAT
    first = task * ROWS_PER_TASK
    for row in range(first, min(first + ROWS_PER_TASK, integer(op.rows, 0))):
        position = integer(op.positions, row)
        slot = position % PAGE_SIZE
        queries = op.qkv + row * op.qkv_stride
        keys = queries + op.kv_heads * op.group * head_bytes
        values = keys + op.kv_heads * head_bytes
        for kv_head in range(op.kv_heads):
            out = op.queries + kv_head * op.queries_stride + row * op.group * head_bytes
            for member in range(op.group):
                query = queries + (kv_head * op.group + member) * head_bytes
                _rotate(op, query, op.q_norm, position, out + member * head_bytes)
            key_page, value_page = _page(op, row, kv_head, position // PAGE_SIZE)
            _rotate(op, keys + kv_head * head_bytes, op.k_norm, position, scratch)
            key, panel = floats(scratch), floats(key_page)
            for i in range(op.head_dim):
                panel[i * PAGE_SIZE + slot] = key[i]
            value, out = values + kv_head * head_bytes, value_page + slot * PANEL_BYTES
            for i in range(0, op.head_dim, PANEL):
                copy(value + i * FLOAT, out + i * PAGE_SIZE * FLOAT, min(PANEL, op.head_dim - i))


@kernel
def _softmax(scores: int, width: int, first: int, last: int, scale: float) -> float:
    """Turn scores[first:last] into unnormalised weights, zero the rest, and return their sum."""
    row = floats(scores)
    for i in range(first):
        row[i] = -np.inf
    for i in range(last, width):
        row[i] = -np.inf
    end = scores + width * FLOAT
    top = splat(-np.inf)
    for address in range(scores, end, VECTOR_BYTES):
        top = maximum(top, load(address))
    top = splat(lane_max(top))
    total = splat(0.0)
    for address in range(scores, end, VECTOR_BYTES):
        weights = exp((load(address) - top) * splat(scale))
        store(address, weights)
        total = total + weights
    return lane_sum(total)  # type: ignore[no-any-return]


@kernel
def count_attention(op: Record) -> int:
    return int(integer(op.block_count, 0) * op.kv_heads)


@kernel
def run_attention(op: Record, task: int, scratch: int) -> None:
    """Compute attention for one block of rows and one KV head."""
    block, kv_head = divmod(task, op.kv_heads)
    row = integer(op.block_starts, block)
    tokens = integer(op.block_starts, block + 1) - row
    position = integer(op.positions, row)
    first_page = max(position + 1 - op.window, 0) // PAGE_SIZE
    origin = first_page * PAGE_SIZE
    length = position + tokens - origin
    pages = (length + PAGE_SIZE - 1) // PAGE_SIZE

    heads = tokens * op.group
    head_bytes, value_bytes = op.head_dim * FLOAT, op.value_width * FLOAT
    queries = op.queries + kv_head * op.queries_stride + row * op.group * head_bytes
    mixed = scratch
    scores, score_bytes = mixed + heads * value_bytes, (pages | 1) * PANEL_BYTES
    totals = floats(scores + heads * score_bytes)

    strides = int64(PANEL_BYTES), int64(PLANES * PANEL_BYTES)
    for index in range(pages):
        keys, _ = _page(op, row, kv_head, first_page + index)
        next_keys, next_values = _page(op, row, kv_head, first_page + (index + 1) % pages)
        ahead = next_keys if index + 1 < pages else next_values
        for head in range(0, heads, TILE_ROWS):
            multiply_tile(
                int64(FP32),
                min(TILE_ROWS, heads - head),
                op.head_dim,
                (queries + head * head_bytes, head_bytes),
                (keys, *strides),
                op.zeros,
                (scores + head * score_bytes + index * PANEL_BYTES, score_bytes),
                int64(0),
                (ahead, *strides),
            )

    for head in range(heads):
        end = position + head // op.group + 1 - origin
        start = max(end - op.window, 0)
        totals[head] = _softmax(
            scores + head * score_bytes, pages * PAGE_SIZE, start, end, op.scale
        )

    for index in range(pages):
        _, values = _page(op, row, kv_head, first_page + index)
        _, ahead = _page(op, row, kv_head, first_page + min(index + 1, pages - 1))
        for head in range(0, heads, TILE_ROWS):
            for column in range(0, value_bytes, PANEL_BYTES):
                multiply_tile(
                    int64(FP32),
                    min(TILE_ROWS, heads - head),
                    min(PAGE_SIZE, length - index * PAGE_SIZE),
                    (scores + head * score_bytes + index * PANEL_BYTES, score_bytes),
                    (values + column * PAGE_SIZE, *strides),
                    op.zeros,
                    (mixed + head * value_bytes + column, value_bytes),
                    index,
                    (ahead + column * PAGE_SIZE, *strides),
                )

    for head in range(heads):
        token, member = divmod(head, op.group)
        place, result = (kv_head * op.group + member) * head_bytes, mixed + head * value_bytes
        if op.gates:
            gate = op.gates + (row + token) * op.qkv_stride + place
            for i in range(0, head_bytes, VECTOR_BYTES):
                store(result + i, load(result + i) * sigmoid(load(gate + i)))
        source, out = floats(result), floats(op.out + (row + token) * op.out_stride + place)
        factor = np.float32(1.0) / totals[head]
        for i in range(op.head_dim):
            out[i] = source[i] * factor
