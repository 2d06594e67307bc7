"""Score a stream of replies, holding only a few in memory at once."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tqdm import tqdm

from accuracy.aggregate import Score, ScoreBounds, ScoredSample, estimates, measure
from accuracy.errors import ScoringError
from accuracy.output import key_phrase_advice, some_of
from accuracy.pool import CPU_LIMIT_S, ScoringJob, judge_all
from accuracy.questions import lacks_reference
from accuracy.replies import DecodedReply
from accuracy.scorer import Question
from accuracy.scripts import Script
from accuracy.tasks.text import FREE_TEXT
from accuracy.text.harmony import has_final_channel
from loadgen_harness.findings import Finding

_NO_SUBSET = "(none)"


@dataclass(slots=True)
class _ReplyCounts:
    entries: Counter[int] = field(default_factory=Counter)
    empty: set[int] = field(default_factory=set)
    only_thinking: set[int] = field(default_factory=set)
    with_unknown_ids: set[int] = field(default_factory=set)
    without_final_channel: set[int] = field(default_factory=set)


def evaluate(
    replies: Iterable[DecodedReply],
    questions: Sequence[Question],
    script: Script,
    bounds: ScoreBounds,
    *,
    sampled: bool = False,
) -> Score:
    """Score the replies. If `sampled`, as in a performance run, some may be missing or repeated."""
    seen = _ReplyCounts()
    judged = judge_all(_jobs(replies, questions, script, seen))
    bar = tqdm(judged, "Scoring", len(questions), leave=False, unit="sample", disable=None)
    outcomes = [
        ScoredSample(
            sample=reply.sample,
            question=questions[reply.sample],
            verdict=result.verdict,
            tokens=reply.tokens,
            characters=result.characters,
            cut_off=reply.cut_off,
            timed_out=result.timed_out,
        )
        for reply, result in bar
    ]
    outcomes.sort(key=lambda outcome: outcome.sample)
    totals = estimates(outcomes, script)
    metrics = measure(outcomes, totals, seen.entries.total(), script)
    bounds, ceiling_notes = _applied_bounds(bounds, metrics, script)
    gaps = _missing_or_repeated(seen.entries, len(questions), script)
    return Score(
        metrics=metrics,
        bounds=bounds,
        problems=[
            *(Finding("missing_replies", text) for text in gaps if not sampled),
            *(Finding("accuracy_target", text) for text in bounds.missed(metrics).values()),
        ],
        notes=[*(gaps if sampled else []), *ceiling_notes, *_notes(outcomes, seen)],
        samples=len(questions),
        totals=totals,
        subsets={name: estimates(group, script) for name, group in _by_subset(outcomes)},
        outcomes=outcomes,
        script=script,
    )


def _jobs(
    replies: Iterable[DecodedReply],
    questions: Sequence[Question],
    script: Script,
    seen: _ReplyCounts,
) -> Iterator[tuple[DecodedReply, ScoringJob]]:
    for reply in replies:
        if not 0 <= reply.sample < len(questions):
            raise ScoringError(
                f"there is a reply to sample {reply.sample}, but the data holds "
                f"{len(questions):,}; the replies and the samples are not from the same run"
            )
        seen.entries[reply.sample] += 1
        if seen.entries[reply.sample] > 1 and script.duplicates != "scored":
            continue
        if not (reply.tokens or reply.text):
            seen.empty.add(reply.sample)
        if reply.only_thinking:
            seen.only_thinking.add(reply.sample)
        if reply.has_unknown_ids:
            seen.with_unknown_ids.add(reply.sample)
        if script.keeps_special_tokens and not has_final_channel(reply.text):
            seen.without_final_channel.add(reply.sample)
        question = questions[reply.sample]
        wants_length = script.prints("gen_len") and script.gen_len_task in (None, question.task)
        job = ScoringJob(reply.text, question, wants_length, reply.message)
        yield replace(reply, text="", message=None), job


def _applied_bounds(
    bounds: ScoreBounds, metrics: Mapping[str, float], script: Script
) -> tuple[ScoreBounds, list[str]]:
    """Drop the ceilings that MLPerf does not apply, and note each one that is exceeded."""
    kept = {name: most for name, most in bounds.ceilings.items() if name not in script.unbounded}
    missed = ScoreBounds(ceilings=bounds.ceilings).missed(metrics)
    notes = [
        f"{missed[name]}, which MLPerf's checker does not apply"
        for name in script.unbounded
        if name in missed and name in metrics
    ]
    return ScoreBounds(bounds.targets, kept), notes


def _by_subset(outcomes: Iterable[ScoredSample]) -> list[tuple[str, list[ScoredSample]]]:
    groups: defaultdict[str, list[ScoredSample]] = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.question.subset or _NO_SUBSET].append(outcome)
    return [] if groups.keys() == {_NO_SUBSET} else sorted(groups.items())


def _missing_or_repeated(entries: Counter[int], samples: int, script: Script) -> list[str]:
    repeated = [sample for sample, count in entries.items() if count > 1]
    counts = "each" if script.duplicates == "scored" else "the first"
    return [
        *_name_samples(set(range(samples)) - entries.keys(), "no reply in the log"),
        *_name_samples(repeated, f"more than one reply in the log; {counts} counts"),
    ]


def _notes(outcomes: Sequence[ScoredSample], seen: _ReplyCounts) -> Iterator[str]:
    yield from key_phrase_advice(outcomes)
    unreferenced = [
        outcome.verdict.correct
        for outcome in outcomes
        if outcome.question.task in FREE_TEXT and outcome.question.reference is None
    ]
    if unscored := unreferenced.count(None):
        yield f"No reference, so only their length counts: {unscored:,}"
    if phrase_only := len(unreferenced) - unscored:
        yield f"A key phrase but no reference, so left out of ROUGE: {phrase_only:,}"
    left_out = sum(item.verdict.correct is None and not item.verdict.scores for item in outcomes)
    if left_out > unscored:
        yield f"Left out of the score by the official rules: {left_out - unscored:,}"
    without_reference = {
        outcome.sample for outcome in outcomes if lacks_reference(outcome.question)
    }
    yield from _name_samples(without_reference, "no reference, which lowers the score")
    yield from _name_samples(
        seen.without_final_channel, "no final channel, so that any reasoning is read as the answer"
    )
    slow = {outcome.sample for outcome in outcomes if outcome.timed_out}
    yield from _name_samples(
        slow, f"a reply that took over {CPU_LIMIT_S:g} s to judge, counted as wrong"
    )
    yield from _name_samples(seen.only_thinking, "thinking but no answer; raise --max-new-tokens")
    yield from _name_samples(seen.empty, "a reply of no tokens")
    yield from _name_samples(seen.with_unknown_ids, "ids that this tokenizer does not have")


def _name_samples(indices: Collection[int], fault: str) -> list[str]:
    subject = "1 sample has" if len(indices) == 1 else f"{len(indices):,} samples have"
    return [f"{subject} {fault} (qsl_idx {some_of(indices)})"] if indices else []
