import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from backends import Chunk
from harness.cli import commands
from harness.compare import intervals
from harness.compare.ratios import MetricRatio, speed_ratios
from harness.results.stored_run import open_run
from loadgen_harness.folder import read_series
from loadgen_harness.result import ClientCost, LatencyStats, Window
from tests.harness.scripted import EOS, ScriptedBackend, echo, sample_of
from tests.harness.simulated import simulate, write_run, write_sweep

LOADS = {
    "Offline": {"count": 256},
    "Server": {"count": 460, "qps": 8},
    "SingleStream": {"count": 64, "qps": 0.01},
}


@pytest.fixture
def make(tmp_path):
    def make(name, scenario="Offline", rows=None, seed=0, slowdown=1.0, **fields):
        rows = rows or simulate(seed, **LOADS[scenario], slowdown=slowdown, noise=0.05)
        if scenario == "SingleStream":  # Each is sent when the last has ended.
            ends = np.cumsum([row.done_s - row.sent_s for row in rows]).tolist()
            rows = [shifted(row, end - row.done_s) for row, end in zip(rows, ends, strict=True)]
        return write_run(tmp_path / name, rows, scenario, **fields)

    return make


def shifted(row, seconds, keys=("scheduled_s", "sent_s", "first_token_s", "done_s")):
    return replace(row, **{key: getattr(row, key) + seconds for key in keys})


def delayed(rows, seconds):
    return [shifted(row, seconds, ("first_token_s", "done_s")) for row in rows]


def line_of(outcome, label):
    [line] = [line for line in outcome.out.splitlines() if line.startswith(f"  {label} ")]
    return " ".join(line.split())


@pytest.fixture
def gate(command):
    return lambda *folders, over=5: command("compare", *folders, "--fail-on-regression", over)


@pytest.mark.parametrize("scenario", LOADS)
def test_20_percent_slower_fails_and_an_equal_run_passes(make, gate, scenario):
    base, equal = make("base", scenario), make("equal", scenario, seed=1)
    slow = make("slow", scenario, seed=2, slowdown=1.2)
    passed, failed = gate(base, equal), gate(base, equal, slow)
    assert (passed.status, passed.out.splitlines()[-1]) == (0, "NO REGRESSION OVER 5%")
    assert (failed.status, failed.out.splitlines()[-1]) == (1, "REGRESSION")
    assert "- slow: " in failed.out
    assert gate(slow, base).status == 0
    assert gate(base, slow, over="25%").status == 0


@pytest.mark.parametrize(
    ("scenario", "load"),
    [
        ("Offline", {"count": 200}),
        ("Offline", {"count": 200, "memory": 0.9}),
        ("Server", {"count": 200, "qps": 10, "memory": 0.9}),
        ("Server", {"count": 200, "qps": 35}),
    ],
    ids=["offline", "offline that drifts", "server that drifts", "overloaded server"],
)
def test_each_interval_holds_the_true_ratio_about_as_often_as_it_claims(make, scenario, load):
    runs = [open_run(make(str(seed), scenario, simulate(seed, **load))) for seed in range(50)]
    holds = {}
    for index, run in enumerate(runs):
        for metric in speed_ratios(run, runs[index - 1]):
            if metric.interval:
                holds.setdefault(metric.name, []).append(metric.is_noise)
    assert {"Output tokens/s", "TPOT p50"} <= holds.keys()
    assert {name: np.mean(own) for name, own in holds.items() if np.mean(own) < 0.85} == {}


def test_the_interval_of_a_known_slowdown_is_narrow_and_holds_it(make):
    runs = make("slow", "Server", seed=1, slowdown=1.2), make("base", "Server")
    metrics = {metric.name: metric for metric in speed_ratios(*map(open_run, runs))}
    low, high = metrics["TPOT p50"].interval
    assert 1.17 < low < 1.2 < high < 1.23


@pytest.mark.parametrize(("lost", "is_proven"), [(0, False), (5, False), (6, True)])
def test_flipped_answers_are_proof_when_an_exact_sign_test_says_so(lost, is_proven):
    base = np.repeat([100.0, 0.0], 500)
    own = np.where(np.arange(1000) < lost, 0, base)
    means = (np.column_stack([each, np.ones(len(each))]) for each in (own, base))
    low, high = intervals.score_interval(*means, own.sum() / base.sum(), binary=True)
    assert low < high
    assert (high < 1) == is_proven


def roomy(seed, count=200):
    """Simulate a Server run in which no request waits."""
    return simulate(seed, count, qps=20, slots=64, noise=0.05)


def with_slow(rows, which, seconds):
    rows[which] = delayed(rows[which], seconds)
    return rows


