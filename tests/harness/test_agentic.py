"""`bench` on an agentic benchmark: MLPerf's prompts, its window and its inline accuracy."""

import hashlib
import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from backends import Chunk
from dataset import LengthBudget
from dataset.workloads import read_agentic
from harness.cli import commands
from harness.results.bench_metrics import agentic_window
from harness.results.metrics import measure
from loadgen_harness.benchmarks import load_benchmark
from loadgen_harness.result import RequestRecord
from loadgen_harness.spec import BenchSpec
from tests.backends.fake_server import models, page
from tests.harness.scripted import ScriptedBackend, ready_s
from tests.harness.test_tools import bodies, chat_server, fragment, model, streamed, write  # noqa: F401

# ruff: noqa: F811

SAMPLE = Path(__file__).parents[3] / "shared/data/mlperf_agentic/agentic_coding.jsonl"
BASH = {"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}
BENCHMARK = """
format = 1
extends = "qwen3.6-35b-a3b"
model = "{model}"
dataset = "data.jsonl"
samples = 2
max_new_tokens = 16

[accuracy]
reference.inline_accuracy = 50
length.tokens_per_sample = {{ least = 7, most = 9 }}
"""


def call(command):
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    return {"id": "1", "type": "function", "function": function}


def rows():
    coding = [
        {"role": "user", "system": "w30", "content": "w10", "tools": [BASH]},
        {"role": "assistant", "tool_calls": [call("ls | wc")], "reasoning_content": "w11"},
        {"role": "tool", "tool_results": [{"tool_call_id": "1", "content": ""}]},
        {"role": "assistant", "content": "w12"},
    ]
    coding[2]["delay_seconds"] = 0.03
    workflow = [
        {"role": "user", "system": "w30", "content": "w13"},
        {"role": "assistant", "content": "w14", "intent_codes": ["I042"]},
    ]
    return [
        {"conversation_id": name, "turn": turn, **row}
        for name, own in (("django-1", coding), ("sim_1", workflow))
        for turn, row in enumerate(own, start=1)
    ]


@pytest.fixture
def replay(command, model, tmp_path):
    (tmp_path / "replay.toml").write_text(BENCHMARK.format(model=model))

    def replay(flags="", data=None, word="bench"):
        write(tmp_path / "data.jsonl", *(data or rows()))
        argv = [word, "--benchmark", "replay.toml", "--tokenizer", model, "--output-dir", "out"]
        return command(*argv, *flags.split(), folder=tmp_path / "out")

    return replay


def agent(intent="I042", tokens=8):
    deltas = {"content": f"intent: {intent}"}, fragment(**call("ls")["function"])
    return streamed(*deltas, tokens=tokens)


@pytest.fixture
def serve(model):
    """A chat server that names the benchmark's model."""

    @contextmanager
    def serve(answer):
        with chat_server(answer) as server:
            server.routes["/v1/models"] = models("vllm", str(model))
            yield server

    return serve


def test_it_sends_the_recorded_history_and_scores_the_same_replies(replay, serve, command):
    with serve(agent()) as server:
        outcome = replay(f"--url {server.url} --requests 4")

    result, (warm_up, *sent) = outcome.result, bodies(server)
    assert (outcome.status, result["deviations"]) == (0, []), outcome.out
    assert result["accuracy"] == {"inline_accuracy": 75, "tokens_per_sample": 8}
    assert sent[1]["messages"][1:] == [
        {"role": "user", "content": "w10"},
        {"role": "assistant", "content": None, "reasoning_content": "w11"}
        | {"tool_calls": [call("ls | wc")]},
        {"role": "tool", "tool_call_id": "1", "content": ""},
    ]
    assert [body.get("tools") for body in sent[:3]] == [[BASH], [BASH], None]
    sampling = [sent[0][name] for name in ("temperature", "top_k", "top_p", "presence_penalty")]
    assert sampling == [1, 20, 0.95, 1.5]
    assert sent[0]["chat_template_kwargs"] == {"preserve_thinking": True}

    before, text, after = zip(
        *(b["messages"][0]["content"].split("\n\n") for b in sent), strict=True
    )
    assert set(text) == {"w30"} and after[:3] == after[3:] and after[0] == after[1] != after[2]
    assert len(set(before[:3])) == len(set(before[3:])) == 1 and before[0] != before[3]
    assert warm_up["messages"][0]["content"].split("\n\n")[0] not in before

    first, second = outcome.rows[:2]
    assert ready_s(second) - first["done_s"] == pytest.approx(0.03, abs=1e-5)
    busy_s = sum(row["done_s"] - row["scheduled_s"] for row in outcome.rows)
    assert result["e2e_avg_interactivity"] == pytest.approx(6 * 8 / busy_s)
    assert "inline_accuracy 75" in outcome.out
    assert "inline_accuracy" in (outcome.folder / "report.html").read_text()
    assert "75" in command("score", "--responses", "out/responses.jsonl", "--output", "a").out


@pytest.mark.parametrize(
    ("answer", "flags", "reason"),
    [
        (agent("I001"), "", "inline_accuracy is 25, below its target of 50"),
        (agent(tokens=10), "", "tokens_per_sample is 10, above its ceiling of 9"),
        (agent("I001"), "--requests 3", None),
        (agent("I001"), "--turns 1", None),
    ],
    ids=["score", "length", "part of a pass", "fewer turns"],
)
def test_the_targets_bind_only_the_benchmarks_own_work(replay, serve, answer, flags, reason):
    with serve(answer) as server:
        outcome = replay(f"--url {server.url} {flags}")
    assert outcome.result["reasons"] == ([reason] if reason else [])
    assert (outcome.status, len(outcome.result["deviations"])) == ((1, 0) if reason else (0, 1))


def test_a_change_to_the_request_is_a_deviation(replay, serve):
    with serve(lambda seen: page("no top_k", 400) if "top_k" in seen.body else agent()) as server:
        result = replay(f'--url {server.url} --extra-body {{"n":1}}').result
    refused = "the server refuses top_k 20, so its own default applies"
    assert result["deviations"] == ["--extra-body sets n", refused]
    assert refused not in result["warnings"]


def test_a_missing_reply_scores_nothing(replay, serve):
    with serve(lambda seen: agent() if "tools" in seen.body else page("no", 500)) as server:
        result = replay(f"--url {server.url}").result
    assert (result["status"], result["accuracy"]["inline_accuracy"]) == ("failed", 25)
    assert result["e2e_avg_interactivity"] is None


def test_every_user_gets_a_conversation_in_whole_passes(replay, serve):
    with serve(agent()) as server:
        outcome = replay(f"--url {server.url} --concurrency 3")
    assert len({row["conversation"] for row in outcome.rows}) == 4
    assert outcome.result["window"]["drained_s"] >= outcome.result["window"]["end_s"]


def test_turns_due_before_the_first_user_runs_out_count_whole():
    def record(due_s, done_s, tokens):
        times = {"scheduled_s": due_s, "sent_s": due_s, "first_token_s": due_s, "done_s": done_s}
        sizes = {"input_tokens": 1, "output_tokens": tokens}
        return RequestRecord(sample=0, finish_reason="stop", error=None, **times, **sizes)

    records = [record(0, 2, 10), record(1, 4, 30), record(4, 100, 999)]
    metrics = measure(records, whole=True, window=agentic_window(records, 0, closed_s=2))
    assert (metrics.tokens_per_s, metrics.requests_per_s) == (40 / 4, 2 / 4)
    assert (metrics.window.requests, metrics.latency_ms.max) == (2, 3000)


def test_a_backend_of_ids_has_its_calls_parsed_and_overlong_turns_left_out(replay, monkeypatch):
    async def answer(request):
        text = '<tool_call>{"name": "bash", "arguments": {"command": "wc; ls"}}</tool_call>'
        yield Chunk(text=text, finish_reason="stop")

    backend = ScriptedBackend(script=answer, context_length=16 + 11)
    monkeypatch.setattr(commands, "make_backend", lambda *_: backend)
    refused = replay()
    assert refused.status == 2 and "data.jsonl:3: request 2 of django-1 is over" in refused.err

    result = replay("--overlong skip").result
    assert (result["requests"]["completed"], result["accuracy"]["inline_accuracy"]) == (2, 50)
    assert "conversations were ended before their overlong turns" in result["deviations"]
    assert backend.requests[-1].presence_penalty == 1.5


@pytest.mark.parametrize(
    ("at", "change", "message"),
    [
        (0, {"system": None}, ":1: django-1 has no `system`"),
        (0, {"role": "tool"}, ":1: `role` must be user"),
        (1, {"turn": 1}, ":2: django-1 has turn 1 twice"),
        (3, {"turn": 5}, ":4: django-1 has no turn 4"),
        (1, {"tool_calls": "ls"}, ":2: `tool_calls` must be a list"),
        (2, {"tool_results": [{"content": "a"}]}, ":3: `tool_results` must list"),
        (4, {"conversation_id": None}, ":5: MLPerf's agentic data"),
        (4, {"content": 5}, ":5: needs `tool_calls` or a `content`"),
        (5, {"intent_codes": "I042"}, ":6: `intent_codes` must be a list"),
    ],
)
def test_a_bad_row_is_named(replay, at, change, message):
    data = rows()
    data[at] |= change
    outcome = replay(data=data)
    assert outcome.status == 2 and message in outcome.err


@pytest.mark.skipif(not SAMPLE.is_file(), reason="needs ../shared")
def test_the_prompts_are_those_of_the_reference_client():
    """The digest is of the prompts that mlcommons/endpoints ea33275 makes for two passes."""
    source, _ = read_agentic(BenchSpec(), SAMPLE, load_benchmark("kimi-k3").agentic)
    opened = source.open(None, LengthBudget(10**6, 8), with_messages=True)
    digest = hashlib.sha256()
    for lap in range(2):
        for row in range(opened.count):
            for turn in range(len(opened.turns(row))):
                prompt = opened.prompt(row, turn, {}, lap)
                sent = [{k: v for k, v in m.items() if v is not None} for m in prompt.messages]
                digest.update(json.dumps([sent, prompt.tools], sort_keys=True).encode())
    assert digest.hexdigest()[:16] == "058779273b873fa8"
