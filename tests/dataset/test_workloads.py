"""The workloads of `bench`. The small files here are model-written."""

import json
import random
import statistics
from functools import cache
from pathlib import Path

import pytest

from dataset import DatasetError, LengthBudget, load_tokenizer
from dataset.tokenize.tokenizer import encode_prompt
from dataset.workloads import LiveReply, read_workload
from loadgen_harness.benchmarks import DEFAULT_BENCHMARK, load_benchmark
from loadgen_harness.spec import WorkloadSpec

DATA = Path(__file__).resolve().parents[3] / "shared/data"
REPLY = "It is a fine day."


@cache
def tokenizer():
    return load_tokenizer(load_benchmark(DEFAULT_BENCHMARK).model)


def opened(path=None, *, context=8192, chat=False, **flags):
    source = read_workload(WorkloadSpec(**flags), path)
    return source.open(tokenizer(), LengthBudget(10**9, 16, context), with_messages=chat)


def played(conversations):
    """Make every prompt, conversation by conversation, with the same reply to each."""
    prompts = []
    for number in range(conversations.count):
        replies = {}
        for at, turn in enumerate(conversations.turns(number)):
            assert all(earlier < at for earlier in turn.after)
            prompts.append(conversations.prompt(number, at, replies))
            replies[at] = LiveReply(text=REPLY, token_ids=())
    return prompts


def ideal_hits(prompts):
    seen, hits = set(), []
    for prompt in prompts:
        known = [0]
        for key, end in prompt.blocks:
            if key not in seen:
                break
            known.append(end)
        seen.update(key for key, _ in prompt.blocks)
        hits.append(max(known[-1], prompt.reused_tokens))
    return hits


def common(one, other):
    pairs = list(zip(one, other, strict=False))
    return next((at for at, (a, b) in enumerate(pairs) if a != b), len(pairs))


def true_hits(prompts):
    ids = [list(prompt.input_ids) for prompt in prompts]
    return [
        max((common(own, other) for other in ids[:at]), default=0) for at, own in enumerate(ids)
    ]


@pytest.fixture
def write(tmp_path):
    def write(*rows, name="data.jsonl"):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (tmp_path / name).write_text("\n".join(lines), "utf-8")
        return tmp_path / name

    return write


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_synthetic_turns_have_exact_lengths_and_share_what_their_blocks_say(chat, system):
    shape = {"input_len": 50, "output_len": 9, "turns": 3, "history": "recorded", "samples": 4}
    work = opened(chat=chat, shared_prefix_len=40, prefix_groups=2, system_prompt=system, **shape)
    prompts, extra = played(work), 3 if system else 0
    assert [len(p.input_ids) - extra for p in prompts] == [90, 149, 208] * 4
    assert {(p.max_new_tokens, p.ignore_eos) for p in prompts} == {(9, True)}
    assert ideal_hits(prompts) == true_hits(prompts)
    first_turns = ideal_hits(prompts)[::3]
    assert first_turns[2] == first_turns[3] == first_turns[1] + 40
    if chat:
        assert all(tuple(p.input_ids) == encode_prompt(p.messages, tokenizer()) for p in prompts)


@pytest.mark.parametrize("chat", [False, True])
def test_a_synthetic_live_history_holds_the_reply_and_counts_it_as_cached(chat):
    work = opened(chat=chat, input_len=50, turns=2, think_time=1.5)
    said = tokenizer().encode(REPLY)
    reply = LiveReply(text=REPLY, token_ids=[*said, tokenizer().eos_token_id])
    first, second = work.prompt(7, 0, {}), work.prompt(7, 1, {0: reply})
    assert (work.count, work.is_live, first.ignore_eos) == (None, True, False)
    assert work.turns(7)[1].think_s == 1.5
    assert second.input_ids[: 50 + len(said)] == [*first.input_ids, *said]
    assert (len(second.input_ids), second.reused_tokens) == (100 + len(said), 50 + len(said))
    with pytest.raises(DatasetError, match="live history has grown"):
        work.prompt(7, 1, {0: LiveReply(text=" day" * 8200, token_ids=())})


def test_synthetic_lengths_follow_their_distributions_and_the_seed():
    flags = {"input_len": "200~20", "output_len": "1-4"}
    prompts = played(opened(samples=400, **flags))
    lengths = [len(prompt.input_ids) for prompt in prompts]
    assert statistics.mean(lengths) == pytest.approx(200, abs=3)
    assert statistics.stdev(lengths) == pytest.approx(20, abs=3)
    assert {prompt.max_new_tokens for prompt in prompts} == {1, 2, 3, 4}
    assert opened(skip_samples=300, **flags).prompt(9, 0, {}) == prompts[309]
    assert opened(seed=1, **flags).prompt(0, 0, {}).input_ids != prompts[0].input_ids
    assert len(opened(input_len=3).prompt(0, 0, {}).input_ids) == 3


@pytest.mark.parametrize(("shrink", "chat"), [(1, False), (3, False), (1, True)])
def test_a_random_trace_shares_exactly_what_its_hash_ids_say(write, shrink, chat):
    draw, rows = random.Random(shrink), []
    for at in range(40):
        ids = [draw.choice((1, 2, -3, 2**70 + 4)) for _ in range(draw.randint(1, 5))]
        tokens = 64 * len(ids) + draw.randint(8, 63)
        rows.append({"timestamp": 250 * at, "input_length": tokens, "hash_ids": ids})
    work = opened(write(*draw.sample(rows, 40)), shrink=shrink, chat=chat)
    prompts = played(work)
    assert [work.turns(at)[0].at_s for at in range(40)] == [at / 4 for at in range(40)]
    assert [len(p.input_ids) for p in prompts] == [row["input_length"] // shrink for row in rows]
    opening = common(*(encode_prompt(f"Continue: {word}", tokenizer()) for word in "az"))
    least = [0] + [opening if chat else 0] * 39
    expected = [
        max([0, *(common(row["hash_ids"], o["hash_ids"]) for o in rows[:at])])
        for at, row in enumerate(rows)
    ]
    expected = [max(64 * n // shrink, floor) for n, floor in zip(expected, least, strict=True)]
    assert ideal_hits(prompts) == true_hits(prompts) == expected
    if chat:
        assert all(tuple(p.input_ids) == encode_prompt(p.messages, tokenizer()) for p in prompts)
