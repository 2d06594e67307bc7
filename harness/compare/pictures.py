"""What the HTML form of a comparison adds: charts, and the changed answers in full."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.compare.changes import Change
from harness.compare.comparison import Comparison, timed
from harness.compare.sides import Side
from harness.report import answers
from harness.report.answers import LONGEST_PASSAGE, MOST_CARDS
from harness.report.charts import Axis, chart, colour, series
from harness.report.page import Card, Cards, Chart, Page, Passage, Section, Tone, clipped

_POINTS = 400
_TONES: dict[str, Tone] = {"right to wrong": "bad", "wrong to right": "good"}


def illustrated(page: Page, comparisons: Sequence[Comparison]) -> Page:
    sides = [comparisons[0].base, *(one.side for one in comparisons)]
    speed, *middle, settings = page.sections
    changed = [
        Section(f"Changed in {one.side.name}", [Cards(cards)])
        for one in comparisons
        if (cards := answers.that_fit(_cards(one), 1 / len(comparisons)))
    ]
    speed = replace(speed, blocks=[*speed.blocks, *_distributions(sides)])
    return replace(page, sections=[speed, *middle, *changed, settings])


def _distributions(sides: Sequence[Side]) -> Iterator[Chart]:
    completed = {side.name: timed(side).requests.completed for side in sides}
    for name, key in (("TTFT", "ttft_ms"), ("TPOT", "tpot_ms")):
        traces = []
        ends: list[float] = []
        for index, (label, requests) in enumerate(completed.items()):
            if len(ms := np.sort(getattr(requests, key))):
                ranks = np.linspace(0, len(ms) - 1, min(len(ms), _POINTS)).round().astype(int)
                shares = 100 * (ranks + 1) / len(ms)
                traces.append(series(label, (ms[0], *ms[ranks]), (0, *shares), paint=colour(index)))
                ends += ms[0], ms[-1]
        if traces:
            x, y = Axis.fitting(f"{name} (ms)", ends, from_zero=False), Axis("requests within (%)")
            yield chart(f"{name} distribution", x, y, traces, "Further left is faster.")


def _cards(comparison: Comparison) -> Iterator[Card]:
    changed = comparison.changes.changed[:MOST_CARDS] if comparison.changes else []
    if not changed:
        return
    run = comparison.base.runs["accuracy"]
    prompts = answers.shown_prompts(run, {change.sample for change in changed})
    for change in changed:
        text, prompt = prompts[change.sample]
        yield Card(
            title=f"Sample {change.sample}",
            state=change.verdict,
            tone=_TONES.get(change.verdict, "plain"),
            subset=(prompt.subset or "")[:200],
            summary=f"{change.place} · {text[:200]}",
            passages=[
                Passage("Prompt", text),
                _marked(comparison.base.name, change.before, change),
                _marked(comparison.side.name, change.after, change),
            ],
        )


def _marked(name: str, text: str, change: Change) -> Passage:
    parts = text[: change.same_characters], text[change.same_characters :]
    return Passage(name, *(clipped(part, LONGEST_PASSAGE // 2) for part in parts))
