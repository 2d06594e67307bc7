"""Word error rate: the usual one (`wer`), and that of MLPerf's Whisper benchmark (`wer_mlperf`)."""

from collections.abc import Sequence

from accuracy.scorer import Question, Scorer, ScoringOptions, Verdict
from accuracy.text.transcripts import join_compounds, normalizer, only_symbols, word_errors


def _judge(reply: str, question: Question) -> Verdict:
    heard, said = _words(reply), _words(question.reference or "")
    return _verdict(heard, word_errors(heard, said), len(said))


def _judge_as_mlperf(reply: str, question: Question) -> Verdict:
    heard, said = _words(only_symbols(reply)), _words(only_symbols(question.reference or ""))
    return _verdict(heard, word_errors(*join_compounds(heard, said)), len(said), accuracy=True)


def _words(text: str) -> list[str]:
    return normalizer()(text).split()


def _verdict(heard: list[str], errors: int, words: int, *, accuracy: bool = False) -> Verdict:
    scores, fractions = {"wer": 100 * errors / max(words, 1)}, {"wer": (errors, words)}
    if accuracy:
        scores["word_accuracy"] = 100 - scores["wer"]
        fractions["word_accuracy"] = words - errors, words
    return Verdict(extracted=" ".join(heard), scores=scores, fractions=fractions)


def _check_extra(questions: Sequence[Question], options: ScoringOptions) -> Sequence[Question]:
    normalizer()
    return questions


SCORERS = tuple(
    Scorer(task, judge, metric=None, grades=grades, prepare=_check_extra, sums_fractions=True)
    for task, judge, grades in (
        ("wer", _judge, ("wer",)),
        ("wer_mlperf", _judge_as_mlperf, ("wer", "word_accuracy")),
    )
)
