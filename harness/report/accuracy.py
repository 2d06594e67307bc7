"""The accuracy sections of a run's page: scores, subsets, and answers to browse."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from accuracy.aggregate import Estimate, ScoreBounds
from dataset import DatasetError, load_tokenizer
from harness.report.charts import CATEGORIES, Axis, chart, colour, estimates
from harness.report.page import (
    Block,
    Card,
    Cards,
    Cell,
    Passage,
    Section,
    Table,
    Tone,
    clipped,
    notes,
)
from harness.results.answers import Prompt, ScoreRow, read_answers, read_prompts, read_scores
from harness.results.stored_run import StoredRun
from loadgen_harness.client_events import is_client_run
from loadgen_harness.folder import REQUESTS, SAMPLE_SCORES, SCORES
from loadgen_harness.result import RunResult, StoredReply
from loadgen_harness.stored import read_json

LENGTHS = ("tokens_per_sample", "gen_len", "gen_num", "gen_tok_len")
_TONES: dict[str, Tone] = {"right": "good", "wrong": "bad"}
MOST_CARDS = 500
LONGEST_PASSAGE = 3000
_CARDS_BYTES = 3_000_000
_ESCAPED = "\"'&<>"
_STATES = ("wrong", "graded", "not scored", "right")
_MINOR_ROUGE = ("rouge1", "rouge2", "rougeLsum")
_SUBSETS_DRAWN = 20
_SUBSETS_LISTED = 200


@dataclass(frozen=True, slots=True)
class _Scores:
    """scores.json."""

    totals: dict[str, Estimate]
    subsets: dict[str, dict[str, Estimate]]
    faults: dict[str, list[int]]
    notes: list[str]


def accuracy_tiles(result: RunResult) -> Iterator[tuple[str, Cell]]:
    metrics, settings = result.accuracy or {}, result.settings
    bounds = ScoreBounds(
        settings.get("accuracy_targets") or {}, settings.get("accuracy_ceilings") or {}
    )
    missed = bounds.missed(metrics)
    for name, value in metrics.items():
        ends = (("at least", bounds.targets), ("at most", bounds.ceilings))
        needs = ", ".join(f"{words} {of[name]:,.2f}" for words, of in ends if name in of)
        if needs or name not in LENGTHS[1:]:
            tone: Tone = "bad" if name in missed else "good" if needs else "plain"
            detail = f"needs {needs}" if needs else "no target"
            yield name, Cell(f"{value:,.{2 if value < 1e5 else 0}f}", detail, tone)


def accuracy_sections(run: StoredRun) -> list[Section]:
    return [Section("Accuracy", list(_scores(run))), Section("Answers", list(_answers(run)))]


def _scores(run: StoredRun) -> Iterator[Block]:
    # The reference client has a scores.json of its own.
    if not (path := run.folder / SCORES).exists() or is_client_run(run.folder):
        return
    scores = read_json(path, _Scores)
    by_size = sorted(scores.subsets.items(), key=lambda item: -_size(item[1]))
    subsets = [(name, own) for name, own in by_size if own]
    if len(subsets) > 1:
        drawn = subsets[:_SUBSETS_DRAWN]
        metrics = [name for name in scores.totals if name not in _MINOR_ROUGE]
        traces = [
            estimates(
                metric,
                [name for name, _ in own],
                [estimate.value for _, estimate in own],
                colour(index),
                [estimate.interval for _, estimate in own],
            )
            for index, metric in enumerate(metrics)
            if (own := [(name, each[metric]) for name, each in drawn if metric in each])
        ]
        caption = "With 95% confidence intervals, where there are enough samples for one."
        if len(drawn) < len(subsets):
            caption += f" The largest {len(drawn)} of {len(subsets):,} subsets; {SCORES} has all."
        x = Axis(metrics[0] if len(metrics) == 1 else "score")
        yield chart("Accuracy by subset", x, CATEGORIES, traces, caption, wide=len(drawn) > 6)
    rows: list[tuple[str | Cell, ...]] = [
        (clipped(name, 200), *(_estimate(own.get(metric)) for metric in scores.totals))
        for name, own in (("All samples", scores.totals), *subsets[:_SUBSETS_LISTED])
    ]
    if scores.totals:
        yield Table(("Score, 95% interval, samples", *scores.totals), rows)
    faults = (f"{len(own):,} wrongly scored: {fault}" for fault, own in scores.faults.items())
    yield from notes("About these scores", [*scores.notes, *faults])


def _size(scores: dict[str, Estimate]) -> int:
    return max((estimate.samples for estimate in scores.values()), default=0)


def _estimate(estimate: Estimate | None) -> Cell:
    if estimate is None:
        return Cell("-")
    interval = "{:.1f} to {:.1f}, ".format(*estimate.interval) if estimate.interval else ""
    return Cell(f"{estimate.value:.2f}", f"{interval}n = {estimate.samples:,}")


def _answers(run: StoredRun) -> Iterator[Block]:
    subsets = {index: prompt.subset for index, prompt in read_prompts(run)}
    if not subsets:
        return
    replies, scores = read_answers(run), read_scores(run)
    scored = [scores.get(sample, ScoreRow(sample)) for sample in sorted(replies.keys() & subsets)]
    chosen = _worst_first(scored, subsets)[:MOST_CARDS]
    prompts = prompt_texts(run, {row.sample for row in chosen})
    cards = cards_that_fit(_card(row, replies[row.sample], *prompts[row.sample]) for row in chosen)
    if not cards:
        return
    counts = Counter(row.state for row in scored)
    text = ", ".join(f"{counts[state]:,} {state}" for state in _STATES if counts[state]) + "."
    if len(cards) < len(scored):
        text += f" The worst {len(cards):,} are here; {REQUESTS} and {SAMPLE_SCORES} have all."
    if not scores:
        text += " `loadgen-harness score` scores them."
    yield text
    yield Cards(cards)


def _worst_first(scored: list[ScoreRow], subsets: dict[int, str | None]) -> list[ScoreRow]:
    """Sort worst first, alternating between subsets so that a large one cannot hide the others."""
    seen: Counter[tuple[str, str | None]] = Counter()
    ranks = {}
    for row in sorted(scored, key=lambda row: row.merit):
        group = row.state, subsets[row.sample]
        ranks[row.sample] = _STATES.index(row.state), seen[group]
        seen[group] += 1
    return sorted(scored, key=lambda row: ranks[row.sample])


def _card(row: ScoreRow, answer: StoredReply, text: str, prompt: Prompt) -> Card:
    passages = {
        "Reasoning": answer.reasoning,
        "Reply, cut off at the token limit" if row.cut_off else "Reply": answer.text,
        "Extracted": None if row.extracted is None else str(row.extracted),
        "Reference": prompt.reference,
        "Key phrase": prompt.key_phrase,
        "Scores": ", ".join(f"{name} {value:.1f}" for name, value in row.points.items()) or None,
        "Why": row.detail,
        "Known flaw in the official scoring": row.fault,
    }
    return Card(
        title=f"Sample {row.sample}",
        state=row.state,
        tone=_TONES.get(row.state, "plain"),
        subset=(prompt.subset or "")[:200],
        summary=text[:200],
        passages=[
            Passage("Prompt", text),
            *(
                Passage(label, clipped(value, LONGEST_PASSAGE))
                for label, value in passages.items()
                if value is not None
            ),
        ],
    )


def prompt_texts(run: StoredRun, samples: Collection[int]) -> dict[int, tuple[str, Prompt]]:
    """Read these samples' prompts, with their text. Those stored as ids need the tokenizer."""
    prompts = {index: prompt for index, prompt in read_prompts(run) if index in samples}
    name, tokenizer = run.result.settings.get("tokenizer"), None
    if name and not all(prompt.messages for prompt in prompts.values()):
        with suppress(DatasetError):
            backend = run.result.settings.get("backend") or {}
            tokenizer = load_tokenizer(name, backend.get("tokenizer_revision"))

    def text_of(prompt: Prompt) -> str:
        if len(prompt.messages) == 1:
            return str(prompt.messages[0].get("content"))
        if prompt.messages:
            return "\n\n".join(f"{m.get('role')}: {m.get('content')}" for m in prompt.messages)
        if tokenizer is None:
            return f"[{len(prompt.input_ids):,} token ids; the run's tokenizer is not available]"
        return str(tokenizer.decode(prompt.input_ids))

    return {i: (clipped(text_of(prompt), LONGEST_PASSAGE), prompt) for i, prompt in prompts.items()}


def cards_that_fit(cards: Iterable[Card], share: float = 1.0) -> list[Card]:
    """Take cards from the start until they fill `share` of the page's size limit."""
    kept, size = [], 0
    for card in cards:
        text = card.summary + card.subset + "".join(p.text + p.marked for p in card.passages)
        size += len(text.encode(errors="replace")) + 4 * sum(map(text.count, _ESCAPED))
        if size > share * _CARDS_BYTES:
            break
        kept.append(card)
    return kept
