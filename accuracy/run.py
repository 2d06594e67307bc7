"""Score a run from its folder alone."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from accuracy import run_files
from accuracy.errors import ScoringError
from accuracy.evaluation import evaluate
from accuracy.log import read_log
from accuracy.questions import questions_of
from accuracy.replies import Reply, decode_replies
from accuracy.requests import read_requests
from accuracy.run_record import RunRecord, read_run_record, record_score
from accuracy.saving import save_score
from accuracy.score import Score
from accuracy.scorer import ScoringOptions
from accuracy.scripts import Script, script_of
from dataset import DatasetError, Row, Sample, iter_rows, load_tokenizer

_UNFINISHED = {
    "failed": "the run failed, so these scores are not the model's; result.json says why",
    "interrupted": "the run was interrupted, so these scores cover only a part of it",
}


def check_scorable(rows: Iterable[Row | Sample], scorer: str, options: ScoringOptions) -> None:
    """Raise now what scoring would raise after the run."""
    questions_of(rows, scorer, options)


def score_run(run_dir: Path, options: ScoringOptions | None = None) -> Score:
    """Score the replies, and write the scores beside them and into result.json."""
    try:
        return _score(read_run_record(run_dir), options or ScoringOptions())
    except DatasetError as error:
        raise ScoringError(str(error)) from error


def _score(record: RunRecord, options: ScoringOptions) -> Score:
    script = script_of(record.scorer)
    samples_file = record.folder / run_files.SAMPLES
    questions = questions_of(iter_rows(samples_file), record.scorer, options)
    score = evaluate(_replies(record, script), questions, script, record.bounds)
    if record.status in _UNFINISHED:
        score = replace(score, problems=[_UNFINISHED[record.status], *score.problems])
        save_score(score, record.folder, official=False)
    else:
        save_score(score, record.folder, official=score.answered == score.samples)
        record_score(record, score)
    return score


def _replies(record: RunRecord, script: Script) -> Iterator[Reply]:
    requests, log = record.folder / run_files.REQUESTS, record.folder / run_files.ACCURACY_LOG
    if record.tokenizer is None:
        yield from read_requests(requests, with_reasoning=script.reads_reasoning)
        return
    if record.status in _UNFINISHED and not log.exists():
        return
    rows = read_requests(requests) if requests.exists() else ()
    ended = {row.sample: (row.tokens, row.cut_off) for row in rows}
    entries = (entry for entry in read_log(log) if entry.token_ids)  # A failed request has none.
    tokenizer = load_tokenizer(record.tokenizer)
    for reply in decode_replies(
        entries, tokenizer, keep_special_tokens=script.keeps_special_tokens
    ):
        tokens, cut_off = ended.get(reply.sample, (reply.tokens, False))
        yield replace(reply, tokens=tokens if record.retokenized else reply.tokens, cut_off=cut_off)
