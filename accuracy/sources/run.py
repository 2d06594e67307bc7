"""Score a run from its folder alone."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from accuracy.aggregate import Score, ScoreBounds
from accuracy.errors import ScoringError
from accuracy.evaluate import evaluate
from accuracy.log import read_log
from accuracy.output import save_score
from accuracy.questions import questions_of
from accuracy.replies import DecodedReply, decode_replies
from accuracy.scorer import ReplyMessage, ScoringOptions
from accuracy.scripts import Script, script_of
from accuracy.tasks import scorers
from accuracy.text.thinking import OPEN, after_thinking
from accuracy.text.tool_calls import in_openai_form
from dataset import Row, Sample, iter_rows, load_tokenizer
from loadgen_harness.errors import Error
from loadgen_harness.findings import OF_SCORING, Finding
from loadgen_harness.folder import REQUESTS, RESULT, SAMPLES, find_runs, read_replies
from loadgen_harness.mlperf_files import ACCURACY_LOG
from loadgen_harness.result import StoredReply
from loadgen_harness.stored import read_json, write_json

_UNFINISHED = {
    "failed": Finding(
        "aborted", "the run failed, so these scores are not the model's; result.json says why"
    ),
    "interrupted": Finding(
        "interrupted", "the run was interrupted, so these scores cover only a part of it"
    ),
}


class _Settings(msgspec.Struct):
    tokenizer: str | None
    accuracy_targets: dict[str, float]
    accuracy_ceilings: dict[str, float] = {}
    scorer: str = "auto"
    backend: dict[str, Any] | None = None


class _Result(msgspec.Struct):
    """What scoring needs of result.json."""

    format: int
    mode: Literal["accuracy"]
    status: str
    settings: _Settings
    retokenized: int = 0
    """The number of replies whose logged ids come from tokenizing a server's text."""


def find_accuracy_run(run_dir: Path) -> Path:
    """Return `run_dir`, or its accuracy/ after `--mode both`."""
    return find_runs(run_dir)[-1]


def check_scorable(rows: Iterable[Row | Sample], scorer: str, options: ScoringOptions) -> None:
    """Raise before the run any error that scoring these rows would raise after it."""
    questions_of(rows, scorer, options)


def score_run(run_dir: Path, options: ScoringOptions | None = None) -> Score:
    """Score the replies, and write the scores beside them and into result.json."""
    try:
        return _save(find_accuracy_run(run_dir), options or ScoringOptions())
    except Error as error:
        raise ScoringError(str(error)) from error


def rescore_run(run_dir: Path, scorer: str, options: ScoringOptions, output: Path | None) -> Score:
    """Score the replies by `scorer`, and leave the run as it is: its status is its own scorer's."""
    if output and (output / RESULT).exists():
        raise ScoringError(f"{output}: holds a run, whose scores stay; choose another --output-dir")
    score, stored = _score(find_accuracy_run(run_dir), options, scorer)
    if output:
        save_score(score, output, official=_is_complete(score, stored))
    return score


def _save(folder: Path, options: ScoringOptions) -> Score:
    score, stored = _score(folder, options)
    save_score(score, folder, official=_is_complete(score, stored))
    if stored["status"] in _UNFINISHED:
        return score
    reasons = [each for each in stored.get("reasons", ()) if each.code not in OF_SCORING]
    reasons += score.problems
    status = "invalid" if reasons else "valid"
    scored = stored | {"status": status, "reasons": reasons, "accuracy": score.metrics}
    if scored != stored:
        write_json(scored, folder / RESULT)
    return score


def _is_complete(score: Score, stored: dict[str, Any]) -> bool:
    return stored["status"] not in _UNFINISHED and score.answered == score.samples


def _score(
    folder: Path, options: ScoringOptions, scorer: str | None = None
) -> tuple[Score, dict[str, Any]]:
    """Return the score and result.json. The run's targets apply only to its own scorer."""
    if not (folder / RESULT).is_file():
        raise ScoringError(
            f"{folder}: holds no {RESULT}; name the folder of a run with --mode accuracy or both"
        )
    stored = read_json(folder / RESULT, dict[str, Any])
    if stored.get("mode") == "performance":
        raise ScoringError(
            f"{folder}: is a performance run, which keeps no replies; "
            "run again with --mode accuracy"
        )
    result = read_json(folder / RESULT, _Result)
    settings = result.settings
    script = script_of(scorer := scorer or settings.scorer)
    questions = questions_of(iter_rows(folder / SAMPLES), scorer, options)
    bounds = ScoreBounds()
    if scorer == settings.scorer:
        bounds = ScoreBounds(settings.accuracy_targets, settings.accuracy_ceilings)
    wants_messages = any(scorers()[question.task].reads_message for question in questions)
    # Prompts with images or audio have no ids, and their replies come as text.
    has_ids = isinstance(next(iter_rows(folder / SAMPLES)).prompt, tuple)
    if wants_messages or settings.tokenizer is None or not has_ids or script.log_holds != "ids":
        replies = _stored_replies(folder, script)
    else:
        replies = _logged_replies(folder, result, settings.tokenizer, script)
    score = evaluate(replies, questions, script, bounds)
    if result.status in _UNFINISHED:
        score = replace(score, problems=[_UNFINISHED[result.status], *score.problems])
    return score, stored


def _stored_replies(folder: Path, script: Script) -> Iterator[DecodedReply]:
    if not (folder / REQUESTS).is_file():
        raise ScoringError(f"{folder / REQUESTS}: is missing; restore it, or run again")
    for row in read_replies(folder):
        text = row.full_text if script.reads_reasoning else row.text
        if (calls := in_openai_form(row.tool_calls or [])) is None:
            raise ScoringError(
                f"{folder / REQUESTS}: the `tool_calls` of sample {row.sample} name no function; "
                "restore the file, or run again"
            )
        message = ReplyMessage(row.text, row.reasoning or "", calls)
        cut_off = row.finish_reason == "length"
        reply = DecodedReply(row.sample, text, row.output_tokens, cut_off, message=message)
        is_text = script.skips_thinking and not calls
        yield reply.with_answer(_answer(row)) if is_text else reply


def _logged_replies(
    folder: Path, result: _Result, tokenizer_name: str, script: Script
) -> Iterator[DecodedReply]:
    if result.status in _UNFINISHED and not (folder / ACCURACY_LOG).exists():
        return
    ended = {
        row.sample: (
            row.output_tokens,
            row.finish_reason == "length",
            _answer(row) if row.reasoning else None,
        )
        for row in read_replies(folder)
    }
    # A failed request has no ids.
    entries = (entry for entry in read_log(folder / ACCURACY_LOG) if entry.token_ids)
    commit = (result.settings.backend or {}).get("tokenizer_revision")
    tokenizer = load_tokenizer(tokenizer_name, commit)
    opened = {
        index
        for index, row in enumerate(iter_rows(folder / SAMPLES) if script.skips_thinking else ())
        if isinstance(row.prompt, tuple)
        and str(tokenizer.decode(list(row.prompt[-4:]))).rstrip().endswith(OPEN)
    }
    for reply in decode_replies(entries, tokenizer, script, thinking_opened=opened):
        tokens, cut_off, answer = ended.get(reply.sample, (reply.tokens, False, None))
        reply = replace(
            reply, tokens=tokens if result.retokenized else reply.tokens, cut_off=cut_off
        )
        yield reply.with_answer(answer) if script.skips_thinking else reply


def _answer(reply: StoredReply) -> str | None:
    """Return what follows the thinking, or None if the reply has none."""
    return reply.text.strip() if reply.reasoning else after_thinking(reply.text)
