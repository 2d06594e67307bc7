"""Total the scores of many replies, as MLPerf's scripts do."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from accuracy.exact_match import contains_phrase, is_same_answer
from accuracy.rouge import ROUGE_NAMES, rouge
from accuracy.sentences import one_sentence_a_line
from dataset import Sample, Tokenizer

SCORE_NAMES = ("exact_match", *ROUGE_NAMES)


@dataclass(frozen=True, slots=True)
class Reply:
    sample: Sample
    text: str
    tokens: int
    """As generated, so a stop token counts."""


def decode_reply(sample: Sample, token_ids: Sequence[int], tokenizer: Tokenizer) -> Reply:
    text = tokenizer.decode(list(token_ids), skip_special_tokens=True)
    return Reply(sample, str(text), len(token_ids))


def measure(replies: Sequence[Reply]) -> dict[str, float]:
    """Each score is a mean over the replies that it applies to, and absent if there are none."""
    return {**_exact_match(replies), **_rouge(replies), **_lengths(replies)}


def _exact_match(replies: Sequence[Reply]) -> dict[str, float]:
    verdicts = [verdict for verdict in map(_is_right, replies) if verdict is not None]
    return {"exact_match": 100 * sum(verdicts) / len(verdicts)} if verdicts else {}


def _is_right(reply: Reply) -> bool | None:
    if reply.sample.key_phrase is not None:
        return contains_phrase(reply.text, reply.sample.key_phrase)
    if reply.sample.reference is not None:
        return is_same_answer(reply.text, reply.sample.reference)
    return None


def _rouge(replies: Sequence[Reply]) -> dict[str, float]:
    rows = [
        rouge(reply.text, reply.sample.reference)
        for reply in replies
        if reply.sample.reference is not None
    ]
    if not rows:
        return {}
    return {name: round(100 * fmean(row[name] for row in rows), 4) for name in ROUGE_NAMES}


def _lengths(replies: Sequence[Reply]) -> dict[str, float]:
    tokens = sum(reply.tokens for reply in replies)
    totals: dict[str, float] = {
        "gen_len": sum(len(one_sentence_a_line(reply.text)) for reply in replies),
        "gen_num": len(replies),
        "gen_tok_len": tokens,
    }
    if replies:
        totals["tokens_per_sample"] = round(tokens / len(replies), 1)
    return totals
