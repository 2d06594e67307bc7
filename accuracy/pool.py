"""Judge replies on every core, in processes that can be ended without ending the scoring."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from typing import Generic, TypeVar

from accuracy.errors import ScoringError
from accuracy.scorer import Verdict
from accuracy.tasks import scorers
from accuracy.worker import Job, Judged, characters

CPU_LIMIT_S = 10.0
"""For one reply. An ordinary one takes milliseconds."""

Key = TypeVar("Key")


def judge_all(jobs: Iterable[tuple[Key, Job]]) -> Iterator[tuple[Key, Judged]]:
    """In the order in which they finish. It takes a job only when a core is nearly free."""
    idle: list[_Worker[Key]] = []
    busy: dict[int, _Worker[Key]] = {}

    def collect(timeout_s: float | None) -> Iterator[tuple[Key, Judged]]:
        for descriptor in wait(list(busy), timeout_s):
            assert isinstance(descriptor, int)
            worker = busy[descriptor]
            judged = worker.receive()
            del busy[descriptor]
            if judged.timed_out:
                worker.stop()
            else:
                idle.append(worker)
            yield worker.key, judged

    cores = _cores()
    try:
        for key, job in jobs:
            if not idle:  # A worker takes memory, so one is added only if none has finished.
                yield from collect(None if len(busy) == cores else 0)
            worker = idle.pop() if idle else _Worker()
            busy[worker.connection.fileno()] = worker
            worker.send(key, job)
        while busy:
            yield from collect(None)
    finally:
        for worker in (*idle, *busy.values()):
            worker.stop()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class _Worker(Generic[Key]):
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            program = f"from accuracy.worker import serve; serve({theirs.fileno()}, {CPU_LIMIT_S})"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-Wignore", "-c", program],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )

    def send(self, key: Key, job: Job) -> None:
        self.key, self._job = key, job
        with suppress(ConnectionError):  # `receive` says why
            self.connection.send(job)

    def receive(self) -> Judged:
        try:
            answer: Judged | ScoringError = self.connection.recv()
        except (EOFError, ConnectionError):
            if (status := self._process.wait()) == -signal.SIGPROF:
                return _out_of_time(self._job)
            raise ScoringError(
                f"{self._job.question.place}: the process that judged it ended with status "
                f"{status}; was the machine out of memory?"
            ) from None
        if isinstance(answer, ScoringError):
            raise answer
        return answer

    def stop(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.connection.close()


def _out_of_time(job: Job) -> Judged:
    scorer = scorers()[job.question.task]
    verdict = Verdict(
        correct=False if scorer.metric else None,
        scores=dict.fromkeys(scorer.grades, 0.0),
        detail=f"not judged within {CPU_LIMIT_S:g} s of CPU time",
    )
    return Judged(verdict, characters(job), timed_out=True)
