"""Judge replies in a pool of worker processes, so that one that hangs can be killed."""

import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import Generic, TypeVar

from accuracy.errors import ScoringError
from accuracy.scorer import MessageJudge, Question, ReplyMessage, Verdict
from accuracy.tasks import scorers
from accuracy.text.sentences import one_sentence_a_line
from loadgen_harness.processes import child_environment, usable_cpus


@dataclass(frozen=True, slots=True)
class ScoringJob:
    reply: str
    question: Question
    wants_length: bool = False
    message: ReplyMessage | None = None
    """The reply's parts, where more than its text is known."""


@dataclass(frozen=True, slots=True)
class JobResult:
    verdict: Verdict
    characters: int = 0
    """The reply's length as MLPerf counts it, with one sentence per line."""
    timed_out: bool = False


def characters(job: ScoringJob) -> int:
    return len(one_sentence_a_line(job.reply)) if job.wants_length else 0


def _verdict(job: ScoringJob) -> Verdict:
    judge = scorers()[job.question.task].judge
    if isinstance(judge, MessageJudge):
        return judge.judge(job.message or ReplyMessage(job.reply), job.question)
    return judge(job.reply, job.question)


def _judge(job: ScoringJob, limit_s: float) -> JobResult | ScoringError:
    scorer = scorers()[job.question.task]
    # The timer counts CPU time, so that a busy machine changes no verdict. Its signal has no
    # handler: the kernel ends this process, whatever native code it is in.
    signal.setitimer(signal.ITIMER_PROF, 0 if scorer.runs_code else limit_s)
    try:
        verdict = _verdict(job)
    except ScoringError as error:
        return error
    except Exception as error:  # Counting the reply as wrong would blame the model for it.
        traceback.print_exc()
        return ScoringError(f"{job.question.place}: the scorer `{scorer.task}` failed: {error!r}")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return JobResult(verdict, characters(job))


def serve(descriptor: int, limit_s: float) -> None:
    """Run a worker: judge one reply after another, until the connection closes."""
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        while True:
            connection.send(_judge(connection.recv(), limit_s))


CPU_LIMIT_S = 10.0
"""The CPU time allowed for judging one reply. A typical one takes milliseconds."""

Key = TypeVar("Key")


def judge_all(jobs: Iterable[tuple[Key, ScoringJob]]) -> Iterator[tuple[Key, JobResult]]:
    """Yield results as they finish. The next job is read only when a worker is nearly free."""
    idle: list[_Worker[Key]] = []
    busy: dict[int, _Worker[Key]] = {}

    def collect(timeout_s: float | None) -> Iterator[tuple[Key, JobResult]]:
        for descriptor in wait(list(busy), timeout_s):
            assert isinstance(descriptor, int)
            worker = busy[descriptor]
            result = worker.receive()
            del busy[descriptor]
            if result.timed_out:
                worker.stop()
            else:
                idle.append(worker)
            yield worker.key, result

    cores = usable_cpus()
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


class _Worker(Generic[Key]):
    def __init__(self) -> None:
        self.connection, child_end = Pipe()
        with child_end:
            program = f"from accuracy.pool import serve; serve({child_end.fileno()}, {CPU_LIMIT_S})"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-Wignore", "-c", program],
                env=child_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )

    def send(self, key: Key, job: ScoringJob) -> None:
        self.key, self._job = key, job
        with suppress(ConnectionError):  # `receive` reports the cause.
            self.connection.send(job)

    def receive(self) -> JobResult:
        try:
            answer: JobResult | ScoringError = self.connection.recv()
        except (EOFError, ConnectionError):
            if (status := self._process.wait()) == -signal.SIGPROF:
                return _timeout_result(self._job)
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


def _timeout_result(job: ScoringJob) -> JobResult:
    scorer = scorers()[job.question.task]
    if scorer.sums_fractions:  # Its denominators still count, and an error rate of 0 is the best.
        verdict = _verdict(ScoringJob("", job.question))
    else:
        scores = dict.fromkeys(scorer.grades, 0.0)
        verdict = Verdict(correct=False if scorer.metric else None, scores=scores)
    verdict = replace(verdict, detail=f"not judged within {CPU_LIMIT_S:g} s of CPU time")
    return JobResult(verdict, characters(job), timed_out=True)
