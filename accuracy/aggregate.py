"""Aggregate the verdicts into a score, as MLPerf's scripts do, with confidence intervals."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from accuracy.scorer import Question, Verdict
from accuracy.scripts import Script
from accuracy.tasks import scorers
from accuracy.text.rouge import ROUGE_NAMES
from loadgen_harness.findings import Finding

_Z = 1.959964
_MIN_SAMPLES_FOR_INTERVAL = 5


@dataclass(frozen=True, slots=True)
class Estimate:
    """A mean score and its 95% confidence interval."""

    value: float
    samples: int
    interval: tuple[float, float] | None


def estimate(values: Sequence[float], weights: Sequence[float], *, binary: bool) -> Estimate:
    """Average scores from 0 to 100. The weights sum to the number of independent questions."""
    mean, count = fmean(values, weights), math.fsum(weights)
    if binary:
        return Estimate(mean, len(values), _wilson(mean / 100, count))
    if count < _MIN_SAMPLES_FOR_INTERVAL:
        return Estimate(mean, len(values), None)
    variance = fmean([(value - mean) ** 2 for value in values], weights)
    margin = student(count - 1) * math.sqrt(variance / (count - 1))
    return Estimate(mean, len(values), (max(mean - margin, 0.0), min(mean + margin, 100.0)))


def ratio_estimate(fractions: Sequence[tuple[int, int]]) -> Estimate:
    """Divide the sum of the numerators by that of the denominators, as a percentage."""
    count, whole = len(fractions), max(sum(bottom for _, bottom in fractions), 1)
    ratio = sum(top for top, _ in fractions) / whole
    if count < _MIN_SAMPLES_FOR_INTERVAL:
        return Estimate(100 * ratio, count, None)
    squares = math.fsum((top - ratio * bottom) ** 2 for top, bottom in fractions)
    margin = student(count - 1) * math.sqrt(squares * count / (count - 1)) / whole
    low, high = ratio - margin, ratio + margin
    # Inserted words can take an error rate over 100%, and an accuracy below 0.
    if all(top >= 0 for top, _ in fractions):
        low = max(low, 0.0)
    if all(top <= bottom for top, bottom in fractions):
        high = min(high, 1.0)
    return Estimate(100 * ratio, count, (100 * low, 100 * high))


def _wilson(share: float, count: float) -> tuple[float, float]:
    centre = share * count + _Z**2 / 2
    margin = _Z * math.sqrt(max(count * share * (1 - share), 0) + _Z**2 / 4)
    scale = 100 / (count + _Z**2)
    return max((centre - margin) * scale, 0.0), min((centre + margin) * scale, 100.0)


def student(degrees: float) -> float:
    """Compute the 97.5th percentile of Student's t, by the Cornish-Fisher series."""
    return _Z + 2.3723 / degrees + 2.8225 / degrees**2 + 2.5558 / degrees**3


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoredSample:
    """A reply's verdict and lengths. Its text is not kept."""

    sample: int
    question: Question
    verdict: Verdict
    tokens: int = 0
    characters: int = 0
    cut_off: bool = False
    timed_out: bool = False


def estimates(outcomes: Sequence[ScoredSample], script: Script) -> dict[str, Estimate]:
    """Average each metric over the replies that it applies to. One with none is left out."""
    rows: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    fractions: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    graded = set()
    for outcome in outcomes:
        for name, fraction in outcome.verdict.fractions.items():
            fractions[name].append(fraction)
        weight = 1 / script.repeats.get((outcome.question.subset or "").lower(), 1)
        for name, value in _sample_scores(outcome):
            rows[name].append((value, weight))
            if name in ROUGE_NAMES or 0 < value < 100:
                graded.add(name)
    totals = {
        name: ratio_estimate(fractions[name])
        if name in fractions
        else estimate(*zip(*rows[name], strict=True), binary=name not in graded)
        for name in script.printed or sorted(rows, key=lambda name: (name in ROUGE_NAMES, name))
        if name in rows
    }
    return totals | dict(_weighted_totals(outcomes))


