"""`pareto --client`, its bundle and `check`, with a stand-in for the reference client."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from harness.cli import commands
from harness.results.client_run import read_client_run
from tests.harness import stand_in_client
from tests.harness.scripted import ScriptedBackend
from tests.harness.stand_in_client import SLOTS, TOKENS, TPOT_S, TTFT_S

CLIENT = shlex.join([sys.executable, stand_in_client.__file__])
SYSTEM = Path(__file__).with_name("endpoints") / "system_desc.json"
POINTS = "out/submission/Acme/box-llama3_1-8b/results/box/llama3_1-8b"
SHORT_RULES = (
    "ultra_low_duration_s = 100\nduration_s = 200\nagentic_duration_s = 200\nwindow_s = 100"
)
ROWS = 48


def checker_that_reports(*results):
    report = json.dumps({"results": results})
    script = f"import sys; assert sys.argv[1] == 'check-submission'; print({report!r})"
    return shlex.join([sys.executable, "-c", script])


def drive(folder, benchmark_file, *flags, rules=SHORT_RULES, agentic=False, checker=None):
    """The stand-in sends nothing, so nothing needs to listen at the URL."""
    (folder / "data.jsonl").write_text("{}\n" * ROWS)
    (folder / "rules.toml").write_text(rules)
    data = {"name": "questions", "path": str(folder / "data.jsonl"), "samples": ROWS}
    config = {"model_params": {"name": "m"}, "datasets": [data, data | {"type": "accuracy"}]}
    if agentic:
        config["datasets"] = [data | {"agentic_inference": {"enable_salt": True}}]
        config["settings"] = {"load_pattern": {"type": "agentic_inference"}}
    (folder / "client.yaml").write_text(yaml.safe_dump(config))
    options = {
        "client": CLIENT,
        "client-config": folder / "client.yaml",
        "system": SYSTEM,
        "endpoints-checker": checker or checker_that_reports(),
        "benchmark": "kimi-k3" if agentic else "llama3.1-8b",
        "tokenizer": benchmark_file.with_name("model"),
        "url": "http://127.0.0.1/v1",
        "rules": folder / "rules.toml",
        "max-concurrency": 40,
        "output-dir": folder / "out",
    }
    return commands.execute(["pareto", *(f"--{k}={v}" for k, v in options.items()), *flags])


def read(path):
    return (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_text())


@pytest.fixture(scope="module")
def driven(tmp_path_factory, benchmark_file):
    """A curve whose client failed at one point, and which was then resumed."""
    folder = tmp_path_factory.mktemp("a $client")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", "sk-never-stored")
        patch.setenv("STAND_IN_FAILS_AT", "r4")
        assert drive(folder, benchmark_file) == 1
        assert "See " in read(folder / "out/pareto.json")["reasons"][0]
        assert not (folder / "out/submission").exists()
        patch.delenv("STAND_IN_FAILS_AT")
        assert drive(folder, benchmark_file, "--resume") == 0
    return folder


def test_each_point_has_the_true_speed_without_the_slow_start(driven):
    curve = read(driven / "out/pareto.json")

    assert curve["measured_by"] == "reference client"
    assert [point["concurrency"] for point in curve["points"]] == [1, 2, 4, 7, 13, 23, 40, ROWS]
    lowest, *others, offline = curve["points"]
    each_tps = TOKENS / (TTFT_S + (TOKENS - 1) * TPOT_S)
    for point in others:
        busy = min(point["concurrency"], SLOTS)
        assert point["system_tps"] == pytest.approx(busy * each_tps, rel=0.03)
        assert point["tps_per_user"] == pytest.approx(1 / TPOT_S)
        assert point["steady_state"]["window"]["super_pass_start"] > 0
    assert offline["system_tps"] == pytest.approx(SLOTS * each_tps)
    assert lowest["steady_state"]["status"] == "insufficient_passes"
    whole = read(driven / "out/r1/performance/result_summary.json")
    assert lowest["system_tps"] == pytest.approx(whole["tps"])


def test_the_bundle_declares_what_the_client_ran(driven):
    points = {path.parent.name: read(path) for path in (driven / POINTS).glob("*/point.yaml")}
    scored = {path.parent.name for path in (driven / POINTS).glob("*/accuracy_results.json")}

    assert len(points) == 8 and scored == {"r1", "r4", "r13", "r40", "r48"}
    assert points["r48"]["runtime_settings"]["load_pattern"] == "max_throughput"
    assert points["r7"]["runtime_settings"]["runtime"]["model_seed"] == 9315206023656308754
    [measured] = [p for p in read(driven / "out/pareto.json")["points"] if p["folder"] == "r7"]
    assert points["r7"]["steady_state"]["window"] == measured["steady_state"]["window"]
    given = read(driven / "out/r7/given.yaml")
    assert given["settings"]["runtime"]["n_samples_to_issue"] % ROWS == 0
    assert given["endpoint_config"] == {
        "endpoints": ["http://127.0.0.1"],
        "api_key": "${OPENAI_API_KEY}",
    }


@pytest.fixture
def check(driven, command, tmp_path):
    """`check` of a copy of two points, by a bundle's shortened rules."""
    for name in ("r2", "r4"):
        shutil.copytree(driven / "out" / name, tmp_path / "out" / name)
        shutil.copytree(driven / POINTS / name, tmp_path / POINTS / name)
    shutil.copy(driven / "out/pareto.json", tmp_path / "out")

    def check(checker=None):
        checker = f"--endpoints-checker={checker or checker_that_reports()}"
        outcome = command("check", "--input=out/submission", checker, "--json=found.json")
        found = read(Path("found.json"))["findings"] if outcome.status < 2 else []
        return outcome, [(each["level"], each["rule"]) for each in found]

    return check


