"""The scorer interface. A module in accuracy/tasks/ adds scorers by listing them in `SCORERS`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, slots=True)
class Question:
    """What a reply is judged against."""

    task: str
    reference: str | None
    subset: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns that a scorer needs, such as `test` and `entry_point`."""
    place: str = ""
    """The row's file and line, for messages."""


@dataclass(frozen=True, slots=True)
class ReplyMessage:
    """A reply in the parts that a chat server returns."""

    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """In OpenAI's form: each has a `function`, with its `name` and its `arguments` as JSON."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    """The result for one reply under the official rules: right or wrong, or graded `scores`."""

    extracted: str | int | None = None
    correct: bool | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    """Scores on the official scale: ROUGE from 0 to 1, the rest from 0 to 100."""
    fractions: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The numerator and denominator of each score whose total is a ratio of sums, not a mean."""
    fault: str | None = None
    """The known fault of the official rules that misjudges this reply. Replies are counted by
    this text, so it does not quote them."""
    detail: str | None = None
    """The reason, such as the test that failed, for scores.jsonl."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoringOptions:
    allow_code_execution: bool = False
    livecodebench_tests: Path | None = None
    """The path of LiveCodeBench's tests. MLPerf's data sets hold only the question ids."""

    @classmethod
    def of(cls, flags: Any) -> "ScoringOptions":
        """Take the options from a spec, or from the parsed flags of `score`."""
        return cls(
            allow_code_execution=flags.allow_code_execution,
            livecodebench_tests=flags.livecodebench_tests,
        )


def _unchanged(questions: Sequence[Question], options: ScoringOptions) -> Sequence[Question]:
    return questions


@dataclass(frozen=True, slots=True)
class MessageJudge:
    """A judge that is given a reply's reasoning and tool calls as well as its text."""

    judge: Callable[[ReplyMessage, Question], Verdict]


Weights = Callable[[Sequence[Question]], Sequence[float]]


@dataclass(frozen=True, slots=True)
class Scorer:
    task: str
    judge: Callable[[str, Question], Verdict] | MessageJudge
    """Judges a decoded reply. It runs in a worker process."""
    metric: str | None = "exact_match"
    """The total that `Verdict.correct` counts towards. None for a scorer that only grades."""
    grades: tuple[str, ...] = ()
    """The keys of `Verdict.scores`."""
    runs_code: bool = False
    """Whether it needs --allow-code-execution. Such a scorer sets its own time limits."""
    prepare: Callable[[Sequence[Question], ScoringOptions], Sequence[Question]] = _unchanged
    """Called before anything is generated or judged, with all of this task's questions. It
    returns them in order, completed, or raises `ScoringError` if they cannot be judged here."""
    needs_reference: bool = True
    sums_fractions: bool = False
    """Whether its verdicts have `fractions`."""
    weighted: Mapping[str, Weights] = field(default_factory=dict)
    """More totals of `Verdict.correct`, for data with several subsets: each weighs the replies."""

    @property
    def metrics(self) -> tuple[str, ...]:
        return (self.metric, *self.weighted, *self.grades) if self.metric else self.grades

    @property
    def reads_message(self) -> bool:
        return isinstance(self.judge, MessageJudge)
