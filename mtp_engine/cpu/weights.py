"""Weight matrices, rearranged into the panels that the kernels stream, and rounded if asked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from numba import njit
from numpy.typing import NDArray

from mtp_engine.cpu.buffers import Arena, round_up
from mtp_engine.cpu.kernels.memory import FLOAT
from mtp_engine.cpu.kernels.simd import LANES, LEAST_BFLOAT
from mtp_engine.cpu.kernels.tile import (
    BF16,
    BF16_PAIRS,
    FP16,
    FP32,
    GROUP,
    GROUP_STEPS,
    INT8,
    PANEL,
    PLANES,
    W8A8,
)
from mtp_engine.types import Floats, ModelError

_STORAGE = {
    np.dtype(np.float32): FP32,
    np.dtype(np.float16): FP16,
    np.dtype(bfloat16): BF16,
    np.dtype(np.int16): INT8,  # two weights in each
    np.dtype(np.int32): W8A8,  # four
    np.dtype(np.uint32): BF16_PAIRS,
}
_PANELS_PER_COPY = 64
_PAGE_BYTES = 4096
"""Planes are staggered within this, so that their streams use different cache sets."""


@dataclass(frozen=True, slots=True)
class Matrix:
    panels: NDArray[Any]
    """[PLANES, panel, place, PANEL]"""
    inputs: int
    bias: NDArray[np.float32]
    """[panel, PANEL]; in int8, each panel's scales follow."""
    storage: int
    slots: NDArray[np.intp]
    """Where in its panel each of PANEL neighbouring outputs is stored."""
    gains: Floats | None = None
    """In int8, what each input is multiplied by."""

    def rows(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        """Look up rows of the original matrix, as for an embedding."""
        by_plane = self.panels[:, indices // PANEL, :, self.slots[indices % PANEL]]
        rows = by_plane.swapaxes(1, 2).reshape(len(indices), -1)
        if self.storage == BF16_PAIRS:
            rows = np.ascontiguousarray(rows).view(bfloat16)
        elif self.gains is not None:
            by_group = self.bias.reshape(len(self.bias), -1, PANEL)
            scales = by_group[indices // PANEL, 1:, indices % PANEL].repeat(GROUP, axis=1)
            rows = np.ascontiguousarray(rows).view(np.int8) * scales * self.gains
        return rows[:, : self.inputs]

    @property
    def depth(self) -> int:
        """Count the steps of a product. A rounded matrix has whole groups."""
        if self.storage not in GROUP_STEPS:
            return self.inputs
        return -(-self.inputs // GROUP) * GROUP_STEPS[self.storage]


def take_panels(arena: Arena, count: int, places: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    size = count * places * PANEL
    stagger = (_PAGE_BYTES // PLANES - size * dtype.itemsize) % _PAGE_BYTES // dtype.itemsize
    planes = arena.take((PLANES, size + stagger), dtype)[:, :size]
    return planes.reshape(PLANES, count, places, PANEL)


def pack(arena: Arena, weight: NDArray[Any], bias: NDArray[Any] | None = None) -> Matrix:
    """Pack a weight of shape [outputs, depth]. No value is rounded."""
    storage = _STORAGE[weight.dtype]
    order = np.arange(PANEL)
    if storage == BF16:
        order = order.reshape(2, LANES).T.ravel()
    depth = weight.shape[1]
    places = round_up(depth, PLANES) // PLANES
    bits = _pad(weight, PANEL).view(f"u{weight.itemsize}")
    if depth % PLANES:
        bits = np.pad(bits, [(0, 0), (0, places * PLANES - depth)])
    bits = bits.reshape(-1, PANEL, places, PLANES)
    panels = take_panels(arena, len(bits), places, bits.dtype)
    for start in range(0, len(bits), _PANELS_PER_COPY):
        part = slice(start, start + _PANELS_PER_COPY)
        panels[:, part] = bits[part, order].transpose(3, 0, 2, 1)
    padded_bias = np.zeros((len(bits), PANEL), np.float32)
    if bias is not None:
        padded_bias.flat[: len(bias)] = bias
    return Matrix(panels.view(weight.dtype), depth, padded_bias, storage, np.argsort(order))


def pack_bfloat16(arena: Arena, weight: NDArray[Any], bias: NDArray[Any] | None = None) -> Matrix:
    """Pack a weight for inputs in bfloat16. It is rounded too, unless it is stored so."""
    inputs = weight.shape[1]
    if missing := -inputs % GROUP:
        weight = np.pad(weight, [(0, 0), (0, missing)])
    matrix = pack(arena, np.ascontiguousarray(weight, bfloat16).view(np.uint32), bias)
    least = np.array(LEAST_BFLOAT, bfloat16).view(np.uint16)
    for start in range(0, len(matrix.bias), _PANELS_PER_COPY):
        for bits in matrix.panels[:, start : start + _PANELS_PER_COPY].view(np.uint16):
            bits[bits & 0x7FFF < least] = 0
    matrix.bias[np.abs(matrix.bias) < LEAST_BFLOAT] = 0
    return replace(matrix, inputs=inputs)


def pack_int8(
    arena: Arena,
    weight: NDArray[Any],
    bias: NDArray[Any] | None = None,
    energy: Floats | None = None,
    storage: int = INT8,
) -> Matrix:
    """Round each group of weights to 255 levels, which halves what a 16-bit matrix streams."""
    levels, scales, gains = round_matrix(weight, energy)
    matrix = pack(arena, levels.view(f"i{GROUP // GROUP_STEPS[storage]}"), bias)
    panels, groups = len(matrix.bias), scales.shape[1]
    by_panel = _pad(scales, PANEL).reshape(panels, PANEL, groups).swapaxes(1, 2)
    both = arena.take((panels, (1 + groups) * PANEL), np.float32)
    np.concatenate([matrix.bias, by_panel.reshape(panels, -1)], axis=1, out=both)
    return replace(matrix, inputs=weight.shape[1], bias=both, gains=gains)


class Packer:
    """Packs a model's matrices, rounding them to `storage` if that is given."""

    def __init__(self, storage: int | None = None, ready: Sequence[Matrix] = ()) -> None:
        """`ready` is what an earlier packer made of the same weights, in the same order."""
        self.arena, self.storage, self._ready = Arena(), storage, ready
        self.packed: list[Matrix] = []

    def __call__(
        self, weight: NDArray[Any], bias: Floats | None = None, *, energy: Floats | None = None
    ) -> Matrix:
        if self._ready:
            matrix = self._ready[len(self.packed)]
        elif self.storage is None:
            matrix = pack(self.arena, weight, bias)
        elif self.storage == BF16_PAIRS:
            matrix = pack_bfloat16(self.arena, weight, bias)
        else:
            matrix = pack_int8(self.arena, weight, bias, energy, self.storage)
        self.packed.append(matrix)
        return matrix


def int8_bytes(weights: int) -> int:
    """Return the size of this many int8 weights, with their scales."""
    return weights + weights * FLOAT // GROUP


def stack(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Join along the first axis, in float32 if the parts' types differ."""
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return np.concatenate(parts)


def interleave(gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
    """Alternate runs of LANES gate and up outputs, so that one panel yields finished SwiGLUs."""
    both = stack([_pad(gate, LANES), _pad(up, LANES)])
    return both.reshape(2, -1, LANES, *gate.shape[1:]).swapaxes(0, 1).reshape(both.shape)


def _pad(array: NDArray[Any], multiple: int) -> NDArray[Any]:
    missing = round_up(len(array), multiple) - len(array)
    if not missing:
        return np.ascontiguousarray(array)
    return np.concatenate([array, np.zeros((missing, *array.shape[1:]), array.dtype)])


_ROWS_AT_ONCE = 128
_VECTORIZABLE = {"reassoc", "contract", "nnan", "nsz"}
_TOP_LEVELS = np.linspace(127.4, 119.9, 16, dtype=np.float32)
"""Where a group's largest weight may land. Each choice leaves other rounding errors."""


class Rounded(NamedTuple):
    """A weight is its level, times its group's scale, times its column's gain."""

    levels: NDArray[np.int8]
    """[outputs, groups * GROUP]"""
    scales: Floats
    """[outputs, groups]"""
    gains: Floats
    """[groups * GROUP]"""


def round_matrix(weight: NDArray[Any], energy: Floats | None) -> Rounded:
    """Round to int8, changing the products least. `energy` is each input's mean square."""
    outputs, depth = weight.shape
    parts = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, outputs, _ROWS_AT_ONCE)]
    squares = sum(np.square(weight[part], dtype=np.float32).sum(axis=0) for part in parts)
    size = _relative(np.asarray(squares))
    gains = costs = np.ones(depth, np.float32)
    tops = np.array([127], np.float32)
    if energy is not None:
        energy, tops = _relative(energy), _TOP_LEVELS
        # A column with large inputs is magnified, which spends more of its group's levels on it.
        gains = (size / energy.clip(max=1e3)) ** 0.25
        costs = energy * gains**2
    gains, costs = (np.pad(v, (0, -depth % GROUP)) for v in (gains, costs))

    levels = np.empty((outputs, round_up(depth, GROUP)), np.int8)
    scales = np.empty((outputs, len(gains) // GROUP), np.float32)
    for part in parts:
        exact = np.zeros(levels[part].shape, np.float32)
        exact[:, :depth] = weight[part]
        exact[:, :depth] /= gains[:depth]
        _round_groups(exact, costs, tops, levels[part], scales[part])
    return Rounded(levels, scales, gains)


def _relative(values: Floats) -> Floats:
    """Scale values relative to their median, and keep them away from zero."""
    if not np.isfinite(values).all():  # no logit would show it: integers have no NaN
        raise ModelError("a weight is not finite: the checkpoint is damaged. Get it again.")
    typical = max(np.median(values), values.max() * 1e-12, 1e-30)
    return np.asarray(values / typical + 0.3, np.float32)


@njit(cache=True, fastmath=_VECTORIZABLE, error_model="numpy")  # type: ignore[untyped-decorator]
def _round_groups(
    exact: Floats, costs: Floats, tops: Floats, levels: NDArray[np.int8], scales: Floats
) -> None:
    """Give each group the scale with the least squared error, weighed by its columns' costs."""
    size = len(costs) // scales.shape[1]
    for row in range(len(exact)):
        for group in range(scales.shape[1]):
            values, cost = exact[row, group * size :], costs[group * size :]
            largest = np.float32(1e-30)
            for i in range(size):
                largest = max(largest, abs(values[i]))
            least, best = np.inf, tops[0] / largest
            for top in tops:
                factor, error = top / largest, np.float32(0)
                for i in range(size):
                    level = values[i] * factor
                    error += (level - np.rint(level)) ** 2 * cost[i]
                if error / top**2 < least:
                    least, best = error / top**2, factor
            scales[row, group] = 1 / best
            out = levels[row, group * size :]
            for i in range(size):
                out[i] = np.rint(values[i] * best)
