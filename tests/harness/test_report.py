import json
import re
import shutil
from dataclasses import replace
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from backends import Chunk, DraftCounts, RequestError, Usage
from harness.cli import commands
from harness.report import charts, timing, writing
from harness.report.page import Cell, ReportPage, Table
from harness.results.metrics import Limits, goodput
from harness.results.stored_run import Requests, open_run
from loadgen_harness.result import Energy, RequestRecord
from loadgen_harness.stored import write_json
from loadgen_harness.telemetry import TELEMETRY, EnergySeries, ServerSeries, Telemetry
from tests.harness.browser import PHONE, browser, visit  # noqa: F401
from tests.harness.scripted import EOS, ScriptedBackend, echo, pause, sample_of
from tests.harness.simulated import simulate, write_run

# ruff: noqa: F811

HOSTILE = "</script><img src=x onerror=alert(1)><!-- &amp; {{ 7 * 7 }}"
OLD = Path(__file__).with_name("old_runs") / "c8d4b6b"
PUBLISHED = Path(__file__).parents[3] / "shared/submissions/nvidia-llama3.1-405b"
TIMING_CHARTS = [
    "TTFT distribution",
    "TPOT distribution",
    "ITL distribution",
    "Chunk gap distribution",
    "TTFT against prompt length",
    "TTFT over time",
    "Request timeline",
    "Output throughput",
    "Requests in flight",
]


async def speculating(request):
    first, *rest = echo(request)
    yield Chunk(token_ids=[first])
    drafts = DraftCounts(decode_steps=2, drafted=(2, 2), accepted=(1, 0))
    yield Chunk(token_ids=rest, finish_reason="stop", drafts=drafts)


async def straying(request):
    yield Chunk(token_ids=echo(request)[:1])
    yield Chunk(token_ids=[399, EOS], finish_reason="stop")


async def cached(request):
    await pause(0.01)
    yield Chunk(token_ids=[11])
    await pause(0.002)
    usage = Usage(input_tokens=len(request.input_ids), output_tokens=4, cached_tokens=2)
    yield Chunk(token_ids=[12, 13, 14], finish_reason="length", usage=usage)


def chat_model(benchmark_file, root):
    model = shutil.copytree(benchmark_file.with_name("model"), root / "chat")
    config = json.loads((path := model / "tokenizer_config.json").read_text())
    template = "{% for m in messages %}<user> {{ m.content }} {% endfor %}"
    path.write_text(json.dumps(config | {"chat_template": template}))
    return model


async def refusing(request):
    raise RequestError(HOSTILE)
    yield


@pytest.fixture(scope="module", autouse=True)
def runs(benchmark_file, tmp_path_factory):
    """Real runs, each with the report that it wrote. They come before the browser's event loop."""
    root = tmp_path_factory.mktemp("runs")
    rows = [json.loads(line) for line in benchmark_file.with_suffix(".jsonl").open()]
    rows[3]["prompt"] += f" {HOSTILE}"
    for index, row in enumerate(rows):
        row["subset"] = HOSTILE if index > 2 else "plain"
    (root / "hostile.jsonl").write_text("\n".join(map(json.dumps, rows)))
    accuracy = f"--accuracy --dataset {root / 'hostile.jsonl'}"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for name, flags, script in (
            ("server", "--scenario Server", speculating),
            ("short", "--scenario Server --min-queries 20", lambda _: None),
            ("accuracy", accuracy, lambda _: None),
            ("strayed", accuracy, lambda r: straying(r) if sample_of(r) == 3 else None),
            ("failed", "", lambda r: refusing(r) if sample_of(r) == 2 else None),
        ):
            patch.setattr(commands, "make_backend", lambda *_, s=script: ScriptedBackend(script=s))
            argv = ["run", f"--benchmark={benchmark_file}", f"--output-dir={name}", *flags.split()]
            assert commands.execute(argv) == (name in ("short", "failed"))
        patch.setattr(commands, "make_backend", lambda *_: ScriptedBackend(script=cached))
        turns = [{"role": role, "content": "w10 w11 w12 w13"} for role in ["user", "assistant"] * 2]
        (root / "chat.jsonl").write_text(json.dumps({"messages": turns}))
        flags = (
            "--dataset chat.jsonl --osl 4 --concurrency 2 --warmup 0.1 --requests 10 --title Chat"
        )
        flags += " --latency-limit-ms 60000 --limit-percentile 97 --accelerators 2"
        assert (
            commands.execute(
                [
                    "bench",
                    f"--model={chat_model(benchmark_file, root)}",
                    "--output-dir=bench",
                    *flags.split(),
                ]
            )
            == 0
        )
    return root


