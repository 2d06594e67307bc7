"""Run a table of operations on a team of threads.

The leader posts one operation at a time on a shared board, as a number of tasks, and everyone
claims tasks until none is left. Nobody waits for a thread that has claimed nothing, so a helper
that is asleep or descheduled costs only its share of the work.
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
from mtp_engine.cpu.kernels.linear import LINEAR, count_linear, run_linear
from mtp_engine.cpu.kernels.memory import (
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    integer,
    kernel,
    primitive,
    record,
    source_digest,
)
from mtp_engine.cpu.kernels.rowwise import ROWWISE, count_rows, run_rowwise
from mtp_engine.cpu.kernels.simd import LANES

OP_LINEAR, OP_ROWWISE, OP_CACHE_WRITE, OP_ATTENTION, OP_DELTA, OP_CACHE_MOVE = range(6)
OP_BYTES = 256
BOARD_BYTES = 256
_UNCLAIMED, _OP, _TASKS, _FINISHED = 0, 8, 16, 128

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
def _claim_tasks(board: int, scratch: int) -> bool:
    """Work until nothing is unclaimed. Return whether there was anything to do."""
    worked = False
    while atomic_load(board + _UNCLAIMED) > 0:
        ticket = atomic_add(board + _UNCLAIMED, -1)
        if ticket > 0:
            # Read only after the claim: the board cannot move on while this task is open.
            op, tasks = atomic_load(board + _OP), atomic_load(board + _TASKS)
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
        for op in range(program, program + length * OP_BYTES, OP_BYTES):
            tasks = _count_tasks(op, threads)
            if tasks == 1:
                _run_task(op, tasks - 1, tasks, scratch)
                continue
            atomic_store(board + _OP, op)
            atomic_store(board + _TASKS, tasks)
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
