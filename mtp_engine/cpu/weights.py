"""Weight matrices, rearranged into the panels that the kernels stream. No value is rounded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from mtp_engine.cpu.buffers import Arena, round_up
from mtp_engine.cpu.kernels.simd import LANES
from mtp_engine.cpu.kernels.tile import BF16, FP16, FP32, PANEL

_STORAGE = {np.dtype(np.float32): FP32, np.dtype(np.float16): FP16, np.dtype(bfloat16): BF16}
_PANELS_PER_COPY = 64


@dataclass(frozen=True, slots=True)
class Matrix:
    panels: NDArray[Any]
    """[panel, depth, PANEL]"""
    bias: NDArray[np.float32]
    storage: int
    slots: NDArray[np.intp]
    """Where in its panel each of PANEL neighbouring outputs is stored."""

    def rows(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        """Rows of the original matrix: this is how an embedding is looked up."""
        return self.panels[indices // PANEL, :, self.slots[indices % PANEL]]


def pack(arena: Arena, weight: NDArray[Any], bias: NDArray[Any] | None = None) -> Matrix:
    """Pack a weight of shape [outputs, depth]."""
    storage = _STORAGE[weight.dtype]
    order = np.arange(PANEL)
    if storage == BF16:
        order = order.reshape(2, LANES).T.ravel()
    bits = _pad(weight, PANEL).view(f"u{weight.itemsize}").reshape(-1, PANEL, weight.shape[1])
    panels = arena.take((len(bits), weight.shape[1], PANEL), bits.dtype)
    for start in range(0, len(bits), _PANELS_PER_COPY):
        part = slice(start, start + _PANELS_PER_COPY)
        panels[part] = bits[part, order].transpose(0, 2, 1)
    padded_bias = np.zeros(len(bits) * PANEL, np.float32)
    if bias is not None:
        padded_bias[: len(bias)] = bias
    return Matrix(panels.view(weight.dtype), padded_bias, storage, np.argsort(order))


def stack(parts: list[NDArray[Any]]) -> NDArray[Any]:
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