@pytest.fixture
def copy_of(runs, tmp_path):
    skipped = shutil.ignore_patterns("report.html")
    return lambda name: shutil.copytree(runs / name, tmp_path / "copy", ignore=skipped)


def text_of(folder):
    main = (folder / "report.html").read_text().partition("<body>")[2].partition("<footer>")[0]
    return " ".join(unescape(re.sub(r"<script.*?</script>|<[^>]*>", " ", main)).split())


def drawn(page, title):
    """The traces that plotly holds, by name."""
    traces = page.get_by_role("img", name=title, exact=True).evaluate("chart => chart.data")
    return {trace["name"]: trace for trace in traces}


def test_a_performance_page_draws_the_runs_figures_and_fits_a_phone(runs, visit):
    result = json.loads((runs / "server/result.json").read_text())
    page = visit(runs / "server/report.html", PHONE)
    assert page.inner_text("h1") == "Server performance VALID"
    assert f"{result['tokens_per_s']:,.1f}" in page.inner_text(".tiles")
    titles = page.locator("figure h3").all_inner_texts()
    assert titles == [*TIMING_CHARTS, "Acceptance by draft position", "Send lag"]
    for name, limit in (("TTFT", 60_000), ("TPOT", 20_000)):
        counts, p99, line = drawn(page, f"{name} distribution").values()
        assert sum(counts["y"]) == result["requests"]["completed"]
        assert p99["x"][0] == pytest.approx(result[f"{name.lower()}_ms"]["p99"], rel=1e-6)
        assert line["x"] == [limit, limit]
    assert drawn(page, "Acceptance by draft position")["accepted"]["x"] == [50, 0]
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE


def test_a_bench_page_shows_its_window_and_the_servers_metrics(copy_of, command, visit):
    result = open_run(folder := copy_of("bench")).result
    energy = Energy(source="dcgm", joules=60, watts=300, joules_per_token=0.25)
    added = {"energy": energy, "date": "2026-03-01T12:30:00+01:00"}
    write_json(structs.replace(result, **added), folder / "result.json")
    times = [-0.1, 0.0, 0.1]
    metrics = {"running": [0, 2, None], "kv_usage": [0, 0.5, 0.25], "preemptions": [0, 0, 0]}
    metrics |= {"cached_tokens": [0, 0, 30], "queried_tokens": [0, 0, 40]}
    fleet = [ServerSeries(url=url, time_s=times, metrics=metrics) for url in "ab"]
    meter = EnergySeries(meter="a", devices=["0"], time_s=times, joules=[0, 10, 40])
    write_json(Telemetry(servers=fleet, energy_source="dcgm", energy=[meter]), folder / TELEMETRY)
    assert command("report", folder).status == 0
    page = visit(folder / "report.html")

    assert page.inner_text("h1") == "Chat VALID"
    assert not re.search(
        r"(?i)benchmark|loadgen(?!-harness)|deviation|mlperf",
        text_of(folder).replace(str(folder.parents[1]), ""),
    )
    cache, window = result.prefix_cache, result.window
    for words in (
        "Date 2026-03-01 11:30 UTC",
        "Latency p97",
        f"hit rate {cache.hit_rate:.1%} ideal {cache.ideal_hit_rate:.1%}",
        "Joules per output token 0.25 300 W",
        f"Per accelerator (2) {result.per_accelerator.tokens_per_s:,.2f}",
    ):
        assert words in text_of(folder)
    assert window.requests < result.request_counts.completed
    for title, unit, each in (
        ("TTFT", "requests", 1),
        ("ITL", "tokens", 3),
        ("Chunk gap", "gaps", 1),
    ):
        assert sum(drawn(page, f"{title} distribution")[unit]["y"]) == each * window.requests
    assert drawn(page, "TTFT by turn")["p50"]["x"] == [1, 2]
    assert drawn(page, "Server: requests")["running"]["y"] == [0, 4, None]
    assert drawn(page, "Server: KV cache")["used"]["y"] == [0, 50, 25]
    assert drawn(page, "Server: prefix cache")["hits"]["y"] == [None, None, 75, 75]
    assert drawn(page, "Power")["power"]["y"] == [100, 100, 300, 300]
    stack = page.locator("section", has_text="The shaded window").locator(".chart")
    assert stack.count() == 7  # No chart of preemptions, of which there were none.
    shades = [each.bounding_box() for each in stack.locator(".layer-below .shapelayer path").all()]
    places = [(box["x"], box["width"]) for box in shades]
    assert places == [pytest.approx(places[0], abs=0.5)] * 7
    shade = stack.first.evaluate("chart => chart.layout.shapes[0]")
    assert (shade["x0"], shade["x1"]) == (window.start_s, window.end_s)