@pytest.mark.parametrize(("count", "every"), [(20, 5), (40, 10), (200, 5), (200, 50), (1000, 50)])
def test_a_tail_that_is_three_times_slower_fails(make, gate, count, every):
    base = make("base", "Server", roomy(0, count))
    slow = make("slow", "Server", with_slow(roomy(1, count), slice(2, None, every), 0.1))
    outcome = gate(base, slow)
    assert outcome.status == 1
    assert re.search(r"slow: TTFT p99 is [\d.]+% worse", outcome.out.partition("Not proven")[0])
    assert ", worse" in (line := line_of(outcome, "TTFT p99")) or "x worse: over" in line
    assert gate(slow, base).status == 0


def test_one_stall_is_pointed_out_and_fails_only_if_it_breaks_the_limit(make, gate):
    base, rows = make("base", "Server", roomy(0)), with_slow(roomy(1), slice(90, 96), 0.3)
    outcome = gate(base, make("stalled", "Server", rows))
    assert outcome.status == 0
    assert re.search(r"TTFT p99 is [\d.]+% worse .*, but there are too few", outcome.out)
    outcome = gate(base, make("over", "Server", rows, status="invalid", reasons=["p99 is over"]))
    assert outcome.status == 1
    assert "is invalid, and the baseline is valid: p99 is over" in outcome.out


def test_a_newly_missed_limit_fails_whatever_the_baselines_status(make, gate):
    short = {"status": "invalid", "reasons": ["too few requests"]}
    limits = {"settings": {"loadgen": {"ttft_limit_ms": 500, "tpot_limit_ms": 1}}}
    base = make("base", "Server", roomy(0), **short, **limits)
    rows = with_slow(roomy(1), slice(0, None, 5), 2)
    for name, own in (("limited", limits), ("unlimited", {})):
        outcome = gate(base, make(name, "Server", rows, **short, **own), over=10_000)
        assert outcome.status == 1
        assert "over the limit of 500.0 ms, which the baseline meets" in outcome.out
    assert gate(base, make("equal", "Server", roomy(1), **short, **limits)).status == 0


def test_goodput_and_the_error_rate_are_gated(make, gate):
    def failing(count):
        rows = roomy(1)
        rows[:count] = [replace(row, error="refused") for row in rows[:count]]
        return rows

    limits = {"settings": {"loadgen": {"ttft_limit_ms": 50}}}  # Half of the requests meet it.
    base = make("base", "Server", roomy(0, 600), **limits)
    outcome = gate(base, make("late", "Server", delayed(roomy(1, 600), 0.0015), **limits))
    assert (outcome.status, "late: Goodput, requests/s is" in outcome.out) == (1, True)
    base = make("sound", "Server", roomy(0))
    assert gate(base, make("one", "Server", failing(1))).status == 0
    outcome = gate(base, make("six", "Server", failing(6)))
    assert (outcome.status, "6 of 200 failed, against 0 of 200" in outcome.out) == (1, True)


def test_stalls_within_replies_fail_by_itl(make, gate):
    def even(row):
        return [row.tpot_ms] * (row.output_tokens - 1)

    def stalling(row):
        """Hold five tokens back, which leaves TPOT as it was."""
        return [5 * row.tpot_ms, *[0] * 4, *even(row)[5:]]

    base = make("base", "Server", roomy(0), chunks=even)
    assert gate(base, make("equal", "Server", roomy(1), chunks=even)).status == 0
    outcome = gate(base, make("stalling", "Server", roomy(1), chunks=stalling))
    assert outcome.status == 1
    assert re.findall(r"stalling: (\w+ p\d+)", outcome.out.partition("Not proven")[0]) == [
        "ITL p99"
    ]


def test_a_bench_run_is_judged_in_its_window_and_at_its_percentile(make, gate):
    def bench(name, rows, **changes):
        limits = {"latency_limit_ms": 1000, "percentile": 97}
        settings = {"load": "even", "limits": limits, "prefix_cache": True} | changes
        return make(name, "Bench", rows, window=Window(start_s=3, end_s=9), settings=settings)

    base = bench("base", roomy(0))
    assert gate(base, bench("cold", with_slow(roomy(1), slice(0, 30, 2), 0.9))).status == 0
    outcome = gate(base, bench("late", with_slow(roomy(1), slice(100, 110), 0.9)), over=10_000)
    assert (outcome.status, "late: Latency p97 is 1." in outcome.out) == (1, True)
    refused = gate(base, bench("uncached", roomy(1), prefix_cache=False))
    assert (refused.status, "its --prefix-cache is off, not on" in refused.err) == (2, True)


