"""Memory that kernels can use: aligned, zeroed, and padded to whole panels."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mtp_engine.cpu.kernels.tile import GROUP, PANEL

_ALIGNMENT = 64
_ARENA_BYTES = 64 << 20


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def address(array: NDArray[Any] | None) -> int:
    return 0 if array is None else int(array.ctypes.data)


def zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Allocate an array that takes memory only where it is written, in huge pages if possible."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def activations(rows: int, columns: int) -> NDArray[np.float32]:
    """Allocate a matrix whose rows are padded to whole groups, and so to whole panels."""
    width = round_up(columns, GROUP)
    if width % 256 == 0:  # rows this far apart would compete for the same cache sets
        width += PANEL
    return zeros((rows, width))[:, :columns]


class Arena:
    """Lays arrays end to end, so that weights too small for a huge page each can share them."""

    def __init__(self) -> None:
        self._free = zeros((0,), np.uint8)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = zeros((max(size, _ARENA_BYTES),), np.uint8)
        taken, self._free = self._free[:size], self._free[round_up(size, _ALIGNMENT) :]
        return taken.view(dtype).reshape(shape)
