"""How fast the cores can read memory: the ceiling on decoding one sequence."""

import time
from concurrent.futures import ThreadPoolExecutor

from numba import njit

from mtp_engine.cpu.buffers import address, zeros
from mtp_engine.cpu.kernels.simd import VECTOR_BYTES, lane_sum, load, splat

_BYTES_PER_THREAD = 512 << 20


@njit(nogil=True)  # type: ignore[untyped-decorator]
def _read(start: int, size: int, streams: int) -> float:
    length = size // streams // 4096 * 4096 - 4096 // streams  # streams start in different sets
    a = b = c = d = splat(0.0)
    for offset in range(0, length, 4 * VECTOR_BYTES):
        for stream in range(streams):
            at = start + stream * length + offset
            a, b = a + load(at), b + load(at + VECTOR_BYTES)
            c, d = c + load(at + 2 * VECTOR_BYTES), d + load(at + 3 * VECTOR_BYTES)
    return lane_sum(a + b + c + d)  # type: ignore[no-any-return]


def read_bandwidth(threads: int) -> float:
    """Bytes a second: the best of several passes, with one to eight streams per thread."""
    buffers = [zeros((_BYTES_PER_THREAD // 4,)) for _ in range(threads)]
    for buffer in buffers:
        buffer.fill(1)
    starts, fastest = [address(buffer) for buffer in buffers], float("inf")
    with ThreadPoolExecutor(threads) as pool:
        for streams in [1, 2, 4, 8] * 5:
            began = time.perf_counter()
            list(pool.map(_read, starts, [_BYTES_PER_THREAD] * threads, [streams] * threads))
            fastest = min(fastest, time.perf_counter() - began)
    return threads * _BYTES_PER_THREAD / fastest
