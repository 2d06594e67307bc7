"""Gated DeltaNet layers on the CPU: their weights, and each sequence's recurrent state."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_engine.checkpoint import Tensors
from mtp_engine.cpu.buffers import activations, round_up, zeros
from mtp_engine.cpu.kernels.delta import DELTA, DELTA_SPAN
from mtp_engine.cpu.kernels.dispatch import OP_DELTA
from mtp_engine.cpu.kernels.memory import FLOAT
from mtp_engine.cpu.kernels.tile import PANEL
from mtp_engine.cpu.program import Counter, Program
from mtp_engine.cpu.weights import stack
from mtp_engine.model_config import DeltaShape, ModelConfig
from mtp_engine.runner import Capacity, Span
from mtp_engine.types import Floats


def state_sizes(shape: DeltaShape, drafts: int) -> dict[str, int]:
    """Count the floats that one key head of one layer keeps for a sequence."""
    key, value = round_up(shape.key_dim, PANEL), round_up(shape.value_dim, PANEL)
    return {
        "states": shape.group * shape.key_dim * value,
        "updates": max(drafts, 1) * shape.group * (key + value + PANEL),
        "history": (shape.taps + drafts) * (2 * key + shape.group * value),
    }


class DeltaSpace:
    """The buffers that a model's DeltaNet layers share, and how far each state has got."""

    def __init__(self, shape: DeltaShape, capacity: Capacity) -> None:
        self.shape, self.capacity = shape, capacity
        key, value = round_up(shape.key_dim, PANEL), round_up(shape.value_dim, PANEL)
        width = 2 * (shape.key_heads * key + shape.value_heads * (value + 1))
        self.projected = activations(capacity.rows, width)
        self.mixed = activations(capacity.rows, shape.value_heads * shape.value_dim)
        self.spans = np.zeros(capacity.seq_slots, DELTA_SPAN)
        self.span_count = np.zeros(1, np.int64)
        self.stores: list[Floats] = []
        """Every layer's state, by sequence slot."""
        self.seq_slots: dict[int, int] = {}
        """Each sequence's slot, by its first page: such a model shares no pages."""
        self._starts = [range(0)] * capacity.seq_slots
        """By sequence slot: where the next span may start. The state holds all before the first."""

    def load(self, spans: Sequence[Span]) -> None:
        row = 0
        for index, span in enumerate(spans):
            rows, slot = len(span.tokens), self.seq_slots.get(span.pages[0], 0)
            accepted = self._starts[slot].index(span.start) if span.start else 0
            drafts = min(max(span.outputs - 1, 0), self.capacity.drafts)
            self.spans[index] = row, rows, span.start, slot, accepted, drafts
            self._starts[slot] = range(span.start + rows - drafts, span.start + rows + 1)
            row += rows
        self.span_count[0] = len(spans)


class DeltaNet:
    """The part of a layer between its input projection and its output projection."""

    def __init__(
        self, config: ModelConfig, space: DeltaSpace, tensors: Tensors, rows: Counter
    ) -> None:
        self._shape = shape = space.shape
        self._tensors, self._hidden_size = tensors, config.hidden_size
        self.projected, self.mixed = space.projected, space.mixed
        stores = {
            name: zeros((space.capacity.seq_slots * shape.key_heads, size))
            for name, size in state_sizes(shape, space.capacity.drafts).items()
        }
        space.stores += (each.reshape(space.capacity.seq_slots, -1) for each in stores.values())
        taps = tensors.read("conv1d.weight", shape.channels, 1, shape.taps)[:, 0]
        self._fields: dict[str, NDArray[Any] | float] = {
            **stores,
            "rows": rows,
            "span_count": space.span_count,
            "spans": space.spans,
            "x": space.projected,
            "controls": space.projected[:, -2 * shape.value_heads :],
            "out": space.mixed,
            "taps": np.ascontiguousarray(self._by_key_head(taps).swapaxes(1, 2), np.float32),
            "rates": np.exp(tensors.vector("A_log", shape.value_heads)),
            "dt_bias": tensors.vector("dt_bias", shape.value_heads),
            "norm": tensors.vector("norm.weight", shape.value_dim),
            "key_heads": shape.key_heads,
            "group": shape.group,
            "key_dim": shape.key_dim,
            "value_dim": shape.value_dim,
            "key_bytes": round_up(shape.key_dim, PANEL) * FLOAT,
            "value_bytes": round_up(shape.value_dim, PANEL) * FLOAT,
            "tap_count": shape.taps,
            "history_length": shape.taps + space.capacity.drafts,
            "eps": config.norm_eps,
        }

    def projections(self) -> tuple[tuple[NDArray[Any], None], tuple[NDArray[Any], Floats]]:
        """Read the weight and bias of the input projection, and of the output projection."""
        shape, size = self._shape, self._hidden_size
        values = shape.value_heads * shape.value_dim

        def read(name: str, outputs: int) -> NDArray[Any]:
            return self._tensors.read(f"in_proj_{name}.weight", outputs, size)

        heads = self._by_key_head(stack([read("qkv", shape.channels), read("z", values)]))
        controls = np.stack([read(name, shape.value_heads) for name in "ab"], axis=1)
        weight = stack([each.reshape(-1, size) for each in (heads, controls)])
        return (weight, None), self._tensors.linear("out_proj", size, values)

    def _by_key_head(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Regroup rows of queries, keys, values and maybe gates by key head, and pad each head."""
        shape, parts = self._shape, []
        keys, values = (shape.key_heads, 1, shape.key_dim), (-1, shape.group, shape.value_dim)
        ends = math.prod(keys), 2 * math.prod(keys), shape.channels
        for part, heads in zip(np.split(rows, ends), (keys, keys, values, values), strict=True):
            if len(part):
                padding = [(0, 0), (0, 0), (0, -heads[2] % PANEL), (0, 0)]
                padded = np.pad(part.reshape(*heads, rows.shape[1]), padding)
                parts.append(padded.reshape(shape.key_heads, -1, rows.shape[1]))
        return np.concatenate(parts, axis=1)

    def write_cache(self, program: Program) -> None:
        """Add nothing: the state changes as it is read."""

    def mix(self, program: Program) -> None:
        program.append(DELTA, kind=OP_DELTA, **self._fields)
