"""Faults that users of benchmark harnesses have met, each tried on a whole run over HTTP."""

import itertools
import json
import math
import time
from pathlib import Path

import pytest

from tests.backends.fake_server import completion, models, page, serving, sse
from tests.harness.scripted import EOS, FIRST_WORD
from tests.harness.test_compliance import with_tests
from tests.harness.test_servers import echo, run, vllm  # noqa: F401

# ruff: noqa: F811

EVENTS = "content-type: text/event-stream\r\n"


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def ending(tokens, **fields):
    choice = {"delta": fields, "finish_reason": "stop"}
    return {"choices": [choice], "usage": {"completion_tokens": tokens}}


def timed_chat(*schedule):
    """Sends each event so many milliseconds after the request. The warm-up need not wait."""
    starts = itertools.chain([-math.inf], iter(time.monotonic, None))

    def answer(_):
        start = next(starts)
        yield f"HTTP/1.1 200 OK\r\n{EVENTS}transfer-encoding: chunked\r\n\r\n".encode()
        for at_ms, event in schedule:
            time.sleep(max(0, start + at_ms / 1000 - time.monotonic()))
            data = f"data: {json.dumps(event)}\n\n".encode()
            yield b"%x\r\n%b\r\n" % (len(data), data)
        yield b"0\r\n\r\n"

    return serving({"/v1/models": models("someone"), "/v1/chat/completions": answer})


def faulty(answers):
    return vllm(lambda seen: answers.get(seen.body["prompt"][1] - FIRST_WORD) or echo(seen))


def test_a_compliance_run_logs_the_first_token_as_it_does_the_reply(run, benchmark_file):
    flags = f"--benchmark {with_tests(benchmark_file)} --scenario Server --compliance TEST06"
    with vllm(completion([7, 300, 41, EOS])) as server:
        outcome = run(f"--url {server.url} {flags}")

    logged = {(e["token_data"], e["data"], e["token_count"]) for e in outcome.accuracy_log.values()}
    assert logged == {("07000000", "070000002C0100002900000002000000", 4)}
    assert outcome.status == 0
    assert "Found Audit Config file" in "".join(outcome.log.warnings)


@pytest.mark.parametrize("scenario", ["Offline", "Server", "Interactive", "SingleStream"])
def test_every_scenario_completes_over_http(run, scenario):
    with vllm() as server:
        outcome = run(f"--url {server.url} --scenario {scenario} --samples 4 --min-queries 3")

    assert outcome.result["requests"] == {"issued": 4, "completed": 4, "failed": 0}


@pytest.mark.parametrize("opening", [{"content": ""}, {"content": None}, {}])
def test_an_opening_chunk_is_not_timed_as_a_token(run, opening):
    schedule = (0, delta(role="assistant", **opening)), (300, ending(2, content="w10 w11"))
    with timed_chat(*schedule) as server:
        result = run(f"--url {server.url} --samples 1").result

    assert result["ttft_ms"]["mean"] >= 300
    assert result["tokens"]["output"] == 2


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_thinking_is_output(run, field):
    thoughts = [(80 + n, delta(**{field: "w20 "})) for n in range(30)]
    answer = [(700 + n, delta(content="w10 ")) for n in range(5)]
    with timed_chat(*thoughts, *answer, (705, ending(35))) as server:
        [row] = run(f"--url {server.url} --samples 1 --max-new-tokens 40 --accuracy").rows

    assert (row["output_tokens"], row["token_ids"]) == (35, [20] * 30 + [10] * 5)
    assert row["first_token_s"] - row["sent_s"] >= 0.08


def test_chunks_are_not_counted_as_tokens(run):
    three = {"content": "w10 w11 w12 "}
    schedule = [(at_ms, delta(**three)) for at_ms in (60, 120, 180, 240)]
    with timed_chat(*schedule, (300, ending(15, **three))) as server:
        outcome = run(f"--url {server.url} --samples 1")

    result, [row] = outcome.result, outcome.rows
    decoding_ms = 1000 * (row["done_s"] - row["first_token_s"])
    assert result["tokens"]["output"] == 15
    assert result["tpot_ms"]["mean"] == pytest.approx(decoding_ms / 14, abs=0.01)


def test_failures_after_status_200_are_failures(run):
    tokens = [{"choices": [{"token_ids": [token]}]} for token in (7, 8)]
    cut = page("".join(f"data: {json.dumps(token)}\n\n" for token in tokens), headers=EVENTS)
    with faulty({1: sse(*tokens, {"error": {"message": "no memory"}}), 2: cut}) as server:
        outcome = run(f"--url {server.url}")

    assert (outcome.status, outcome.result["status"]) == (1, "failed")
    assert outcome.result["requests"] == {"issued": 6, "completed": 4, "failed": 2}
    assert outcome.result["tokens"]["output"] == 3 + 6 + 7 + 8
    assert "sample 1 failed: the server sent an error: no memory" in outcome.out
    assert "sample 2 failed: the stream was cut short" in outcome.out


def test_an_empty_body_has_no_ttft(run):
    with faulty({2: page("", headers=EVENTS)}) as server:
        outcome = run(f"--url {server.url} --samples 4")

    assert [row["sample"] for row in outcome.rows if row["first_token_s"] is None] == [2]
    ttfts = [row["first_token_s"] - row["scheduled_s"] for row in outcome.rows if not row["error"]]
    assert (outcome.status, len(ttfts)) == (1, 3)
    assert 0 < min(ttfts) <= max(ttfts) < 600
    assert outcome.result["ttft_ms"]["mean"] == pytest.approx(1000 * sum(ttfts) / 3, abs=0.01)


@pytest.mark.parametrize(
    ("overlong", "status", "lengths"),
    [("refuse", 2, set()), ("skip", 0, {3}), ("truncate", 0, {3, 64})],
)
def test_the_length_bound_covers_the_template(run, overlong, status, lengths):
    Path("d.jsonl").write_text("\n".join(json.dumps({"prompt": "w10 " * n}) for n in (1, 64)))
    flags = f"--dataset d.jsonl --max-input-tokens 1024 --max-new-tokens 32 --overlong {overlong}"
    with vllm(completion([7, EOS]), **{"/v1/models": models("vllm", max_model_len=96)}) as server:
        outcome = run(f"--url {server.url} {flags}")

    prompts = [body["prompt"] for body in server.bodies()]
    assert (outcome.status, set(map(len, prompts))) == (status, lengths)
    assert all(prompt[-1] == 3 for prompt in prompts)  # <bot>
    assert "d.jsonl:2" in outcome.err
