"""The official client against the real model."""

import json
import re
from pathlib import Path

import pytest

from tests.mtp_engine.server.serving import MODEL, user

COUNT = {"prompt": "1, 2, 3, 4,", "max_tokens": 12}
CHAT = {"messages": [{"role": "system", "content": "Be brief."}, *user("Say hello.")]}
EMOJI = {"prompt": "🙂語 🙂語 🙂語", "max_tokens": 8}
SAMPLED = {"prompt": "Once upon", "max_tokens": 6, "temperature": 1.5, "seed": 7}


def test_the_model_is_listed_with_its_context(fast):
    [card] = fast.client.models.list()
    assert (card.id, card.owned_by, card.max_model_len) == (MODEL, "loadgen-harness", 8192)
    assert fast.client.models.retrieve(MODEL) == card
    assert fast.fetch("/health")[0] == 200
    assert fast.url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    "fields",
    [
        COUNT | {"logprobs": 2},
        COUNT | {"logprobs": 0, "stop": [", 7", "8"]},
        CHAT | {"max_completion_tokens": 6, "logprobs": True, "top_logprobs": 2},
        EMOJI | {"logprobs": 1},
        SAMPLED | {"prompt": ["Once", "Then"], "n": 2, "top_k": 40, "top_p": 0.9, "logprobs": 1},
    ],
)
def test_a_reply_is_the_same_streamed_or_not_and_with_speculation_or_without(fast, plain, fields):
    expected = plain.ask(**fields)
    assert all(choice["text"] and choice["logprobs"] for choice in expected[0])
    assert fast.ask(**fields) == expected
    assert fast.ask(stream=True, **fields) == expected


def test_text_and_ids_are_the_same_prompt(fast, tokenizer):
    texts = ["One, two,", "Monday, Tuesday, Wednesday,"]
    ids = tokenizer(texts).input_ids
    choices, usage = fast.ask(prompt=texts, max_tokens=2, n=2)
    assert [choice["text"] for choice in choices] == [" three,"] * 2 + [" Thursday,"] * 2
    read = sum(map(len, ids))
    assert usage == {"prompt_tokens": read, "completion_tokens": 8, "total_tokens": read + 8}
    assert fast.ask(prompt=ids, max_tokens=2)[0] == choices[::2]
    [choice] = fast.create(prompt=ids[0], max_tokens=2, return_token_ids=True).choices
    assert choice.prompt_token_ids == ids[0]
    assert tokenizer.decode(choice.token_ids) == choice.text == " three,"


