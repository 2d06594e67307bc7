"""Score an accuracy log that has no run folder: another harness's, or a compliance run's sample."""

from collections.abc import Sequence
from pathlib import Path

from accuracy.errors import ScoringError
from accuracy.evaluation import evaluate
from accuracy.log import detect_dtype, read_log
from accuracy.replies import decode_replies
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
    return evaluate(replies, questions, script, bounds or Bounds(), sampled=sampled)