@pytest.mark.parametrize(
    "change",
    [{"duration_s": 1500}, {"n_samples": 7}, {"super_pass_end": 99}, {"super_pass_size": 0}],
)
def test_check_holds_a_declared_window_to_the_events(check, change):
    assert check()[0].status == 0
    declared = read(path := Path(POINTS, "r4/point.yaml"))
    declared["steady_state"]["window"] |= change
    path.write_text(yaml.safe_dump(declared))

    outcome, found = check()

    assert outcome.status == 1 and ("error", "steady-state") in found


def test_check_passes_on_the_official_findings_and_says_what_it_could_not_check(check):
    for name in ("r2", "r4"):
        Path("out", name, "events.jsonl").unlink()
    levels = ("info", "warning", "error")
    results = [{"severity": each, "rule": "point-count", "message": "few"} for each in levels]

    outcome, found = check(checker_that_reports(*results))

    assert outcome.status == 1 and "point-count: few" in outcome.out
    assert set(found) == {
        ("suspicious", "endpoints"),
        ("error", "endpoints"),
        ("not checked", "steady-state"),
    }
    for broken in ("no-such-program", "false"):
        outcome, _ = check(broken)
        assert outcome.status == 2 and "--endpoints-checker" in outcome.err


def test_report_and_compare_read_a_folder_that_only_the_client_wrote(driven, command):
    shutil.copytree(driven / "out/r4", "own", ignore=shutil.ignore_patterns("token_*", "*.html"))

    Path("own/scores.json").write_text('{"score": 0.5}')
    summary = read(path := Path("own/performance/result_summary.json"))
    summary["output_sequence_lengths"]["total"] += 20
    path.write_text(json.dumps(summary))

    result, _ = read_client_run(Path("own"))

    assert result.tokens.output == summary["output_sequence_lengths"]["total"]
    assert result.tpot_ms.p50 == pytest.approx(1000 * TPOT_S, rel=0.01)
    assert result.accuracy["rouge1"] == 38.8
    assert [each.code for each in result.warnings] == ["token_count"]
    assert command("report", "own").status == 0
    assert "reference client" in Path("own/report.html").read_text()
    compared = command("compare", "own", driven / "out/r2")
    assert compared.status == 0 and "TPOT" in compared.out
    with Path("own/events.jsonl").open("a") as events:
        events.write('{"event_type": 3}')
    damaged = command("report", "own")
    assert damaged.status == 2 and "events.jsonl:" in damaged.err


@pytest.mark.skipif(not os.environ.get("CI"), reason="slow; CI=true runs it")
def test_an_agentic_run_is_sized_in_whole_passes_over_the_conversations(tmp_path, benchmark_file):
    assert drive(tmp_path, benchmark_file, "--duration=60", agentic=True) == 0

    points = read(tmp_path / "out/pareto.json")["points"]
    assert [point["accuracy"] for point in points] == [{"inline_accuracy": 60}] * 7
    assert points[0]["e2e_avg_interactivity"] == pytest.approx(5.5, rel=0.06)
    [data] = read(tmp_path / "out/r40/given.yaml")["datasets"]
    count = data["agentic_inference"]["num_trajectories_to_issue"]
    assert count % ROWS == 0 and count >= 40 + 60 * SLOTS / 4


def test_without_a_config_the_client_gets_the_benchmarks_samples(
    command, benchmark_file, monkeypatch
):
    monkeypatch.setattr(commands, "make_backend", lambda *_: ScriptedBackend())
    monkeypatch.setenv("STAND_IN_FAILS_AT", "r2")
    flags = ["--url=http://127.0.0.1", "--duration=20", "--output-dir=out", f"--client={CLIENT}"]
    tokenizer = f"--tokenizer={benchmark_file.with_name('model')}"

    outcome = command("pareto", f"--benchmark={benchmark_file}", tokenizer, *flags)

    assert "not the scorer of any MLPerf benchmark" in outcome.err
    first = json.loads(Path("out/samples.jsonl").read_text().splitlines()[0])
    assert first == {"input_tokens": [1, 10, 11, 3], "reference": "w10 w11"}
    assert [each["status"] for each in read(Path("out/pareto.json"))["points"]] == [
        "valid",
        "failed",
    ]


@pytest.mark.skipif(
    not os.environ.get("ENDPOINTS_CHECKER"),
    reason="needs ENDPOINTS_CHECKER=$(.ci/install-endpoints-checker)",
)
def test_mlcommons_checker_accepts_a_bundle_made_by_the_full_rules(
    tmp_path, benchmark_file, command
):
    checker = os.environ["ENDPOINTS_CHECKER"]
    assert drive(tmp_path, benchmark_file, rules="", checker=checker) == 0
    flags = ["--input=out/submission", f"--endpoints-checker={checker}", "--json=found.json"]

    assert command("check", *flags).status == 0
    # It warns of any Offline run, in which Endpoints looks for no steady window.
    [finding] = read(Path("found.json"))["findings"]
    assert finding["found"].startswith(f"steady-state-basis: Point {ROWS}: no steady_state block")

    Path(POINTS, "r13/accuracy_results.json").unlink()
    outcome = command("check", *flags)
    assert outcome.status == 1 and "accuracy-coverage" in outcome.out
