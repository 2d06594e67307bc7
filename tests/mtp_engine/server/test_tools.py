"""Tool calls: the parser on every format, and the official client on the real model."""

import asyncio
import json
import os
import random
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from mtp_engine.server.errors import ApiError
from mtp_engine.server.jobs import JobMaker
from mtp_engine.server.schema import ChatBody, parse
from mtp_engine.server.tool_calls import CallParser
from mtp_engine.server.vocabulary import Vocabulary
from tests.harness.conftest import write_tokenizer
from tests.mtp_engine.server.serving import MODEL, SPECULATING, Server, user

PROPERTIES = {"city": {"type": "string"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
SCHEMA = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CHOSEN = {"type": "function", "function": {"name": "weather"}}
HARD = json.dumps({"city": 'a "}" </tool_call> \\', "at": [{"x": 1}]})


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def hermes(arguments, name="weather"):
    return tagged(f'{{"name": "{name}", "arguments": {arguments}}}')


def xml(**values):
    parts = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return tagged(f"<function=weather>\n{parts}</function>")


def parsed(pieces, parallel=True):
    parser, content, calls = CallParser({"weather": SCHEMA}, "", parallel=parallel), "", []
    for place, piece in enumerate(pieces, start=1):
        text, deltas = parser.feed(piece, is_last=place == len(pieces))
        content += text
        for delta in deltas:
            if "id" in delta:
                calls.append(delta["function"]["name"])
            calls[delta["index"]] += delta["function"]["arguments"]
    return content, calls


BARE = '{"name": "weather", "parameters": {"city": "Oslo"}}'
REPLIES = [
    (" 1 < 2 <tool \n", None, []),
    (f"Wait.\n\n{hermes(HARD)}\n{hermes('{}', 'f')}\n", "Wait.", [f"weather{HARD}", "f{}"]),
    (f"{hermes('{}')} Done.", " Done.", ["weather{}"]),
    (tagged('{"arguments": {"a": 1}, "name": "f"}'), "", ['f{"a":1}']),
    (tagged('{"name": "f"}'), "", ["f{}"]),
    (f"So {tagged('no call')} <tool_call>{{", None, []),
    (hermes(HARD)[:57], "", ['weather{"city": "a ']),
    (tagged('{"name": "f", "arguments": {"a": 1') + "!", "!", ['f{"a": 1\n']),
    (xml(city=12, n=12, on=True), "", ['weather{"city": "12", "n": 12, "on": true}']),
    (xml(note=None, a=[1], b="x\n y"), "", ['weather{"note": null, "a": [1], "b": "x\\n y"}']),
    (f"{xml()}\n{xml(city='Oslo')[:-40]}", "", ["weather{}", 'weather{"city": "Os"']),
    (f"{BARE}; {BARE}", "", ['weather{"city": "Oslo"}'] * 2),
    (BARE.replace("weather", "Ann"), None, []),
    (f"As in {BARE}", None, []),
]


@pytest.mark.parametrize(("reply", "content", "calls"), REPLIES, ids=range(len(REPLIES)))
def test_a_reply_is_parsed_alike_however_it_is_cut(reply, content, calls):
    expected = reply if content is None else content
    assert parsed([reply]) == parsed([*reply, ""]) == (expected, calls)
    assert parsed(reply, parallel=False) == (expected, calls[:1])


def test_any_mix_of_fragments_is_parsed_alike_however_it_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        chosen = [reply for reply, *_ in rng.choices(REPLIES, k=3)]
        text = "".join(each[rng.choice([0, 0, 12]) : rng.choice([None, 30, 60])] for each in chosen)
        assert parsed([text]) == parsed([*text, ""]), text


@pytest.mark.parametrize("reply", [hermes(HARD), xml(city="Oslo"), BARE])
def test_a_name_is_sent_before_the_arguments_exist(reply):
    parser = CallParser({"weather": SCHEMA}, "", parallel=True)
    _, [delta] = parser.feed(reply.partition("city")[0], is_last=False)
    assert delta["function"]["name"] == "weather"


def template(call, prompt=""):
    return (
        "{% if tools %}<|im_start|>system\n{{ rule }}Tools: {{ tools | tojson }}<|im_end|>\n"
        "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.reasoning_content }}{{ m.content + '' }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<|im_end|>\n"
        "{% endfor %}<|im_start|>assistant{{ '\n' }}" + prompt
    )


HERMES = hermes("{{ f.arguments | tojson }} ", "{{ f.name }}")


@pytest.mark.parametrize(
    ("call", "any_tool", "one_tool"),
    [
        (HERMES, '<tool_call>\n{"name": "', '<tool_call>\n{"name": "weather", "arguments":'),
        (
            tagged("<function={{ f.name }}>\n</function>"),
            "<tool_call>\n<function",
            "<tool_call>\n<function=weather>",
        ),
        (
            BARE.replace("weather", "{{ f.name }}"),
            '{"name": "',
            '{"name": "weather", "parameters":',
        ),
        ("CALL {{ f.name }}", None, None),
    ],
    ids=["json", "xml", "bare", "unknown"],
)
def test_a_demanded_call_is_begun_in_the_templates_format(tmp_path, call, any_tool, one_tool):
    write_tokenizer(folder := tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template(call, prompt="<think>"))
    vocabulary, texts = Vocabulary(str(folder)), []
    vocabulary.encode = lambda text, **_: texts.append(text) or [5]
    limits = {"context_length": 1000, "max_choices": 1, "gives_hidden_states": False}
    jobs = JobMaker(model="m", vocabulary=vocabulary, **limits)
    for choice, opening in (("required", any_tool), (CHOSEN, one_tool)):
        body = json.dumps({"messages": user("a"), "tools": TOOLS, "tool_choice": choice})
        making = jobs.make(parse(body.encode(), ChatBody))
        if opening is None:
            with pytest.raises(ApiError, match="cannot begin a call"):
                asyncio.run(making)
        else:
            assert asyncio.run(making).call_opening == opening
            assert texts[-1].endswith(f"</think>\n\n{opening}")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The real model, with a template that has tools. It learns the format from examples."""
    if not os.environ.get("CI"):
        pytest.skip("it starts one more server on the real model; CI=true runs it")
    folder = tmp_path_factory.mktemp("tools")
    for file in Path(hf_hub_download(MODEL, "config.json", local_files_only=True)).parent.iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "chat_template.jinja").write_text(template(HERMES))
    with Server(*SPECULATING, "--prefix-cache", "--prompt-lookup", model=folder) as running:
        yield running


def example(city):
    call = {"name": "weather", "arguments": json.dumps({"city": city})}
    calls = [{"id": "1", "type": "function", "function": call}]
    return [
        *user(f"Weather in {city}?"),
        {"role": "assistant", "content": None, "tool_calls": calls},
    ]


ASKED = {
    "messages": [*example("Rome"), *example("Paris"), *user("Weather in London?")],
    "tools": TOOLS,
    "max_tokens": 40,
}


@pytest.mark.parametrize("choice", ["auto", "required", CHOSEN], ids=["auto", "required", "named"])
def test_the_client_gets_a_call_streamed_or_not(server, choice):
    [whole] = server.create(tool_choice=choice, **ASKED).choices
    options = {"model": server.model, "temperature": 0, "tool_choice": choice}
    with server.client.chat.completions.stream(**options, **ASKED) as stream:
        [streamed] = stream.get_final_completion().choices
    for reply in (whole, streamed):
        [call] = reply.message.tool_calls
        assert (reply.finish_reason, call.type) == ("tool_calls", "function")
        assert (call.function.name, call.function.arguments) == ("weather", '{"city": "London"}')
    assert whole.message.content is None
    assert not streamed.message.content
    assert whole.message.tool_calls[0].id != call.id


def test_with_the_choice_none_a_call_stays_text(server):
    [reply] = server.create(tool_choice="none", **ASKED | {"max_tokens": 6}).choices
    assert reply.message.tool_calls is None
    assert reply.message.content.startswith("<tool_call>")


def test_the_template_gets_calls_results_reasoning_and_its_variables(server, tokenizer):
    question, call = example("Rome")
    result = {"role": "tool", "tool_call_id": "1", "content": "Sunny"}
    reply = server.create(
        messages=[question, call | {"reasoning_content": "Hm. "}, result],
        tools=TOOLS,
        chat_template_kwargs={"rule": "Be brief. "},
        max_tokens=1,
        return_token_ids=True,
    )
    prompt, written = tokenizer.decode(reply.prompt_token_ids), hermes('{"city": "Rome"} ')
    assert f"Be brief. Tools: {json.dumps(TOOLS)}" in prompt
    assert f"assistant\nHm. {written}<|im_end|>\n<|im_start|>tool\nSunny" in prompt
