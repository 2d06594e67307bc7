"""A process that judges one reply after another, until its connection closes."""

import signal
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from os import set_inheritable

from accuracy.errors import ScoringError
from accuracy.scorer import Question, Verdict
from accuracy.sentences import one_sentence_a_line
from accuracy.tasks import scorers


@dataclass(frozen=True, slots=True)
class Job:
    reply: str
    question: Question
    wants_length: bool = False


@dataclass(frozen=True, slots=True)
class Judged:
    verdict: Verdict
    characters: int = 0
    """As MLPerf counts them, with one sentence a line."""
    timed_out: bool = False


def characters(job: Job) -> int:
    return len(one_sentence_a_line(job.reply)) if job.wants_length else 0


def _judge(job: Job, limit_s: float) -> Judged | ScoringError:
    scorer = scorers()[job.question.task]
    # The timer counts CPU time, so that a busy machine changes no verdict. Its signal has no
    # handler: the kernel ends this process, whatever native code it is in.
    signal.setitimer(signal.ITIMER_PROF, 0 if scorer.runs_code else limit_s)
    try:
        verdict = scorer.judge(job.reply, job.question)
    except ScoringError as error:
        return error
    except Exception as error:  # Counting the reply as wrong would blame the model for it.
        traceback.print_exc()
        return ScoringError(f"{job.question.place}: the scorer `{scorer.task}` failed: {error!r}")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return Judged(verdict, characters(job))


def serve(descriptor: int, limit_s: float) -> None:
    set_inheritable(descriptor, False)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        while True:
            connection.send(_judge(connection.recv(), limit_s))
