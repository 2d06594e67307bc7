"""Attention over the paged KV cache.

A page holds `PAGE_SIZE` tokens of one KV head: keys as [head_dim, PAGE_SIZE], which is a panel,
and values as panels of [PAGE_SIZE, PANEL]. Both products are thus tiles. Keys and values lie in
separate arrays, so that a pass over either reads neighbouring pages as one stream.

The positions are cut into fixed segments. Each gives a partial result, and these are merged in
order, so it makes no difference whether one thread computed them or many.

A node of a draft tree lies in a later slot than its position, behind nodes that it must not see.
Its scores are moved to their positions for the softmax, and the weights back to their slots, with
zeros between. Every sum therefore has the same terms in the same order as in a chain.
"""

import numpy as np

from loadgen_harness.spec import MOST_DRAFT_NODES
from mtp_engine.cpu.kernels.attention_tile import multiply_page
from mtp_engine.cpu.kernels.memory import (
    FLOAT,
    HALF,
    Record,
    atomic_add,
    atomic_store,
    floats,
    int64,
    integer,
    kernel,
    layout,
    shorts,
)
from mtp_engine.cpu.kernels.rowwise import ROWS_PER_TASK, copy, rms_norm
from mtp_engine.cpu.kernels.simd import (
    LANES,
    VECTOR_BYTES,
    exp,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    sigmoid,
    splat,
    store,
    store_fp16,
)
from mtp_engine.cpu.kernels.tile import PANEL, PANEL_BYTES, TILE_ROWS

PAGE_SIZE = PANEL
SEGMENT = 128
SCORES = SEGMENT + MOST_DRAFT_NODES + LANES
"""Floats in a row of scores. A tree can put a segment's last positions in later slots."""
SPLIT_ROWS = 32
"""In a step of up to this many rows, several tasks may share the segments of one block."""
_LOWEST = -3e38  # finite, so that a segment which a row cannot see gives zeros and no NaN

ATTENTION = layout(
    "kind", "rows",
    "positions", "slots", "masks",  # by row, as `Span` defines them
    "table_starts", "tables",  # by row: where its page table starts
    "block_count", "block_starts",  # a block is a few neighbouring rows of one sequence
    "qkv", "qkv_stride", "queries", "queries_stride", "out", "out_stride",
    "keys", "keys_stride", "values", "values_stride", "rotations", "q_norm", "k_norm",
    "gates",  # if there are any, they lie in the rows of `qkv`
    "partials", "arrivals",  # for split blocks: their segments' results, and their finished tasks
    "itemsize",  # of the KV cache: FLOAT or HALF
    "kv_heads", "group", "head_dim", "rotary_dim", "value_width", "window",
    reals=("eps", "scale"),
)  # fmt: skip
"""`queries` is [kv_heads, rows * group, head_dim]; `keys` and `values` [kv_heads, pages, page].

`partials` is [segments, kv_heads, SPLIT_ROWS * group, partial]. A partial result is the weighted
sum of the values, a vector of the highest score, and a vector whose lanes sum to the weights."""


