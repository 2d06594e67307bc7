"""How many drafts are made, when, and how they are counted."""

import threading

import pytest

from mtp_engine import SamplingParams
from tests.mtp_engine import tiny

PROMPT = tiny.prompt(20)


def run(engine, copies=1, count=21):
    params = SamplingParams(max_new_tokens=count, ignore_eos=True)
    return engine.generate([PROMPT] * copies, params)


@pytest.fixture
def text(tiny_engine):
    return PROMPT + run(tiny_engine())[0].token_ids


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("steps", [1, 3, 4])
def test_asked_for_steps_are_made_even_in_a_large_batch(tiny_engine, text, steps, delayed):
    engine = tiny_engine(speculative_steps=steps, delayed_sampling=delayed)
    tiny.script(engine, [text])
    passes = 20 // (steps + 1)
    for end in run(engine, copies=40):
        assert (end.decode_steps, end.drafted, end.accepted) == (passes, *[[passes] * steps] * 2)


def test_acceptance_is_counted_by_position(tiny_engine, text):
    engine = tiny_engine(speculative_steps=3)
    tiny.script(engine, [text], wrong=lambda position: position - len(PROMPT) in (1, 3))
    # Reply tokens by pass: 0 | 1 | 2 3 | 4 5 6 7 | 8 9, the last with room for one draft.
    [end] = run(engine, count=10)
    assert (end.decode_steps, end.drafted, end.accepted) == (4, [4, 3, 3], [3, 1, 1])


def test_with_the_default_chain_a_large_batch_does_not_draft_and_a_lone_request_does(
    tiny_engine, text
):
    engine = tiny_engine(speculative_steps=None, draft_tree=0, prefill_chunk=1000)
    tiny.script(engine, [text])
    assert all(end.drafted == [] for end in run(engine, copies=40))
    assert run(engine)[0].drafted == [5, 5, 5]


@pytest.mark.parametrize("options", [{}, {"cache_tokens": 96}, {"delayed_sampling": True}], ids=str)
def test_a_request_gets_the_same_drafts_in_a_batch_as_alone(tiny_engine, options):
    seen = {}

    def recording(text, drafts):
        assert seen.setdefault(tuple(text), drafts) == drafts
        judged.append(drafts)

    for size in (1, 8):
        engine, judged = tiny_engine(speculative_steps=3, max_batch_size=size, **options), []
        tiny.watch_drafts(engine, recording)
        for seed in range(6):  # Each outgrows its first KV page, at either vector width.
            engine.submit(tiny.prompt(9 + seed, seed), SamplingParams(max_new_tokens=30 + seed))
        tiny.drain(engine)
        assert 0.8 * len(seen) < len(judged) > 50
    assert bool(engine._scheduler.preemptions) == ("cache_tokens" in options)


def test_the_first_token_leaves_before_the_head_runs(tiny_engine):
    engine = tiny_engine(speculative_steps=3)
    engine._runner.head = object()  # any use of it raises
    engine.submit(PROMPT)
    assert len(engine.step()[0].token_ids) == 1
    with pytest.raises(AttributeError, match="'object' object"):
        engine.step()


@pytest.mark.parametrize("steps", [0, 3])
def test_delayed_sampling_runs_ahead_without_holding_the_first_token(tiny_engine, text, steps):
    engine = tiny_engine(speculative_steps=steps, delayed_sampling=True)
    began, release = threading.Event(), threading.Event()

    def hold_decode(spans):
        if any(start for start, _ in spans):
            began.set()
            assert release.wait(30)

    tiny.watch_passes(engine, hold_decode)
    first = text[len(PROMPT)]
    engine.submit(PROMPT, SamplingParams(stop_token_ids=[first]))
    [update] = engine.step()
    assert (update.token_ids, update.completion.finish_reason) == ([first], "stop")
    assert began.wait(30), "the next step was not launched before the stop was read"
    release.set()
    assert engine.step() == []
