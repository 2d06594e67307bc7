"""Measure what a row of a pass costs on this machine, which decides the size of a draft tree."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from mtp_engine.runner import HostRunner, PassCosts, Span

_ROWS = 1, 4, 8, 16, 32
_CONTEXT = 256
_PATIENCE_S = 0.1
_HEAD_ROUNDS = 3


def measure_costs(runner: HostRunner) -> PassCosts:
    """Time a few passes. They write to the first cache page, so no sequence may hold it."""
    capacity = runner.capacity
    end = min(_CONTEXT, capacity.context_length)
    pages = [0] * -(-end // capacity.page_size)
    rows = sorted({min(count, capacity.outputs, end) for count in _ROWS})
    spans = [[Span([0] * count, end - count, pages, count)] for count in rows]
    passes = [partial(runner.forward, each) for each in spans]
    # A first use can spend far longer on touching memory than on the pass, so none counts alone.
    best = np.min([[_seconds(run) for run in passes] for _ in range(2)], axis=0)
    if best.sum() < _PATIENCE_S:  # long passes are steadier, and would delay the start
        best = np.minimum(best, [_seconds(run) for run in passes])
    best = np.minimum.accumulate(best[::-1])[::-1]  # noise only adds, and no row is free
    head = 0.0
    if runner.head:
        draft = partial(runner.head.draft, spans[0], runner.forward(spans[0]).features.copy())
        head = min(_seconds(draft) for _ in range(_HEAD_ROUNDS))
    return PassCosts(rows, (best / best[0]).tolist(), head / float(best[0]))


def _seconds(run: Callable[[], object]) -> float:
    """Use the thread's time, which other programs disturb less. It spins while its helpers work."""
    started = time.thread_time()
    run()
    return max(time.thread_time() - started, 1e-6)
