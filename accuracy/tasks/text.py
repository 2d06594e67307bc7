"""Free text: ROUGE alone for summaries, and with exact match for any other data."""

from accuracy.exact_match import contains_phrase, is_same_answer
from accuracy.rouge import ROUGE_NAMES, rouge
from accuracy.scorer import Question, Scorer, Verdict


def _judge_summary(reply: str, question: Question) -> Verdict:
    references = question.extra.get("references") or [question.reference or ""]
    candidates = (rouge(reply, str(reference)) for reference in references)
    return Verdict(scores=max(candidates, key=lambda scores: scores["rouge1"]))


def _judge_text(reply: str, question: Question) -> Verdict:
    reference, phrase = question.reference, question.extra.get("key_phrase")
    correct = None
    if phrase is not None:
        correct = contains_phrase(reply, str(phrase))
    elif reference is not None:
        correct = is_same_answer(reply, reference)
    return Verdict(correct=correct, scores={} if reference is None else rouge(reply, reference))


SCORERS = (
    Scorer("rouge", _judge_summary, metric=None, grades=ROUGE_NAMES),
    Scorer("text", _judge_text, grades=ROUGE_NAMES),
)
