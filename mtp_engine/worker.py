"""Run one planned step on the host: draft, make one pass of the target, sample."""

from collections.abc import Callable

from mtp_engine import speculation
from mtp_engine.runner import HostRunner, Span
from mtp_engine.speculation import Drafts
from mtp_engine.work import Launched, StepOutput, Work


def launch(
    runner: HostRunner, plan: list[Work], propose: Callable[[HostRunner, list[Work]], list[Drafts]]
) -> Launched:
    """Run a step. Drafting comes first, not last, so that no token waits for the head."""
    # A step that was launched early may find that accepted drafts have already reached the limit.
    live = [work for work in plan if len(work.track.tokens) < work.track.limit]
    results = _run(runner, live, propose(runner, live)) if live else []
    for work in live:
        speculation.fill_whole_pages(runner, work)
    outcomes = dict(zip((work.request_id for work in live), results, strict=True))
    return lambda: [outcomes.get(work.request_id, StepOutput([])) for work in plan]


def _run(runner: HostRunner, plan: list[Work], proposals: list[Drafts]) -> list[StepOutput]:
    spans = [_span(work, drafts) for work, drafts in zip(plan, proposals, strict=True)]
    result = runner.forward(spans)

    outcomes = []
    displaced: list[int] = []
    row = output = 0
    for work, drafts, span in zip(plan, proposals, spans, strict=True):
        track, logits = work.track, result.logits[output : output + span.outputs]
        tokens, path = speculation.accept(track, drafts, logits) if work.samples else ([], [0])
        root = row + work.reads - 1
        kept = [*range(row, root), *(root + node for node in path)]
        displaced += (root + node for depth, node in enumerate(path) if node != depth)
        track.tokens += tokens
        track.cached += len(kept)
        if runner.head:
            track.features.append(result.features[kept])
        skipped = len(kept) - len(tokens) if track.wants_hidden == "last" else 0
        hidden = result.hidden[kept[skipped:]] if track.wants_hidden else None
        logprobs = track.sampler.logprobs(logits, tokens, path)
        outcomes.append(StepOutput(tokens, drafts.depth(), hidden, logprobs, len(drafts.tokens)))
        row += len(span.tokens)
        output += span.outputs
    if displaced:
        runner.keep(displaced)
    return outcomes


def _span(work: Work, drafts: Drafts) -> Span:
    start = work.track.cached
    tokens = work.track.tokens[start : start + work.reads] + drafts.tokens
    masks = [0] * (work.reads - 1) + drafts.masks()
    return Span(tokens, start, work.pages, work.samples + len(drafts.tokens), masks)