def test_prompts_and_names_stay_text_and_wrong_answers_can_be_browsed(runs, visit):
    page = visit(runs / "strayed/report.html")
    assert page.locator("img").count() == 0
    labels = page.get_by_role("img", name="Accuracy by subset").locator(".ytick")
    assert any(text.startswith("</script><img src=x") for text in labels.all_text_contents())
    page.select_option("select[name=subset]", HOSTILE)
    assert page.locator(".cards details:visible").count() == 3
    page.select_option("select[name=state]", "wrong")
    [card] = page.locator(".cards details:visible").all()
    card.locator("summary").click()
    assert card.locator("dd").first.inner_text() == f"w13 w14 w15 w16 w17 {HOSTILE}"
    page.fill("input[type=search]", "no such words")
    assert page.inner_text("output") == "0 of 6"


def test_a_comparison_marks_where_an_answer_diverges(runs, visit, command, tmp_path):
    named = shutil.copytree(runs / "strayed", tmp_path / "<img src=x onerror=alert(1)>")
    assert command("compare", runs / "accuracy", named, "--html", "both.html").status == 0
    page = visit(tmp_path / "both.html")
    assert page.locator("img").count() == 0
    assert named.name in page.inner_text("header")
    assert len(drawn(page, "TPOT distribution")) == 2
    assert page.locator("mark").all_text_contents() == ["14 w15 w16 w17", "399"]


def test_loadgens_logs_alone_give_the_same_figures(copy_of, command, visit):
    folder = copy_of("server")
    ours = open_run(folder).result
    for name in ("result.json", "requests.jsonl"):
        (folder / name).unlink()
    assert command("report", folder).status == 0
    page = visit(folder / "report.html")
    assert page.inner_text("h1") == "Server performance VALID"
    assert f"{ours.tokens_per_s:,.2f}" in page.inner_text(".tiles")
    bars, limit = drawn(page, "TPOT percentiles").values()
    assert bars["x"][bars["y"].index("p99")] == pytest.approx(ours.tpot_ms.p99, rel=1e-6)
    assert limit["x"] == [20_000]


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published logs in ../shared")
@pytest.mark.parametrize(
    ("part", "figures"),
    [
        ("Server/performance/run_1", ["14,133.90", "4.61 s limit 6.00 s", "issued 49,878"]),
        ("Offline/performance/run_1", ["15,461.50", "Samples/s 24.15", "issued 91,443"]),
        ("Offline/accuracy", ["Offline accuracy", "rougeL"]),
    ],
)
def test_published_logs(command, tmp_path, part, figures):
    [folder] = PUBLISHED.glob(f"tree/closed/*/results/*/*/{part}")
    assert command("report", folder, "--output", "report.html").status == 0
    text = text_of(tmp_path)
    assert [figure for figure in figures if figure not in text] == []


def test_the_top_says_what_was_measured(copy_of, command):
    assert command("report", folder := copy_of("server"), "--title", "Is <MTP> on?").status == 0
    assert re.match(
        r"Is <MTP> on\? VALID Server performance · Benchmark tiny Model .* Hardware .* CPUs.* "
        r"Data tiny.jsonl Tokens \d \(4 to 9\) in, .* Load Server at 1000 requests/s "
        r"Date 20\d\d-\d\d-\d\d \d\d:\d\d UTC Output tokens/s",
        text_of(folder),
    )


def test_repeated_warnings_are_one_line_and_a_fixed_length_has_no_chart(command, tmp_path):
    warnings = [f"at concurrency {n}: lag of {t}" for n, t in ((1, "9.5 ms"), (16, "1.20 s"))]
    rows = [replace(each, input_tokens=64) for each in simulate(0, 20, qps=10)]
    command("report", folder := write_run(tmp_path / "a", rows, warnings=[*warnings, "other"]))
    assert "at concurrency 1: lag of 9.5 ms (and 1 more like it) other" in text_of(folder)
    assert "prompt length" not in text_of(folder)


def test_a_failed_run_shows_its_causes_first_and_no_throughput(runs):
    text = text_of(runs / "failed")
    assert text.startswith("Offline performance FAILED")
    assert f"1 failed sample 2 {HOSTILE}" in text
    assert "Output tokens/s" not in text


