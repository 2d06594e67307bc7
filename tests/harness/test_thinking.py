"""Thinking is not scored as the answer; template variables and sampling flags take effect."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from accuracy.text.thinking import after_thinking
from backends import Chunk, Usage
from mtp_engine.server.errors import ApiError
from mtp_engine.server.schema import ChatBody, Message
from mtp_engine.server.vocabulary import Vocabulary
from tests.backends.fake_server import completion, models, serving
from tests.harness.scripted import EOS, ScriptedBackend

MARKERS = ["<think>", "</think>", "<|channel|>", "<|message|>", "<|end|>", "analysis", "final"]
TEMPLATE = (
    "<user> {{ messages[0].content }} <bot>{% if opens %} <think>{% endif %}"
    "{% if enable_thinking is false %} w99{% endif %}"
)


@pytest.fixture(params=["special", "ordinary"])
def model(request, benchmark_file, tmp_path):
    """The tiny model, with markers of thinking and a template that takes variables."""
    folder = shutil.copytree(benchmark_file.with_name("model"), tmp_path / "thinker")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    (tokenizer.add_special_tokens if request.param == "special" else tokenizer.add_tokens)(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    return folder


one_model = pytest.mark.parametrize("model", ["special"], indirect=True)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Oslo", None),
        ("Use a <think> tag.", None),
        ("<think>Bergen</think>\nOslo", "Oslo"),
        ("Bergen</think>Oslo", "Oslo"),
        ("[THINK]Bergen[/THINK]Oslo", "Oslo"),
        ("\n<think>Bergen, or Oslo", ""),
        ("<|channel|>analysis<|message|>Oslo", ""),
        (
            "<|channel|>analysis<|message|>Bergen<|end|><|start|>assistant"
            "<|channel|>final <|constrain|>json<|message|>Oslo<|return|>",
            "Oslo",
        ),
    ],
)
def test_what_follows_the_thinking(reply, answer):
    assert after_thinking(reply) == answer


def test_only_the_answer_is_scored(run, model):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def ids(text):
        return {"token_ids": [*tokenizer.encode(text).ids, EOS]}

    apart = {"reasoning": "w30 w31", "usage": Usage(output_tokens=4)}
    cases = [
        ({"reference": "w20"}, ids("<think> w30 </think> w20"), True),
        ({"reference": "w20"}, apart | {"text": "w20"}, True),
        ({"key_phrase": "w30"}, ids("<think> w30 </think> w20"), False),
        ({"key_phrase": "w30"}, ids("<think> w30 w31"), False),
        ({"key_phrase": "w30"}, apart | {"text": "w20"}, False),
        ({"key_phrase": "w30"}, apart, False),
        ({"key_phrase": "w30"}, ids("w30 w31"), True),
    ]

    def scored(flags, into):
        async def reply(request):
            yield Chunk(**cases[request.input_ids[1] - 10][1], finish_reason="stop")

        flags = f"--accuracy --dataset rows.jsonl --model {model} {flags}"
        outcome = run(flags, ScriptedBackend(script=reply), into=into)
        lines = (outcome.folder / "scores.jsonl").read_text().splitlines()
        return [json.loads(line)["correct"] for line in lines], outcome.out

    rows = (json.dumps({"prompt": f"w{10 + i}"} | case[0]) for i, case in enumerate(cases))
    Path("rows.jsonl").write_text("\n".join(rows))
    verdicts, printed = scored("", "plain")
    assert verdicts == [case[2] for case in cases]
    assert "2 samples have thinking but no answer" in printed
    # Where the prompt opens the tag, a reply that never closes it is all thinking.
    assert scored('--chat-template-kwargs {"opens":true}', "opened")[0][-1] is False


@one_model
@pytest.mark.parametrize(
    "flag",
    [
        '--chat-template-kwargs {"enable_thinking":false}',
        '--extra-body {"chat_template_kwargs":{"enable_thinking":false}} --backend vllm --url a:1',
    ],
)
def test_template_variables_reach_the_ids(run, model, flag):
    backend = ScriptedBackend()
    outcome = run(f"--tokenizer {model} --isl 9 --osl 2 {flag}", backend)

    assert {(len(r.input_ids), r.input_ids[-1]) for r in backend.requests} == {(9, 99)}
    assert outcome.result["settings"]["chat_template_kwargs"] == {"enable_thinking": False}
    assert "the chat template is given enable_thinking" in outcome.result["deviations"]


@one_model
@pytest.mark.parametrize("api", ["chat", "completions"])
def test_template_variables_are_sent_only_with_messages(command, benchmark_file, model, api):
    path = "/v1/chat/completions" if api == "chat" else "/v1/completions"
    routes = {"/v1/models": models("vllm"), path: completion([11, EOS])}
    with serving(routes) as server:
        flags = ["--url", server.url, "--api", api, "--tokenizer", model, "--samples", 1]
        body = '{"chat_template_kwargs": {"enable_thinking": false}}'
        command("run", "--benchmark", benchmark_file, *flags, "--extra-body", body)
    sent = server.bodies(path)[-1].get("chat_template_kwargs")

    assert sent == ({"enable_thinking": False} if api == "chat" else None)


def test_a_variable_that_the_template_lacks_is_a_warning_and_no_deviation(run):
    result = run('--chat-template-kwargs {"enable_thinking":false}').result

    assert ([each["code"] for each in result["findings"]], result["deviations"]) == (
        ["no_effect"],
        [],
    )
    refused = run('--chat-template-kwargs {"add_generation_prompt":false}', into="other")
    assert refused.status == 2 and "cannot set `add_generation_prompt`" in refused.err


@one_model
def test_serve_applies_template_variables_but_takes_no_other_template(model):
    vocabulary, messages = Vocabulary(str(model)), [Message("user", "w10")]

    def encode(**variables):
        return vocabulary.encode_chat(
            ChatBody(messages=messages, chat_template_kwargs=variables), 9
        )

    assert encode(enable_thinking=False) == ([1, 10, 3, 99], "")
    with pytest.raises(ApiError, match="chat_template"):
        encode(chat_template="w5")


def test_sampling_flags_reach_each_request_and_lift_the_targets(run):
    backend = ScriptedBackend()
    result = run("--accuracy --temperature 0.7 --top-p 0.9 --top-k 0", backend).result

    assert {(r.temperature, r.top_p, r.top_k) for r in backend.requests} == {(0.7, 0.9, 0)}
    assert result["deviations"] == ["temperature is 0.7, not 0", "top_p is 0.9, not 1"]
    assert result["settings"]["sampling"]["temperature"] == 0.7
    assert result["settings"]["accuracy_targets"] == {}


def test_top_k_without_a_temperature_says_that_it_does_nothing(run):
    outcome = run("--top-k 5")

    assert "--top-k has no effect in greedy decoding" in outcome.err
    assert outcome.result["deviations"] == []
