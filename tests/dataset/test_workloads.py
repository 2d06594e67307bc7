"""The workloads of `bench`. The small files here are model-written."""

import copy
import json
import os
import random
import statistics
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from dataset import DatasetError, LengthBudget, load_tokenizer
from dataset.synthetic import SyntheticWriter
from dataset.tokenize.tokenizer import encode_prompt
from dataset.workloads import LiveReply, read_workload
from loadgen_harness.benchmarks import DEFAULT_BENCHMARK, load_benchmark
from loadgen_harness.spec import WorkloadSpec

DATA = Path(__file__).resolve().parents[3] / "shared/data"
REPLY = "It is a fine day."
CACHED_WRITER = cache(SyntheticWriter)


@cache
def tokenizer():
    return load_tokenizer(load_benchmark(DEFAULT_BENCHMARK).model)


@pytest.fixture(autouse=True)
def _search_the_vocabulary_once(monkeypatch):
    monkeypatch.setattr("dataset.workloads.tokens.SyntheticWriter", CACHED_WRITER)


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


def lengths(tokens, output=4, **others):
    return {"input_length": tokens, "output_length": output, **others}


def said(role, content="", **others):
    return {"role": role, "content": content, **others}


def texts(prompts):
    return [[message["content"] for message in prompt.messages] for prompt in prompts]


def timing(work, conversation=0):
    return [(turn.after, round(turn.think_s, 6), turn.at_s) for turn in work.turns(conversation)]


def test_the_tokens_of_a_key_are_the_same_in_another_process():
    code = "t.scramble(t.prefix_hashes(t.np.arange(3)) + t.stable_hash(0, 'row')).tolist()"
    command = [sys.executable, "-c", f"import dataset.workloads.tokens as t; print({code})"]
    printed = [
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    ]
    assert printed[0] == printed[1]


def test_an_overlong_trace_names_the_least_shrink_and_can_be_cut_or_skipped(write):
    chain = [(1, -1, 50), (2, 1, 1000), (3, 2, 60)]
    path = write(
        *(lengths(n, chat_id=i, parent_chat_id=p, timestamp=i + 0.5) for i, p, n in chain[::-1])
    )
    with pytest.raises(DatasetError, match=r"1 of 3 .*jsonl:2: 1,000 tokens.* --shrink 11,"):
        opened(path, context=100)
    cut = opened(path, context=100, overlong="truncate")
    assert [len(prompt.input_ids) for prompt in played(cut)] == [50, 96, 60]
    assert timing(cut) == [((), 0, 0), ((0,), 0, 1), ((1,), 0, 2)]
    skipped = opened(path, context=100, overlong="skip")
    assert timing(skipped) == [((), 0, 0), ((0,), 0, 2)]
    assert [f.code for f in (*cut.findings, *skipped.findings)] == ["prompt_length", "skipped_rows"]


@pytest.mark.parametrize(
    ("kind", "header", "times"),
    [
        ("Azure", "TIMESTAMP,ContextTokens,GeneratedTokens", "2023-11-16 18:15:4{}.6805900"),
        ("BurstGPT", "Timestamp,Request tokens,Response tokens", "10{}"),
    ],
)
def test_a_table_of_lengths_is_sorted_and_chosen_by_time(write, kind, header, times):
    rows = [(7, 70, 1), (1, 10, 2), (4, 40, 3), (5, 0, 0), (9, 90, 4)]
    path = write(header, *(f"{times.format(t)},{n},{o}" for t, n, o in rows), name="t.csv")
    source = read_workload(WorkloadSpec(), path)
    assert (source.kind, source.is_timed) == (f"{kind} trace", True)
    assert [finding.code for finding in source.findings] == ["skipped_rows"]
    work = opened(path, skip_samples=1, samples=2)
    assert timing(work, 0) + timing(work, 1) == [((), 0, 0), ((), 0, 3)]
    assert [(len(p.input_ids), p.max_new_tokens, p.ignore_eos, p.blocks) for p in played(work)] == [
        (40, 3, True, []),
        (70, 1, True, []),
    ]