def test_other_work_is_refused_unless_it_is_allowed(make, gate, command):
    def settings(sha="a", qps=20):
        return {"dataset": "x/a.jsonl", "dataset_sha256": sha, "loadgen": {"target_qps": qps}}

    base = make("base", "Server", roomy(0), settings=settings())
    longer = [replace(row, output_tokens=16 * row.output_tokens) for row in roomy(1)]
    for name, rows, own, message in (
        ("longer", longer, settings(), "its replies average 5"),
        ("data", roomy(1), settings(sha="b"), "its a.jsonl has other rows"),
        ("rate", roomy(1), settings(qps=5), "its load is Server at 5 requests/s, not Server at 20"),
    ):
        other = make(name, "Server", rows, settings=own)
        refused = gate(base, other)
        assert (refused.status, message in refused.err) == (2, True), name
        allowed = command(
            "compare", base, other, "--fail-on-regression=5", "--allow-different-work"
        )
        assert (allowed.status, message in allowed.out) == (0, True), name
    moved = settings() | {"dataset": "b.jsonl"}
    assert gate(base, make("moved", "Server", roomy(1, 150), settings=moved)).status == 0


def test_a_workloads_flags_must_match_though_its_lengths_are_close(make, gate):
    def bench(name, **changes):
        settings = {"load": "even", "kind": "synthetic", "input_len": 100} | changes
        return make(name, "Bench", roomy(0, 20), settings=settings)

    base = bench("base")
    for key, value, message in (
        ("input_len", 85, "its --input-len is 85, not 100"),
        ("history", "recorded", "its --history is recorded, not unset"),
        ("max_concurrency", 2, "its --max-concurrency is 2, not unset"),
    ):
        refused = gate(base, bench(key, **{key: value}))
        assert (refused.status, message in refused.err) == (2, True), key
    assert gate(base, bench("defaults", turns=1, prefix_groups=1, think_time=0)).status == 0


def test_json_and_junit_hold_the_verdicts(make, command, tmp_path):
    base, slow = make("base", "Server"), make("s<\x1b", "Server", seed=1, slowdown=1.2)
    flags = "--fail-on-regression=5 --json=out.json --junit=out.xml"
    assert command("compare", base, slow, *flags.split()).status == 1
    stored = json.loads((tmp_path / "out.json").read_text())
    tpot = next(each for each in stored["comparisons"][0]["metrics"] if each["name"] == "TPOT p50")
    assert (stored["regression"], tpot["verdict"]) == (True, "worse")
    assert tpot["interval"][0] < 1.2 < tpot["interval"][1]
    [suite] = ElementTree.parse(tmp_path / "out.xml").getroot()
    failed = [case.get("name") for case in suite if case.find("failure") is not None]
    assert failed == [each["name"] for each in stored["checks"] if each["outcome"] == "failed"]
    assert ("TPOT p50" in failed, int(suite.get("failures"))) == (True, len(failed))
    for flag, message in (
        ("--junit=a.xml", "needs --fail"),
        ("--json=base/result.json", "own file"),
    ):
        outcome = command("compare", base, slow, flag)
        assert (outcome.status, message in outcome.err) == (2, True)


def test_a_difference_within_the_harnesss_own_lag_is_no_regression(make, gate):
    rows = delayed(simulate(1, **LOADS["Server"], noise=0.05), 0.006)
    busy = ClientCost(cpu_s=1, peak_rss_mib=1, workers=0, send_lag_ms=LatencyStats(4, 4, 4, 4, 4))
    base = make("base", "Server")
    assert gate(base, make("idle", "Server", rows)).status == 1
    outcome = gate(base, make("busy", "Server", rows, client=busy))
    assert outcome.status == 0
    assert line_of(outcome, "TTFT p50").endswith(
        "no clear difference: within the client's timing error of 8.00 ms"
    )


def test_the_table_says_what_is_noise_what_is_not_covered_and_what_differs(make, command):
    base = make("a/run", settings={"backend": {"steps": 0}, "seed": 1})
    other = make("b/run", seed=1, settings={"backend": {"steps": 3}, "seed": 1})
    outcome = command("compare", base, other)
    assert outcome.status == 0
    assert line_of(outcome, "Output tokens/s").endswith("within noise")
    assert line_of(outcome, "TTFT p50").endswith("x")  # Time in a queue has no interval.
    assert line_of(outcome, "TPOT p99").endswith("no clear difference: too few requests to tell")
    assert "cover variation from run to run" in " ".join(outcome.out.split())
    settings = outcome.out.partition("Settings that differ")[2]
    assert settings.split() == ["Setting", "a/run", "b/run", "backend.steps", "0", "3"]


def test_names_stay_text_in_markdown_and_the_terminal(make, command, tmp_path):
    other = make("a|b", settings={"note": "<b>[x](y)\n\x1b[2J @all"})
    outcome = command("compare", make("base"), other, "--markdown", "summary.md")
    assert "\x1b" not in outcome.out
    markdown = (tmp_path / "summary.md").read_text()
    assert r"| Setting | base | a\|b |" in markdown
    assert r"| note | - | \<b\>\[x\](y)\\n\\x1b\[2J \@all |" in markdown


