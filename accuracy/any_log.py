"""Score an accuracy log that has no run folder: another harness's, or a compliance run's sample."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from accuracy.errors import ScoringError
from accuracy.evaluation import evaluate
from accuracy.log import detect_dtype, read_log
from accuracy.replies import Reply, decode_replies
from accuracy.score import Bounds, Score
from accuracy.scorer import Question
from accuracy.scripts import script_of
from dataset import load_tokenizer


def score_log(
    log: Path,
    questions: Sequence[Question],
    *,
    tokenizer: str,
    scorer: str,
    bounds: Bounds | None = None,
    dtype: str | None = None,
    max_new_tokens: int | None = None,
    sampled: bool = False,
) -> Score:
    """Nothing is written. An empty entry is an empty reply, as in MLPerf."""
    detected = detect_dtype(log)
    if dtype not in (None, detected) and any(len(entry.token_ids) > 8 for entry in read_log(log)):
        raise ScoringError(f"{log}: holds {detected} ids, not {dtype}; leave --dtype out")
    script = script_of(scorer)
    replies = decode_replies(
        read_log(log, dtype or detected),
        load_tokenizer(tokenizer),
        keep_special_tokens=script.keeps_special_tokens,
        max_new_tokens=max_new_tokens,
    )
    replies = _unless_of_another_model(replies, log, tokenizer)
    score = evaluate(replies, questions, script, bounds or Bounds(), sampled=sampled)
    return replace(score, knows_cut_offs=max_new_tokens is not None)


def _unless_of_another_model(
    replies: Iterable[Reply], log: Path, tokenizer: str
) -> Iterator[Reply]:
    """A model with a padded vocabulary may stray outside it, but not in most of its replies."""
    count = strays = 0
    for reply in replies:
        count, strays = count + 1, strays + reply.has_unknown_ids
        yield reply
    if 2 * strays > count:
        raise ScoringError(
            f"{log}: {strays:,} of {count:,} replies have ids that the tokenizer of {tokenizer} "
            "does not; name the run's own with --benchmark or --tokenizer"
        )
