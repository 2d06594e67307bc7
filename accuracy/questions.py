"""Turn a data set's rows into questions that their scorers are ready to judge."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from accuracy.errors import ScoringError
from accuracy.scorer import Question, ScoringOptions
from accuracy.scripts import AUTO, OFFICIAL, script_of
from accuracy.tasks import scorers
from dataset import Row, Sample

_ANY_TEXT = "text"


def questions_of(
    rows: Iterable[Row | Sample], scorer: str, options: ScoringOptions
) -> list[Question]:
    if scorer not in (names := (AUTO, *OFFICIAL, *scorers())):
        raise ScoringError(f"there is no scorer `{scorer}`; choose from {', '.join(names)}")
    questions = [_question(index, row, scorer) for index, row in enumerate(rows)]
    if scorer not in (AUTO, _ANY_TEXT) and all(
        question.reference is None and not scorers()[question.task].runs_code
        for question in questions
    ):
        raise ScoringError(
            f"no row has a reference, which the scorer `{scorer}` needs; "
            "name their column with --reference-column"
        )
    return prepared(questions, options)


def prepared(questions: Sequence[Question], options: ScoringOptions) -> list[Question]:
    """Each question as its scorer completes it. Raises if any cannot be judged here."""
    indices: defaultdict[str, list[int]] = defaultdict(list)
    for index, question in enumerate(questions):
        indices[question.task].append(index)
    ready: dict[int, Question] = {}
    for task, its in indices.items():
        if scorers()[task].runs_code and not options.allow_code_execution:
            raise ScoringError(
                f"{task} is scored by running the code that the model writes. Add "
                "--allow-code-execution, on a machine where that can do no harm"
            )
        completed = scorers()[task].prepare([questions[index] for index in its], options)
        ready.update(zip(its, completed, strict=True))
    return [ready[index] for index in range(len(questions))]


def _question(index: int, row: Row | Sample, scorer: str) -> Question:
    place = row.place if isinstance(row, Row) else f"sample {index}"
    extra = row.extra if row.key_phrase is None else {**row.extra, "key_phrase": row.key_phrase}
    if scorer == AUTO:
        return Question(_own_task(row), row.reference, row.subset, extra, place)
    tasks, subset = script_of(scorer).tasks, row.subset
    if row.extra.get("metric") in tasks.values() and scorer == "llama3.1-405b":
        subset = row.extra["metric"]
    for part, task in tasks.items():
        if part in (subset or "").lower():
            return Question(task, row.reference, subset, extra, place)
    found = "no subset" if subset is None else f"the subset {subset!r}"
    raise ScoringError(
        f"{place}: has {found}, and {scorer} is scored only on {', '.join(tasks)}. "
        "For other data, choose a task with --scorer"
    )


def _own_task(row: Row | Sample) -> str:
    scorer = scorers().get(row.task or "")
    return scorer.task if scorer and (row.reference is not None or scorer.runs_code) else _ANY_TEXT
