"""A forward pass as a table of operations, written once, and the threads that run it."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_engine.cpu.buffers import address, round_up, zeros
from mtp_engine.cpu.kernels.dispatch import BOARD_BYTES, OP_BYTES, OP_LINEAR, OP_ROWWISE, work
from mtp_engine.cpu.kernels.linear import LINEAR, STORE
from mtp_engine.cpu.kernels.memory import FLOAT
from mtp_engine.cpu.kernels.rowwise import ROWWISE
from mtp_engine.cpu.kernels.tile import DOTS, GROUP, GROUP_BYTES, compile_tiles, tile_rows
from mtp_engine.cpu.weights import Matrix
from mtp_engine.types import Floats

Counter = NDArray[np.int64]
"""An array of one element, from which an operation reads its number of rows when it runs."""


class Program:
    def __init__(self) -> None:
        self._table = np.zeros((1, OP_BYTES), np.uint8)
        self._operands: list[NDArray[Any]] = []  # the table holds only their addresses
        self.address = address(self._table)
        self.length = 0
        self._rounded: dict[tuple[int, ...], Floats] = {}

    def __add__(self, other: "Program") -> "Program":
        both = Program()
        both._table = np.concatenate([self._table[: self.length], other._table])
        both._operands = self._operands + other._operands
        both.address, both.length = address(both._table), self.length + other.length
        return both

    def append(self, layout: np.dtype[Any], **fields: NDArray[Any] | float | None) -> None:
        """Add an operation. An array stands for its address, and fills its `_stride` field too."""
        if self.length == len(self._table):
            self._table = np.concatenate([self._table, np.zeros_like(self._table)])
            self.address = address(self._table)
        op = self._table[self.length, : layout.itemsize].view(layout)
        for name, value in fields.items():
            if isinstance(value, np.ndarray):
                self._operands.append(value)
                op[name] = address(value)
                if f"{name}_stride" in (layout.names or ()):
                    op[f"{name}_stride"] = value.strides[0]
            elif value is not None:
                op[name] = value
        self.length += 1

    def linear(
        self, rows: Counter, x: Floats, matrix: Matrix, out: Floats, mode: int = STORE
    ) -> None:
        compile_tiles(matrix.storage)
        if matrix.storage in DOTS:
            x = self._round(rows, x, matrix)
        self.append(
            LINEAR,
            kind=OP_LINEAR,
            rows=rows,
            x=x,
            row_bytes=x.strides[-2],
            out=out,
            weights=matrix.panels,
            storage=matrix.storage,
            panels=matrix.panels.shape[1],
            depth=matrix.depth,
            step_bytes=matrix.panels.strides[2],
            bias=matrix.bias,
            mode=mode,
            tile_rows=tile_rows(matrix.storage),
        )

    def norm(self, rows: Counter, x: Floats, weight: Floats, eps: float, out: Floats) -> None:
        size = x.shape[1]
        self.append(
            ROWWISE, kind=OP_ROWWISE, rows=rows, x=x, out=out, size=size, weight=weight, eps=eps
        )

    def copy(
        self, rows: Counter, x: Floats, out: Floats, sources: NDArray[np.int64] | None = None
    ) -> None:
        size = x.shape[1]
        self.append(ROWWISE, kind=OP_ROWWISE, rows=rows, x=x, out=out, size=size, sources=sources)

    def _round(self, rows: Counter, x: Floats, matrix: Matrix) -> Floats:
        """Round `x` for a dot product, into a buffer that all inputs of its kind share."""
        height, size, _ = kind = (*x.shape, matrix.storage)
        if kind not in self._rounded:
            groups, spaced = -(-size // GROUP), round_up(height, 32) + 8  # for the cache's sets
            self._rounded[kind] = zeros((groups + 1, spaced, GROUP_BYTES[matrix.storage] // FLOAT))
        out = self._rounded[kind]
        self.append(
            ROWWISE,
            kind=OP_ROWWISE,
            rows=rows,
            x=x,
            out=out,
            size=size,
            weight=matrix.gains,
            storage=matrix.storage,
            row_bytes=out.strides[1],
        )
        return out


class Team:
    """The calling thread leads; `threads - 1` helpers join in. None of them holds the GIL."""

    def __init__(self, threads: int, scratch_floats: int) -> None:
        self._threads = threads
        self._board = zeros((BOARD_BYTES,), np.uint8)
        self._scratch = [zeros((scratch_floats,)) for _ in range(threads)]
        self._leader = address(self._board), address(self._scratch[0])
        self._closed = False
        self._wake_ups = [threading.Event() for _ in range(threads - 1)]
        self.run(Program())  # compile here, not in every helper at once
        self._helpers = [
            threading.Thread(target=self._help, args=pair, name="kernel-helper", daemon=True)
            for pair in zip(self._wake_ups, map(address, self._scratch[1:]), strict=True)
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, program: Program) -> None:
        for wake_up in self._wake_ups:
            if not wake_up.is_set():
                wake_up.set()
        work(*self._leader, program.address, program.length, self._threads)

    def close(self) -> None:
        self._closed = True
        for wake_up, helper in zip(self._wake_ups, self._helpers, strict=True):
            wake_up.set()
            helper.join()

    def _help(self, wake_up: threading.Event, scratch: int) -> None:
        while not self._closed:
            wake_up.wait()
            wake_up.clear()
            work(address(self._board), scratch, 0, 0, self._threads)
