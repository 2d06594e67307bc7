import pytest

from harness.load.source import RunClock
from harness.results.metrics import latency_stats, measure
from loadgen_harness.result import LatencyStats, RequestRecord


def test_percentiles_follow_loadgens_rule():
    assert latency_stats(range(200, 0, -1)) == LatencyStats(100.5, 101, 181, 199, 200, p95=191)
    assert latency_stats([1, None, 3]) == LatencyStats(2, 3, 3, 3, 3, p95=3)
    assert latency_stats([]) is None


def test_times_count_from_the_schedule_and_tpot_from_the_first_token():
    row = RequestRecord(
        sample=0,
        scheduled_s=1.0,
        sent_s=1.01,
        first_token_s=1.06,
        done_s=1.3,
        input_tokens=9,
        output_tokens=15,
        finish_reason="stop",
        error=None,
    )
    figures = measure([row], whole=True)

    assert figures.ttft_ms.mean == pytest.approx(60)
    assert figures.tpot_ms.mean == pytest.approx(240 / 14)
    assert figures.latency_ms.mean == pytest.approx(300)
    assert figures.tokens_per_s == pytest.approx(15 / 1.3)


def test_the_clock_starts_from_the_most_punctual_query():
    clock = RunClock(iter([0, 10**9, 2 * 10**9]))
    assert [clock.schedule_next(issued) for issued in (100.25, 101.0, 109.0)] == [0, 1, 2]
    assert clock.since_start(109.0) == 9
