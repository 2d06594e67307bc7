"""Run a table of operations on a team of threads.

The leader posts one operation at a time on a shared board, as a number of tasks, and everyone
claims tasks until none is left. Nobody waits for a thread that has claimed nothing, so a helper
that is asleep or descheduled costs only its share of the work.

With many rows for each thread, a task instead takes its own rows through all operations up to the
next attention. Activations then stay in one core's cache, and threads meet twice in a layer.
"""

import platform
from collections.abc import Callable
from typing import cast

from llvmlite import ir
from numba import njit, types

from mtp_engine.cpu.kernels.attention import (
    ATTENTION,
    count_attention,
    run_attention,
    run_cache_move,
    run_cache_write,
)
from mtp_engine.cpu.kernels.delta import DELTA, count_delta, run_delta
from mtp_engine.cpu.kernels.linear import LINEAR, count_linear, multiply_rows, run_linear
from mtp_engine.cpu.kernels.memory import (
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    int64,
    integer,
    kernel,
    primitive,
    record,
    source_digest,
)
from mtp_engine.cpu.kernels.rowwise import ROWS_PER_TASK, ROWWISE, count_rows, run_rowwise
from mtp_engine.cpu.kernels.simd import LANES

OP_LINEAR, OP_ROWWISE, OP_CACHE_WRITE, OP_ATTENTION, OP_DELTA, OP_CACHE_MOVE = range(6)
OP_BYTES = 320
BOARD_BYTES = 256
_UNCLAIMED, _OP, _TASKS, _FUSED, _FINISHED = 0, 8, 16, 24, 128
_FUSED_ROWS_PER_THREAD = 32
"""The fewest at which operations are fused, since each thread then reads all the weights."""

_SPINS_PER_YIELD = 64
_IDLE_SPINS = 1 << 16
"""A few milliseconds: a helper stays hot between steps, and sleeps when the engine is idle."""


@primitive(types.void, types.int64)
def _relax(builder: ir.IRBuilder, spins: ir.Value) -> None:
    """Wait a moment, now and then offering the core to another process."""
    if platform.machine() == "x86_64":
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    remainder = builder.urem(spins, spins.type(_SPINS_PER_YIELD))
    with builder.if_then(builder.icmp_signed("==", remainder, spins.type(0))):
        call(builder, "sched_yield", ir.IntType(32))


@kernel
def _count_tasks(op: int, threads: int) -> int:
    kind = integer(op, 0)
    if integer(record(op, ROWWISE).rows, 0) == 0:
        return 0
    if kind == OP_LINEAR:
        return count_linear(record(op, LINEAR), threads)
    if kind == OP_ATTENTION:
        return count_attention(record(op, ATTENTION), threads)
    if kind == OP_CACHE_MOVE:
        return 1
    if kind == OP_DELTA:
        return count_delta(record(op, DELTA))
    return count_rows(record(op, ROWWISE))


@kernel
def _run_task(op: int, task: int, tasks: int, scratch: int) -> None:
    kind = integer(op, 0)
    if kind == OP_LINEAR:
        run_linear(record(op, LINEAR), task, tasks, scratch)
    elif kind == OP_ROWWISE:
        run_rowwise(record(op, ROWWISE), task)
    elif kind == OP_CACHE_WRITE:
        run_cache_write(record(op, ATTENTION), task, scratch)
    elif kind == OP_CACHE_MOVE:
        run_cache_move(record(op, ATTENTION))
    elif kind == OP_DELTA:
        run_delta(record(op, DELTA), task, scratch)
    else:
        run_attention(record(op, ATTENTION), task, tasks, scratch)


@kernel
def _count_fused(first: int, end: int, threads: int) -> int:
    """Count the operations from `first` on to fuse: those in which no row reads another row."""
    rows, op = record(first, ROWWISE).rows, first
    if threads == 1 or integer(rows, 0) < _FUSED_ROWS_PER_THREAD * threads:
        return 0
    while op < end and record(op, ROWWISE).rows == rows:
        kind = integer(op, 0)
        is_rowwise = kind == OP_ROWWISE and not record(op, ROWWISE).sources
        if not (is_rowwise or kind in (OP_LINEAR, OP_CACHE_WRITE)):
            break
        op += OP_BYTES
    return (op - first) // OP_BYTES


@kernel
def _run_fused(first: int, count: int, task: int, tasks: int, scratch: int) -> None:
    """Run `count` operations on one task's share of the rows."""
    shape = record(first, ROWWISE)
    start, end = count_rows(shape) * task // tasks, count_rows(shape) * (task + 1) // tasks
    rows = start * ROWS_PER_TASK, min(end * ROWS_PER_TASK, integer(shape.rows, 0))
    for op in range(first, first + count * OP_BYTES, OP_BYTES):
        if integer(op, 0) == OP_LINEAR:
            linear = record(op, LINEAR)
            multiply_rows(linear, rows, (int64(0), linear.panels), scratch)
        else:
            for part in range(start, end):
                _run_task(op, part, count_rows(shape), scratch)


@kernel
def _claim_tasks(board: int, scratch: int) -> bool:
    """Work until nothing is unclaimed. Return whether there was anything to do."""
    worked = False
    while atomic_load(board + _UNCLAIMED) > 0:
        ticket = atomic_add(board + _UNCLAIMED, -1)
        if ticket > 0:
            # Read only after the claim: the board cannot move on while this task is open.
            op, tasks = atomic_load(board + _OP), atomic_load(board + _TASKS)
            fused = atomic_load(board + _FUSED)
            if fused:
                _run_fused(op, fused, tasks - ticket, tasks, scratch)
            else:
                _run_task(op, tasks - ticket, tasks, scratch)
            atomic_add(board + _FINISHED, 1)
            worked = True
    return worked


def _compile_entry() -> Callable[[int, int, int, int, int], None]:
    digest = source_digest()

    def work(board: int, scratch: int, program: int, length: int, threads: int) -> None:
        """Lead through a program or, given none, help until there has been no work for a while."""
        _ = digest
        spins = 0
        while not program and spins < _IDLE_SPINS:
            spins = 1 if _claim_tasks(board, scratch) else spins + 1
            _relax(spins)
        following, end = program, program + length * OP_BYTES
        while following < end:
            op = following
            fused = _count_fused(op, end, threads)
            tasks = threads if fused else _count_tasks(op, threads)
            following += max(fused, 1) * OP_BYTES
            if tasks == 1:
                _run_task(op, tasks - 1, tasks, scratch)
                continue
            atomic_store(board + _OP, op)
            atomic_store(board + _TASKS, tasks)
            atomic_store(board + _FUSED, fused)
            atomic_store(board + _FINISHED, 0)
            atomic_store(board + _UNCLAIMED, tasks)
            _claim_tasks(board, scratch)
            while atomic_load(board + _FINISHED) < tasks:
                spins += 1
                _relax(spins)

    work.__qualname__ += f"_x{LANES}"  # gives each vector width its own cache files
    compiled = njit(work, nogil=True, cache=True, error_model="numpy", no_cfunc_wrapper=True)
    return cast(Callable[[int, int, int, int, int], None], compiled)


work = _compile_entry()
