"""Check that speculation is lossless: greedy replies must equal those made without it.

Verifying several tokens in one pass rounds differently from decoding them one by one, so two
correct replies may part where two tokens are almost equally likely. The backend's logprobs tell
such a near tie from a fault. None of this happens during a timed run.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import msgspec

from backends import Request, RequestError
from backends.logprobs import GivesLogprobs
from backends.metering import Metered
from harness.compare.comparison import common_prefix_length
from harness.execution.session import Session
from harness.load.reply import StreamState
from harness.load.traffic import Traffic
from harness.load.warmup import warm_up
from harness.results.engines import engines_in
from harness.results.speculation import DraftTally
from harness.tasks import first_error, guarded
from loadgen_harness.console import counted
from loadgen_harness.experiment import Divergence, DivergenceKind, LosslessCheck, LosslessVerdict
from loadgen_harness.result import FORMAT

_TOLERANCE = 0.3
"""The largest gap in logprobs that is a near tie. bfloat16 has logits near 20 in steps of 0.125."""
_FLOAT32_TOLERANCE = 0.01
_SHOWN_BEFORE, _SHOWN_AFTER = 60, 24


@dataclass(frozen=True, slots=True, kw_only=True)
class GreedyReply:
    token_ids: list[int]
    """Empty unless the backend gave them, for a prompt whose ids are known."""
    text: str
    finish_reason: str | None
    error: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class GreedyReplies:
    """The schema of `replies.json`."""

    format: int = FORMAT
    model: str
    prompts_sha256: str
    is_float32: bool
    drafted: bool | None
    """Whether any step drafted a token, if the backend tells."""
    replies: list[GreedyReply]


def greedy_requests(traffic: Traffic, count: int) -> list[Request]:
    """Make the first turn of the workload's first conversations, without sampling."""
    rows = range(min(count, traffic.count or count))
    requests = (traffic.request(row, 0, {}).request for row in rows)
    return [replace(each, temperature=0.0, top_k=0, top_p=1.0, seed=None) for each in requests]


