"""`bench`: its load shapes, its window, its limits and its figures."""

import asyncio
import itertools
import json
import math
import random
import statistics
import time
from collections import Counter

import numpy as np
import pytest

import loadgen_harness as lh
from backends import Chunk, RequestError, Usage
from harness.cli import commands
from harness.load.shapes import arrival_times
from harness.load.sut import Sut
from harness.load.traffic import ConversationTraffic
from harness.results import gaps
from harness.results.bench_metrics import choose_window
from harness.results.metrics import Limits, latency_stats, measure, measure_goodput
from loadgen_harness.result import STATISTICS, RequestRecord, StoredChunks
from tests.backends.fake_server import completion, models, page, serving
from tests.harness.scripted import EOS, ScriptedBackend, pause, ready_s

TEMPLATE = (
    "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }} {{ m.content }} "
    "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)


@pytest.fixture
def bench(command, benchmark_file, tmp_path, monkeypatch):
    """`bench` on a scripted backend, with the tiny tokenizer and a template for conversations."""
    model = tmp_path / "model"
    model.mkdir()
    tiny = benchmark_file.with_name("model")
    (model / "tokenizer.json").write_bytes((tiny / "tokenizer.json").read_bytes())
    config = json.loads((tiny / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    numbers = itertools.count()

    def bench(flags="", backend=None, rows=None, word="bench"):
        monkeypatch.setattr(commands, "make_backend", lambda *_: backend or ScriptedBackend())
        folder = tmp_path / f"out{next(numbers)}"
        argv = [word, "--benchmark", benchmark_file, "--model", model, "--output-dir", folder]
        if rows:
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
            argv += ["--dataset", "rows.jsonl"]
        return command(*argv, *flags.split(), folder=folder)

    return bench


def chat(first, turns, words=20):
    """A conversation in which every message has words of its own."""
    roles = ["user", "assistant"] * turns
    texts = (f"w{first + at} " * words for at in range(len(roles)))
    return {"messages": [{"role": r, "content": t.strip()} for r, t in zip(roles, texts)]}  # noqa: B905


def codes(outcome):
    return [each["code"] for each in outcome.result["findings"]]


def test_the_default_is_one_pass_by_one_user_with_no_deviation(bench):
    outcome = bench("--max-new-tokens 5 --accelerators 4 --title Hello")

    result, rows = outcome.result, outcome.rows
    assert (outcome.status, result["scenario"], result["deviations"]) == (0, "Bench", [])
    assert [row["sample"] for row in rows] == list(range(6))
    assert list(map(ready_s, rows)) == [0] + [row["done_s"] for row in rows[:-1]]
    duration_s = rows[-1]["done_s"]
    assert result["tokens_per_s"] == pytest.approx(result["tokens"]["output"] / duration_s)
    assert result["total_tokens_per_s"] == pytest.approx(
        sum(result["tokens"].values()) / duration_s
    )
    assert result["per_accelerator"]["tokens_per_s"] == result["tokens_per_s"] / 4
    assert (result["goodput"], result["error_rate"]) == (None, 0)
    assert not list(outcome.folder.glob("mlperf*")) and "LoadGen" not in outcome.out


def test_its_config_repeats_it(bench, command):
    first = bench("--request-rate inf --requests 7 --no-prefix-cache")
    again = command("bench", "--config", first.folder / "config.toml", "--output-dir", "again")

    assert again.status == 0
    assert lh.load("again").settings == first.result["settings"]


def test_a_reply_of_one_token_is_a_reply(bench):
    outcome = bench("--max-new-tokens 1 --tpot-limit-ms 1")

    result = outcome.result
    assert (outcome.status, result["tokens"]["output"], result["goodput"]["share"]) == (0, 6, 1)
    assert (result["tpot_ms"], result["itl_ms"]) == (None, None) and "TTFT" in outcome.out


@pytest.mark.parametrize("history", ["recorded", "live"])
def test_a_conversation_waits_for_each_reply_and_then_thinks(bench, history):
    async def reply():
        yield Chunk(token_ids=[300, 301, EOS], finish_reason="stop")

    backend = ScriptedBackend(script=lambda _: reply())
    flags = f"--concurrency 2 --think-time 0.03 --history {history}"
    outcome = bench(flags, backend, [chat(10, 3), chat(20, 3), chat(30, 2)])

    rows = {(row["conversation"], row["turn"]): row for row in outcome.rows}
    assert Counter(number for number, _ in rows) == {0: 3, 1: 3, 2: 2}
    for (number, turn), row in rows.items():
        assert row["sent_s"] >= row["scheduled_s"]
        if turn and history == "recorded":
            thought_s = ready_s(row) - rows[number, turn - 1]["done_s"]
            assert thought_s == pytest.approx(0.03, abs=2e-6)
    sessions = {}
    for request in backend.requests[1:]:
        sessions.setdefault(request.session, []).append(list(request.input_ids))
    assert sorted(map(len, sessions.values())) == [2, 3, 3]
    for prompts in sessions.values():
        assert all(b[: len(a)] == a for a, b in itertools.pairwise(prompts))
        assert (300 in prompts[-1]) == (history == "live")
    assert [each["turn"] for each in outcome.result["ttft_by_turn"]] == [0, 1, 2]


def test_a_live_conversation_ends_at_a_failure_or_at_the_context_length(bench):
    def script(request):
        if request.input_ids[1] == 10:
            raise RequestError("no")

    backend = ScriptedBackend(script=script, context_length=150)
    flags = "--history live --max-error-rate 0.5 --max-new-tokens 40"
    outcome = bench(flags, backend, [chat(20, 4), chat(10, 3)])

    turns = Counter(row["conversation"] for row in outcome.rows)
    assert (outcome.status, turns[1]) == (0, 1) and 1 < turns[0] < 4
    assert "2 conversations with a live history ended early" in outcome.out


@pytest.mark.parametrize(
    ("owner", "refused", "flags", "warning"),
    [
        ("vllm", "ignore_eos", "", "refuses ignore_eos True"),
        ("vllm", "cache_salt", "", "the hit rate can exceed the ideal one"),
        ("vllm", "cache_salt", "--no-prefix-cache", "served from another's cached prefix"),
        ("someone", "", "--no-prefix-cache", "its prefix cache may have been used"),
    ],
)
def test_a_server_that_changes_the_workload_is_warned_of(
    command, benchmark_file, tmp_path, owner, refused, flags, warning
):
    def answer(seen):
        return page(f"no {refused}", 400) if refused in seen.body else completion([10, 11])

    (tmp_path / "rows.jsonl").write_text('{"prompt": "w10"}')
    with serving({"/v1/models": models(owner), "/v1/completions": answer}) as server:
        flags += f" --url {server.url} --api completions --dataset rows.jsonl --osl 2"
        data = ("--benchmark", benchmark_file, "--tokenizer", benchmark_file.with_name("model"))
        outcome = command(
            "bench", *data, *flags.split(), "--output-dir", "out", folder=tmp_path / "out"
        )
    assert sum(warning in text for text in outcome.result["warnings"]) == 1, outcome.out


def test_slow_templating_is_in_no_latency_and_is_warned_of(bench, monkeypatch):
    def slow_request(self, row, turn, *arguments):
        time.sleep(0.3 * turn)
        return request(self, row, turn, *arguments)

    request = ConversationTraffic.request
    monkeypatch.setattr(ConversationTraffic, "request", slow_request)
    outcome = bench("--history live", rows=[chat(10, 2)])
    first, second = outcome.rows
    assert second["scheduled_s"] - first["done_s"] >= 0.29
    assert "making and sending requests delayed them" in outcome.out


@pytest.mark.parametrize(
    ("load", "counts"), [("--concurrency 2", False), ("--request-rate 99", True)]
)
def test_the_clients_turnaround_counts_only_on_a_schedule(bench, monkeypatch, load, counts):
    async def late_answer(self, query):
        await asyncio.sleep(0.1)
        await answer(self, query)

    answer = Sut._answer
    monkeypatch.setattr(Sut, "_answer", late_answer)
    outcome = bench(f"--requests 6 {load}")
    lags = [row["sent_s"] - row["scheduled_s"] for row in outcome.rows]
    assert min(lags) >= 0.09 if counts else lags == [0] * 6
    assert outcome.result["window"]["requests"] == 6
    assert "the harness was the bottleneck" in outcome.out


def test_a_long_pause_in_a_trace_is_told_before_the_run(bench):
    rows = [{"timestamp": ms, "input_length": 8, "output_length": 2} for ms in (0, 1e3, 901e3)]
    outcome = bench("--replay --speedup 100000", rows=rows)
    assert "span 901.0 s, with no request for 900 s in a row" in outcome.out + outcome.err


def test_each_pass_has_a_salt_and_the_ideal_cache_respects_it(bench):
    def cached_tokens(request):
        """Count the hits of a real cache with pages of 16."""
        pages = [
            (request.cache_salt, *request.input_ids[:end])
            for end in range(16, len(request.input_ids) + 1, 16)
        ]
        hits = 16 * sum(page in cache for page in pages) if request.cache_salt else 0
        cache.update(pages)
        return hits

    async def reply(request):
        usage = Usage(cached_tokens=cached_tokens(request))
        yield Chunk(token_ids=[EOS], finish_reason="stop", usage=usage)

    cache, backend, rows = set(), ScriptedBackend(script=reply), [chat(10, 3), chat(20, 2)]
    on = bench("--requests 4", backend, rows)

    assert sorted(Counter(each.cache_salt for each in backend.requests).values()) == [1, 5, 5]
    assert backend.requests[0].input_ids[0] != backend.requests[1].input_ids[0]  # The warm-up.
    assert all(row["cached_tokens"] == row["ideal_cached_tokens"] for row in on.rows)
    rates = on.result["prefix_cache"]
    assert rates["hit_rate"] == rates["ideal_hit_rate"] > 0.3
    assert "prefix_cache" not in codes(on)
    off = bench("--requests 4 --no-prefix-cache", backend, rows)
    assert off.result["prefix_cache"] == rates | {"hit_rate": 0}


def test_a_slow_server_cannot_hide_its_queue(bench):
    backend = ScriptedBackend(ttft_s=0.02, slots=1)
    outcome = bench(
        "--request-rate 200 --burstiness inf --requests 10 --max-concurrency 1", backend
    )

    assert [row["scheduled_s"] for row in outcome.rows] == [at / 200 for at in range(10)]
    assert outcome.result["ttft_ms"]["max"] >= 10 * 20 - 9 * 5
    assert outcome.result["requests_per_s"] <= 50
    assert outcome.result["window"]["includes_drain"] and "low_concurrency" in codes(outcome)


def test_the_warm_up_stays_out_of_the_figures(bench):
    async def slow():
        await pause(0.1)
        yield Chunk(token_ids=[11])
        await pause(0.1)
        yield Chunk(token_ids=[EOS], finish_reason="stop")

    backend = ScriptedBackend(script=lambda _: slow() if len(backend.requests) == 2 else None)
    outcome = bench("--request-rate 20 --burstiness inf --warmup 0.22 --duration 0.2", backend)

    result, table = outcome.result, lh.load(outcome.folder).requests
    assert result["window"] == {
        "start_s": 0.22,
        "end_s": 0.42,
        "requests": 4,
        "includes_drain": False,
        "drained_s": None,
    }
    assert (len(table), table.measured.sum()) == (9, 4)
    assert result["ttft_ms"]["max"] == pytest.approx(table[table.measured].ttft_ms.max())
    measured = [row for row in outcome.rows if row["scheduled_s"] > 0.22]
    assert result["chunk_gap_ms"]["max"] == max(max(row["chunk_gaps_ms"]) for row in measured)


def test_users_join_during_the_ramp_and_requests_count_after_it(bench):
    outcome = bench("--concurrency 3 --ramp 0.09 --requests 5", ScriptedBackend(ttft_s=0.01))

    ends = {row["done_s"] for row in outcome.rows}
    joined = sorted(set(map(ready_s, outcome.rows)) - ends)
    assert (joined, outcome.result["window"]["requests"]) == ([0, 0.03, 0.06], 5)


def test_a_replay_follows_the_timestamps(bench):
    rows = [{"timestamp": 1000 + ms, "text": f"w{10 + ms // 100}"} for ms in (0, 100, 100, 400)]
    outcome = bench("--replay --speedup 4", rows=rows)

    assert sorted(row["scheduled_s"] for row in outcome.rows) == [0, 0.025, 0.025, 0.1]
    late = bench("--replay --speedup 4 --warmup 5", rows=rows)
    assert (late.status, codes(late)[0]) == (1, "too_short")


@pytest.mark.parametrize(
    ("flags", "status", "code"),
    [
        ("", "failed", "request_failed"),
        ("--max-error-rate 0.1", "failed", "error_rate"),
        ("--max-error-rate 0.2", "valid", "request_failed"),
    ],
)
def test_figures_stand_within_the_error_rate(bench, flags, status, code):
    def script(request):
        if len(backend.requests) == 3:
            raise RequestError("no")

    backend = ScriptedBackend(script=script)
    outcome = bench(f"--requests 5 --latency-limit-ms 60000 {flags}", backend)

    result = outcome.result
    assert (result["status"], result["error_rate"], codes(outcome)[0]) == (status, 0.2, code)
    assert (result["tokens_per_s"] is not None) == (outcome.status == 0) == (status == "valid")
    assert status == "failed" or (result["goodput"]["share"], result["reasons"]) == (0.8, [])


def test_a_limit_is_held_at_its_percentile(bench):
    async def slow():
        await pause(0.4)
        yield Chunk(token_ids=[EOS], finish_reason="stop")

    for percentile, status in ((80, 0), (99, 1)):
        backend = ScriptedBackend()
        backend.script = lambda _, b=backend: slow() if len(b.requests) == 4 else None
        flags = f"--requests 10 --ttft-limit-ms 399 --limit-percentile {percentile}"
        outcome = bench(flags, backend)
        assert (outcome.status, outcome.result["goodput"]["share"]) == (status, 0.9)
    assert outcome.reasons.startswith("p99 TTFT is 4")


def test_a_sweep_takes_the_flags_of_bench_and_resumes_only_the_same(bench, command):
    rows = [chat(10, 2), chat(20, 2)]
    released = bench("--concurrency 2 --max-input-tokens 99", rows=rows, word="sweep")
    assert {row["turn"] for row in (released / "concurrency-2").rows} == {0}

    flags = "--concurrency 1,2 --turns 2 --requests 4 --prefix-cache --ttft-limit-ms 60000"
    outcome = bench(flags, rows=rows, word="sweep")
    points = lh.load(outcome.folder).points
    assert [(point.requests, point.goodput.share) for point in points] == [(8, 1), (8, 1)]
    assert points[0].prefix_cache.ideal_hit_rate > 0
    again = ["sweep", "--config", outcome.folder / "config.toml", "--output-dir", outcome.folder]
    assert command(*again, "--resume").status == 0
    for other in ("--requests=5", "--think-time=1", "--no-prefix-cache", "--ttft-limit-ms=9"):
        assert "cannot be resumed" in command(*again, "--resume", other).err


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--concurrency 2 --request-rate 1", "are different loads"),
        ("--burstiness 2", "needs --request-rate"),
        ("--speedup 2", "needs --replay"),
        ("--replay", "needs a trace with timestamps"),
        ("--request-rate inf --duration 1", "takes no --duration"),
        ("--request-rate nan", "--request-rate: needs a number"),
        ("--isl 9-3", "the shorter first"),
        ("--goodput ttft:soon", "needs limits in ms"),
    ],
)
def test_what_makes_no_sense_is_refused(bench, flags, complaint):
    outcome = bench(flags)

    assert (outcome.status, outcome.folder.exists()) == (2, False)
    assert complaint in outcome.err


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_arrivals_have_their_rate_and_their_spread(burstiness):
    between = np.diff(list(itertools.islice(arrival_times(50, burstiness, 0, 1), 20_000)))

    assert between.mean() == pytest.approx(1 / 50, rel=0.04)
    assert between.std() * 50 == pytest.approx(burstiness**-0.5, abs=0.06)


def test_a_ramp_raises_the_rate_linearly():
    times = itertools.takewhile(lambda at: at < 6, arrival_times(1000, math.inf, 4, 0))

    counts = Counter(map(int, times))
    assert [counts[second] for second in range(6)] == pytest.approx(
        [125, 375, 625, 875, 1000, 1000], abs=1
    )


@pytest.mark.parametrize("rate", [2, 100])
def test_throughput_is_what_the_server_delivered_in_the_window(rate):
    """One slot serves 10 requests a second, of 20 tokens each."""
    records, free_s = [], 0.0
    for number in range(20 * rate):
        start_s = max(number / rate, free_s)
        free_s = start_s + 0.1
        records.append(
            RequestRecord(
                sample=number,
                scheduled_s=number / rate,
                sent_s=number / rate,
                first_token_s=start_s + 0.005,
                done_s=free_s,
                input_tokens=7,
                output_tokens=20,
                finish_reason="length",
                error=None,
            )
        )
    window = choose_window(records, 5.03, 15.03, is_timed_out=True)

    metrics, served = measure(records, whole=True, window=window), min(rate, 10)
    rates = (metrics.requests_per_s, metrics.tokens_per_s, metrics.input_tokens_per_s)
    assert rates == pytest.approx((served, 20 * served, 7 * served))
    goodput = measure_goodput(records, Limits(10, None), window)
    assert (goodput.requests_per_s, goodput.share) == pytest.approx((2, 1) if rate == 2 else (0, 0))


@pytest.mark.parametrize("seed", range(5))
def test_itl_spreads_each_gap_over_its_tokens(seed, monkeypatch):
    monkeypatch.setattr(gaps, "_BATCH", 50)
    rng, replies, raw, spread = random.Random(seed), [], [], []
    for _ in range(40):
        tokens = [rng.randint(1, rng.choice([1, 4])) for _ in range(rng.randint(1, 20))]
        ms = [rng.randint(0, 9000) * 12 / 1000 for _ in tokens[1:]]
        times = list(itertools.accumulate([5, *(gap / 1000 for gap in ms)]))
        replies.append(StoredChunks(0, **gaps.stored_chunks(times, tokens)))
        raw += ms
        spread += [
            gap / count for gap, count in zip(ms, tokens[1:], strict=True) for _ in range(count)
        ]

    for ours, values in zip(gaps.gap_stats(replies), (spread, raw), strict=True):
        expected = latency_stats(values)
        assert expected.mean == pytest.approx(statistics.fmean(values))
        for name in STATISTICS:
            assert getattr(ours, name) == pytest.approx(getattr(expected, name))


def test_run_reports_both_kinds_of_gap(run):
    async def speculating():
        now = 1e9
        yield Chunk(token_ids=[11], received_at=now, arrivals=[(now, 1)])
        arrivals = [(now + 0.06, 3), (now + 0.12, 3)]
        yield Chunk(token_ids=[11] * 6, arrivals=arrivals, finish_reason="stop")

    result = run("", ScriptedBackend(script=lambda _: speculating())).result

    assert (result["itl_ms"]["p50"], result["chunk_gap_ms"]["p95"]) == (20, 60)
