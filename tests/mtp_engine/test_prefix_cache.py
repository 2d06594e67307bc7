"""The prefix cache: what hits, what is evicted, and that neither tokens nor drafts change."""

import random

import numpy as np
import pytest

from mtp_engine import SamplingParams
from mtp_engine.kv_cache import PageKeys, PagePool
from tests.mtp_engine import tiny

PROMPT = tiny.prompt(70)
"""Its whole pages hold 64 tokens, at either page size."""


def ask(engine, prompt, count=2, **fields):
    params = SamplingParams(max_new_tokens=count, ignore_eos=True, **fields)
    return engine.generate([prompt], params)[0]


def test_a_hit_needs_the_same_beginning_and_salt_and_is_not_read_again(tiny_engine):
    engine, starts = tiny_engine(prefix_cache=True), []
    tiny.watch_passes(engine, lambda spans: starts.append(spans[0][0]))
    asked = [
        (PROMPT, "", 0),
        (PROMPT, "", 64),
        (PROMPT[:64], "", 64 - engine._pool.page_size),
        (PROMPT[:32] + tiny.prompt(30, seed=1), "", 32),
        (PROMPT[32:], "", 0),
        (PROMPT, "a", 0),
        (PROMPT, "a", 64),
        (PROMPT, None, 0),
        (PROMPT, None, 0),
    ]
    hits = [ask(engine, prompt, 1, cache_salt=salt).cached_tokens for prompt, salt, _ in asked]
    assert hits == starts == [hit for *_, hit in asked]
    assert engine.stats.cached_tokens == sum(hits)
    assert engine.stats.queried_tokens == sum(len(prompt) for prompt, *_ in asked)
    assert engine.stats.cache_usage == 0
    engine.warm_up()
    assert ask(engine, PROMPT).cached_tokens == 0


def test_it_is_off_by_default(tiny_engine):
    assert [end.cached_tokens for end in tiny_engine().generate([PROMPT] * 2)] == [0, 0]


def test_hidden_states_and_logprobs_are_those_of_an_uncached_request(tiny_engine):
    engine = tiny_engine(prefix_cache=True)
    first = ask(engine, PROMPT, return_hidden_states=True, logprobs=0)
    for wanted, hit, rows in ((True, 0, 71), ("last", 64, 1)):
        again = ask(engine, PROMPT, return_hidden_states=wanted, logprobs=0)
        assert again.cached_tokens == hit
        np.testing.assert_allclose(again.hidden_states, first.hidden_states[-rows:], atol=1e-4)
        expected = [each.chosen for each in first.logprobs]
        assert [each.chosen for each in again.logprobs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("delayed", [False, True])
def test_a_hit_changes_no_token_and_no_draft(tiny_engine, delayed):
    seen, replies = {}, {}

    def recording(text, drafts):
        assert seen.setdefault(tuple(text), drafts) == drafts
        judged.append(drafts)

    for is_on in (False, True):
        options = {"speculative_steps": 3, "delayed_sampling": delayed, "prefill_chunk": 40}
        engine, judged = tiny_engine(prefix_cache=is_on, **options), []
        tiny.watch_drafts(engine, recording)
        ends = [ask(engine, PROMPT[:32], 1)]  # It ends on a page's edge, and never drafts.
        turn = PROMPT[:32] + ends[-1].token_ids + PROMPT[:7]
        ends.append(ask(engine, turn, 27))
        turn += ends[-1].token_ids + PROMPT[:5]
        ends.append(ask(engine, turn, 9))
        ends.append(ask(engine, turn[:64] + PROMPT[:2], 9))  # The head's last entry differs.
        ends.append(ask(engine, turn, 9))
        together = SamplingParams(max_new_tokens=9, ignore_eos=True, cache_salt="new")
        ends += engine.generate([PROMPT[:34], PROMPT[:36]], together)
        replies[is_on] = [end.token_ids for end in ends]
        assert 0.8 * len(seen) < len(judged) > 40
    assert replies[True] == replies[False]
    hits = [0, 32, 64, 64 - engine._pool.page_size, 64, 0, 32]
    assert [end.cached_tokens for end in ends] == hits


def test_the_least_recently_used_pages_go_first_and_a_prefix_after_its_tail():
    pool, keys = PagePool(pages=6, page_size=1), {}
    for name in "abca":
        table, keys[name] = [], [f"{name}{page}".encode() for page in range(2)]
        pool.hold(table, pool.find(keys[name]))
        if not table:
            pool.grow(table, 2)
            for page, key in zip(table, keys[name], strict=True):
                pool.publish(page, key)
        pool.release(table)
    assert pool.grow([], 3)
    assert [len(pool.find(keys[name])) for name in "abc"] == [2, 0, 1]


@pytest.mark.parametrize("lookahead", [0, 1])
def test_a_page_that_is_found_holds_the_right_text_and_none_leaks(lookahead):
    pool, rng = PagePool(pages=12, page_size=2), random.Random(lookahead)
    tables, contents, hits = [[] for _ in range(4)], {}, 0
    for _ in range(2000):
        pool.release(table := rng.choice(tables))
        salt, text = rng.choice("ab"), rng.choices([0, 1], [5, 1], k=rng.randint(1, 12))
        keys = PageKeys(salt, 2, lookahead).between(text, 0, len(text))
        found = pool.find(keys[: rng.randint(0, 12)])
        if pool.can_hold(len(text), found):
            pool.hold(table, found)
            assert pool.grow(table, len(text))
        others = {page for other in tables if other is not table for page in other}
        for index, page in enumerate(table):
            content = salt, text[: 2 * index + 2 + lookahead]
            if index < len(found):
                assert contents[page] == content
                hits += 1
                continue
            assert page not in others
            contents[page] = content
            if index < len(keys):
                pool.publish(page, keys[index])
        assert len((others | set(table)) & set(range(12))) == 12 - pool.free
    assert hits > 500
