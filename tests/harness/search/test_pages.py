"""The pages of a search and a sweep, in real Chromium."""

import shutil
from dataclasses import fields, replace
from itertools import combinations

import pytest

from harness.report.series_page import series_text
from harness.report.writing import report_after_run, write_report
from loadgen_harness.findings import Finding
from loadgen_harness.result import Goodput, LatencyStats, PerAccelerator
from loadgen_harness.series import Peak, Point, Probe, SingleRequest, Sweep
from loadgen_harness.stored import write_json
from tests.harness.browser import browser, visit  # noqa: F401
from tests.harness.simulated import simulate, write_sweep

MODEL = "</script><img src=x onerror=alert(1)>"
WHAT_RAN = {"benchmark": "tiny", "backend": "vllm", "model": MODEL, "work": {"model": MODEL}}
LIMITS = {"scenario": "Server", "ttft_limit_ms": 500, "tpot_limit_ms": 50}
TIMES = {"ttft_ms": LatencyStats(3, 2, 4, 5, 6), "tpot_ms": LatencyStats(1, 1, 1, 1, 1)}


def made(kind, **values):
    lists = {"deviations": [], "warnings": [], "reasons": [], "requests": 7, "planned_requests": 9}
    return kind(**{field.name: lists.get(field.name) for field in fields(kind)} | values)


PROBES = [
    made(Probe, folder="probe-1", target_qps=20, outcome="over", cause="TPOT", **TIMES),
    made(Probe, folder="probe-2", target_qps=10, outcome="valid", goodput_per_s=9.5, **TIMES),
    made(Probe, folder="probe-3", target_qps=15, outcome="unfinished"),
]
SPEEDS = {"tokens_per_s": 90, "tokens_per_s_per_user": 45, "decode_tokens_per_s_per_user": 50}
POINTS = [
    made(Point, folder="a", concurrency=2, status="valid", tokens_per_step=1.5, **SPEEDS, **TIMES),
    made(Point, folder="b", concurrency=4, status="failed"),
]
SINGLE = SingleRequest(ttft_ms=700, tpot_ms=10, latency_ms=900)


@pytest.mark.parametrize(
    ("record", "charts", "words"),
    [
        (Peak(**WHAT_RAN, **LIMITS, probes=PROBES, lone_request=SINGLE), 3, "over the TPOT limit"),
        (Sweep(**WHAT_RAN, scenario="Offline", points=POINTS), 1, "45.0"),
    ],
)
def test_a_page_draws_what_was_measured(visit, tmp_path, record, charts, words):  # noqa: F811
    write_json(record, tmp_path / record.FILE)
    page = visit(write_report(tmp_path))

    assert page.locator("figure").count() == charts
    assert MODEL in page.inner_text("header")
    assert words in page.inner_text("main")


def test_the_pareto_curve_has_its_limits_goodput_and_a_scale_per_accelerator(visit, tmp_path):  # noqa: F811
    def point(level, share, **values):
        rates = {"total_tokens_per_s": 0, "requests_per_s": 0, "goodput_per_s": 0}
        each = PerAccelerator(accelerators=4, tokens_per_s=25 * level, **rates)
        speeds = SPEEDS | {"tokens_per_s": 100 * level, "per_accelerator": each}
        goodput = Goodput(requests_per_s=level * share, share=share)
        return made(
            Point, folder="a", concurrency=level, goodput=goodput, **speeds, **TIMES, **values
        )

    over = [Finding("over_limit", "p99 TTFT is over")]
    points = [point(n, 1, status="valid") for n in (1, 2)]
    points.append(point(4, 0.25, status="invalid", reasons=over))
    limits = {"ttft_limit_ms": 500, "tpot_limit_ms": 25, "percentile": 90}
    sweep = Sweep(**WHAT_RAN, scenario="Offline", points=points, limits=limits, title="Mine")
    write_json(sweep, tmp_path / sweep.FILE)
    page = visit(write_report(tmp_path))

    assert page.inner_text("h1").startswith("Mine")
    assert "Highest load within limits concurrency 2" in " ".join(page.inner_text(".tiles").split())
    assert {"TTFT p90", "Goodput, requests/s"} <= set(page.locator("th").all_inner_texts())
    data, layout = page.locator(".chart").first.evaluate("chart => [chart.data, chart.layout]")
    traces = {trace.get("name"): trace for trace in data}
    assert traces["end to end"]["text"] == ["1", "2", "4 (25%)"]
    assert traces["over a limit"]["y"] == [400]
    assert traces["TPOT limit 25.0 ms, for decode only"]["x"] == [40, 40]
    assert layout["yaxis"]["range"][1] == 4 * layout["yaxis2"]["range"][1]
    assert page.locator(".y2title").text_content() == "output tokens/s per accelerator"


def test_a_probe_that_is_over_with_a_p99_under_the_limit_is_explained(tmp_path):
    def text(p99):
        times = TIMES | {"tpot_ms": replace(TIMES["tpot_ms"], p99=p99, max=70)}
        probe = made(Probe, folder="probe-1", target_qps=20, outcome="over", cause="TPOT", **times)
        return series_text(Peak(**WHAT_RAN, **LIMITS, probes=[probe]), tmp_path)

    assert "under the limit of 50.0 ms, but its slowest request took 70.0 ms" in text(p99=40)
    assert "under the limit" not in text(p99=60)


def test_a_sweep_stores_plotly_once_and_keeps_its_labels_apart(visit, browser, tmp_path):  # noqa: F811
    levels = {n: simulate(0, 16, slowdown=1 + n / 1e5) for n in (100, 101, 102)}
    folder = write_sweep(tmp_path / "sweep", levels)
    for level in levels:
        report_after_run(folder / f"concurrency-{level}")
    assert [page.parent for page in folder.rglob("*.html") if page.stat().st_size > 1e6] == [folder]

    page = visit(folder / "report.html")
    assert page.locator("figure").count() == 3
    boxes = [label.bounding_box() for label in page.locator(".textpoint:visible").all()]
    assert len(boxes) == 3
    for a, b in combinations(boxes, 2):
        assert abs(a["x"] - b["x"]) >= a["width"] or abs(a["y"] - b["y"]) >= a["height"]

    visit(folder / "concurrency-100/report.html", library=folder / "report.html")
    moved = shutil.copytree(folder / "concurrency-100", tmp_path / "moved")
    page = browser.new_page()
    page.goto((moved / "report.html").as_uri())
    page.get_by_text("writes a page that stands alone").wait_for()
    assert page.locator(".tiles").is_visible()
    assert write_report(folder / "concurrency-100").stat().st_size > 1e6
