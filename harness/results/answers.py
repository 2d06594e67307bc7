"""Read the prompts, replies and per-sample scores of an accuracy run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from accuracy.text.rouge import ROUGE_NAMES
from harness.results.stored_run import StoredRun
from loadgen_harness.benchmarks import ERROR_RATES
from loadgen_harness.folder import SAMPLE_SCORES, SAMPLES, read_replies
from loadgen_harness.result import StoredReply
from loadgen_harness.stored import read_lines


@dataclass(frozen=True, slots=True)
class ScoreRow:
    """A row of scores.jsonl."""

    sample: int
    task: str = ""
    extracted: str | int | None = None
    correct: bool | None = None
    scores: dict[str, float] = field(default_factory=dict)
    fault: str | None = None
    detail: str | None = None
    cut_off: bool = False
    fractions: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def points(self) -> dict[str, float]:
        """The scores from 0 to 100, as the run's totals are."""
        return {name: (100 if name in ROUGE_NAMES else 1) * v for name, v in self.scores.items()}

    @property
    def merit(self) -> float:
        """A sum of the scores that is higher for a better reply."""
        return sum(-v if name in ERROR_RATES else v for name, v in self.points.items())

    @property
    def state(self) -> str:
        return {True: "right", False: "wrong", None: "graded" if self.scores else "not scored"}[
            self.correct
        ]


@dataclass(frozen=True, slots=True)
class Prompt:
    """A row of samples.jsonl."""

    input_ids: list[int] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)
    reference: str | None = None
    key_phrase: str | None = None
    subset: str | None = None


def read_answers(run: StoredRun) -> dict[int, StoredReply]:
    """Read the reply of each sample whose request succeeded."""
    return {reply.sample: reply for reply in read_replies(run.folder)}


def read_scores(run: StoredRun) -> dict[int, ScoreRow]:
    return {row.sample: row for row in read_lines(run.folder / SAMPLE_SCORES, ScoreRow)}


def read_prompts(run: StoredRun) -> Iterable[tuple[int, Prompt]]:
    return enumerate(read_lines(run.folder / SAMPLES, Prompt))