@kernel
def _page(op: Record, row: int, kv_head: int, index: int) -> tuple[int, int]:
    """Return the addresses of the keys and values in page `index` of the sequence of `row`."""
    slots = integer(op.tables, integer(op.table_starts, row) + index) * PAGE_SIZE
    return (
        op.keys + kv_head * op.keys_stride + slots * op.head_dim * op.itemsize,
        op.values + kv_head * op.values_stride + slots * op.value_width * op.itemsize,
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
def _copy_kv(op: Record, source: tuple[int, int], out: tuple[int, int], count: int) -> None:
    """Copy elements of the KV cache's dtype. Each pair is (address, stride in elements)."""
    if op.itemsize == HALF:
        for i in range(count):
            shorts(out[0])[i * out[1]] = shorts(source[0])[i * source[1]]
    else:
        for i in range(count):
            floats(out[0])[i * out[1]] = floats(source[0])[i * source[1]]


@kernel
def _to_kv_dtype(op: Record, source: int, scratch: int) -> int:
    """Convert a key or value to the cache's dtype. Return its address: `source` or `scratch`."""
    if op.itemsize == FLOAT:
        return source
    copy(source, scratch, op.head_dim)  # the last vector may reach past the head
    for i in range(0, op.head_dim, LANES):
        store_fp16(scratch + i * HALF, load(scratch + i * FLOAT))
    return scratch


@kernel
def run_cache_write(op: Record, task: int, scratch: int) -> None:
    """Rotate queries and keys, and store keys and values in their pages."""
    head_bytes = op.head_dim * FLOAT
    first = task * ROWS_PER_TASK
    for row in range(first, min(first + ROWS_PER_TASK, integer(op.rows, 0))):
        position = integer(op.positions, row)
        page, slot = divmod(integer(op.slots, row), PAGE_SIZE)
        queries = op.qkv + row * op.qkv_stride
        keys = queries + op.kv_heads * op.group * head_bytes
        values = keys + op.kv_heads * head_bytes
        for kv_head in range(op.kv_heads):
            out = op.queries + kv_head * op.queries_stride + row * op.group * head_bytes
            for member in range(op.group):
                query = queries + (kv_head * op.group + member) * head_bytes
                _rotate(op, query, op.q_norm, position, out + member * head_bytes)
            key_page, value_page = _page(op, row, kv_head, page)
            _rotate(op, keys + kv_head * head_bytes, op.k_norm, position, scratch)
            key = _to_kv_dtype(op, scratch, scratch)
            _copy_kv(op, (key, 1), (key_page + slot * op.itemsize, PAGE_SIZE), op.head_dim)
            value = _to_kv_dtype(op, values + kv_head * head_bytes, scratch)
            for i in range(0, op.head_dim, PANEL):
                out = value_page + (i * PAGE_SIZE + slot * PANEL) * op.itemsize
                _copy_kv(op, (value + i * op.itemsize, 1), (out, 1), min(PANEL, op.head_dim - i))


@kernel
def run_cache_move(op: Record) -> None:
    """Copy keys and values from their slots to their positions, for the rows in `block_starts`."""
    for index in range(integer(op.rows, 0)):
        row = integer(op.block_starts, index)
        old_page, old = divmod(integer(op.slots, row), PAGE_SIZE)
        new_page, new = divmod(integer(op.positions, row), PAGE_SIZE)
        for kv_head in range(op.kv_heads):
            old_keys, old_values = _page(op, row, kv_head, old_page)
            new_keys, new_values = _page(op, row, kv_head, new_page)
            source, out = old_keys + old * op.itemsize, new_keys + new * op.itemsize
            _copy_kv(op, (source, PAGE_SIZE), (out, PAGE_SIZE), op.head_dim)
            for i in range(0, op.value_width * PAGE_SIZE, PAGE_SIZE * PANEL):
                source = old_values + (i + old * PANEL) * op.itemsize
                out = new_values + (i + new * PANEL) * op.itemsize
                _copy_kv(op, (source, 1), (out, 1), int64(PANEL))


@kernel
def _softmax(scores: int, width: int, first: int, last: int, scale: float, sums: int) -> None:
    """Turn scores[first:last] into weights and zero the rest. Store their top and sum at `sums`."""
    row = floats(scores)
    for i in range(min(first, width)):
        row[i] = -np.inf
    for i in range(max(last, 0), width):
        row[i] = -np.inf
    end = scores + width * FLOAT
    top = splat(_LOWEST)
    for address in range(scores, end, VECTOR_BYTES):
        top = maximum(top, load(address))
    top = splat(lane_max(top))
    total = splat(0.0)
    for address in range(scores, end, VECTOR_BYTES):
        weights = exp((load(address) - top) * splat(scale))
        store(address, weights)
        total = total + weights
    store(sums, top)
    store(sums + VECTOR_BYTES, total)


@kernel
def _to_positions(scores: int, width: int, slot: int, mask: int) -> None:
    """Close the gaps that `mask` leaves in a row of scores."""
    row, gaps, reach = floats(scores), 0, 0
    while mask >> reach:
        reach += 1
    for source in range(slot - reach, min(slot + 1, width)):
        if source < slot and mask >> (slot - 1 - source) & 1:
            gaps += 1
        elif source >= gaps:
            row[source - gaps] = row[source]


@kernel
def _to_slots(scores: int, width: int, slot: int, position: int, mask: int) -> None:
    """Open the gaps again, with weights of zero."""
    row = floats(scores)
    is_hidden = 0
    while slot > position and slot >= 0:
        if slot < width:
            row[slot] = 0 if is_hidden or position < 0 else row[position]
        slot, position = slot - 1, position - 1 + is_hidden
        is_hidden, mask = mask & 1, mask >> 1


@kernel
def _attend(
    op: Record,
    row: int,
    tokens: int,
    kv_head: int,
    bounds: tuple[int, int, int],
    out: int,
    scores: int,
) -> None:
    """Write a block's partial results for the positions from `origin` up to `end`.

    They lie in the slots from `origin` up to `end_slot`.
    """
    origin, end, end_slot = bounds
    first_page, length = origin // PAGE_SIZE, end_slot - origin
    pages = (length + PAGE_SIZE - 1) // PAGE_SIZE
    last_page = integer(op.slots, row + tokens - 1) // PAGE_SIZE
    heads, score_bytes = tokens * op.group, int64(SCORES * FLOAT)
    head_bytes, value_bytes = op.head_dim * FLOAT, op.value_width * FLOAT
    out_bytes = value_bytes + 2 * VECTOR_BYTES
    queries = op.queries + kv_head * op.queries_stride + row * op.group * head_bytes

    for index in range(pages):
        keys, values = _page(op, row, kv_head, first_page + index)
        next_keys, _ = _page(op, row, kv_head, min(first_page + index + 1, last_page))
        for head in range(0, heads, TILE_ROWS):
            multiply_page(
                min(TILE_ROWS, heads - head),
                op.head_dim,
                (queries + head * head_bytes, head_bytes),
                (keys, op.itemsize),
                (scores + head * score_bytes + index * PANEL_BYTES, score_bytes),
                int64(0),
                (0 if head else next_keys, values),
            )

    width = (length + LANES - 1) // LANES * LANES
    for token in range(tokens):
        position = integer(op.positions, row + token) - origin
        slot, mask = integer(op.slots, row + token) - origin, integer(op.masks, row + token)
        first, last = position + 1 - op.window, min(position + 1, end - origin)
        for head in range(token * op.group, (token + 1) * op.group):
            own = scores + head * score_bytes
            if mask:
                _to_positions(own, width, slot, mask)
            _softmax(own, width, first, last, op.scale, out + head * out_bytes + value_bytes)
            if mask:
                _to_slots(own, width, slot, position, mask)

    for index in range(pages):
        keys, values = _page(op, row, kv_head, first_page + index)
        for column in range(0, op.value_width, PANEL):
            offset = column * PAGE_SIZE * op.itemsize
            next_keys = keys + op.keys_stride + offset if kv_head + 1 < op.kv_heads else 0
            for head in range(0, heads, TILE_ROWS):
                multiply_page(
                    min(TILE_ROWS, heads - head),
                    min(PAGE_SIZE, length - index * PAGE_SIZE),
                    (scores + head * score_bytes + index * PANEL_BYTES, score_bytes),
                    (values + offset, op.itemsize),
                    (out + head * out_bytes + column * FLOAT, out_bytes),
                    index,
                    (0 if head else next_keys, next_keys),
                )


@kernel
def _merge(op: Record, heads: int, merged: int, partials: int) -> None:
    """Add a later segment's partial results to `merged`."""
    value_bytes, scale = op.value_width * FLOAT, splat(op.scale)
    size = value_bytes + 2 * VECTOR_BYTES
    for head in range(heads):
        old, new = merged + head * size, partials + head * size
        old_top, new_top = load(old + value_bytes), load(new + value_bytes)
        top = maximum(old_top, new_top)
        old_factor, new_factor = exp((old_top - top) * scale), exp((new_top - top) * scale)
        for i in range(0, size, VECTOR_BYTES):
            store(old + i, fma(load(old + i), old_factor, load(new + i) * new_factor))
        store(old + value_bytes, top)


@kernel
def _write_out(op: Record, row: int, tokens: int, kv_head: int, merged: int) -> None:
    head_bytes, value_bytes = op.head_dim * FLOAT, op.value_width * FLOAT
    for head in range(tokens * op.group):
        token, member = divmod(head, op.group)
        place = (kv_head * op.group + member) * head_bytes
        result = merged + head * (value_bytes + 2 * VECTOR_BYTES)
        if op.gates:
            gate = op.gates + (row + token) * op.qkv_stride + place
            for i in range(0, head_bytes, VECTOR_BYTES):
                store(result + i, load(result + i) * sigmoid(load(gate + i)))
        source, out = floats(result), floats(op.out + (row + token) * op.out_stride + place)
        factor = np.float32(1.0) / lane_sum(load(result + value_bytes + VECTOR_BYTES))
        for i in range(op.head_dim):
            out[i] = source[i] * factor


@kernel
def count_attention(op: Record, threads: int) -> int:
    """Count the tasks: one for each block and KV head, or more if threads would be left idle.

    In a large decode step a task takes all of a row's KV heads, and prefetches each next one.
    """
    rows, unsplit = integer(op.rows, 0), integer(op.block_count, 0) * op.kv_heads
    if rows == integer(op.block_count, 0) >= 8 * threads:
        return int(rows)
    if threads == 1 or rows > SPLIT_ROWS:
        return int(unsplit)
    longest = 0
    for row in range(rows):
        longest = max(longest, min(integer(op.positions, row), op.window))
    return int(unsplit * min(longest // SEGMENT + 1, (3 * threads + unsplit - 1) // unsplit))


@kernel
def run_attention(op: Record, task: int, tasks: int, scratch: int) -> None:
    """Run one task. It covers one or more units (a block and a KV head), or part of one."""
    unsplit = integer(op.block_count, 0) * op.kv_heads
    units, parts = max(unsplit // tasks, 1), max(tasks // unsplit, 1)
    part, first = divmod(task * units, unsplit)
    for unit in range(first, first + units):
        _run_unit(op, unit, part, parts, scratch)


@kernel
def _run_unit(op: Record, unit: int, part: int, parts: int, scratch: int) -> None:
    """Compute attention for one block of rows and one KV head, over all its segments or some."""
    block, kv_head = divmod(unit, op.kv_heads)
    row = integer(op.block_starts, block)
    tokens = integer(op.block_starts, block + 1) - row
    end_slot = integer(op.slots, row + tokens - 1) + 1
    lowest, highest, displaced = end_slot, 0, 0
    for each in range(row, row + tokens):
        position = integer(op.positions, each)
        lowest, highest = min(lowest, position), max(highest, position)
        displaced = max(displaced, integer(op.slots, each) - position)
    origin = max(lowest + 1 - op.window, 0) // PAGE_SIZE * PAGE_SIZE
    first = origin // SEGMENT
    segments = highest // SEGMENT + 1 - first

    heads, size = tokens * op.group, op.value_width * FLOAT + 2 * VECTOR_BYTES
    merged, partial, scores = scratch, scratch + heads * size, scratch + 2 * heads * size
    stride = op.kv_heads * SPLIT_ROWS * op.group * size
    if parts > 1:
        merged = op.partials + (kv_head * SPLIT_ROWS + row) * op.group * size
    for index in range(segments * part // parts, segments * (part + 1) // parts):
        start = (first + index) * SEGMENT
        end = start + SEGMENT
        overhang = displaced if end > end_slot - MOST_DRAFT_NODES - tokens else 0
        bounds = max(start, origin), end, min(end + overhang, end_slot)
        is_kept = parts > 1 or index == 0
        out = merged + index * stride if is_kept else partial
        _attend(op, row, tokens, kv_head, bounds, out, scores)
        if not is_kept:
            _merge(op, heads, merged, partial)
    if parts > 1:
        arrivals = op.arrivals + 8 * unit
        if atomic_add(arrivals, 1) < parts - 1:
            return  # the last task to finish merges
        atomic_store(arrivals, 0)
        for index in range(1, segments):
            _merge(op, heads, merged, merged + index * stride)
    _write_out(op, row, tokens, kv_head, merged)
