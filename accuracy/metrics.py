"""Total the verdicts on many replies, as MLPerf's scripts do."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from accuracy.estimates import Estimate, estimate
from accuracy.rouge import ROUGE_NAMES
from accuracy.scorer import Question, Verdict
from accuracy.scripts import Script
from accuracy.tasks import scorers


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """All that is kept of a reply once it is judged."""

    sample: int
    question: Question
    verdict: Verdict
    tokens: int = 0
    characters: int = 0
    cut_off: bool = False
    timed_out: bool = False


def estimates(outcomes: Iterable[Outcome], script: Script) -> dict[str, Estimate]:
    """Each score is a mean over the replies that it applies to, and absent if there are none."""
    rows: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    graded = set()
    for outcome in outcomes:
        weight = 1 / script.repeats.get((outcome.question.subset or "").lower(), 1)
        for name, value in _points(outcome):
            rows[name].append((value, weight))
            if name in ROUGE_NAMES or 0 < value < 100:
                graded.add(name)
    return {
        name: estimate(*zip(*rows[name], strict=True), binary=name not in graded)
        for name in script.printed or sorted(rows, key=lambda name: (name in ROUGE_NAMES, name))
        if name in rows
    }


def _points(outcome: Outcome) -> Iterator[tuple[str, float]]:
    metric, verdict = scorers()[outcome.question.task].metric, outcome.verdict
    if metric and verdict.correct is not None:
        yield metric, 100.0 * verdict.correct
    for name, value in verdict.scores.items():
        yield name, 100 * value if name in ROUGE_NAMES else value


def measure(
    outcomes: Sequence[Outcome], totals: Mapping[str, Estimate], entries: int, script: Script
) -> dict[str, float]:
    """The scores and lengths, rounded as the script rounds them. `entries` has the duplicates."""
    metrics = {name: total.value for name, total in totals.items()}
    for name in metrics.keys() & ROUGE_NAMES:
        # Scaled after the mean, as the scripts do: it can decide which way a half is rounded.
        scores = (outcome.verdict.scores for outcome in outcomes)
        metrics[name] = 100 * fmean(row[name] for row in scores if name in row)
    if script.prints("gen_len"):
        metrics["gen_len"] = sum(outcome.characters for outcome in outcomes)
    count = len(outcomes) if script.duplicates == "ignored" else entries
    tokens = sum(outcome.tokens for outcome in outcomes)
    metrics |= {"gen_num": count, "gen_tok_len": tokens}
    if count:
        metrics["tokens_per_sample"] = tokens / count
    return {
        name: round(value, script.digits[name]) if name in script.digits else value
        for name, value in metrics.items()
    }