def test_a_mooncake_session_adds_each_length_to_its_history(write):
    rows = [
        lengths(100, session_id="a", timestamp=1000),
        lengths(30, session_id="b", timestamp=0, extra={"top_k": 1}),
        lengths(20, session_id="a", delay=250),
    ]
    work = opened(write(*rows))
    prompts = played(work)
    assert timing(work, 1) == [((), 0, 1), ((0,), 0.25, None)]
    assert [len(prompt.input_ids) for prompt in prompts] == [30, 100, 124]
    assert ideal_hits(prompts) == true_hits(prompts) == [0, 0, 100]
    assert "`extra` is not sent" in read_workload(WorkloadSpec(), write(*rows)).findings[0]


@pytest.mark.parametrize("start", [0, 10])
def test_weka_sub_agents_run_beside_their_parent_and_ids_are_local(write, start):
    def request(t, *ids):
        return {"t": t, "in": 8 * len(ids) + 3, "out": 2, "hash_ids": ids, "api_time": 2}

    agent = {"t": 10, "type": "subagent", "requests": [request(start, 7), request(start + 5, 7, 8)]}
    requests = [request(0, 1), agent, request(12, 1, 2), request(20, 1, 2, 3)]
    for name in ("a.json", "b.json"):
        path = write({"block_size": 8, "hash_id_scope": "local", "requests": requests}, name=name)
    work = opened(path.parent)
    assert timing(work, 1) == [
        ((), 0, 0),
        ((0,), 8, 10),
        ((0,), 10, 12),
        ((1,), 3, 15),
        ((2, 3), 3, 20),
    ]
    assert ideal_hits(played(work)) == true_hits(played(work)) == [0, 0, 8, 8, 16] * 2


_LOG = [said("user", "Hi"), said("assistant", "Yes?"), said("user", "Bye"), said("assistant", "Ok")]
_RECORDED, _LIVE = [["Hi"], ["Hi", "Yes?", "Bye"]], [["Hi"], ["Hi", REPLY, "Bye"]]
_SHAREGPT = [
    {"from": f, "value": m["content"]} for f, m in zip(["human", "gpt"] * 2, _LOG, strict=True)
]


@pytest.mark.parametrize(
    ("rows", "flags", "expected"),
    [
        ([{"conversations": [{"from": "gpt", "value": "Well"}, *_SHAREGPT]}], {}, _RECORDED),
        ([{"conversations": _SHAREGPT}], {"history": "live"}, _LIVE),
        ([{"conversations": _SHAREGPT}], {"turns": 1, "system_prompt": "S"}, [["S", "Hi"]]),
        ([{"messages": _LOG}], {}, _RECORDED),
        ([{"messages": _LOG[:3]}], {}, _RECORDED[1:]),
        ([{"messages": _LOG[:3]}], {"history": "recorded"}, _RECORDED),
        ([{"turns": ["Hi", "Bye"]}], {}, _LIVE),
        (
            [{"turns": ["Hi"], "system": "S"}, {"prompt": "[1]", "system": "S"}],
            {},
            [["S", "Hi"], ["S", "[1]"]],
        ),
        ([{"question": [_LOG[:1], _LOG[2:3]]}], {}, _LIVE),
        ([{"turns": [{"text": "Hi"}, {"text": "Bye"}]}], {}, _LIVE),
        ([{"session_id": 0, "text_input": text} for text in ("Hi", "Bye")], {}, _LIVE),
        ([{"session_id": "a", "payload": {"messages": _LOG[:n]}} for n in (1, 3)], {}, _RECORDED),
        (
            [{"conversations": [[{"messages": [m], "prompt_tokens": 9} for m in _LOG[::2]]]}],
            {},
            _LIVE,
        ),
        ([{"conversation_id": "a", **message} for message in _LOG], {}, _RECORDED),
        (
            [{"a": text, "prompt": "No"} for text in "xyz"],
            {"prompt_column": "a", "skip_samples": 1, "samples": 1},
            [["y"]],
        ),
    ],
)
def test_each_layout_of_conversations_gives_its_history(write, rows, flags, expected):
    path = write(*rows)
    work = opened(path, chat=True, **flags)
    prompts = played(work)
    assert (texts(prompts), work.is_live) == (expected, expected == _LIVE)
    assert all(tuple(p.input_ids) == encode_prompt(p.messages, tokenizer()) for p in prompts)
    source = read_workload(WorkloadSpec(**flags), path)
    assert not source.findings
    assert texts(played(source.open(None, LengthBudget(99, 9), with_messages=True))) == expected


