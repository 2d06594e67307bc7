"""Whole runs whose replies end late, oddly or never."""

import itertools
import json
import queue
import re
import time
from pathlib import Path

import pytest

from harness.load.loadgen import LoadGen
from tests.backends.fake_server import models, serving
from tests.harness.scripted import EOS
from tests.harness.test_servers import chat, run, vllm  # noqa: F401

# ruff: noqa: F811

HEAD = b"HTTP/1.0 200 OK\r\n\r\n"
IDS = [10, 11, 12, 13, 14, EOS]
TIMED = "--scenario Server --samples 3 --min-queries 3"


def data(*choices, **fields):
    return b"data: %b\n\n" % json.dumps({"choices": choices, **fields}).encode()


def late_usage(wait, *, ids=IDS, running=False, counts=(6,)):
    """Six tokens, and their usage once `wait` returns. The first answer is the warm-up's."""
    numbers = itertools.count()

    def answer(_):
        number = next(numbers)
        yield HEAD
        for n in range(1, 7):
            choice = {"delta": {"content": "w10 " * (n < 6)}, "token_ids": ids[n - 1 : n]}
            usage = {"completion_tokens": n} if running else None
            yield data(choice | {"finish_reason": "stop" if n == 6 else None}, usage=usage)
        if number:
            wait()
        usage = {"prompt_tokens": 99, "prompt_tokens_details": {"cached_tokens": 3}}
        count = counts[min(number, len(counts) - 1)]
        yield data(usage=usage | {"completion_tokens": count}) + b"data: [DONE]\n\n"

    return vllm(answer)


@pytest.fixture
def completed(monkeypatch):
    """A queue of the token counts that LoadGen is given."""
    counts, complete = queue.Queue(), LoadGen.complete

    def spy(self, query, record, token_ids, text=""):
        counts.put((record.output_tokens, list(token_ids)))
        complete(self, query, record, token_ids)

    monkeypatch.setattr(LoadGen, "complete", spy)
    return counts


@pytest.mark.parametrize(
    ("flags", "given", "ids"),
    [
        (TIMED, {}, IDS),
        (f"{TIMED} --workers 1", {}, IDS),
        (TIMED, {"ids": [10] * 6}, [10] * 6),
        (TIMED, {"ids": [], "running": True}, [10] * 5 + [EOS]),
    ],
)
def test_loadgen_does_not_wait_for_usage_and_the_checks_do(run, completed, flags, given, ids):
    told = []
    with late_usage(lambda: told.append(completed.get(timeout=30)), **given) as server:
        outcome = run(f"--url {server.url} {flags}")

    assert told == [(6, ids)] * 3 and completed.empty()
    assert [(row["input_tokens"], row["output_tokens"]) for row in outcome.rows] == [(99, 6)] * 3
    assert "99 tokens, not" in outcome.out and "from its prefix cache" in outcome.out
    assert "came late" not in outcome.out


@pytest.mark.parametrize(
    ("given", "count"), [({"ids": []}, 6), ({"ids": [10] * 6, "counts": [7]}, 7)]
)
def test_where_loadgen_must_wait_a_warning_says_how_long(run, completed, given, count):
    with late_usage(lambda: time.sleep(0.3), **given) as server:
        outcome = run(f"--url {server.url} {TIMED}")

    assert [told for told, _ in completed.queue] == [count] * 3
    [warning] = [text for text in outcome.result["warnings"] if "came late" in text]
    latency_ms, tpot_ms = map(float, re.findall(r"([\d.]+) ms", warning.replace(",", "")))
    assert tpot_ms == pytest.approx(latency_ms / (count - 1), abs=0.02)
    rows_ms = sum(row["done_s"] - row["scheduled_s"] for row in outcome.rows) * 1000 / 3
    assert 0 < latency_ms <= outcome.result["latency_ms"]["mean"] - rows_ms + 5


def test_a_count_that_proves_wrong_is_reported_and_not_trusted_again(run, completed):
    with late_usage(lambda: completed.empty() and time.sleep(0.3), counts=[6, 7]) as server:
        outcome = run(f"--url {server.url} {TIMED} --max-concurrency 1")

    assert [told for told, _ in completed.queue] == [6, 7, 7]
    assert re.search(r"final count .*1 of 3 requests; sample \d: 7 tokens, not 6", outcome.out)


def test_in_a_closed_loop_the_wait_for_a_count_is_not_the_next_requests(command, benchmark_file):
    named = ["--benchmark", benchmark_file, "--tokenizer", benchmark_file.with_name("model")]
    with late_usage(lambda: time.sleep(0.2), ids=[]) as server:
        flags = f"--url {server.url} --concurrency 1 --samples 2 --output-dir out"
        command("sweep", *named, *flags.split())
    [log] = Path("out").glob("*/requests.jsonl")
    first, second, *_ = map(json.loads, log.read_text().splitlines())
    assert second["scheduled_s"] > first["done_s"]


@pytest.mark.parametrize(
    "delta",
    [{"tool_calls": [{"function": {"name": "w10", "arguments": " w11"}}]}, {"refusal": "w10 w11"}],
)
def test_a_tool_call_or_a_refusal_is_a_reply(run, delta):
    count = 16 if "tool_calls" in delta else 3
    with chat(delta, usage={"completion_tokens": count}) as server:
        outcome = run(f"--url {server.url}")

    assert (outcome.status, outcome.result["tokens"]["output"]) == (0, 6 * count)
    assert "is far from" not in outcome.out


@pytest.mark.parametrize(("flags", "warns"), [("--ignore-eos", False), ("", True)])
def test_special_tokens_that_chat_drops_are_no_miscount(run, flags, warns):
    events = data({"delta": {"content": "w10 w11"}}), data({"finish_reason": "length"})
    answer = HEAD + b"".join(events) + data(usage={"completion_tokens": 16}) + b"data: [DONE]\n\n"
    with serving({"/v1/models": models("sglang"), "/v1/chat/completions": answer}) as server:
        outcome = run(f"--url {server.url} --api chat {flags}")
    assert (outcome.status, "is far from" in outcome.out) == (0, warns)


@pytest.mark.parametrize(
    ("start", "again", "cause"),
    [
        (HEAD + data({"token_ids": [7]}), data({"text": "w10 " * 99}), "ran past 16 new tokens"),
        (HEAD, data({"text": "w10"})[:-1], "garbage"),
        (HEAD[:-2], b"a: b\r\n" * 99, "headers do not end"),
        (HEAD[:-2] + b"a: ", b"b" * 9999, "headers do not end"),
    ],
    ids=["text", "data lines", "headers", "one header"],
)
def test_a_reply_without_end_fails_its_request(run, start, again, cause):
    with vllm(lambda _: itertools.chain([start], itertools.repeat(again))) as server:
        outcome = run(f"--url {server.url} --samples 1")
    assert (outcome.status, cause in outcome.reasons) == (1, True)
