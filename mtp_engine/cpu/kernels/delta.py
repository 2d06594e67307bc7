"""Gated DeltaNet, the linear attention of Qwen3.5. A task is one key head of one sequence.

Each value head has a state S, stored as panels of [key_dim, PANEL]. A token with key k, value v,
decay a and step b makes the update u = b (v - a S'k), and S becomes a S + k u'.

A draft never changes the stored state. Its k, u and a are kept, and the next pass applies those of
the accepted drafts. Every token meets the same operations in the same order either way, so results
do not depend on chunking or speculation.
"""

from typing import Any

import numpy as np

from mtp_engine.cpu.kernels.memory import FLOAT, Record, floats, integer, kernel, layout, record
from mtp_engine.cpu.kernels.rowwise import copy, rms_norm
from mtp_engine.cpu.kernels.simd import (
    VECTOR_BYTES,
    exp,
    fma,
    lane_sum,
    load,
    prefetch,
    sigmoid,
    splat,
    store,
)
from mtp_engine.cpu.kernels.tile import PANEL_BYTES

DELTA_SPAN = layout("first_row", "rows", "start", "seq_slot", "accepted", "drafts")
"""`accepted` counts the last pass's drafts that stand, and `drafts` this pass's last rows."""
_SPAN_BYTES = DELTA_SPAN.itemsize

DELTA = layout(
    "kind", "rows", "span_count", "spans",
    "x", "x_stride",  # by key head: its query, key and values, then its output gates
    "controls",  # in the same rows: by value head, the inputs of its decay and its step
    "out", "out_stride", "taps", "taps_stride", "rates", "dt_bias", "norm",
    "states", "states_stride", "updates", "updates_stride", "history", "history_stride",
    "key_heads", "group", "key_dim", "value_dim", "key_bytes", "value_bytes",
    "tap_count", "history_length",
    reals=("eps",),
)  # fmt: skip
"""`states`, `updates` and `history` are by sequence slot and key head. An update is k, u and a
vector of a. The history is a ring of the convolution's inputs, by position. Keys and values are
padded with zeros to `key_bytes` and `value_bytes`."""


@kernel
def count_delta(op: Record) -> int:
    return int(integer(op.span_count, 0) * op.key_heads)


@kernel
def _clear(start: int, size: int) -> None:
    for address in range(start, start + size, VECTOR_BYTES):
        store(address, splat(0.0))


@kernel
def _dot(a: int, b: int, size: int) -> Any:
    total = splat(0.0)
    for offset in range(0, size, VECTOR_BYTES):
        total = fma(load(a + offset), load(b + offset), total)
    return lane_sum(total)


@kernel
def _normalize(start: int, size: int, length: Any) -> None:
    factor = splat(length / np.sqrt(_dot(start, start, size) + np.float32(1e-6)))
    for address in range(start, start + size, VECTOR_BYTES):
        store(address, load(address) * factor)


