"""`score --responses`: judge rows that each hold a task, a response and a reference."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from accuracy.aggregate import ScoredSample, estimates
from accuracy.errors import ScoringError
from accuracy.output import format_table, key_phrase_advice
from accuracy.pool import ScoringJob, judge_all
from accuracy.questions import lacks_reference, prepared
from accuracy.scorer import Question, ReplyMessage, ScoringOptions, Verdict
from accuracy.scripts import Script
from accuracy.tasks import scorer_named, scorers
from accuracy.tasks.text import FREE_TEXT
from accuracy.text.thinking import after_thinking
from accuracy.text.tool_calls import in_openai_form
from dataset import read_records
from dataset.columns.record import RecordColumns, is_empty
from dataset.columns.tasks import read_choices, read_key_phrases, read_references
from loadgen_harness.files import write_lines

_GIVEN = ("task", "response", "reference")
_ADDED = ("extracted", "correct", "scores", "fractions", "fault", "detail")


def score_responses(
    source: Path, output: Path, options: ScoringOptions, task: str | None = None
) -> str:
    """Write the rows with their verdicts, and return a summary. `task` replaces their own."""
    if task and not scorer_named(task):
        raise ScoringError(
            f"--scorer: there is no task `{task}`; choose from {', '.join(scorers())}"
        )
    records = list(read_records(source, ["response"]))
    if not records:
        raise ScoringError(f"{source}: has no rows; each needs {', '.join(_GIVEN)}")
    given = [_job(record, source, line, task) for line, record in records]
    questions = prepared([job.question for job in given], options)
    jobs = (replace(job, question=ready) for job, ready in zip(given, questions, strict=True))
    bar = tqdm(judge_all(enumerate(jobs)), "Scoring", len(given), leave=False, disable=None)
    verdicts = {index: result.verdict for index, result in bar}
    outcomes = [
        ScoredSample(sample=line, question=questions[index], verdict=verdicts[index])
        for index, (line, _) in enumerate(records)
    ]
    rows = (_row(record, verdicts[index]) for index, (_, record) in enumerate(records))
    write_lines((json.dumps(row, default=str) for row in rows), output)
    return "\n".join([*_summary(outcomes), f"Wrote {output}"])


def _job(record: dict[str, Any], source: Path, line: int, task: str | None) -> ScoringJob:
    place = f"{source}:{line}"
    fields = {str(key).strip().lower(): value for key, value in record.items()} | record
    fields |= {"task": task} if task else {}
    columns = RecordColumns(record, source, line)
    if columns.has("tool_calls"):
        fields.setdefault("response", None)
    if missing := [name for name in _GIVEN if name not in fields]:
        raise ScoringError(f"{place}: has no `{missing[0]}`; each row needs {', '.join(_GIVEN)}")
    task, response = (_text(fields.pop(name), name, place) for name in _GIVEN[:2])
    if (scorer := scorer_named(task or "")) is None:
        raise ScoringError(
            f"{place}: there is no task {task!r:.60}; choose from {', '.join(scorers())}"
        )
    # The other tasks are MLPerf's, whose rules say what becomes of thinking.
    if scorer.task in FREE_TEXT and (answer := after_thinking(response or "")) is not None:
        response = answer
    if scorer.reads_message:
        return _message_job(columns, scorer.task, response or "", place)
    reference, extra = _reference(columns, scorer.task, place)
    question = Question(scorer.task, reference, extra=fields | extra, place=place)
    return ScoringJob(response or "", question)


def _message_job(columns: RecordColumns, task: str, response: str, place: str) -> ScoringJob:
    """Read a row whose reply may have reasoning and tool calls, and whose reference is JSON."""
    calls = [] if is_empty(columns.get("tool_calls")) else columns.nested("tool_calls")
    if (tool_calls := in_openai_form(calls)) is None:
        columns.fail(
            '`tool_calls` must be a list such as [{"function": {"name": "f", "arguments": "{}"}}], '
            f"not {calls!r:.60}"
        )
    reasoning = columns.first_text(("reasoning", "reasoning_content")) or ""
    given = columns.nested("reference")
    reference = None if given != [] and is_empty(given) else json.dumps(given, default=str)
    names = columns.present(("id", "function", "conversation_id"))
    extra = {name: columns.nested(name) for name in names}
    question = Question(task, reference, columns.text("subset"), extra, place)
    return ScoringJob(response, question, message=ReplyMessage(response, reasoning, tool_calls))


def _reference(columns: RecordColumns, task: str, place: str) -> tuple[str | None, dict[str, Any]]:
    """Read a row's reference, and the other right answers, as --dataset reads them."""
    if task in (*FREE_TEXT, "rouge"):
        column = "references" if columns.filled(["references"]) else "reference"
        several = read_references(columns, column, "")
        phrases = read_key_phrases(columns)
        extra = {
            "references": several if several[1:] else None,
            "key_phrase": next(iter(phrases), None),
            "key_phrases": phrases,
        }
        return next(iter(several), None), extra
    reference = _text(columns.get("reference"), "reference", place)
    needs_letter = task.startswith(("choice", "mmlu_pro")) and not re.fullmatch(
        "[A-Ja-j]", reference or ""
    )
    choices = read_choices(columns, "reference") if needs_letter else None
    return choices.letter if choices else reference, {}


def _text(value: Any, name: str, place: str) -> str | None:
    if isinstance(value, dict) and name == "reference":
        return json.dumps(value)  # A program's tests.
    if isinstance(value, list | dict):
        raise ScoringError(f"{place}: `{name}` must be text, not {value!r:.40}")
    return None if value is None else str(value)


def _row(record: dict[str, Any], verdict: Verdict) -> dict[str, Any]:
    row = {key: value for key, value in record.items() if key not in _ADDED}
    if verdict.correct is not None or not verdict.scores:
        row |= {"extracted": verdict.extracted, "correct": verdict.correct}
    return row | {key: value for key in _ADDED[2:] if (value := getattr(verdict, key))}


def _summary(outcomes: Sequence[ScoredSample]) -> Iterator[str]:
    by_task: defaultdict[str, list[ScoredSample]] = defaultdict(list)
    for outcome in outcomes:
        by_task[outcome.question.task].append(outcome)
    yield from format_table(
        "task", {task: estimates(group, Script()) for task, group in by_task.items()}
    )
    yield from key_phrase_advice(outcomes)
    if unreferenced := sum(lacks_reference(outcome.question) for outcome in outcomes):
        yield f"No reference, which lowers the score: {unreferenced:,}"
    if misjudged := sum(outcome.verdict.fault is not None for outcome in outcomes):
        yield f"Misjudged by known faults of the official rules (see `fault`): {misjudged:,}"
