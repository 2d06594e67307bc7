"""The shape of a draft tree, how it is counted, and where it is not used."""

from dataclasses import replace

import numpy as np
import pytest

from mtp_engine import Engine, EngineConfig, ModelError, SamplingParams
from mtp_engine.costs import measure_costs
from mtp_engine.runner import PassCosts, Span
from tests.mtp_engine import tiny

PROMPT = tiny.prompt(20)
PARAMS = SamplingParams(max_new_tokens=41, ignore_eos=True)


@pytest.fixture(scope="module")
def runner():
    return "cpu"


@pytest.fixture
def scripted(tiny_engine, monkeypatch):
    text = PROMPT + tiny_engine().generate([PROMPT], PARAMS)[0].token_ids

    def open_scripted(row=0.01, wrong=lambda position: False, **options):
        tiny.fix_costs(monkeypatch, row)
        engine = tiny_engine(**{"speculative_steps": None, "prefill_chunk": 1000} | options)
        tiny.script(engine, [text], wrong)
        return engine

    return open_scripted


def test_a_second_guess_saves_a_pass_and_counts_at_its_position(scripted):
    options = {"wrong": lambda position: True, "speculative_steps": 1}
    [chain] = scripted(**options).generate([PROMPT], PARAMS)
    engine = scripted(**options, draft_tree=2)
    [tree] = engine.generate([PROMPT], PARAMS)
    assert tree.token_ids == chain.token_ids
    assert (chain.decode_steps, chain.accepted) == (40, [0])
    # The last step has room for one draft, which is wrong, so one more step follows.
    assert (tree.decode_steps, tree.drafted, tree.accepted) == (21, [20], [19])
    assert tree.drafted_tokens == engine.stats.drafted_tokens == 39


def test_the_tree_shrinks_as_rows_cost_more_and_as_the_batch_grows(scripted):
    def nodes(copies, row):
        end = scripted(row, draft_tree=12).generate([PROMPT] * copies, PARAMS)[0]
        return end.drafted_tokens / end.decode_steps

    assert 12 >= nodes(1, 0.001) > nodes(1, 0.05) > nodes(8, 0.05) > nodes(60, 0.05) == 0


def test_hidden_states_and_logprobs_are_those_of_plain_decoding(scripted, tiny_engine):
    engine = scripted(wrong=lambda position: position % 3)
    for hidden in (True, "last"):
        params = replace(PARAMS, return_hidden_states=hidden, logprobs=2)
        [tree], [plain] = (each.generate([PROMPT], params) for each in (engine, tiny_engine()))
        assert tree.decode_steps < 20
        assert tree.logprobs == plain.logprobs
        np.testing.assert_array_equal(tree.hidden_states, plain.hidden_states)


def test_the_head_reads_each_branch_as_it_would_a_chain(scripted):
    engine, checked = scripted(wrong=lambda position: position % 2), []
    head, chain = engine._runner.head.head, engine._runner.head.head.chain
    read = []

    def comparing(spans, states):
        [(tokens, start, pages, _, masks)] = spans
        read[:] = [entry for entry in read if entry[0] < start]
        rows = list(zip(range(start, start + len(tokens)), tokens, states, masks, strict=True))
        read.extend(rows)
        root = next(iter(engine._scheduler._running.values())).track.cached
        nodes = [entry for entry in read if entry[0] >= root]
        expected = []
        for slot, _, _, mask in rows:
            path = [n for n in nodes if n[0] <= slot and not (mask << 1) >> (slot - n[0]) & 1]
            chain([Span([n[1] for n in path], root, pages, 1)], np.array([n[2] for n in path]))
            expected.append(head.logits[0].copy())
        _, every, inputs, hidden = zip(*nodes, strict=True)
        chain([Span(every, root, pages, 1, hidden)], np.array(inputs))  # restores the cache
        result = chain(spans, states)
        np.testing.assert_array_equal(head.logits[: len(rows)], expected)
        checked.extend(filter(None, masks))
        return result

    head.chain = comparing
    engine.generate([PROMPT], PARAMS)
    assert len(checked) > 20


def test_a_copied_guess_is_a_branch_beside_the_heads(scripted):
    engine, passes = scripted(prompt_lookup=True, draft_tree=4, speculative_steps=1), []
    tiny.watch_passes(engine, passes.extend)
    only_3 = replace(PARAMS, min_new_tokens=9, stop_token_ids=[*range(3), *range(4, tiny.VOCAB)])
    engine.generate([[3, 50, 60]], replace(only_3, max_new_tokens=9))
    assert sorted(passes[1][1][1:]) == [0, 1, 50, tiny.VOCAB - 1]  # the head's three, and the copy


def test_a_tree_is_the_default_unless_steps_are_given(tiny_engine):
    default, chain = tiny_engine(speculative_steps=None), tiny_engine(speculative_steps=3)
    assert (default.config.draft_tree, default.speculative_steps) == (16, 16)
    assert default.deviations == ["the drafts form a tree of up to 16 tokens (--draft-tree)"]
    assert (chain.config.draft_tree, chain.deviations) == (0, [])
    assert tiny_engine(speculative_steps=3, draft_tree=8).speculative_steps == 3
    assert tiny_engine(speculative_steps=None, draft_head=None).config.draft_tree == 0
    small = tiny_engine(speculative_steps=None, draft_tree=2, max_batch_size=1)
    costs = measure_costs(small._runner)
    assert (costs.rows, costs.passes[0]) == ([1, 3], 1)


def test_slow_first_passes_do_not_spoil_the_costs(tiny_engine, monkeypatch):
    runner, seen = tiny_engine(speculative_steps=None)._runner, set()

    def seconds(run):
        is_first = run not in seen
        seen.add(run)
        rows = len(run.args[0][0].tokens)
        return 100 * is_first + (9 + rows if run.func == runner.forward else 0.5)

    monkeypatch.setattr("mtp_engine.costs._seconds", seconds)
    assert measure_costs(runner) == PassCosts([1, 4, 8, 16, 32], [1, 1.3, 1.7, 2.5, 4.1], 0.05)


def test_costs_are_interpolated_and_then_proportional():
    costs = PassCosts([1, 4, 8], [1, 1.3, 2.1], 0)
    assert [costs.of(n) for n in (0, 1, 2, 6, 8, 16)] == pytest.approx([0, 1, 1.1, 1.7, 2.1, 4.2])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"runner": "torch"}, ValueError, "--draft-tree needs the cpu runner"),
        ({"speculative_steps": 0}, ValueError, "Leave out --draft-tree"),
        ({"draft_tree": 65}, ValueError, "draft_tree must be 64 or less"),
        ({}, ModelError, "this model has no draft head"),
    ],
)
def test_a_tree_that_cannot_be_drafted_is_refused(tiny_folder, options, error, message):
    with pytest.raises(error, match=message):
        Engine(str(tiny_folder / "model"), EngineConfig(**{"draft_tree": 4} | options))
