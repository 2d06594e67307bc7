"""`Sampler`'s rules and random numbers, applied on the device to all of a step's logits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_engine.sampling import Sampler, inverse_temperature
from mtp_engine.torch.device import Device


class Draws(NamedTuple):
    """One sequence's rows of the logits."""

    sampler: Sampler
    rows: range
    indices: range
    """Every index in the reply that one of their tokens may turn out to have."""


class Texts(NamedTuple):
    """The tokens that come before each row of the logits."""

    tokens: Tensor
    """By sequence slot: the prompt, the reply and the drafts."""
    seq_slots: Tensor
    lengths: Tensor
    prompt_lengths: Tensor


def penalized(device: Device, logits: Tensor, texts: Texts, draws: Sequence[Draws]) -> Tensor:
    """Apply the penalties to a copy of the logits, if any sequence has some."""
    own = [(row, each.sampler) for each in draws if each.sampler.has_penalties for row in each.rows]
    if not own:
        return logits
    [rows] = device.integers([row for row, _ in own])
    penalties = device.floats([sampler.penalties for _, sampler in own]).float()
    repetition, presence, frequency = penalties.split_with_sizes([1, 1, 1], 1)
    tokens, scores = texts.tokens[texts.seq_slots[rows]], logits[rows]
    places = torch.arange(tokens.shape[1], device=tokens.device)
    in_text = places < texts.lengths[rows, None]
    in_reply = in_text & (places >= texts.prompt_lengths[rows, None])
    seen, said = (
        torch.zeros_like(scores).scatter_add_(1, tokens, part.float())
        for part in (in_text, in_reply)
    )
    scores = (scores / repetition).where(scores > 0, scores * repetition).where(seen > 0, scores)
    return logits.index_put((rows,), scores - (presence + frequency * said) * (said > 0))


def choose(
    device: Device, logits: Tensor, indices: Tensor, draws: Sequence[Draws]
) -> tuple[Tensor, Tensor]:
    """Return each row's token and largest logit. `indices` are the tokens' places in replies."""
    logits = _without_early_stops(device, logits, indices, draws)
    top, tokens = logits.max(-1)
    random = [each for each in draws if not each.sampler.is_greedy]
    for sort in (False, True):
        if alike := [each for each in random if _is_filtered(each, logits.shape[1]) == sort]:
            [rows] = device.integers([row for each in alike for row in each.rows])
            tokens[rows] = _draw(device, logits[rows] - top[rows, None], indices[rows], alike, sort)
    return tokens, top


def _is_filtered(draws: Draws, vocabulary: int) -> bool:
    return 0 < draws.sampler.params.top_k < vocabulary or draws.sampler.params.top_p < 1


def _without_early_stops(
    device: Device, logits: Tensor, indices: Tensor, draws: Sequence[Draws]
) -> Tensor:
    bans = [
        (row, stop, each.sampler.params.min_new_tokens)
        for each in draws
        if each.indices.start < each.sampler.params.min_new_tokens
        for row in each.rows
        for stop in each.sampler.stops
    ]
    if not bans:
        return logits
    rows, stops, least = device.integers(*zip(*bans, strict=True))
    allowed = logits[rows, stops].masked_fill(indices[rows] < least, -torch.inf)
    return logits.index_put((rows, stops), allowed)


def _draw(
    device: Device, logits: Tensor, indices: Tensor, draws: Sequence[Draws], sort: bool
) -> Tensor:
    """Sample a token for each row. The largest logit of each row must be 0."""
    vocabulary = logits.shape[1]
    uniforms: list[float] = []
    integers, floats = [], []
    for sampler, rows, possible in draws:
        params = sampler.params
        top_k = min(params.top_k or vocabulary, vocabulary)
        integers += [(len(uniforms) - possible.start, top_k - 1)] * len(rows)
        floats += [(inverse_temperature(params), params.top_p)] * len(rows)
        uniforms += map(sampler.uniform, possible)
    shifts, last_ranks = device.integers(*zip(*integers, strict=True))
    scales, top_p = device.floats(floats).split_with_sizes([1, 1], 1)
    uniform = device.floats(uniforms)[(indices + shifts).clamp(0, len(uniforms) - 1), None]

    if sort:
        logits, tokens = logits.sort(descending=True, stable=True)
        logits = logits.masked_fill(logits < logits.gather(1, last_ranks[:, None]), -torch.inf)
    cumulative = (logits * scales.float()).exp().cumsum(1, dtype=device.widest_float)
    last = torch.searchsorted(cumulative, top_p * cumulative[:, -1:]).clamp(max=vocabulary - 1)
    chosen = torch.searchsorted(cumulative, uniform * cumulative.gather(1, last), right=True)
    chosen = torch.minimum(chosen, last)
    return (tokens.gather(1, chosen) if sort else chosen)[:, 0]


def logprobs(logits: Tensor, tokens: Tensor, count: int) -> dict[str, Tensor]:
    every = logits.log_softmax(-1)
    values, ids = every.topk(min(count, logits.shape[1]))
    return {"chosen": every.gather(1, tokens[:, None])[:, 0], "top": values, "top_ids": ids}