async def collect_replies(
    session: Session, requests: Sequence[Request], levels: Sequence[int]
) -> GreedyReplies:
    """Send a quarter at the lowest level, where backends draft most, and the rest at the top."""
    backend, client = session.backend, session.client
    states = [StreamState() for _ in requests]

    async def send(index: int, slots: asyncio.Semaphore) -> None:
        async with slots:
            await client.collect(requests[index], states[index])

    async def send_all() -> None:
        split = -(-len(requests) // 4)
        for level, part in ((min(levels), range(split)), (max(levels), range(split, len(states)))):
            slots = asyncio.Semaphore(level)
            with first_error():
                async with asyncio.TaskGroup() as group:
                    for index in part:
                        group.create_task(send(index, slots))

    await warm_up(client, requests[0])
    if isinstance(backend, Metered):
        await backend.begin_run()
    await guarded(send_all(), client.watch())
    counters = (await backend.end_run()).speculation if isinstance(backend, Metered) else None
    tally = DraftTally()
    for state in states:
        if state.drafts:
            tally.add(state.drafts, state.output_tokens)
    stats = tally.summary(session.info.speculative_steps, counters)
    engines = engines_in(session.info.settings)
    prompts = [(list(r.input_ids), r.messages, r.max_new_tokens, r.ignore_eos) for r in requests]
    return GreedyReplies(
        model=session.model,
        prompts_sha256=hashlib.sha256(msgspec.json.encode(prompts)).hexdigest(),
        is_float32=all(
            each.get("dtype") == "float32" and each.get("quantization") in (None, "none")
            for each in engines
        ),
        drafted=bool(stats.drafts_by_position or stats.tokens_per_step > 1) if stats else None,
        replies=[_reply(session, *pair) for pair in zip(requests, states, strict=True)],
    )


def _reply(session: Session, request: Request, state: StreamState) -> GreedyReply:
    # Through the chat API, the server may have templated the prompt in another way.
    counted_there = state.usage.input_tokens if state.usage else None
    is_exact = request.input_ids and counted_there in (None, len(request.input_ids))
    return GreedyReply(
        token_ids=state.token_ids if is_exact and not state.retokenized else [],
        text=state.reasoning + session.client.reply_tokenizer.text_of(state),
        finish_reason=state.finish_reason,
        error=state.error,
    )


async def check_lossless(
    session: Session,
    requests: Sequence[Request],
    own: GreedyReplies,
    base: GreedyReplies,
    baseline: str,
) -> LosslessCheck:
    """Compare two variants' replies. `session` is the backend of either, and gives logprobs."""
    pairs = list(zip(own.replies, base.replies, strict=False))
    errors = [error for one, other in pairs if (error := one.error or other.error)]
    obstacles = {
        f"the baseline's model is {base.model}, not {own.model}": own.model != base.model,
        "the baseline was sent other prompts": own.prompts_sha256 != base.prompts_sha256,
        f"the requests failed: {errors[:1] and errors[0]}": len(errors) == len(pairs),
    }
    for why in (why for why, applies in obstacles.items() if applies):
        return LosslessCheck(baseline=baseline, verdict="not checked", summary=why)
    tolerance = _FLOAT32_TOLERANCE if own.is_float32 and base.is_float32 else _TOLERANCE
    found, tokens = [], 0
    for sample, (one, other) in enumerate(pairs):
        if one.error or other.error:
            continue
        if one.token_ids and other.token_ids:
            tokens += common_prefix_length(one.token_ids, other.token_ids)
            if one.token_ids != other.token_ids:
                prompt = requests[sample].input_ids
                found.append(await _in_tokens(session, sample, prompt, one, other, tolerance))
        elif one.text != other.text:
            found.append(_in_text(sample, one.text, other.text))
    found.sort(key=lambda each: (get_args(DivergenceKind).index(each.kind), -(each.gap or 0)))
    compared = len(pairs) - len(errors)
    verdict, summary = _verdict(found, compared, tokens, tolerance)
    doubts = [f"{counted(len(errors), 'request')} failed: {errors[0]}"] if errors else []
    doubts += ["no token was drafted in these replies"] if own.drafted is False else []
    return LosslessCheck(
        baseline=baseline,
        verdict="undecided" if doubts and verdict != "lossy" else verdict,
        summary=", but ".join([summary, *doubts]),
        replies=compared,
        tokens=tokens,
        tolerance=tolerance,
        divergences=found,
    )


def _verdict(
    found: Sequence[Divergence], compared: int, tokens: int, tolerance: float
) -> tuple[LosslessVerdict, str]:
    if not found:
        how = f"token for token ({counted(tokens, 'token')})" if tokens else "as text"
        return "identical", f"{compared:,} of {compared:,} greedy replies are identical, {how}"
    worst = found[0]
    count = Counter(each.kind for each in found)[worst.kind]
    differ = f"{count:,} of {compared:,} greedy replies differ"
    if worst.kind == "fault":
        return "lossy", f"{differ} by more than rounding. In sample {worst.sample}, {worst.detail}"
    if worst.kind == "unexplained":
        return "undecided", f"{differ}, by a near tie or by a fault: {worst.detail}"
    gaps = f"the largest gap in logprobs is {worst.gap:.2g}, and up to {tolerance:g} is rounding"
    return "near ties", f"{differ}, each at a near tie: {gaps}"


def _in_text(sample: int, text: str, base: str) -> Divergence:
    same = common_prefix_length(text, base)
    return Divergence(
        sample=sample,
        position=None,
        kind="unexplained",
        detail="the backend gave no token ids for this prompt, so logprobs cannot be asked for",
        context=base[:same][-_SHOWN_BEFORE:],
        expected=base[same:][:_SHOWN_AFTER],
        got=text[same:][:_SHOWN_AFTER],
    )


async def _in_tokens(
    session: Session,
    sample: int,
    prompt: Sequence[int],
    own: GreedyReply,
    base: GreedyReply,
    tolerance: float,
) -> Divergence:
    tokenizer, backend = session.tokenizer, session.backend
    assert tokenizer is not None
    same = common_prefix_length(own.token_ids, base.token_ids)
    start, got, expected = own.token_ids[:same], own.token_ids[same:][:1], base.token_ids[same:][:1]
    kind: DivergenceKind = "unexplained"
    gap, detail = None, "the backend gives no logprobs"
    if not (got and expected):
        detail = f"one reply ends after {counted(same, 'token')}, and the other goes on"
        # A server may leave out its stop token, which may have been in a near tie.
        is_whole = (base if got else own).finish_reason != "stop"
        kind = "fault" if is_whole or start[-1] in tokenizer.all_special_ids else kind
    elif isinstance(backend, GivesLogprobs):
        try:
            asking = backend.top_logprobs([*prompt, *start])
            top = await guarded(asking, session.client.watch())
            kind, gap, detail = _weigh(top, got[0], expected[0], tolerance)
        except RequestError as error:
            detail = str(error)
    return Divergence(
        sample=sample,
        position=same,
        kind=kind,
        gap=gap,
        detail=detail,
        context=str(tokenizer.decode(start))[-_SHOWN_BEFORE:],
        expected=str(tokenizer.decode(expected)),
        got=str(tokenizer.decode(got)),
    )


def _weigh(
    top: Mapping[int, float], got: int, expected: int, tolerance: float
) -> tuple[DivergenceKind, float | None, str]:
    """Judge two tokens by their logprobs. One that is not listed has at most the lowest."""
    if expected not in top or (highest := max(top.values())) - top[expected] > tolerance:
        detail = "the baseline's own token is not the likeliest, as happens with a penalty"
        return "unexplained", None, detail
    gap = round(highest - min(top.get(got, min(top.values())), top[expected]), 6)
    if gap <= tolerance and got not in top:
        return "unexplained", None, f"its token is not among the {len(top)} that have logprobs"
    detail = f"the logprobs are {'' if got in top else 'at least '}{gap:.3g} apart"
    return "fault" if gap > tolerance else "near tie", gap, detail