def test_a_gate_that_could_not_fail_is_refused(make, gate, command, tmp_path):
    base, failed = make("base"), make("failed", status="failed", tokens_per_s=None)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/mlperf_log_detail.txt").touch()
    (tmp_path / "peak.json").touch()
    assert gate(base, failed).status == 1
    for outcome, message in (
        (gate(failed, base), "is no baseline"),
        (gate(base, make("server", "Server")), "runs of one scenario"),
        (gate(base, make("accuracy", mode="accuracy")), "share no mode"),
        (gate(base, "logs"), "holds only LoadGen's logs"),
        (gate(base, tmp_path), "holds a peak search or a sweep"),
        (gate(base, base, over="nan"), "--fail-on-regression"),
        (command("compare", base, base, "--markdown", "logs/mlperf_log_detail.txt"), "summary.md"),
    ):
        assert (outcome.status, message in outcome.err) == (2, True), message


def test_sweeps_are_compared_level_by_level(command, gate, benchmark_file, monkeypatch, tmp_path):
    monkeypatch.setattr(commands, "make_backend", lambda *_: ScriptedBackend())
    for name, levels in (("a", "1,2"), ("b", "2")):
        flags = f"--benchmark {benchmark_file} --concurrency {levels} --output-dir {name}"
        assert command("sweep", *flags.split()).status == 0
    outcome = command("compare", "a", "b", "--html", "curves.html")
    a, b = (read_series(tmp_path / name).points[-1].tokens_per_s for name in "ab")
    assert f"{a:,.2f} {b:,.2f} {b / a:.3f}x" in " ".join(outcome.out.split())
    assert "Concurrency 1" not in outcome.out
    assert "against speed per user" in (tmp_path / "curves.html").read_text()
    assert "b lacks the baseline's concurrency 1" in gate("a", "b").err
    assert "such as a/" in gate("a", "b/concurrency-2").err
    (tmp_path / "a/report.html").unlink()
    assert command("report", "a").out == "a/report.html\n"


def test_sweeps_are_gated_level_by_level(gate, tmp_path):
    def sweep(name, seed, slowdown=1.0, **fields):
        levels = {
            1: simulate(seed, 8, qps=0.1, noise=0.03),
            4: simulate(seed, 32, qps=5, noise=0.03, slowdown=slowdown),
        }
        return write_sweep(tmp_path / name, levels, **fields)

    base, stopped = sweep("base", 0), sweep("stopped", 1, status="interrupted")
    assert gate(base, sweep("equal", 1)).status == 0
    outcome = gate(base, sweep("slow", 1, 1.2))
    assert outcome.status == 1
    regressions = outcome.out.partition("Not proven")[0]
    assert set(re.findall(r"slow at concurrency (\d)", regressions)) == {"4"}
    assert (gate(base, stopped).status, gate(stopped, base).status) == (1, 2)


def test_changed_answers_and_where_they_first_diverge(run, command, gate, benchmark_file, tmp_path):
    async def straying(request):
        yield Chunk(token_ids=echo(request)[:2])
        yield Chunk(token_ids=[399, EOS], finish_reason="stop")

    lines = benchmark_file.with_suffix(".jsonl").read_text().splitlines()
    (tmp_path / "reversed.jsonl").write_text("\n".join(lines[:0:-1]))
    run("--mode both", into="base")
    backend = ScriptedBackend(script=lambda r: straying(r) if sample_of(r) == 4 else None)
    run("--accuracy", backend, into="strayed")
    run("--accuracy --dataset reversed.jsonl", into="reversed")

    outcome = gate("base", "strayed", over=99)
    assert outcome.status == 1  # It misses the benchmark's target.
    assert "1 of 6 answers changed. 1 went from right to wrong" in outcome.out
    assert line_of(outcome, "4") == (
        '4 right to wrong token 3, character 10 "w14 w15 w16 w17 w18 w19" "w14 w15 w399"'
    )
    assert re.fullmatch(r"\S+ 100.00 83.33 0.833x .* within noise", line_of(outcome, "exact_match"))

    text = command("compare", "base", "reversed").out
    assert "All 5 answers are identical, token for token" in text
    assert "means over different questions" in text


@pytest.mark.parametrize(
    ("interval", "reason"), [((0.8, 1.2), "within noise"), ((0.994, 0.996), "under 1%")]
)
def test_a_difference_is_called_tiny_only_if_its_interval_shows_that(interval, reason):
    ratio = MetricRatio(name="Output tokens/s", value=99.5, base=100, interval=interval)
    assert ratio.why_unclear == reason
