"""Random arrivals, limits and cancellations on a tiny cache."""

from collections import defaultdict

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from mtp_engine import Engine, EngineConfig, SamplingParams
from mtp_engine.cpu.runner import CpuRunner
from mtp_engine.kv_cache import PagePool
from tests.mtp_engine import tiny

CACHE = 96


def branching(length, shared, seed):
    """A prompt whose first `shared` tokens are those of every other."""
    return (tiny.prompt(CACHE)[:shared] + tiny.prompt(CACHE, seed))[:length]


requests = st.tuples(
    st.builds(
        branching, st.integers(1, CACHE), st.sampled_from([0, 16, 32, 33, 70]), st.integers(0, 99)
    ),
    st.builds(
        SamplingParams,
        max_new_tokens=st.integers(0, 60),
        min_new_tokens=st.integers(0, 5),
        temperature=st.sampled_from([0.0, 0.8]),
        top_k=st.sampled_from([0, 9]),
        top_p=st.sampled_from([1.0, 0.7]),
        repetition_penalty=st.sampled_from([1.0, 1.3]),
        frequency_penalty=st.sampled_from([0.0, 0.5]),
        seed=st.integers(0, 9),
        stop_token_ids=st.lists(st.integers(0, tiny.VOCAB - 1), max_size=3),
        cache_salt=st.sampled_from(["", "", "", "other", None]),
    ),
    st.integers(0, 15),  # the step at which it arrives
    st.none() | st.integers(0, 20),  # how much later it is cancelled
)


@pytest.fixture(scope="module")
def alone(tiny_folder):
    """On the cpu runner, so a seed must give the same reply on both."""
    config = EngineConfig(runner="cpu", context_length=CACHE)
    with Engine(str(tiny_folder / "model"), config) as engine:
        yield lambda prompt, params: engine.generate([prompt], params)[0]


SCHEDULES = {
    "requests": st.lists(requests, min_size=1, max_size=8),
    "options": st.fixed_dictionaries(
        {
            "max_batch_size": st.integers(1, 6),
            "prefill_chunk": st.integers(3, 50),
            "speculative_steps": st.none() | st.integers(0, 4),
            "delayed_sampling": st.booleans(),
            "prefix_cache": st.booleans(),
        }
    ),
    "mistakes": st.integers(2, 9),
}


def test_any_schedule_gives_each_request_its_own_reply_and_leaks_no_page(
    tiny_folder, alone, runner
):
    examples, phases = 150 if runner == "cpu" else 15, [Phase.generate]  # shrinking takes minutes

    @settings(max_examples=examples, phases=phases, deadline=None, derandomize=True)
    @given(**SCHEDULES)
    def check(requests, options, mistakes):
        chain = tiny.RUNNERS[runner] | options | {"draft_tree": 0}
        check_schedule(tiny_folder, alone, requests, chain, mistakes)

    check()


def test_trees_change_no_reply_under_any_schedule(tiny_folder, alone, monkeypatch):
    tiny.fix_costs(monkeypatch)
    keep, moved = CpuRunner.keep, []
    monkeypatch.setattr(
        CpuRunner, "keep", lambda self, rows: moved.extend(rows) or keep(self, rows)
    )

    @settings(max_examples=40, phases=[Phase.generate], deadline=None, derandomize=True)
    @given(nodes=st.sampled_from([2, 5, 16, 64]), look_up=st.booleans(), **SCHEDULES)
    def check(nodes, look_up, requests, options, mistakes):
        tree = {"runner": "cpu", "draft_tree": nodes, "prompt_lookup": look_up}
        options = options | tree | {"speculative_steps": options["speculative_steps"] or None}
        check_schedule(tiny_folder, alone, requests, options, mistakes)

    check()
    assert len(moved) > 200, "too few side branches were accepted"


def check_schedule(tiny_folder, alone, requests, options, mistakes):
    expected = [alone(prompt, params) for prompt, params, *_ in requests]
    config = EngineConfig(cache_tokens=CACHE, draft_head=str(tiny_folder / "head"), **options)
    with Engine(str(tiny_folder / "model"), config) as engine:
        if engine._runner.head:
            texts = [r[0] + e.token_ids for r, e in zip(requests, expected, strict=True)]
            tiny.script(engine, texts, wrong=lambda position: position % mistakes == 0)
        pages, ids, updates = engine._pool.free, {}, []
        for step in range(36):
            for index, (prompt, params, arrival, patience) in enumerate(requests):
                if step == arrival:
                    ids[index] = engine.submit(prompt, params)
                if patience is not None and step == arrival + patience:
                    engine.cancel(ids[index])
            updates += engine.step()
            held = [page for s in engine._scheduler._running.values() for page in s.pages]
            assert len(set(held)) == pages - engine._pool.free
            assert options["prefix_cache"] or len(held) == len(set(held))
            seq_slots = {s.track.seq_slot for s in engine._scheduler._running.values()}
            assert len(seq_slots & set(range(options["max_batch_size"]))) == engine.stats.running
        updates += [update for step in tiny.drain(engine) for update in step]
        assert engine._pool.free == pages

    streams = defaultdict(list)
    for update in updates:
        streams[update.request_id].append(update)
    for index, wanted in enumerate(expected):
        *earlier, last = stream = streams[ids[index]]
        assert not any(update.completion for update in earlier)
        tokens = [token for update in stream for token in update.token_ids]
        assert tokens == last.completion.token_ids
        if last.completion.finish_reason == "cancelled":
            assert requests[index][3] is not None
            assert tokens == wanted.token_ids[: len(tokens)]
        else:
            assert (tokens, last.completion.finish_reason) == (
                wanted.token_ids,
                wanted.finish_reason,
            )


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.none() | st.integers(0, 40))))
def test_the_pool_hands_each_page_to_one_table(actions):
    pool, tables = PagePool(pages=12, page_size=4), [[], [], [], []]
    for owner, slots in actions:
        table, before, free = tables[owner], list(tables[owner]), pool.free
        if slots is None:
            pool.release(table)
            assert not table
        elif pool.grow(table, slots):
            assert table[: len(before)] == before
            assert len(table) == max(len(before), (slots + 3) // 4)
        else:
            assert table == before
            assert (len(table) + free) * 4 < slots
        held = [page for table in tables for page in table]
        assert len(held) == len(set(held) & set(range(12))) == 12 - pool.free
