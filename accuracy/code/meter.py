"""Measure, and end, all the processes that this one has started."""

from contextlib import suppress

import psutil

from accuracy.code.job import MEMORY_LIMIT, PROCESS_LIMIT, TIME_LIMIT, Limits

INTERVAL_S = 0.25


class Meter:
    """Its clock counts computing and sleeping, but not waiting for a core: load cannot move it."""

    def __init__(self, limits: Limits, seconds: float, keeper: int | None) -> None:
        self._limits = limits
        self._seconds = seconds
        self._keeper = keeper
        self._cpu_s = 0.0
        self._clock_s = 0.0
        self._lap = 0

    def exceeded(self, lap: int) -> str | None:
        """The limit that has been passed, if any. To be called every `INTERVAL_S`."""
        processes = self._processes()
        cpu_s, memory, busy = 0.0, 0, False
        for process in processes:
            with suppress(psutil.Error):
                cpu_s += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
                busy = busy or _wants_a_core(process)
        spent = max(cpu_s - self._cpu_s, 0.0 if busy else INTERVAL_S)
        self._clock_s = self._clock_s + spent if lap == self._lap else 0.0
        self._cpu_s, self._lap = cpu_s, lap
        if len(processes) > self._limits.processes:
            return PROCESS_LIMIT
        if memory > self._limits.memory_bytes:
            return MEMORY_LIMIT
        return TIME_LIMIT if self._clock_s > self._seconds else None

    def kill_all(self) -> None:
        while living := [process for process in self._processes() if _lives(process)]:
            for process in living:
                with suppress(psutil.Error):
                    process.kill()

    def _processes(self) -> list[psutil.Process]:
        everyone = psutil.Process().children(recursive=True)
        return [process for process in everyone if process.pid != self._keeper]


def _wants_a_core(process: psutil.Process) -> bool:
    threads = [psutil.Process(each.id) for each in process.threads()] if psutil.LINUX else [process]
    return any(thread.status() == psutil.STATUS_RUNNING for thread in threads)


def _lives(process: psutil.Process) -> bool:
    try:
        # A process whose first thread has ended looks dead while the others run.
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
