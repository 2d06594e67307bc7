"""Tools in `run`: from a data file to the request, and from the stream to the score."""

import json
from pathlib import Path

import pytest

from backends.http.events import ParsedReply, read_ollama, read_openai
from dataset import LengthBudget, build_samples, load_tokenizer, read_rows, read_samples
from tests.backends.fake_server import models, page, serving, sse
from tests.harness.scripted import ScriptedBackend

BFCL = Path(__file__).parents[3] / "shared/data/bfcl"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for m in messages %}"
    "{{ '<bot>' if m.role == 'assistant' else '<user>' }} {{ m.content or '' }} "
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments.command }} {% endfor %}"
    "{% endfor %}<bot>"
)
NUMBER = {"type": "dict", "properties": {"x": {"type": "float", "default": 0.5}}, "required": ["x"]}
TOOL = {"type": "function", "function": {"name": "w20", "parameters": {"default": 0.5}}}


@pytest.fixture
def model(benchmark_file, tmp_path):
    """The tiny tokenizer, with a template that writes tools and calls."""
    tiny, folder = benchmark_file.with_name("model"), tmp_path / "model"
    folder.mkdir()
    (folder / "tokenizer.json").write_bytes((tiny / "tokenizer.json").read_bytes())
    config = json.loads((tiny / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    return folder


def write(path, *rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def fragment(index=0, id=None, **function):
    return {"tool_calls": [{"index": index, "id": id, "function": function}]}


def streamed(*deltas, tokens=8):
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    usage = {"completion_tokens": tokens}
    return sse(*events, {"choices": [{"finish_reason": "tool_calls"}], "usage": usage})


def chat_server(answer):
    return serving({"/v1/models": models("vllm"), "/v1/chat/completions": answer})


def bodies(server):
    return [seen.body for seen in server.seen if seen.path == "/v1/chat/completions"]


def parallel(folder, answers=True):
    question = [[{"role": "user", "content": "w10"}]]
    function = [{"name": "a.f", "parameters": NUMBER}]
    if answers:
        truth = {"id": "parallel_0", "ground_truth": [{"a.f": {"x": [1]}}, {"a.f": {"x": [2]}}]}
        write(folder / "possible_answer/BFCL_v4_parallel.json", truth)
    return write(
        folder / "BFCL_v4_parallel.json",
        {"id": "parallel_0", "question": question, "function": function},
        {"id": "live_irrelevance_1-0-0", "question": question, "function": []},
    )


def test_bfcl_is_sent_by_chat_and_scored_from_the_joined_calls(
    command, benchmark_file, model, tmp_path
):
    answer = streamed(
        {"content": "w11"},
        fragment(0, "a", name="a_f"),
        fragment(1, "b", name="a_f", arguments='{"x"'),
        {"content": " w12"},
        fragment(0, arguments='{"x": 1}'),
        fragment(1, arguments=": 2}"),
    )
    with chat_server(answer) as server:
        outcome = command(
            *("run", "--benchmark", benchmark_file, "--tokenizer", model, "--url", server.url),
            *("--dataset", parallel(tmp_path), "--mode", "accuracy", "--output-dir", "out"),
            folder=tmp_path / "out",
        )

    assert outcome.result["accuracy"]["bfcl_overall"] == 50, outcome.err
    assert "not used" not in outcome.err
    offered = {body.get("tool_choice"): body.get("tools") for body in bodies(server)}
    assert offered[None] is None and offered["auto"][0]["function"]["name"] == "a_f"
    row = outcome.rows[0]
    assert (row["text"], row["output_tokens"]) == ("w11 w12", 8)
    calls = [(call["id"], call["function"]["arguments"]) for call in row["tool_calls"]]
    assert calls == [("a", '{"x": 1}'), ("b", '{"x": 2}')]
    samples = read_samples(outcome.folder / "samples.jsonl")
    assert [sample.tools for sample in samples] == [offered["auto"], None]


def test_bfcl_without_its_answers_can_be_timed_but_not_scored(run, tmp_path):
    data = parallel(tmp_path, answers=False)
    timed = run(f"--dataset {data}")
    assert timed.status == 0 and "cannot be scored without BFCL's answers" in timed.err
    scored = run(f"--dataset {data} --mode accuracy", into="scored")
    assert scored.status == 2 and "possible_answer/" in scored.err


@pytest.mark.skipif(not BFCL.is_dir(), reason="needs ../shared")
def test_a_folder_of_bfcl_gives_mlperfs_selection():
    rows = read_rows(BFCL)
    assert (len(rows), len({row.subset for row in rows})) == (995, 12)
    assert all(bool(row.tools) == bool(row.extra["function"]) for row in rows)


def test_ids_include_the_tools_and_a_template_without_them_is_reported(run, model, tmp_path):
    data = write(tmp_path / "rows.jsonl", {"prompt": "w10", "tools": [TOOL], "tool_choice": "auto"})
    outcome = run(f"--dataset {data} --model {model}", backend := ScriptedBackend())
    assert {(tuple(r.input_ids), r.tools) for r in backend.requests} == {((20, 1, 10, 3), None)}
    assert "only a server's chat API parses tool calls" in outcome.err
    assert "ignores `tools`" not in outcome.err and "not used" not in outcome.err

    ignoring = run(f"--dataset {data}", into="ignoring")
    assert "ignores `tools`" in ignoring.err
    assert any("ignores `tools`" in text for text in ignoring.result["deviations"])


def test_truncation_counts_the_tools_and_keeps_earlier_calls_as_they_were(model, tmp_path):
    call = {"function": {"name": "w20", "arguments": '{"command": "w30"}'}}
    messages = [
        {"role": "user", "content": "w10 w11 w12 w13"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "w14"},
    ]
    rows = read_rows(write(tmp_path / "rows.jsonl", {"messages": messages, "tools": [TOOL]}))
    budget = LengthBudget(9, 4, None, 0)
    [sample] = build_samples(rows, load_tokenizer(str(model)), budget, "truncate").samples
    assert sample.input_ids == (20, 1, 10, 11, 3, 30, 1, 14, 3)
    assert sample.messages[1:] == messages[1:]


def test_a_run_is_not_resumed_with_other_tools(command, benchmark_file, tmp_path):
    def attempt(name, *more):
        row = {"prompt": "w10", "reference": "w11", "tools": [{"name": name}]}
        flags = ["--url", server.url, "--dataset", write(tmp_path / "rows.jsonl", row, row), *more]
        return command(
            "run", "--benchmark", benchmark_file, "--accuracy", "--output-dir", "out", *flags
        )

    answers = iter([streamed({"content": "w11"})] * 2)  # The warm-up's, and one sample's.
    with chat_server(lambda _: next(answers, page("no", 400))) as server:
        attempt("f")
        assert "its hash of prompts and sampling" in attempt("g", "--resume").err


@pytest.mark.parametrize(
    "fragments",
    [
        [(None, None, "f", "{"), (None, None, None, "}"), (None, None, "g", {})],
        [(0, "a", "f", "{}"), (0, "b", "g", "{}")],
        [(0, "a", None, None), (0, None, "f", "{"), (1, "b", "g", "{}"), (0, None, "f", "}")],
    ],
    ids=["no index", "one index for all", "a late and repeated name"],
)
def test_calls_are_told_apart(fragments):
    reply = ParsedReply()
    for index, id, name, arguments in fragments:
        delta = fragment(index, id, name=name, arguments=arguments)
        read_openai(json.dumps({"choices": [{"delta": delta}]}).encode(), reply)
    found = [call["function"] for call in reply.calls.joined()]
    assert found == [{"name": "f", "arguments": "{}"}, {"name": "g", "arguments": "{}"}]
    assert reply.calls.spans == [(0, len("".join(reply.text)))]


def test_ollamas_calls_are_read():
    call = {"function": {"name": "f", "arguments": {"x": 1}}}
    read_ollama(
        json.dumps({"message": {"tool_calls": [call] * 2}}).encode(), reply := ParsedReply()
    )
    assert [each["function"]["arguments"] for each in reply.calls.joined()] == ['{"x": 1}'] * 2


def test_loadgen_refuses_an_agentic_benchmark(command):
    outcome = command("run", "--benchmark", "qwen3.6-27b")
    assert outcome.status == 2 and "bench --benchmark qwen3.6-27b" in outcome.err
