"""Run one planned step on the host: draft, make one pass of the target, sample."""

from mtp_engine import speculation
from mtp_engine.runner import HostRunner, Span
from mtp_engine.work import Launched, StepOutput, Work


def launch(runner: HostRunner, plan: list[Work], look_up: bool) -> Launched:
    """Run a step. Drafting comes first, not last, so that no token waits for the head."""
    # A step that was launched early may find that accepted drafts have already reached the limit.
    live = [work for work in plan if len(work.track.tokens) < work.track.limit]
    results = _run(runner, live, speculation.propose(runner, live, look_up)) if live else []
    for work in live:
        speculation.fill_whole_pages(runner, work)
    outcomes = dict(zip((work.request_id for work in live), results, strict=True))
    return lambda: [outcomes.get(work.request_id, StepOutput([])) for work in plan]


def _run(runner: HostRunner, plan: list[Work], proposals: list[list[int]]) -> list[StepOutput]:
    spans = [_span(work, drafts) for work, drafts in zip(plan, proposals, strict=True)]
    result = runner.forward(spans)

    outcomes = []
    row = output = 0
    for work, drafts, span in zip(plan, proposals, spans, strict=True):
        track, logits = work.track, result.logits[output : output + span.outputs]
        tokens = speculation.accept(track, drafts, logits) if work.samples else []
        kept = work.reads + max(len(tokens) - 1, 0)
        track.tokens += tokens
        track.cached += kept
        if runner.head:
            track.features.append(result.features[row : row + kept].copy())
        skipped = kept - len(tokens) if track.wants_hidden == "last" else 0
        hidden = result.hidden[row + skipped : row + kept].copy() if track.wants_hidden else None
        logprobs = track.sampler.logprobs(logits, tokens)
        outcomes.append(StepOutput(tokens, len(drafts), hidden, logprobs))
        row += len(span.tokens)
        output += span.outputs
    return outcomes


def _span(work: Work, drafts: list[int]) -> Span:
    start = work.track.cached
    known = work.track.tokens[start : start + work.reads]
    return Span(known + drafts, start, work.pages, work.samples + len(drafts))