def _weighted_totals(outcomes: Sequence[ScoredSample]) -> Iterator[tuple[str, Estimate]]:
    for task in sorted({outcome.question.task for outcome in outcomes}):
        own = [outcome for outcome in outcomes if outcome.question.task == task]
        if len({outcome.question.subset for outcome in own}) == 1:
            continue
        for name, weigh in scorers()[task].weighted.items():
            pairs = zip(own, weigh([outcome.question for outcome in own]), strict=True)
            if rows := [(100.0 * bool(each.verdict.correct), w) for each, w in pairs if w]:
                values, weights = zip(*rows, strict=True)
                # Unequal weights are worth fewer questions: Kish's effective sample size.
                scale = math.fsum(weights) / math.fsum(weight**2 for weight in weights)
                yield name, estimate(values, [scale * weight for weight in weights], binary=True)


def _sample_scores(outcome: ScoredSample) -> Iterator[tuple[str, float]]:
    metric, verdict = scorers()[outcome.question.task].metric, outcome.verdict
    if metric and verdict.correct is not None:
        yield metric, 100.0 * verdict.correct
    for name, value in verdict.scores.items():
        yield name, 100 * value if name in ROUGE_NAMES else value


def measure(
    outcomes: Sequence[ScoredSample], totals: Mapping[str, Estimate], entries: int, script: Script
) -> dict[str, float]:
    """Compute scores and lengths, rounded as `script` does. `entries` counts duplicates too."""
    metrics = {name: total.value for name, total in totals.items()}
    for name in metrics.keys() & ROUGE_NAMES:
        # Scaled after the mean, as the scripts do: it can decide which way a half is rounded.
        scores = (outcome.verdict.scores for outcome in outcomes)
        metrics[name] = 100 * fmean(row[name] for row in scores if name in row)
    if script.prints("gen_len"):
        metrics["gen_len"] = sum(outcome.characters for outcome in outcomes)
    count = len(outcomes) if script.duplicates == "ignored" else entries
    tokens = sum(outcome.tokens for outcome in outcomes)
    metrics["gen_num"] = count
    if tokens or script.log_holds == "ids":  # A log of text has no token counts.
        metrics["gen_tok_len"] = tokens
        if count:
            metrics["tokens_per_sample"] = tokens / count
    return {
        name: round(value, script.digits[name]) if name in script.digits else value
        for name, value in metrics.items()
    }


@dataclass(frozen=True, slots=True)
class ScoreBounds:
    """The lowest and the highest passing value of each metric that has one."""

    targets: Mapping[str, float] = field(default_factory=dict)
    ceilings: Mapping[str, float] = field(default_factory=dict)

    def missed(self, metrics: Mapping[str, float]) -> dict[str, str]:
        """Return a message for each metric that is out of bounds."""
        why = {}
        for name, target in self.targets.items():
            if name not in metrics:
                why[name] = f"{name} has a target of {target:.10g}, but nothing was scored on it"
            elif metrics[name] < target:
                why[name] = f"{name} is {metrics[name]:.10g}, below its target of {target:.10g}"
        for name, most in self.ceilings.items():
            if name not in metrics:
                why[name] = f"{name} has a ceiling of {most:.10g}, but it was not measured"
            elif metrics[name] > most:
                why[name] = f"{name} is {metrics[name]:.10g}, above its ceiling of {most:.10g}"
        return why


@dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    metrics: dict[str, float]
    """Scores from 0 to 100 and lengths, under MLPerf's names, over the samples with a reply."""
    bounds: ScoreBounds
    problems: list[Finding]
    """The reasons why the run fails. Empty if it passes."""
    notes: list[str]
    """Remarks that do not fail the run."""
    samples: int
    totals: dict[str, Estimate]
    subsets: dict[str, dict[str, Estimate]]
    outcomes: list[ScoredSample]
    """The scored samples, sorted by index."""
    script: Script
    knows_cut_offs: bool = True
    """False for a log scored without the run's token limit: a log has no finish reasons."""

    @property
    def answered(self) -> int:
        return len({outcome.sample for outcome in self.outcomes})

    @property
    def cut_off(self) -> int:
        return sum(outcome.cut_off for outcome in self.outcomes)

    @property
    def faults(self) -> dict[str, list[int]]:
        """The samples that each known fault of the official rules misjudges."""
        samples: dict[str, list[int]] = {}
        for outcome in self.outcomes:
            if outcome.verdict.fault:
                samples.setdefault(outcome.verdict.fault, []).append(outcome.sample)
        return samples
