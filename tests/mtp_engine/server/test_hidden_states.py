"""Hidden states of the real model, with transformers as the oracle."""

import json

import numpy as np
import pytest
from numba.core.event import install_recorder

from mtp_engine import Engine, EngineConfig, SamplingParams
from tests.mtp_engine.server.serving import MODEL

TEXTS = ["1, 2, 3,", "a b a b a"]
MESSAGES = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Hi"}]
SAMPLED = {"n": 2, "temperature": 1, "seed": 3, "max_tokens": 3}
CASES = {
    "several prompts and n": {"prompt": TEXTS} | SAMPLED,
    "one token": {"prompt": TEXTS[:1], "max_tokens": 1},
    "a stop among accepted drafts": {"prompt": TEXTS[1:], "stop": "b a"},
    "chat and n": {"messages": MESSAGES} | SAMPLED,
    "chat of one token": {"messages": MESSAGES, "max_tokens": 1},
}


def assert_close(ours, expected):
    assert np.shape(ours) == expected.shape
    assert np.all(
        np.linalg.norm(ours - expected, axis=-1) < 1e-3 * np.linalg.norm(expected, axis=-1)
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["plain", "fast"])
def test_each_choice_has_the_state_that_produced_its_last_token(
    request, oracle, tokenizer, name, case, stream
):
    fields, n = CASES[case], CASES[case].get("n", 1)
    if "messages" in fields:
        prompts = [tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids]
    else:
        prompts = tokenizer(fields["prompt"]).input_ids
    choices, _ = request.getfixturevalue(name).ask(stream, return_hidden_states=True, **fields)
    assert len(choices) == len(prompts) * n
    for index, choice in enumerate(choices):
        states, _ = oracle(prompts[index // n] + choice["token_ids"][:-1])
        assert_close(choice["hidden_states"], states[-1])


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_stream_has_them_where_sglang_does(fast, path):
    is_chat = "chat" in path
    body = {"messages": MESSAGES} if is_chat else {"prompt": "Hi"}
    body |= {"max_tokens": 1, "stream": True, "stream_options": {"include_usage": True}}
    page = fast.fetch(path, json.dumps(body | {"return_hidden_states": "last"}))[1]
    end, hidden, usage = (json.loads(e.removeprefix("data: ")) for e in page.split("\n\n")[:-2])
    assert end["choices"][0]["finish_reason"]
    assert usage["usage"]["completion_tokens"] == 1
    [choice] = hidden["choices"]
    assert len(choice.get("delta", choice).pop("hidden_states")) == 576
    delta = {"role": None, "content": None, "reasoning_content": None, "tool_calls": None}
    rest = {"index": 0, "logprobs": None, "finish_reason": None, "matched_stop": None}
    assert choice == rest | ({"delta": delta} if is_chat else {"text": ""})


def test_the_key_is_absent_unless_asked_for(fast):
    assert "hidden_states" not in fast.one(prompt="Hi", max_tokens=1)
    assert "hidden_states" not in fast.one(prompt="Hi", max_tokens=1, return_hidden_states=False)


@pytest.mark.parametrize(("steps", "delayed"), [(3, False), (0, True)])
def test_python_has_every_state_in_a_shared_batch_and_nothing_recompiles(
    oracle, tokenizer, steps, delayed
):
    """The two servers have the other two mixes of speculation and delay."""
    prompt = tokenizer(TEXTS[1]).input_ids
    config = EngineConfig(threads=1, speculative_steps=steps, delayed_sampling=delayed)
    with Engine(MODEL, config) as engine:
        engine.generate([prompt], SamplingParams(max_new_tokens=6))
        with install_recorder("numba:compiler_lock") as compiles:
            ids = [
                engine.submit(prompt, SamplingParams(max_new_tokens=6, return_hidden_states=kind))
                for kind in (True, False, "last")
            ]
            ends = {}
            while engine.busy:
                updates = engine.step()
                assert [update.request_id for update in updates] in (ids, [])
                ends |= {update.request_id: update.completion for update in updates}
    assert not compiles.buffer
    every, none, last = map(ends.get, ids)
    assert bool(sum(every.accepted)) == bool(steps)
    assert_close(every.hidden_states, oracle(prompt + every.token_ids[:-1])[0])
    assert none.hidden_states is None
    np.testing.assert_array_equal(last.hidden_states, every.hidden_states[-1:])