def test_a_killed_run_is_drawn_from_its_rows(copy_of, command):
    folder = copy_of("accuracy")
    (folder / "result.json").unlink()
    rows = folder / "requests.jsonl"
    rows.write_bytes(rows.read_bytes()[:-20])
    assert command("report", folder).status == 0
    assert "Unfinished run INTERRUPTED" in text_of(folder)
    assert "Completed 5" in text_of(folder)
    assert open_run(folder).result.mode == "accuracy"


@pytest.mark.parametrize("kept", [6, 5, 0])
def test_lost_rows_are_warned_of(copy_of, runs, command, kept):
    rows = copy_of("accuracy") / "requests.jsonl"
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:kept]))
    compared = command("compare", runs / "accuracy", rows.parent)

    assert command("report", rows.parent).status == compared.status == 0
    for text in (text_of(rows.parent), " ".join(compared.out.split())):
        assert (f"requests.jsonl holds {kept} of the 6 requests" in text) == (kept < 6)


def test_a_compliance_run_has_no_headline_speed(command, tmp_path):
    folder = write_run(tmp_path / "run", simulate(0, 20), compliance="TEST06")
    command("report", folder)
    assert text_of(folder).startswith("Offline TEST06 VALID")
    assert "Output tokens/s" not in text_of(folder)


def test_folders_of_the_first_version_report_and_compare(command, runs, tmp_path):
    old = shutil.copytree(OLD, tmp_path / "old")
    assert command("report", old).status == 0
    assert "Output tokens/s 828.7" in text_of(old / "performance")
    assert "exact_match 100.00 needs at least 99.00" in text_of(old / "accuracy")
    assert "Reply w10 w11" in text_of(old / "accuracy")
    assert "All 6 answers are identical, token for token" in command("compare", old, OLD).out
    assert "All 5 answers are identical" in command("compare", old, runs / "accuracy").out


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("result.json", '"format": 1', '"format": 2', "result.json: has format 2"),
        ("result.json", '"status"', '"state"', "result.json: is damaged"),
        ("result.json", "{", "[", "result.json: is damaged"),
        ("requests.jsonl", '"sample": ', '"sample": "a", "x": ', "requests.jsonl:1: is damaged"),
        ("requests.jsonl", '"done_s": ', '"done_s": NaN, "x": ', "requests.jsonl:1: is damaged"),
        ("requests.jsonl", '"chunk_gaps_ms": ', '"chunk_gaps_ms": 1, "x": ', ":1: is damaged"),
        ("scores.json", '"totals"', '"sums"', "scores.json: is damaged"),
    ],
)
def test_a_damaged_file_is_named(copy_of, command, name, old, new, message):
    file = copy_of("accuracy") / name
    file.write_text(file.read_text().replace(old, new, 1))
    outcome = command("report", file.parent)
    assert outcome.status == 2
    assert message in outcome.err


def test_half_a_surrogate_pair_in_a_reply_is_shown_as_a_question_mark(copy_of, command):
    rows = copy_of("accuracy") / "requests.jsonl"
    rows.write_text(rows.read_text().replace('"text": "', '"text": "\\ud800'))
    assert command("report", rows.parent).status == 0
    assert "Reply ?w10 w11" in text_of(rows.parent)


def test_a_wrong_folder_or_output_is_refused_with_advice(command, runs, tmp_path):
    shutil.copytree(runs / "failed", tmp_path / "older/run")
    assert "such as older/run" in command("report", "older").err
    assert "is not a folder" in command("report", "nowhere").err
    outcome = command("report", runs / "server", "--output", runs / "server/result.json")
    assert (outcome.status, "ends in .html" in outcome.err) == (2, True)


def test_a_fault_in_drawing_does_not_change_how_a_command_ends(copy_of, command, monkeypatch):
    monkeypatch.setattr(writing, "write_html", lambda *_: 1 / 0)
    outcome = command("score", copy_of("accuracy"))
    assert outcome.status == 0
    assert "the run is saved, but not its report" in outcome.err


def row(scheduled, sent, first, done, tokens, error=None):
    times = {"scheduled_s": scheduled, "sent_s": sent, "first_token_s": first, "done_s": done}
    counts = {"sample": 0, "input_tokens": 1, "output_tokens": tokens}
    return RequestRecord(**times, **counts, finish_reason=None, error=error)