def test_a_live_reply_is_cached_up_to_its_last_token_or_where_it_is_tokenized_otherwise(write):
    work = opened(write({"turns": ["Hi", "Bye"]}))
    first, ids = len(work.prompt(0, 0, {}).input_ids), tokenizer().encode(REPLY)
    for token_ids, held in ((ids, len(ids) - 1), ([*ids[:2], 5, 6, 7], 2)):
        reply = LiveReply(text=REPLY, token_ids=token_ids)
        assert work.prompt(0, 1, {0: reply}).reused_tokens == first + held


def test_forks_inherit_the_history_and_spawns_are_joined(write):
    def turn(text, **others):
        return {"messages": [said("user", text)], **others}

    first = turn("A", forks=[{"child": "f", "background": True}], spawns=["s"])
    path = write(
        {"session_id": "s", "turns": [turn("S", max_tokens=1, extra={"seed": 1})]},
        {"session_id": "root", "turns": [first, turn("B", delay=500)]},
        {"session_id": "f", "turns": [turn("F")]},
    )
    work = opened(path, chat=True)
    assert texts(played(work)) == [["A"], ["A", REPLY, "F"], ["S"], ["A", REPLY, "B"]]
    assert timing(work) == [((), 0, None), ((0,), 0, None), ((0,), 0, None), ((0, 2), 0.5, None)]
    assert [prompt.max_new_tokens for prompt in played(work)] == [16, 16, 1, 16]
    assert [f.code for f in read_workload(WorkloadSpec(), path).findings] == ["unused_column"]


def test_a_span_waits_for_those_that_had_ended(write):
    def span(start, end):
        parts = [{"type": "text", "content": f"At {start}"}]
        messages = json.dumps([{"role": "user", "parts": parts}])
        return {
            "start_time": f"2026-01-01T10:00:0{start}Z",
            "end_time": f"2026-01-01T10:00:0{end}Z",
            "attributes": {"gen_ai.input.messages": messages, "gen_ai.usage.output_tokens": end},
        }

    work = opened(write({"spans": [span(8, 9), span(0, 1), span(2, 6), span(3, 5)]}), chat=True)
    assert timing(work) == [((), 0, 0), ((0,), 1, 2), ((0,), 2, 3), ((1, 2), 2, 8)]
    assert texts(played(work)) == [["At 0"], ["At 2"], ["At 3"], ["At 8"]]
    assert [prompt.max_new_tokens for prompt in played(work)] == [1, 6, 5, 9]


_CALL = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": '{"dir": "a"}'}}
_TOOLS = [{"type": "function", "function": {"name": "ls"}}]
_AGENT = [
    {"conversation_id": "a", **row}
    for row in (
        said("user", "List", system="S", tools=_TOOLS),
        {"role": "assistant", "tool_calls": [_CALL]},
        {
            "role": "tool",
            "tool_results": [{"tool_call_id": "1", "content": "b"}],
            "delay_seconds": 2.5,
        },
    )
]


def test_tools_go_through_the_template_or_get_a_warning(write):
    work = opened(write(*_AGENT), chat=True)
    last = played(work)[-1]
    assert timing(work) == [((), 0, None), ((0,), 2.5, None)]
    assert last.tools == _TOOLS
    assert last.messages[2:] == [
        said("assistant", tool_calls=[_CALL]),
        said("tool", "b", tool_call_id="1"),
    ]
    assert ["ignores `tool" in finding for finding in work.findings] == [True, True]
    able = copy.copy(tokenizer())
    able.chat_template = (
        "{{ tools[0].function.name }}{% for m in messages %} {{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.arguments.dir }}{% endfor %}{% endfor %}"
    )
    source = read_workload(WorkloadSpec(), write(*_AGENT))
    work = source.open(able, LengthBudget(99, 9), with_messages=False)
    assert (able.decode(played(work)[-1].input_ids), work.findings) == ("ls S List a b", [])


