"""Measure what a row of a pass costs on this machine, which decides the size of a draft tree."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from mtp_engine.runner import HostRunner, PassCosts, Span

_ROWS = 1, 4, 8, 16, 32
_CONTEXT = 256
_ROUNDS, _PATIENCE_S = 3, 0.2


def measure_costs(runner: HostRunner) -> PassCosts:
    """Time a few passes. They write to the first cache page, so no sequence may hold it."""
    capacity = runner.capacity
    end = min(_CONTEXT, capacity.context_length)
    pages = [0] * -(-end // capacity.page_size)
    rows = sorted({min(count, capacity.outputs, end) for count in _ROWS})
    spans = [[Span([0] * count, end - count, pages, count)] for count in rows]
    passes: list[Callable[[], object]] = [partial(runner.forward, each) for each in spans]
    features = runner.forward(spans[0]).features.copy()  # also wakes the threads
    if runner.head:
        passes.append(partial(runner.head.draft, spans[0], features))
    best = np.full(len(passes), np.inf)
    for done in range(1, _ROUNDS + 1):
        best = np.minimum(best, list(map(_seconds, passes)))
        if done * best.sum() > _PATIENCE_S:  # long passes are steadier, and would delay the start
            break
    best /= best[0]
    head = float(best[-1]) if runner.head else 0.0
    return PassCosts(rows, np.maximum.accumulate(best[: len(rows)]).tolist(), head)


def _seconds(run: Callable[[], object]) -> float:
    """Use the thread's time, which other programs disturb less. It spins while its helpers work."""
    started = time.thread_time()
    run()
    return max(time.thread_time() - started, 1e-6)
