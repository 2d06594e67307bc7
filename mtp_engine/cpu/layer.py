"""A decoder layer: its inputs, weights, KV cache and operations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtp_engine.checkpoint import Tensors
from mtp_engine.cpu.buffers import activations, round_up, zeros
from mtp_engine.cpu.delta import DeltaNet, DeltaSpace, state_sizes
from mtp_engine.cpu.kernels.attention import ATTENTION, PAGE_SIZE, SCORES, SEGMENT, SPLIT_ROWS
from mtp_engine.cpu.kernels.dispatch import OP_ATTENTION, OP_CACHE_MOVE, OP_CACHE_WRITE
from mtp_engine.cpu.kernels.linear import ADD, SWIGLU
from mtp_engine.cpu.kernels.tile import BF16_PAIRS, PANEL, TILE_ROWS, W8A8
from mtp_engine.cpu.program import Program
from mtp_engine.cpu.weights import Packer, interleave, stack
from mtp_engine.model_config import ModelConfig, read_norm
from mtp_engine.rope import rotations
from mtp_engine.runner import Capacity, Span
from mtp_engine.types import Floats

BLOCK_TOKENS = 8
"""Rows of one sequence that attend together, sharing each page while it is in the cache."""


class CpuBatch:
    """A step's inputs. The arrays never move, so programs can hold their addresses."""

    def __init__(self, capacity: Capacity) -> None:
        self._counts = np.zeros(3, np.int64)
        self.rows, self.output_count, self.block_count = self._counts.reshape(3, 1)
        self._by_row = np.zeros((5, capacity.rows), np.int64)
        self.tokens, self.positions, self.slots, self.masks, self.table_starts = self._by_row
        self.output_rows = np.zeros(capacity.outputs, np.int64)
        self.block_starts = np.zeros(capacity.rows + 1, np.int64)
        width = -(-capacity.context_length // PAGE_SIZE)  # a shared page is in several tables
        self.tables = np.zeros(capacity.seq_slots * width, np.int64)
        self._context_length = capacity.context_length

    def load(self, spans: Sequence[Span]) -> tuple[int, int]:
        """Fill the arrays. Return the number of rows, and of rows whose logits are wanted."""
        tokens: list[int] = []
        slots: list[int] = []
        masks: list[int] = []
        table_starts: list[int] = []
        tables: list[int] = []
        block_starts: list[int] = []
        output_rows: list[int] = []
        for span in spans:
            first, count = len(tokens), len(span.tokens)
            end = span.start + count
            if end > min(len(span.pages) * PAGE_SIZE, self._context_length):
                raise IndexError(f"position {end - 1} has no cache slot")  # kernels do not check
            tokens += span.tokens
            slots += range(span.start, end)
            masks += span.masks or [0] * count
            table_starts += [len(tables)] * count
            tables += span.pages
            block_starts += range(first, first + count, BLOCK_TOKENS)
            output_rows += range(first + count - span.outputs, first + count)
        rows = len(tokens)
        self._counts[:] = rows, len(output_rows), len(block_starts)
        positions = [slot - mask.bit_count() for slot, mask in zip(slots, masks, strict=True)]
        self._by_row[:, :rows] = tokens, positions, slots, masks, table_starts
        self.tables[: len(tables)] = tables
        self.block_starts[: len(block_starts) + 1] = [*block_starts, rows]
        self.output_rows[: len(output_rows)] = output_rows
        return rows, len(output_rows)

    def select(self, rows: Sequence[int]) -> None:
        """Name the rows of the last pass whose cache entries are to move."""
        self.rows[0] = len(rows)
        self.block_starts[: len(rows)] = rows


def _kv_dtype(storage: int | None) -> np.dtype[Any]:
    """Return the KV cache's dtype: float16 in the modes whose activations have even fewer bits."""
    return np.dtype(np.float16 if storage in (BF16_PAIRS, W8A8) else np.float32)


def page_bytes(config: ModelConfig, storage: int | None) -> int:
    """Return the size of one layer's page."""
    width = config.head_dim + round_up(config.head_dim, PANEL)
    return config.kv_heads * PAGE_SIZE * width * _kv_dtype(storage).itemsize


def _partial_floats(config: ModelConfig) -> int:
    return round_up(config.head_dim, PANEL) + PANEL


def scratch_floats(config: ModelConfig) -> int:
    """Size a thread's scratch: a block's partial results and scores, a tile of sums, or a state."""
    per_head = 2 * _partial_floats(config) + SCORES
    state = sum(state_sizes(config.delta, 0).values()) if config.delta else 0
    return max(BLOCK_TOKENS * config.group * per_head, TILE_ROWS * PANEL, state)


class Energies(NamedTuple):
    """The mean square of each input of a layer's matrices, which guides their rounding."""

    qkv: Floats | None = None
    out: Floats | None = None
    gate_up: Floats | None = None
    down: Floats | None = None


class Workspace:
    """The buffers that the layers of one model share."""

    def __init__(
        self, config: ModelConfig, capacity: Capacity, batch: CpuBatch, packer: Packer | None = None
    ) -> None:
        self.config, self.capacity, self.batch = config, capacity, batch
        self.pack = packer or Packer()
        self.arena = self.pack.arena
        self.caches: list[NDArray[Any]] = []
        rows, heads = capacity.rows, config.heads
        self.residual = activations(rows, config.hidden_size)
        self.normed = activations(rows, config.hidden_size)
        projected = (1 + config.gated_attention) * heads + 2 * config.kv_heads
        self.qkv = activations(rows, projected * config.head_dim)
        self.queries = zeros((config.kv_heads, rows * config.group, config.head_dim))
        self.attended = activations(rows, heads * config.head_dim)
        segments = -(-capacity.context_length // SEGMENT)
        self.partials = zeros((segments, SPLIT_ROWS * heads, _partial_floats(config)))
        self.arrivals = np.zeros(SPLIT_ROWS * config.kv_heads, np.int64)
        self.moves = Program()
        """Moves the entries of the batch's selected rows, in every layer's cache."""
        self.gated = activations(rows, config.intermediate_size)
        self.rotations = rotations(config.rope, capacity.context_length)
        self.delta = DeltaSpace(config.delta, capacity) if config.delta else None


class _Attention:
    """The part of a layer between its input projection and its output projection."""

    def __init__(self, space: Workspace, tensors: Tensors, window: int | None, depth: int) -> None:
        self._config = config = space.config
        self._tensors, self._depth = tensors, depth
        self.projected, self.mixed = space.qkv, space.attended

        def head_norm(name: str) -> Floats | None:
            return read_norm(config, tensors, name, config.head_dim) if config.qk_norm else None

        batch = space.batch
        value_width, dtype = round_up(config.head_dim, PANEL), _kv_dtype(space.pack.storage)
        keys, values = (
            zeros((config.kv_heads, space.capacity.pages, PAGE_SIZE * width), dtype)
            for width in (config.head_dim, value_width)
        )
        space.caches += keys, values
        self._fields: dict[str, NDArray[Any] | float | None] = {
            "rows": batch.rows,
            "positions": batch.positions,
            "slots": batch.slots,
            "masks": batch.masks,
            "table_starts": batch.table_starts,
            "tables": batch.tables,
            "block_count": batch.block_count,
            "block_starts": batch.block_starts,
            "gates": space.qkv if config.gated_attention else None,
            "qkv": space.qkv[:, config.gated_attention * config.heads * config.head_dim :],
            "queries": space.queries,
            "out": space.attended,
            "keys": keys,
            "values": values,
            "partials": space.partials,
            "arrivals": space.arrivals,
            "rotations": space.rotations,
            "q_norm": head_norm("q_norm"),
            "k_norm": head_norm("k_norm"),
            "itemsize": dtype.itemsize,
            "kv_heads": config.kv_heads,
            "group": config.group,
            "head_dim": config.head_dim,
            "rotary_dim": space.rotations.shape[1],
            "value_width": value_width,
            "window": window or space.capacity.context_length,
            "eps": config.norm_eps,
            "scale": config.head_dim**-0.5,
        }
        space.moves.append(ATTENTION, kind=OP_CACHE_MOVE, **self._fields)

    def projections(self) -> tuple[tuple[NDArray[Any], Floats], tuple[NDArray[Any], Floats]]:
        """Read the weight and bias of the input projection, and of the output projection."""
        config, tensors = self._config, self._tensors
        q_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        q = tensors.linear("q_proj", (1 + config.gated_attention) * q_size, self._depth)
        k, v = (tensors.linear(f"{name}_proj", kv_size, self._depth) for name in "kv")

        def gates_first(rows: NDArray[Any]) -> NDArray[Any]:
            """Move the gates, if there are any, from behind each head's query to the front."""
            by_head = rows.reshape(config.heads, -1, config.head_dim, *rows.shape[1:])
            return by_head[:, ::-1].swapaxes(0, 1).reshape(rows.shape)

        weight, bias = (stack([gates_first(q[i]), k[i], v[i]]) for i in range(2))
        return (weight, bias), tensors.linear("o_proj", config.hidden_size, q_size)

    def write_cache(self, program: Program) -> None:
        program.append(ATTENTION, kind=OP_CACHE_WRITE, **self._fields)

    def mix(self, program: Program) -> None:
        program.append(ATTENTION, kind=OP_ATTENTION, **self._fields)


class Layer:
    def __init__(
        self,
        space: Workspace,
        tensors: Tensors,
        index: int,
        input_size: int | None = None,
        energies: Energies | None = None,
    ) -> None:
        self._space, config = space, space.config
        hidden, inner = config.hidden_size, config.intermediate_size
        self.mixer: DeltaNet | _Attention
        if space.delta and index in space.delta.shape.layers:
            own = tensors.under("linear_attn.")
            self.mixer = DeltaNet(config, space.delta, own, space.batch.rows)
        else:
            own = tensors.under("self_attn.")
            self.mixer = _Attention(space, own, config.windows[index], input_size or hidden)
        qkv, out = self.mixer.projections()
        gate, up = (tensors.linear(f"mlp.{name}_proj", inner, hidden) for name in ("gate", "up"))
        down = tensors.linear("mlp.down_proj", hidden, inner)
        energies = energies or Energies()
        self._qkv = space.pack(*qkv, energy=energies.qkv)
        self._out = space.pack(*out, energy=energies.out)
        self._gate_up = space.pack(*map(interleave, gate, up), energy=energies.gate_up)
        self._down = space.pack(*down, energy=energies.down)
        self._input_norm = read_norm(config, tensors, "input_layernorm")
        self._mlp_norm = read_norm(config, tensors, "post_attention_layernorm")

    def write_cache(self, program: Program, x: Floats | None = None) -> None:
        """Add the QKV projection and cache write of `x`, by default the normed residual."""
        space, rows = self._space, self._space.batch.rows
        if x is None:
            x = space.normed
            program.norm(rows, space.residual, self._input_norm, space.config.norm_eps, x)
        program.linear(rows, x, self._qkv, self.mixer.projected)
        self.mixer.write_cache(program)

    def update_residual(self, program: Program) -> None:
        """Add the layer's second half: attention and the MLP."""
        space, rows = self._space, self._space.batch.rows
        self.mixer.mix(program)
        program.linear(rows, self.mixer.mixed, self._out, space.residual, ADD)
        program.norm(rows, space.residual, self._mlp_norm, space.config.norm_eps, space.normed)
        program.linear(rows, space.normed, self._gate_up, space.gated, SWIGLU)
        program.linear(rows, space.gated, self._down, space.residual, ADD)