def test_every_turn_is_held_to_the_budget(write):
    log = [said(role, f"{at}{' day' * 20}") for at in range(4) for role in ("user", "assistant")]
    path = write({"messages": log})
    third = len(encode_prompt(log[:5], tokenizer()))
    with pytest.raises(DatasetError, match=rf"(?s)2 of 4 prompts.*jsonl:1, turn 3: {third} tokens"):
        opened(path, context=130)
    assert [
        len(p.messages) for p in played(opened(path, context=130, chat=True, overlong="skip"))
    ] == [1, 3]
    cut = played(opened(path, context=130, chat=True, overlong="truncate"))
    assert [text[0] for text in texts(cut)[-1]] == ["0", "2", "3"]
    shorter = played(opened(path, context=110, chat=True, overlong="truncate"))
    assert max(len(p.input_ids) for p in shorter) == 110 - 16
    assert all(tuple(p.input_ids) == encode_prompt(p.messages, tokenizer()) for p in cut + shorter)
    with pytest.raises(DatasetError, match="turn 4"):
        opened(path, context=130, history="live")
    live = opened(path, context=130, history="live", turns=2)
    with pytest.raises(DatasetError, match="by turn 2 the live history is over"):
        live.prompt(0, 1, {0: LiveReply(text=" day" * 50, token_ids=())})


def test_a_trace_with_some_text_is_read_as_prompts(write):
    prompts = played(opened(write(lengths(50), {"text_input": "Hi"}), chat=True, output_len=7))
    assert (len(prompts[0].input_ids), texts(prompts)[1]) == (50, ["Hi"])
    assert {(prompt.max_new_tokens, prompt.ignore_eos) for prompt in prompts} == {(7, True)}


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (None, {"input_len": 9, "shrink": 2}, "--shrink is not for synthetic"),
        (None, {"input_len": 9, "prefix_groups": 2}, "needs --shared-prefix-len"),
        (None, {"input_len": 9, "turns": 2, "history": "recorded"}, "give --output-len"),
        (None, {"input_len": 3000, "turns": 3}, "longest synthetic prompt has 9,000"),
        (None, {"input_len": 9, "chat": True}, "no room for the chat template; use 33"),
        ([{"prompt": "a"}], {"shrink": 2}, "--shrink is for a trace"),
        ([{"prompt": "a"}], {"shared_prefix_len": 2}, "is for synthetic prompts"),
        ([{"prompt": "a"}], {"think_time": 1}, "several turns"),
        ([{"prompt": "a"}], {"skip_samples": 1}, "leaves none"),
        ([{"input_ids": [1]}], {"chat": True}, "jsonl:1: token ids"),
        ([{"turns": ["a", "b"]}], {"history": "recorded"}, "jsonl:1: has no replies"),
        ([{"session_id": "a", "turns": [{"text": "a", "forks": ["a"]}]}], {}, "form a loop"),
        ([{"session_id": "a", "turns": [{"text": "a", "spawns": ["b"]}]}], {}, "no row has"),
        ([lengths(5)], {"history": "live"}, "not for a trace"),
        ([lengths(5)], {"block_size": 4}, "needs a trace with `hash_ids`"),
        ([lengths(5, timestamp=1), lengths(5)], {}, "jsonl:2: has no timestamp"),
        ([lengths(5, timestamp="noon")], {}, "jsonl:1: `timestamp` must be"),
        ([lengths(5, chat_id=1, parent_chat_id=1)], {}, "is a loop"),
        ([{"turns": [{"text": "a"}, "b"]}], {}, "jsonl:1: each turn must be an object"),
        ([], {}, "has no rows"),
    ],
)
def test_bad_flags_and_rows_are_refused(write, rows, flags, message):
    with pytest.raises(DatasetError, match=message):
        opened(None if rows is None else write(*rows), **flags)


def test_lengths_need_a_tokenizer():
    source = read_workload(WorkloadSpec(input_len=9), None)
    with pytest.raises(DatasetError, match="give --tokenizer"):
        source.open(None, LengthBudget(99, 9), with_messages=True)


def damaged(value, draw):
    """Replace or remove one value, at any depth."""
    if not isinstance(value, dict | list) or not value or draw.random() < 0.15:
        return draw.choice([None, -1, 0, 1.5, True, "", "x", "[", [], {}, [[]], [{}], ["x"], 1e400])
    key, value = (
        draw.choice(list(value) if isinstance(value, dict) else range(len(value))),
        value.copy(),
    )
    if draw.random() < 0.15:
        del value[key]
    else:
        value[key] = damaged(value[key], draw)
    return value


