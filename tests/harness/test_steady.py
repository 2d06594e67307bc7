"""The steady window, on simulated closed loops whose true speed is known."""

import random

import pytest

from harness.results.bench_metrics import steady_window
from harness.results.metrics import measure
from loadgen_harness.result import RequestRecord
from loadgen_harness.steady import block_size, find_steady_state
from tests.harness.test_bench import bench, chat  # noqa: F401

# ruff: noqa: F811

STEP_S, RUN_S = 0.05, 300
SEEDS = pytest.mark.parametrize("seed", range(4))


def closed_loop(seed, slowdown=lambda at_s: 1, *, users=8, queue_s=lambda at_s: 0):
    """Each user gets a token every `STEP_S`, with 2% of noise."""
    rng, records = random.Random(seed), []
    for _ in range(users):
        now = 0.0
        while now < RUN_S:
            tokens, step = rng.randint(10, 60), STEP_S * slowdown(now) * rng.gauss(1, 0.02)
            first = now + queue_s(now) + step
            times = {"scheduled_s": now, "sent_s": now, "first_token_s": first}
            now = first + step * (tokens - 1)
            rest = {"input_tokens": 1, "finish_reason": "stop", "error": None}
            records.append(
                RequestRecord(sample=0, done_s=now, output_tokens=tokens, **times, **rest)
            )
    return records


def steady_state(records, least_s=100):
    return find_steady_state(records, block_size(len(records), 40, whole_passes=True), least_s)


@SEEDS
@pytest.mark.parametrize("users", [2, 16])
@pytest.mark.parametrize("slow_s", [0, 60])
def test_the_window_leaves_out_a_slow_start_and_has_the_true_speed(seed, users, slow_s):
    records = closed_loop(seed, lambda at_s: 1 + (at_s < slow_s), users=users)

    steady = steady_state(records)

    assert (steady.status, steady.verdict, steady.problem) == ("windowable", "STEADY STATE", "")
    window = steady_window(records, steady, or_whole_run=True)
    assert slow_s <= window.start_s <= slow_s + 40 and window.duration_s > 170
    metrics = measure(records, whole=True, window=window)
    assert metrics.tokens_per_s == pytest.approx(users / STEP_S, rel=0.01)
    assert metrics.tpot_ms.p50 == pytest.approx(1000 * STEP_S, rel=0.01)


@SEEDS
@pytest.mark.parametrize(("change", "verdict"), [(0.3, "drifting_up"), (-0.3, "drifting_down")])
@pytest.mark.parametrize("least_s", [10, 200])
def test_a_drift_is_flagged_even_where_a_part_of_it_passes_for_level(
    seed, change, verdict, least_s
):
    steady = steady_state(closed_loop(seed, lambda at_s: 1 + change * at_s / RUN_S), least_s)

    assert steady.verdict == verdict and "TPOT drifts" in steady.problem
    assert steady.status == ("windowable" if least_s == 10 else "insufficient_duration")


@SEEDS
def test_the_first_plateau_counts_and_a_faster_one_after_it_is_flagged(seed):
    steady = steady_state(closed_loop(seed, lambda at_s: 1 if at_s < 260 else 0.6))

    assert (steady.window.start_s, steady.verdict) == (0, "anomaly")
    assert steady.window.duration_s < 270 and steady.anomaly == pytest.approx(-0.4, abs=0.03)


def test_the_window_waits_for_the_slow_requests_to_end():
    records = closed_loop(0, lambda at_s: 1 + 9 * (at_s < 10), users=16)
    slow_until_s = max(record.done_s for record in records if record.scheduled_s < 10)

    steady = find_steady_state(records, 16, 100)

    assert slow_until_s - 2 < steady.steady_window.start_s < slow_until_s + 2


def test_a_growing_queue_only_warns():
    steady = steady_state(closed_loop(0, queue_s=lambda at_s: at_s / RUN_S))

    assert (steady.status, steady.problem) == ("windowable", "TTFT drifts in the window")


@pytest.mark.parametrize(
    ("count", "status"),
    [(39, "partial_dataset"), (159, "insufficient_passes"), (160, "insufficient_duration")],
)
def test_without_a_window_the_whole_run_counts(count, status):
    records = sorted(closed_loop(0), key=lambda record: record.scheduled_s)[:count]

    steady = steady_state(records)

    assert (steady.status, steady.steady_window) == (status, None)
    whole = steady_window(records, steady, or_whole_run=True)
    assert (whole.start_s, whole.end_s) == (0, max(record.done_s for record in records))
    assert steady_window(records, steady, or_whole_run=False) is None


def test_bench_measures_the_window_that_it_finds_among_conversations(bench, monkeypatch):
    monkeypatch.setattr(RequestRecord, "tpot_ms", property(lambda r: 1 + (r.conversation < 16)))
    flags = "--steady-state --turns 2 --requests 64 --think-time 0.005"

    outcome = bench(flags, rows=[chat(10 + row, 2) for row in range(4)])

    steady, window = outcome.result["steady_state"], outcome.result["window"]
    assert (steady["window"]["super_pass_size"], steady["window"]["super_pass_start"]) == (8, 4)
    assert steady["window"]["start_s"] == outcome.rows[32]["scheduled_s"]
    if steady["status"] == "windowable":  # A stall can make it too short for its latencies.
        assert (window["start_s"], window["requests"]) == (steady["window"]["start_s"], 96)
        assert "Steady  " in outcome.out


def test_bench_warns_of_a_run_too_short_for_a_window(bench):
    outcome = bench("--steady-state --requests 3")

    assert (outcome.status, outcome.result["steady_state"]["window"]) == (0, None)
    assert "no steady window" in outcome.out