@kernel
def _convolve(op: Record, x: int, taps: int, history: int, position: int, out: int) -> None:
    """Add `x` to the history, and write the token's query, key and values to `out`."""
    size = 2 * op.key_bytes + op.group * op.value_bytes
    copy(x, history + position % op.history_length * size, size // FLOAT)
    _clear(out, size)
    for age in range(min(op.tap_count, position + 1)):
        weights = taps + (op.tap_count - 1 - age) * size
        earlier = history + (position - age) % op.history_length * size
        for i in range(0, size, VECTOR_BYTES):
            store(out + i, fma(load(weights + i), load(earlier + i), load(out + i)))
    for address in range(out, out + size, VECTOR_BYTES):
        store(address, load(address) * sigmoid(load(address)))
    _normalize(out, op.key_bytes, np.float32(1.0) / np.sqrt(np.float32(op.key_dim)))
    _normalize(out + op.key_bytes, op.key_bytes, np.float32(1.0))


@kernel
def _apply(op: Record, update: int, column: int, source: int, target: int) -> None:
    """Write one panel of a S + k u', where S is the state at `source`."""
    key, u = floats(update), update + op.key_bytes
    low, high, decay = load(u + column), load(u + column + VECTOR_BYTES), load(u + op.value_bytes)
    size = op.key_dim  # or it would be loaded again after every store
    for i in range(size):
        at, k = column * size + i * PANEL_BYTES, splat(key[i])
        prefetch(source + at + size * PANEL_BYTES)
        store(target + at, fma(k, low, decay * load(source + at)))
        store(target + at + VECTOR_BYTES, fma(k, high, decay * load(source + at + VECTOR_BYTES)))


@kernel
def _advance(
    op: Record, query: int, value: int, step: Any, update: int, source: int, target: int
) -> None:
    """Finish an update that has its k and a, and replace the value with the head's output.

    The new state goes to `target`, unless that is 0.
    """
    q, k, u = floats(query), floats(update), update + op.key_bytes
    decay, overlap = load(u + op.value_bytes), splat(_dot(query, update, op.key_bytes))
    for column in range(0, op.value_bytes, PANEL_BYTES):
        k_low = k_high = q_low = q_high = splat(0.0)
        for i in range(op.key_dim):
            at = source + column * op.key_dim + i * PANEL_BYTES
            prefetch(at + op.key_dim * PANEL_BYTES)
            low, high, k_i, q_i = load(at), load(at + VECTOR_BYTES), splat(k[i]), splat(q[i])
            k_low, k_high = fma(k_i, low, k_low), fma(k_i, high, k_high)
            q_low, q_high = fma(q_i, low, q_low), fma(q_i, high, q_high)
        second = column + VECTOR_BYTES
        low = step * (load(value + column) - decay * k_low)
        high = step * (load(value + second) - decay * k_high)
        store(u + column, low)
        store(u + second, high)
        store(value + column, fma(overlap, low, decay * q_low))
        store(value + second, fma(overlap, high, decay * q_high))
        if target:
            _apply(op, update, column, source, target)


@kernel
def _emit(op: Record, value: int, gate: int, out: int) -> None:
    """Norm a head's output, and multiply it by the SiLU of its gate."""
    rms_norm(value, op.norm, value, op.value_dim, op.eps)
    for i in range(0, op.value_bytes, VECTOR_BYTES):
        store(value + i, load(value + i) * load(gate + i) * sigmoid(load(gate + i)))
    copy(value, out, op.value_dim)


@kernel
def run_delta(op: Record, task: int, scratch: int) -> None:
    index, key_head = divmod(task, op.key_heads)
    span = record(op.spans + index * _SPAN_BYTES, DELTA_SPAN)
    owner = span.seq_slot * op.key_heads + key_head
    stored, updates = op.states + owner * op.states_stride, op.updates + owner * op.updates_stride
    history, taps = op.history + owner * op.history_stride, op.taps + key_head * op.taps_stride
    state_bytes = op.key_dim * op.value_bytes
    update_bytes = op.key_bytes + op.value_bytes + PANEL_BYTES
    values_bytes = op.group * op.value_bytes
    convolved_bytes = 2 * op.key_bytes + values_bytes

    if span.start == 0:
        _clear(stored, op.group * state_bytes)
    for member in range(op.group):
        state = stored + member * state_bytes
        for column in range(0, op.value_bytes, PANEL_BYTES):
            for draft in range(span.accepted):
                update = updates + (draft * op.group + member) * update_bytes
                _apply(op, update, column, state, state)

    source = stored
    for offset in range(span.rows):
        row, draft = span.first_row + offset, offset - (span.rows - span.drafts)
        x = op.x + row * op.x_stride + key_head * (convolved_bytes + values_bytes)
        _convolve(op, x, taps, history, span.start + offset, scratch)
        target = stored if draft < 0 else scratch + convolved_bytes
        is_needed = draft < 0 or offset + 1 < span.rows
        controls = floats(op.controls + row * op.x_stride)
        for member in range(op.group):
            head = key_head * op.group + member
            update = updates + (max(draft, 0) * op.group + member) * update_bytes
            copy(scratch + op.key_bytes, update, op.key_bytes // FLOAT)
            time = controls[2 * head] + floats(op.dt_bias)[head]
            softplus = time if time > 20 else np.log1p(np.exp(time))
            decay = exp(splat(-floats(op.rates)[head] * softplus))
            store(update + op.key_bytes + op.value_bytes, decay)
            value, own = 2 * op.key_bytes + member * op.value_bytes, member * state_bytes
            step, new = sigmoid(splat(controls[2 * head + 1])), target + own if is_needed else 0
            _advance(op, scratch, scratch + value, step, update, source + own, new)
            out = op.out + row * op.out_stride + head * op.value_dim * FLOAT
            _emit(op, scratch + value, x + value + values_bytes, out)
        source = target