def test_what_requests_add_up_to():
    rows = [row(0, 0, 1, 3, 21), row(1, 2, 4, 4, 10), row(0, 0, 0.5, 1, 99, error="lost")]
    requests = Requests.of(rows)
    edges = np.arange(5.0)
    assert requests.tokens_by(edges) == pytest.approx([0, 0, 10.5, 21, 31])
    assert requests.mean_in_flight(edges) == pytest.approx([2, 1, 2, 1])
    assert requests.mean_unsent(edges) == pytest.approx([0, 1, 0, 0])
    limits = [(3000, 100), (2999, 100), (3000, 99), (999, None)]
    assert [goodput(rows, Limits(*each))[0] for each in limits] == [2, 1, 1, 0]


def test_goodput_is_the_requests_within_both_limits_up_to_the_last_reply(command, tmp_path):
    rows = [row(n, n, n + (0.5 if n < 3 else 0.1), n + 1, 11) for n in range(10)]
    settings = {"loadgen": {"ttft_limit_ms": 200, "tpot_limit_ms": 100}}
    for name, rate in (("high", 2.0), ("low", 0.9)):  # LoadGen's rate plays no part.
        folder = write_run(tmp_path / name, rows, "Server", settings=settings, requests_per_s=rate)
        command("report", folder)
        assert "Goodput, requests/s 0.70 70.0% within the limits" in text_of(folder)
        assert "3 of 10 requests (30%) are over the limit" in text_of(folder)


def test_a_reply_of_one_token_has_no_tpot_to_draw_or_compare(command, tmp_path):
    rows = simulate(0, 200, qps=10)
    rows[5] = replace(rows[5], output_tokens=1, done_s=rows[5].first_token_s)
    settings = {"loadgen": {"tpot_limit_ms": 1}}
    folder = write_run(tmp_path / "run", rows, "Server", settings=settings)
    assert command("report", folder).status == 0
    assert "199 of 199 requests (100%) are over the limit" in text_of(folder)
    other = write_run(tmp_path / "other", simulate(1, 200, qps=10, slowdown=2), "Server")
    out = command("compare", folder, other, "--html", "both.html").out
    assert re.search(r"TPOT p50 .* [\d.]+ to [\d.]+, worse", out)


def test_loadgens_logs_say_when_there_were_too_few_requests(copy_of, command):
    folder = copy_of("short")
    for name in ("result.json", "requests.jsonl"):
        (folder / name).unlink()
    assert command("report", folder).status == 0
    assert "needs more requests within the limits" in text_of(folder)
    assert re.search(r"early_stopping_\w+: [^:]* at least \d+ more queries", text_of(folder))


def test_a_long_runs_page_is_no_larger_and_keeps_its_outlier(command, tmp_path):
    rows = simulate(0, 12_000, qps=10)
    late = replace(rows[7001], first_token_s=rows[7001].sent_s + 50, done_s=rows[7001].sent_s + 51)
    rows[7001] = late
    pages = []
    for count in (3000, len(rows)):
        command("report", folder := write_run(tmp_path / str(count), rows[:count], "Server"))
        pages.append((folder / "report.html").read_text())
    assert len(pages[1]) < len(pages[0]) + 30_000 < 4_000_000
    assert pages[1].count('"sample 7001"') >= 2 + 3 * 2  # Two scatter plots and the timeline.
    requests = Requests.of(rows)
    timeline = timing.timeline(requests, timing.TimeAxis.of(requests))
    drawn_rows = {y for y in timeline.figure["data"][0]["y"] if y}
    assert drawn_rows == set(range(6882, 7122))


def test_a_score_without_an_interval_has_no_whisker_and_long_names_stay_apart():
    names = [f"{'a' * 30}{middle}{'z' * 30}" for middle in "12"]
    trace = charts.estimates("score", names, [40, 60], charts.INK, [(30, 55), None])
    assert (trace["error_x"]["arrayminus"], trace["error_x"]["array"]) == ([10, None], [15, None])
    assert trace["error_x"]["width"] == 0
    assert trace["mode"] == "markers"  # The whisker of a score of 0 cannot pass for a bar.
    assert len(set(trace["y"])) == 2


def test_a_link_is_always_to_a_file_nearby(tmp_path):
    table = Table(["probe"], [[Cell("one", link="javascript:a b/report.html")]])
    page = ReportPage(title="", subtitle="\ud800", opening=[table])
    writing.write_html(page, tmp_path / "page.html")
    assert 'href="./javascript%3Aa%20b/report.html"' in (tmp_path / "page.html").read_text()
