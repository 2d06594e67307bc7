"""Runs that go well, on real LoadGen."""

import asyncio
import json
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

from backends import Chunk
from harness.load.loadgen_settings import LoadGenSettings, poisson_offsets_ns
from harness.results.summary import format_ms
from loadgen_harness.benchmarks import ROUNDS, SCENARIOS
from tests.harness.scripted import EOS, ScriptedBackend, sample_of


@pytest.mark.parametrize(
    ("scenario", "queries"),
    [("Offline", 6), ("Server", 462), ("Interactive", 462), ("SingleStream", 66)],
)
def test_each_scenario_is_valid_in_both_modes(run, scenario, queries):
    backend = ScriptedBackend()
    both = run(f"--scenario {scenario.lower()} --mode both", backend)
    performance, accuracy = both / "performance", both / "accuracy"

    assert both.status == 0
    assert (backend.starts, backend.closed) == (1, True)
    for outcome, count in ((performance, queries), (accuracy, 6)):
        result = outcome.result
        assert (result["status"], result["scenario"]) == ("valid", scenario)
        assert result["reasons"] == result["deviations"] == outcome.log.errors == []
        assert result["requests"] == {"issued": count, "completed": count, "failed": 0}
        assert result["tokens"] == {"input": count // 6 * 39, "output": count // 6 * 33}
        assert sorted(row["sample"] for row in outcome.rows) == sorted([*range(6)] * (count // 6))
        for name in ("ttft_ms", "tpot_ms", "latency_ms"):
            assert list(result[name]) == ["mean", "p50", "p90", "p99", "max", "p95"]
            assert (
                0
                < result[name]["p50"]
                <= result[name]["p95"]
                <= result[name]["p99"]
                <= result[name]["max"]
            )
        for row in outcome.rows:
            assert 0 <= row["scheduled_s"] <= row["sent_s"] <= row["first_token_s"] <= row["done_s"]
    assert performance.log["result_validity"] == "VALID"
    assert f"{performance.result['tokens_per_s']:,.1f} tokens/s" in both.out
    assert performance.result["accuracy"] is None
    assert accuracy.result["accuracy"]["exact_match"] == 100
    assert "'exact_match': 100.0" in (accuracy.folder / "accuracy.txt").read_text()
    assert {row["sample"]: row["text"] for row in accuracy.rows}[1] == "w11 w12 w13"


def test_the_first_token_and_the_reply_are_logged_as_int32(run):
    async def reply():
        yield Chunk(token_ids=[])
        yield Chunk(token_ids=[7, 300])
        yield Chunk(token_ids=[41, EOS], finish_reason="stop")

    outcome = run("--scenario Server --accuracy", ScriptedBackend(script=lambda _: reply()))

    entry = outcome.accuracy_log[0]
    assert entry["token_data"] == "07000000"
    assert entry["data"] == "07000000" + "2C010000" + "29000000" + "02000000"
    assert entry["token_count"] == 4


def test_a_chunk_without_tokens_is_not_the_first_token(run):
    async def reply():
        yield Chunk(token_ids=[])
        await asyncio.sleep(0.1)
        yield Chunk(token_ids=[7, EOS], finish_reason="stop")

    outcome = run(backend=ScriptedBackend(script=lambda _: reply()))

    assert all(row["first_token_s"] - row["sent_s"] > 0.099 for row in outcome.rows)


@pytest.mark.parametrize("scenario", ["Offline", "Server", "SingleStream"])
def test_our_rows_agree_with_loadgens_log(run, scenario):
    flags = "--min-queries 3" if scenario == "SingleStream" else "--min-queries 24 --target-qps 40"
    backend = ScriptedBackend(ttft_s=0.1, tpot_s=0.02)
    outcome = run(f"--scenario {scenario} {flags}", backend)
    rows, log, result = outcome.rows, outcome.log, outcome.result

    def median_ms(measure):
        return 1000 * sorted(map(measure, rows))[len(rows) // 2]

    latency = median_ms(lambda row: row["done_s"] - row["scheduled_s"])
    ttft = median_ms(lambda row: row["first_token_s"] - row["scheduled_s"])
    tpot = median_ms(
        lambda row: (row["done_s"] - row["first_token_s"]) / (row["output_tokens"] - 1)
    )
    assert result["latency_ms"]["p50"] == log["result_50.00_percentile_latency_ns"] / 1e6
    assert result["latency_ms"]["p50"] == pytest.approx(latency, abs=40)
    assert result["ttft_ms"]["p50"] == pytest.approx(ttft, abs=40)
    assert result["tpot_ms"]["p50"] == pytest.approx(tpot, abs=10)
    assert ttft >= 100
    assert tpot >= 20
    if scenario == "Offline":
        assert result["tokens_per_s"] == log["result_tokens_per_second"]
        assert f"completed in {format_ms(result['latency_ms']['max'])}" in outcome.out
        counted = log["result_tokens_per_second"] * log["result_max_latency_ns"] / 1e9
    else:
        assert result["tokens_per_s"] == log["result_completed_tokens_per_second"]
        p50_ns = log["result_first_token_50.00_percentile_latency_ns"]
        assert result["ttft_ms"]["p50"] == p50_ns / 1e6
        counted = log["result_token_throughput"] * log["result_mean_latency_ns"] * len(rows)
        last = max(rows, key=lambda row: row["scheduled_s"])
        assert result["duration_s"] == pytest.approx(last["done_s"], abs=0.25)
    assert round(counted) == result["tokens"]["output"] == sum(r["output_tokens"] for r in rows)


@pytest.mark.parametrize("name", ROUNDS)
def test_the_round_sets_the_seeds_and_we_reproduce_its_schedule(run, name):
    outcome = run(f"--scenario Server --round {name} --target-qps 2345.6 --min-duration 0.25")
    log, seeds = outcome.log, ROUNDS[name]

    for seed in ("qsl_rng_seed", "sample_index_rng_seed", "schedule_rng_seed"):
        assert log[f"effective_{seed}"] == getattr(seeds, seed)
    count = log["result_query_count"]
    *offsets, end = islice(poisson_offsets_ns(seeds.schedule_rng_seed, 2345.6), count + 1)
    assert end == log["generated_query_duration"]
    scheduled = sorted(row["scheduled_s"] for row in outcome.rows)
    assert scheduled == pytest.approx([offset / 1e9 for offset in offsets], abs=1e-6)
    assert "warning" not in outcome.err


def test_a_schedule_that_is_not_loadgens_is_noticed(run, monkeypatch):
    monkeypatch.setattr(
        "harness.load.loadgen_verdict.poisson_offsets_ns",
        lambda seed, qps: poisson_offsets_ns(seed, qps * 2),
    )
    warnings = run("--scenario Server").result["warnings"]
    assert "Trust only the times in LoadGen's own logs" in warnings[0]


@pytest.mark.parametrize(
    "flags",
    [
        "--scenario Offline --target-qps 333 --min-duration 0.1",
        "--scenario Offline --min-queries 13",
        "--scenario Server --min-queries 1 --min-duration 0.1",
        "--scenario SingleStream --min-queries 12",
    ],
)
def test_the_planned_count_is_the_one_that_loadgen_issues(run, flags):
    result = run(flags).result
    planned = LoadGenSettings(**result["settings"]["loadgen"]).planned_queries("performance", 6)
    assert planned == result["requests"]["issued"]


@pytest.mark.parametrize("scenario", ["Offline", "SingleStream"])
def test_a_run_without_a_target_sizes_itself(run, scenario):
    backend = ScriptedBackend(ttft_s=0.005, slots=2)
    outcome = run(f"--scenario {scenario} --min-duration 0.6 --samples 3", backend)

    assert outcome.status == 0
    assert outcome.result["duration_s"] >= 0.6
    assert outcome.result["settings"]["self_sized"]


@pytest.mark.parametrize("scenario", ["Offline", "SingleStream"])
def test_a_self_sized_run_that_ends_too_soon_is_run_again(run, monkeypatch, scenario):
    async def far_too_low(*_):
        return 1.0

    monkeypatch.setattr("harness.execution.execute.probe", far_too_low)
    outcome = run(f"--scenario {scenario} --min-duration 1", ScriptedBackend(ttft_s=0.001, slots=1))

    assert outcome.status == 0
    assert "Running it again" in outcome.err
    assert len(outcome.rows) == outcome.result["requests"]["issued"] > 66


def test_a_pass_that_outlasts_the_minimum_stays_one_pass(run):
    outcome = run("--min-duration 0.2", ScriptedBackend(ttft_s=0.1, slots=1))
    assert (outcome.status, outcome.result["requests"]["issued"]) == (0, 6)
    assert outcome.log["effective_samples_per_query"] == 6


def test_the_warm_up_is_off_the_clock(run):
    async def cold():
        await asyncio.sleep(1)
        yield Chunk(token_ids=[7, EOS], finish_reason="stop")

    backend = ScriptedBackend(script=lambda _: cold() if len(backend.requests) == 1 else None)
    outcome = run(backend=backend)

    assert len(backend.requests) == 7
    assert outcome.result["tokens"]["output"] == 33
    assert outcome.result["duration_s"] < 1


def test_max_concurrency_holds_requests_back_on_the_clock(run):
    backend = ScriptedBackend(ttft_s=0.05)
    result = run("--max-concurrency 2", backend).result

    assert backend.most_in_flight == 2
    assert result["client"]["send_lag_ms"]["max"] >= 100
    assert result["ttft_ms"]["max"] >= 150


def test_requests_carry_the_settings_and_a_seed_for_each_sample(run):
    def seeds(flags, into):
        backend = ScriptedBackend()
        run(f"--max-new-tokens 9 --ignore-eos {flags}", backend, into=into)
        sent = {(r.min_new_tokens, r.max_new_tokens, r.ignore_eos) for r in backend.requests[1:]}
        assert sent == {(1, 9, True)}
        return {sample_of(request): request.seed for request in backend.requests}

    first = seeds("--seed 1", "a")
    assert len(set(first.values())) == 6
    assert seeds("--seed 1 --scenario Server --accuracy", "b") == first
    assert not set(seeds("--seed 2", "c").values()) & set(first.values())


def test_25000_requests_at_once_lose_none(run):
    outcome = run("--min-queries 25000 --samples 5")

    assert outcome.status == 0
    assert len(outcome.rows) == outcome.result["requests"]["completed"] == 25000


def test_replies_that_outlast_loadgens_clock_are_in_the_summary(run):
    async def slow():
        await asyncio.sleep(2.01)  # uvloop's timers can fire a millisecond early
        yield Chunk(token_ids=[7, EOS], finish_reason="stop")

    backend = ScriptedBackend(script=lambda _: slow() if len(backend.requests) == 2 else None)
    outcome = run("--scenario Server --min-queries 6", backend)
    result, whole_s = outcome.result, outcome.rows[-1]["done_s"]

    assert result["duration_s"] < 2 <= whole_s == result["last_reply_s"]
    assert f"completed in {format_ms(1000 * whole_s)}" in outcome.out
    assert f"last reply it is {result['tokens']['output'] / whole_s:,.1f} tokens/s" in outcome.out


def test_one_query_makes_a_result(run):
    outcome = run("--scenario Server --samples 1 --min-queries 1")
    assert (outcome.result["status"], outcome.result["tokens"]["output"]) == ("invalid", 3)


def test_a_stray_audit_config_has_no_effect(run):
    Path("audit.config").write_text("*.*.mode = 2\n*.*.min_query_count = 100\n")
    outcome = run("--accuracy")

    assert outcome.status == 0
    assert "ignoring ./audit.config" in outcome.err
    assert outcome.log["effective_test_mode"] == "AccuracyOnly"
    assert outcome.log.warnings == []


READ_WITH_LOADGEN = """
import json, sys, mlperf_loadgen as lg
settings = lg.TestSettings()
assert settings.FromConfig(*sys.argv[1:]) == 0
values = {name: getattr(settings, name) for name in dir(settings) if name[0].islower()}
print(json.dumps(values, default=str))
"""


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_saved_user_conf_gives_the_same_run(run, scenario):
    flags = f"--scenario {scenario} --target-qps 1250 --min-duration 0.02 --min-queries 18"
    first = run(flags)
    load, conf = first.result["settings"]["loadgen"], first.folder / "user.conf"

    argv = [sys.executable, "-c", READ_WITH_LOADGEN, conf, load["model_key"], load["scenario"]]
    read = json.loads(subprocess.check_output(argv))
    assert (read["min_duration_ms"], read["min_query_count"]) == (20, 18)
    assert read["use_token_latencies"] is read["sample_concatenate_permutation"] is True
    if scenario == "SingleStream":
        assert read["single_stream_expected_latency_ns"] == pytest.approx(1e9 / 1250)
    elif scenario == "Offline":
        assert read["offline_expected_qps"] == 1250
    else:
        assert read["server_target_qps"] == 1250
        assert read["ttft_latency"] == first.log["requested_server_ttft_latency"]
        assert read["tpot_latency"] == first.log["requested_server_tpot_latency"]

    again = run(f"--scenario {scenario} --user-conf {conf}", into="again")
    assert again.result["settings"]["loadgen"] == load | {"performance_samples": 6}