def test_a_chat_is_templated_and_ends_at_its_stop_token(fast, tokenizer):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}]
    reply = fast.create(messages=parts + CHAT["messages"][1:], return_token_ids=True)
    [choice] = reply.choices
    prompt = tokenizer.apply_chat_template(CHAT["messages"], add_generation_prompt=True).input_ids
    assert reply.prompt_token_ids == prompt
    assert (choice.finish_reason, choice.token_ids[-1]) == ("stop", tokenizer.eos_token_id)
    assert choice.message.content == tokenizer.decode(choice.token_ids[:-1])
    assert reply.usage.completion_tokens == len(choice.token_ids)

    with fast.client.chat.completions.stream(
        model=MODEL, temperature=0, extra_body={"return_hidden_states": True}, **CHAT
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", choice.message.content)


def test_logprobs_are_those_of_transformers_whatever_the_temperature(fast, oracle, tokenizer):
    prompt = tokenizer(SAMPLED["prompt"]).input_ids
    choice = fast.one(logprobs=3, **SAMPLED)
    tokens, ours = choice["token_ids"], choice["logprobs"]
    rows = oracle(prompt + tokens[:-1])[1][len(prompt) - 1 :]
    assert ours["token_logprobs"] == pytest.approx(rows[range(len(tokens)), tokens], abs=1e-3)
    for token, row, top in zip(tokens, rows, ours["top_logprobs"], strict=True):
        expected = {tokenizer.decode([each]): row[each] for each in (*row.argsort()[-3:], token)}
        assert top == pytest.approx(expected, abs=1e-3)
    for token, offset in zip(ours["tokens"], ours["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)


def test_a_chats_logprobs_are_those_of_transformers(fast, oracle, tokenizer):
    reply = fast.create(max_tokens=4, logprobs=True, top_logprobs=2, return_token_ids=True, **CHAT)
    [choice] = reply.choices
    rows = oracle(reply.prompt_token_ids + choice.token_ids[:-1])[1][-4:]
    for entry, row in zip(choice.logprobs.content, rows, strict=True):
        best = row.argsort()[:-3:-1]
        assert [top.token for top in entry.top_logprobs] == [tokenizer.decode([t]) for t in best]
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row[best], abs=1e-3)
        assert entry.logprob == pytest.approx(row.max(), abs=1e-3)
        assert bytes(entry.bytes).decode() == entry.token


def test_no_event_splits_a_character(plain):
    texts = [event.choices[0].text for event in plain.create(stream=True, logprobs=0, **EMOJI)]
    assert "" in texts
    assert not "".join(texts).rstrip("\ufffd").isascii()
    assert "\ufffd" not in "".join(texts[:-1])


@pytest.mark.parametrize(
    ("fields", "text", "tokens", "reason"),
    [
        ({"stop": "6, 7"}, " 5, ", 8, "stop"),
        ({"stop": ["7", ", 6, x", "6,"]}, " 5, ", 6, "stop"),
        ({"stop": ", 6", "max_tokens": 4}, " 5, ", 4, "length"),
        ({"stop": ",", "min_tokens": 4}, " 5, 6", 6, "stop"),
        ({"stop": "5", "max_tokens": 2}, " ", 2, "stop"),
        ({"stop_token_ids": [28]}, " 5", 3, "stop"),
        ({"max_completion_tokens": 1}, " ", 1, "length"),
        ({"max_tokens": None, "stream_interval": 5}, " 5, 6, 7, 8, 9, ", 16, "length"),
    ],
)
def test_where_a_streamed_reply_ends(fast, fields, text, tokens, reason):
    choice = fast.one(stream=True, **COUNT | fields)
    assert (choice["text"], len(choice["token_ids"])) == (text, tokens)
    assert choice["finish_reason"] == reason


def test_ignore_eos_and_min_tokens_get_past_the_end(fast, tokenizer):
    chat = tokenizer.apply_chat_template(CHAT["messages"], add_generation_prompt=True)
    prompt, eos = chat.input_ids + fast.one(**CHAT)["token_ids"][:-1], tokenizer.eos_token

    def tokens(**fields):
        choice = fast.one(prompt=prompt, max_tokens=3, **fields)
        return tokenizer.convert_ids_to_tokens(choice["token_ids"]), choice["text"]

    assert tokens() == ([eos], "")
    ignored, text = tokens(ignore_eos=True)
    assert (len(ignored), ignored[0], eos in text) == (3, eos, False)
    assert tokens(ignore_eos=True, skip_special_tokens=False)[1].startswith(eos)
    banned, _ = tokens(min_tokens=3)
    assert (len(banned), eos in banned) == (3, False)


def test_sampling_settings_take_effect(fast):
    def texts(**fields):
        return [choice["text"] for choice in fast.ask(**SAMPLED | fields)[0]]

    first, second = texts(n=2)
    assert [first] == texts() != texts(seed=-(2**63))
    assert first != second
    assert len(set(texts(n=2, seed=None, temperature=100))) == 2
    assert [first] != texts(temperature=0) == texts(top_k=1) == texts(top_p=1e-6)


@pytest.mark.parametrize("name", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_a_penalty_breaks_a_loop_with_speculation_or_without(fast, plain, name):
    loop = {"prompt": "I like a cat. I like a", "max_tokens": 12}
    assert fast.one(**loop) != fast.one(**loop, **{name: 2}) == plain.one(**loop, **{name: 2})


def test_usage_and_ids_come_only_on_request(fast):
    body = COUNT | {"max_tokens": 2, "stream": True}
    *events, done, _ = fast.fetch("/v1/completions", json.dumps(body))[1].split("\n\n")
    assert done == "data: [DONE]"
    assert events
    assert not any(re.search("usage|token_ids|hidden_states", event) for event in events)
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = list(fast.create(stream_options=options, **body))
    assert [event.usage.completion_tokens for event in events] == [1, 2, 2]
    assert events[-1].choices == []


def test_metrics_count_tokens_and_accepted_drafts(fast, plain):
    before = fast.metrics()
    _, usage = fast.ask(**COUNT)
    rise = {name: value - before.get(name, 0) for name, value in fast.metrics().items()}
    assert rise["prompt_tokens_total"] == usage["prompt_tokens"]
    assert rise["generation_tokens_total"] == usage["completion_tokens"] == 12
    assert rise["time_to_first_token_seconds_count"] == rise["request_success_total"] == 1
    assert 0 < rise["time_to_first_token_seconds_sum"] < rise["e2e_request_latency_seconds_sum"]
    accepted = rise["spec_decode_num_accepted_tokens_total"]
    assert 0 < accepted <= rise["spec_decode_num_draft_tokens_total"]
    assert 1 + rise["spec_decode_num_drafts_total"] + accepted == 12
    assert sum(rise[f"spec_decode_num_accepted_tokens_per_pos_total/{i}"] for i in range(3)) == (
        accepted
    )
    assert plain.metrics()["spec_decode_num_drafts_total"] == 0


def test_the_prefix_cache_is_shared_by_salt_and_counted(servers):
    server, prompt = servers.borrow("tiny"), list(range(100, 170))
    before, hits, replies = server.metrics(), [], []
    for fields in ({}, {"stream": True}, {"cache_salt": "a", "n": 2}, {"cache_salt": "a"}):
        choices, usage = server.ask(prompt=prompt, max_tokens=3, **fields)
        hits.append(usage["prompt_tokens_details"]["cached_tokens"])
        replies += choices
    assert hits == [0, 64, 0, 64]
    assert replies == replies[:1] * 5
    rise = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert (rise["prefix_cache_queries_total"], rise["prefix_cache_hits_total"]) == (5 * 70, 3 * 64)


def test_the_manuals_example_runs(fast, capsys, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    page = (Path(__file__).parents[3] / "docs/engine.md").read_text().partition("## Serving")[2]
    [code] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code.replace("http://127.0.0.1:8000", fast.url), {})
    assert capsys.readouterr().out.endswith("\n576\n")
