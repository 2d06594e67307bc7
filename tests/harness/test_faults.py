"""Runs that are invalid or fail: each ends, says why, and shows no good number."""

import asyncio
import re
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from backends import BackendError, Chunk, RequestError
from backends.metering import BackendStats
from harness.execution import execute as conduct
from harness.load.loadgen import LoadGen
from tests.harness.scripted import EOS, ScriptedBackend, sample_of

SCENARIOS = ["Offline", "Server", "SingleStream"]


async def stream(*steps):
    for step in steps:
        if isinstance(step, Exception):
            raise step
        if isinstance(step, Chunk):
            yield step
        else:
            await asyncio.sleep(step)


def backend_with(faults, **timing):
    """`faults` gives the steps of the reply to some samples. The warm-up uses sample 0."""

    def script(request):
        return stream(*faults[sample_of(request)]) if sample_of(request) in faults else None

    return ScriptedBackend(script=script, **timing)


def assert_failed(outcome):
    result = outcome.result
    assert (outcome.status, result["status"]) == (1, "failed")
    assert result["tokens_per_s"] is result["requests_per_s"] is result["accuracy"] is None
    assert "tokens/s" not in outcome.out
    assert all(reason in outcome.out for reason in result["reasons"])


@pytest.mark.parametrize("mode", ["performance", "accuracy"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_replies_of_one_token_or_none_fail_by_name(run, scenario, mode):
    faults = {
        2: [Chunk(token_ids=[], finish_reason="stop")],
        4: [Chunk(token_ids=[EOS], finish_reason="stop")],
    }
    outcome = run(f"--scenario {scenario} --mode {mode} --min-queries 5", backend_with(faults))

    assert_failed(outcome)
    assert "sample 2 failed: the reply has no tokens" in outcome.reasons
    assert "sample 4 failed: the reply has one token" in outcome.reasons
    assert outcome.result["requests"] == {"issued": 6, "completed": 4, "failed": 2}
    assert outcome.result["tpot_ms"]["mean"] > 0
    assert len(outcome.log.errors) == 2
    for entry in outcome.accuracy_log.values():
        assert len(entry["data"]) == 8 * entry["token_count"]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_failed_requests_stay_out_of_the_statistics(run, scenario):
    faults = {
        1: [Chunk(token_ids=[7, 8]), RequestError("the server said no")],
        2: [Chunk(token_ids=[7, 8])],
        3: [],
        4: [Chunk(token_ids=[7] * 17)],
    }
    outcome = run(f"--scenario {scenario} --min-queries 5", backend_with(faults, ttft_s=0.05))
    result = outcome.result

    assert_failed(outcome)
    assert "sample 1 failed: the server said no" in outcome.reasons
    assert "2 requests (sample 2, 3) failed: the stream ended without a finish" in outcome.reasons
    assert "sample 4 failed: the reply ran past 16 new tokens" in outcome.reasons
    assert result["requests"] == {"issued": 6, "completed": 2, "failed": 4}
    assert result["tokens"] == {"input": 4 + 9, "output": 3 + 8}
    assert 50 <= result["ttft_ms"]["mean"] <= result["ttft_ms"]["max"] < 60_000
    assert [row["sample"] for row in outcome.rows if row["first_token_s"] is None] == [3]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("good_calls", [0, 1, 2])
def test_a_backend_that_raises_ends_the_run(run, scenario, good_calls):
    backend = ScriptedBackend(
        script=lambda _: stream(KeyError("oops")) if len(backend.requests) > good_calls else None
    )
    both = run(f"--scenario {scenario} --mode both", backend)

    assert_failed(both / "performance")
    assert "the backend raised KeyError: 'oops'" in (both / "performance").reasons
    assert not (both.folder / "accuracy").exists()
    assert backend.closed


def test_a_backend_that_raises_in_the_probe_ends_the_run(run):
    outcome = run("--min-duration 600", backend_with({3: [BackendError("out of memory")]}))
    assert_failed(outcome)
    assert outcome.reasons == "out of memory"


def test_a_backend_that_dies_fails_the_requests_in_flight(run):
    def script(request):
        if len(backend.requests) == 7:
            asyncio.get_running_loop().call_later(0.2, backend.dead.set)
        return stream(Chunk(token_ids=[7]), 3600) if sample_of(request) >= 4 else None

    backend = ScriptedBackend(script=script)
    outcome = run(backend=backend)

    assert_failed(outcome)
    assert outcome.reasons == "2 requests (sample 4, 5) failed: the engine was unplugged"
    assert backend.in_flight == 0


def test_a_backend_that_dies_while_idle_ends_the_run(run):
    def script(_):
        if len(backend.requests) == 2:
            asyncio.get_running_loop().call_later(0.1, backend.dead.set)

    backend = ScriptedBackend(script=script)
    outcome = run("--scenario Server --target-qps 0.0001", backend)

    assert_failed(outcome)
    assert "the engine was unplugged" in outcome.reasons


@pytest.mark.parametrize("sample", [0, 3])
def test_a_stall_fails_the_run(run, sample):
    outcome = run("--stall-timeout 0.5", backend_with({sample: [Chunk(token_ids=[7]), 3600]}))

    assert_failed(outcome)
    assert "stalled: no token for 0.5 s" in outcome.reasons
    assert "--stall-timeout" in outcome.reasons


def test_waiting_in_the_backends_queue_is_no_stall(run):
    outcome = run("--stall-timeout 1 --min-queries 72", ScriptedBackend(ttft_s=0.02, slots=1))
    assert outcome.status == 0
    assert outcome.result["ttft_ms"]["max"] > 1000


def test_an_idle_backend_is_no_stall(run):
    outcome = run("--scenario Server --accuracy --samples 2 --target-qps 0.5 --stall-timeout 0.5")
    assert outcome.status == 0
    assert outcome.rows[1]["scheduled_s"] > 0.5


def test_limits_from_user_conf_reach_loadgen(run):
    Path("user.conf").write_text("tiny.Server.ttft_latency = 150\ntiny.Server.tpot_latency = 25\n")
    outcome = run("--scenario Server", ScriptedBackend(ttft_s=0.4))

    summary = (outcome.folder / "mlperf_log_summary.txt").read_text()
    assert re.search(r"ttft_latency \(ns\) *: 150000000\n", summary)
    assert re.search(r"tpot_latency \(ns\) *: 25000000\n", summary)
    assert (outcome.status, outcome.log["result_validity"]) == (1, "INVALID")
    assert re.search(r"p99 TTFT .* limit of 150 ms.*--target-qps.*--ttft-limit-ms", outcome.out)
    assert "the TTFT limit is 150 ms, not 60000 ms" in outcome.result["deviations"]


def test_tpot_over_the_limit_names_its_cure(run):
    outcome = run("--scenario Interactive --tpot-limit-ms 2.5", ScriptedBackend(tpot_s=0.02))

    assert outcome.result["status"] == "invalid"
    [reason] = outcome.result["reasons"]
    assert re.fullmatch(r"p99 TPOT .* limit of 2.5 ms.*--target-qps.*--tpot-limit-ms", reason)


@pytest.mark.parametrize(("scenario", "least"), [("Server", 459), ("SingleStream", 64)])
def test_too_few_queries_names_the_count_that_cures_it(run, scenario, least):
    outcome = run(f"--scenario {scenario} --min-queries 10")

    assert (outcome.status, outcome.result["status"]) == (1, "invalid")
    assert outcome.reasons.endswith(f"the run had 12. Raise --min-queries to {least}")
    assert "too few for a valid run" in outcome.err


def test_one_slow_query_raises_the_count_that_early_stopping_needs(run):
    slow = [1.6, Chunk(token_ids=[7, EOS], finish_reason="stop")]
    backend = ScriptedBackend(
        script=lambda _: stream(*slow) if len(backend.requests) == 2 else None
    )
    outcome = run("--scenario Server --ttft-limit-ms 1500", backend)

    assert "Raise --min-queries to 662" in outcome.reasons


@pytest.mark.parametrize("scenario", ["Offline", "SingleStream"])
def test_a_target_that_makes_the_run_too_short_is_named(run, scenario):
    outcome = run(f"--scenario {scenario} --target-qps 0.01 --min-duration 100")

    assert (outcome.status, outcome.result["status"]) == (1, "invalid")
    assert re.search("minimum duration of 100 s.*Raise --target-qps", outcome.reasons)
    assert "Running it again" not in outcome.err


def test_errors_in_the_log_overrule_a_valid_verdict(run, monkeypatch):
    complete = LoadGen.complete
    monkeypatch.setattr(
        LoadGen,
        "complete",
        lambda self, query, record, ids, text: complete(
            self, query, replace(record, output_tokens=1), ids[:1], text
        ),
    )
    outcome = run()

    assert outcome.log["result_validity"] == "VALID"
    assert (outcome.status, outcome.result["status"]) == (1, "invalid")
    assert "LoadGen logged 6 errors: Number of tokens need to be greater than 1" in outcome.reasons


def test_a_missed_accuracy_target_makes_the_run_invalid(run):
    wrong = {5: [Chunk(token_ids=[7, EOS], finish_reason="stop")]}
    outcome = run("--accuracy", backend_with(wrong))

    assert (outcome.status, outcome.result["status"]) == (1, "invalid")
    assert outcome.result["accuracy"]["exact_match"] == pytest.approx(500 / 6)
    assert "below its target of 99" in outcome.reasons
    assert outcome.out.count("below its target") == 1


def test_an_invalid_performance_run_is_still_followed_by_accuracy(run):
    both = run("--scenario Server --min-queries 6 --mode both")

    assert both.status == 1
    assert (both / "performance").result["status"] == "invalid"
    assert (both / "accuracy").result["status"] == "valid"


def test_ctrl_c_while_scoring_leaves_a_run_that_can_be_scored(run, command, monkeypatch):
    async def interrupted(work):
        if "score_run" in work.__code__.co_names:
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(60)
        return work()

    monkeypatch.setattr(conduct, "in_thread", interrupted)
    outcome = run("--accuracy")

    assert (outcome.status, outcome.result["status"]) == (130, "invalid")
    assert command("score", outcome.folder).status == 0


def test_a_run_that_is_made_again_keeps_no_reading_of_the_first_attempt(run):
    class Metered(ScriptedBackend):
        has_run = False

        async def begin_run(self):
            if self.has_run:
                raise BackendError("gone")

        async def end_run(self):
            self.has_run = True
            return BackendStats(cached_tokens=5)

    def refuse_the_probe(request):
        if not Path("out/user.conf").exists():
            raise RequestError("not yet")

    outcome = run("--min-duration 60", Metered(script=refuse_the_probe))
    assert "Running it again" in outcome.err
    assert (outcome.reasons, outcome.result["warnings"]) == ("gone", [])
