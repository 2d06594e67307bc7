"""Sampled tokens follow the target's distribution, with and without speculation."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from mtp_engine import SamplingParams, speculation
from mtp_engine.sampling import Sampler, _candidates
from mtp_engine.torch.device import Device
from mtp_engine.torch.sampling import Draws, choose
from tests.mtp_engine import tiny


def distribution(logits, params):
    scores = TemperatureLogitsWarper(params.temperature)(
        None, torch.as_tensor(logits)[None].double()
    )
    if params.top_k:
        scores = TopKLogitsWarper(params.top_k)(None, scores)
    return TopPLogitsWarper(params.top_p)(None, scores)[0].softmax(-1).numpy()


def worst_deviation(counts, probabilities):
    """In standard deviations, over all outcomes. A possible one is allowed 4.5."""
    total = counts.total()
    if set(counts) - {outcome for outcome, p in probabilities.items() if p > 0}:
        return math.inf
    return max(
        abs(counts[outcome] - total * p) / math.sqrt(total * p * (1 - p) + 1)
        for outcome, p in probabilities.items()
    )


FILTERS = [{}, {"top_k": 5}, {"top_p": 0.6}, {"top_k": 12, "top_p": 0.8}, {"top_k": 10**6}]


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_the_filtered_distribution(filters):
    logits = np.random.default_rng(0).normal(size=30).astype(np.float32)
    params = SamplingParams(temperature=0.7, seed=1, **filters)
    sampler = Sampler(params, frozenset())
    counts = Counter(sampler.choose(logits, index) for index in range(8000))
    assert worst_deviation(counts, dict(enumerate(distribution(logits, params)))) < 4.5


@pytest.mark.parametrize("top_p", [0.01, 0.5, 0.9, 0.9999])
def test_a_nucleus_of_any_size_is_the_one_that_a_full_sort_gives(top_p):
    logits = np.random.default_rng(0).normal(size=20_000).astype(np.float32)
    params = SamplingParams(temperature=1.0, top_p=top_p)
    tokens, _ = _candidates(logits, logits.max(), params)
    assert set(tokens) == set(np.flatnonzero(distribution(logits, params)))


def test_a_temperature_near_zero_is_greedy():
    logits = np.array([1, 300, 2], np.float32)
    assert Sampler(SamplingParams(temperature=1e-300), frozenset()).choose(logits, 0) == 1


def test_torch_draws_the_same_tokens_for_any_mix_of_settings():
    logits = np.random.default_rng(0).normal(size=(600, 30)).round(1).astype(np.float32)  # ties
    mix = [{"temperature": t, **f} for t in (0, 1e-300, 0.7, 1e300) for f in FILTERS]
    samplers = [
        Sampler(SamplingParams(seed=seed, min_new_tokens=15, **each), frozenset(range(seed % 9)))
        for seed, each in enumerate(mix)
    ]
    draws = [Draws(s, range(30 * i, 30 * i + 30), range(30)) for i, s in enumerate(samplers)]
    on_device = torch.tensor(logits, device=tiny.DEVICE), torch.arange(600).to(tiny.DEVICE) % 30
    tokens, _ = choose(Device(tiny.DEVICE), *on_device, draws)
    assert tokens.tolist() == [samplers[i // 30].choose(logits[i], i % 30) for i in range(600)]


def test_seeds_repeat_and_differ(tiny_engine):
    def run(seed):
        params = SamplingParams(max_new_tokens=30, temperature=1.0, seed=seed, ignore_eos=True)
        return tiny_engine().generate([[5, 6]], params)[0].token_ids

    assert run(1) == run(1) != run(2)
    assert run(None) != run(None)


def penalized_reply(model, prompt, count, repetition, presence, frequency):
    """Decode greedily, with transformers' repetition penalty and OpenAI's formula for the rest."""
    text = list(prompt)
    for _ in range(count):
        ids = torch.tensor([text])
        [scores] = RepetitionPenaltyLogitsProcessor(repetition)(ids, model(ids).logits[:, -1])
        for token, times in Counter(text[len(prompt) :]).items():
            scores[token] -= times * frequency + presence
        text.append(int(scores.argmax()))
    return text[len(prompt) :]


def test_penalties_follow_their_definitions_with_any_drafts_and_delay(tiny_engine, tiny_folder):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder / "model").requires_grad_(False)
    prompt, names = tiny.prompt(30), ("repetition_penalty", "presence_penalty", "frequency_penalty")
    mix = [(1.0, 0, 0), (1.5, 0, 0), (1.0, 1.5, 0), (1.0, 0, -0.3), (0.8, -1, 0.7)]
    expected = [penalized_reply(model, prompt, 24, *penalties) for penalties in mix]
    assert len(set(map(tuple, expected))) == len(mix)
    for steps, delayed in ((0, False), (3, False), (3, True)):
        engine = tiny_engine(speculative_steps=steps, delayed_sampling=delayed, prefill_chunk=40)
        if steps:
            tiny.script(engine, [prompt + reply for reply in expected])
        for penalties in mix:
            fields = dict(zip(names, penalties, strict=True))
            engine.submit(prompt, SamplingParams(max_new_tokens=24, ignore_eos=True, **fields))
        ends = {u.request_id: u.completion for step in tiny.drain(engine) for u in step}
        assert [ends[index].token_ids for index in range(len(mix))] == expected
        assert all(sum(end.accepted) >= steps for end in ends.values())


def second_chance(track, drafts, logits):
    """A wrong rule: after a rejection, draw again from the whole distribution."""
    index, tokens = len(track.tokens) - track.prompt_length, []
    for row, draft in enumerate([*drafts.tokens, None]):
        token = track.sampler.choose(logits[row], index + row)
        if token != draft:
            again = track.sampler.choose(logits[row], 1000 + index + row)
            return [*tokens, again], list(range(row + 1))
        tokens.append(token)


@pytest.mark.parametrize(("rule", "exact"), [(speculation.accept, True), (second_chance, False)])
def test_speculation_keeps_the_distribution_of_whole_replies(
    rule, exact, runner, tiny_engine, tiny_folder, monkeypatch
):
    if runner == "torch" and not exact:
        pytest.skip("the wrong rule, which shows that this test can fail, is written for the host")
    prompt, length, filters = tiny.prompt(4), 4, {"temperature": 1.0, "top_k": 2}
    model = AutoModelForCausalLM.from_pretrained(tiny_folder / "model").requires_grad_(False)
    replies = {(): 1.0}
    for _ in range(length):
        shorter, replies = replies, {}
        for reply, chance in shorter.items():
            logits = model(torch.tensor([[*prompt, *reply]])).logits[0, -1]
            row = distribution(logits, SamplingParams(**filters))
            replies |= {(*reply, int(t)): chance * row[t] for t in np.flatnonzero(row)}

    monkeypatch.setattr(speculation, "accept", rule)
    engine = tiny_engine(speculative_steps=2)
    tiny.script(engine, [[*prompt, *reply] for reply in replies])
    for seed in range(4000):
        engine.submit(
            prompt, SamplingParams(max_new_tokens=length, seed=seed, ignore_eos=True, **filters)
        )
    ends = [u.completion for step in tiny.drain(engine) for u in step if u.completion]
    assert 1000 < sum(end.accepted[0] for end in ends) < 3900
    counts = Counter(tuple(end.token_ids) for end in ends)
    assert (worst_deviation(counts, replies) < 4.5) == exact