_WEKA = {"t": 1, "in": 9, "out": 1, "hash_ids": [1], "api_time": 1, "think_time": 1}
_PARTS = [{"type": "text", "content": "a"}, {"type": "tool_call", "name": "ls", "arguments": {}}]
_SPAN = {
    "gen_ai.input.messages": [{"role": "user", "parts": _PARTS}],
    "gen_ai.usage.output_tokens": 2,
}
_FILES = [
    _AGENT,
    [{"conversations": _SHAREGPT, "tools": _TOOLS}, {"messages": _LOG}, {"turns": ["a", "b"]}],
    [{"conversations": [[{"messages": _LOG[:1]}, {"messages": _LOG[2:3]}]]}],
    [
        {
            "session_id": "a",
            "turns": [
                {"text": "a", "spawns": [{"children": ["b"], "join_at": 1}]},
                {"text": "c", "delay": 1},
            ],
        },
        {"session_id": "b", "timestamp": 1, "turns": [{"messages": _LOG[:1]}]},
    ],
    [{"spans": [{"start_time": t, "end_time": t + 1, "attributes": _SPAN} for t in (1, 3)]}],
    [lengths(9, timestamp=t, hash_ids=[1, t], session_id="a", delay=1) for t in (1, 2)],
    [lengths(9, timestamp=t, hash_ids=[t], chat_id=t, parent_chat_id=t - 1) for t in (1, 2)],
    [{"block_size": 8, "requests": [_WEKA, {"t": 2, "requests": [_WEKA]}, _WEKA | {"t": 9}]}],
]


@pytest.mark.parametrize("number", range(len(_FILES)))
def test_a_damaged_file_plays_or_is_refused_with_its_name(write, number):
    draw, refusals = random.Random(number), []
    for _ in range(60):
        rows = list(_FILES[number])
        at = draw.randrange(len(rows))
        rows[at] = damaged(rows[at], draw)
        try:
            prompts = played(opened(write(*map(json.dumps, rows)), chat=draw.random() < 0.5))
        except DatasetError as error:
            refusals.append(str(error))
        else:
            assert prompts
            assert all(prompt.input_ids and prompt.max_new_tokens > 0 for prompt in prompts)
    assert refusals
    assert [text for text in refusals if "data.jsonl" not in text] == []


needs_data = pytest.mark.skipif(not DATA.exists(), reason="needs ../shared/data")
only_in_ci = pytest.mark.skipif(not os.environ.get("CI"), reason="slow; CI=true runs it")


@needs_data
def test_the_mooncake_sample_keeps_its_hit_rate_when_it_is_shrunk_to_fit():
    path = DATA / "mooncake/conversation_trace.jsonl"
    with pytest.raises(DatasetError, match="--shrink 16,"):
        opened(path)
    prompts = played(opened(path, shrink=16))
    rate = sum(ideal_hits(prompts)) / sum(len(prompt.input_ids) for prompt in prompts)
    assert (len(prompts), rate) == (2000, pytest.approx(0.29, abs=0.005))


@needs_data
@pytest.mark.parametrize(
    ("name", "flags", "requests"),
    [
        ("weka_traces", {"shrink": 13}, 64),
        ("otel_traces", {}, 28),
        ("mt_bench/question.jsonl", {}, 160),
        ("openai_batch/mt_bench_batch.jsonl", {}, 80),
        *(
            pytest.param(*case, marks=only_in_ci)
            for case in [
                ("azure_llm_2023/AzureLLMInferenceTrace_code.csv", {}, 2000),
                ("azure_llm_2023/AzureLLMInferenceTrace_conv.csv", {}, 2000),
                ("sharegpt/dummy_conversation.json", {}, 1000),
                ("spec_bench/question.jsonl", {}, 560),
                ("bfcl/BFCL_v4_multi_turn_base.json", {}, 37),
                ("mlperf_agentic/agentic_coding.jsonl", {"overlong": "truncate"}, 169),
            ]
        ),
    ],
)
def test_every_sample_file_gives_all_its_prompts(name, flags, requests):
    prompts = played(opened(DATA / name, chat=True, **flags))
    assert len(prompts) == requests
    assert max(len(prompt.input_ids) + prompt.max_new_tokens for prompt in prompts) <= 8192
