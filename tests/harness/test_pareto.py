"""`pareto` as a rehearsal: its plan, its runs, resuming, and its page."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends import RequestError
from harness.cli import commands
from harness.pareto.plan import plan_curve
from loadgen_harness.benchmarks.endpoints import ENDPOINTS
from loadgen_harness.spec import ParetoSpec
from tests.harness.scripted import ScriptedBackend
from tests.harness.test_agentic import agent, replay, serve  # noqa: F401
from tests.harness.test_hosts import bench, relays, server, words  # noqa: F401
from tests.harness.test_tools import model  # noqa: F401

# ruff: noqa: F811

STORED = Path(__file__).with_name("old_runs") / "pareto-1"
BRIEF_RULES = """
fewest_points = 4
ultra_low_end = 2
ultra_low_duration_s = 0.01
duration_s = 0.01
agentic_duration_s = 0.01
window_s = 0.01
"""


def curve_of(outcome):
    return json.loads((outcome.folder / "pareto.json").read_text())


@pytest.fixture
def pareto(command, benchmark_file, tmp_path, monkeypatch):
    """A curve of four points and an Offline run, which last a pass or two."""
    (tmp_path / "rules.toml").write_text(BRIEF_RULES)

    def pareto(flags="", backend=None):
        monkeypatch.setattr(commands, "make_backend", lambda *_: backend or ScriptedBackend())
        own = ["--benchmark", benchmark_file, "--rules=rules.toml", "--max-concurrency=5"]
        return command("pareto", *own, "--output-dir=out", *flags.split(), folder=tmp_path / "out")

    return pareto


@pytest.mark.parametrize(
    ("lowest", "highest", "ends"),
    [
        (1, 64, [1, 5, 17, 64, 71]),
        (1, 256, [1, 7, 41, 256, 282]),
        (16, 1024, [16, 26, 117, 1024, 1127]),
        (32, 8192, [32, 52, 437, 8192, 9012]),
    ],
)
def test_the_regions_are_those_of_the_official_checker(lowest, highest, ends):
    assert [span[-1] for span in ENDPOINTS.regions(lowest, highest).values()] == ends


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 32), st.integers(38, 20_000), st.integers(1, 20_000), st.booleans())
def test_any_plan_covers_the_regions_as_the_rules_ask(lowest, highest, samples, is_agentic):
    spec = ParetoSpec(min_concurrency=lowest, max_concurrency=highest)

    points = plan_curve(spec, samples, is_agentic=is_agentic, has_accuracy=True).points

    online = [each for each in points if each.offline != "dedicated"]
    levels = [each.concurrency for each in online]
    assert (len(set(levels)), levels[0], levels[-1]) == (7, lowest, highest)
    bands = list(ENDPOINTS.regions(lowest, highest))[:4]
    assert [each.region for each in online if each.has_accuracy] == bands
    offline = [(each.concurrency, each.has_accuracy) for each in points if each.offline != "none"]
    assert offline == ([] if is_agentic else [(max(samples, highest), True)])
    assert all(each.run_s > each.min_duration_s >= 600 for each in points)


def test_a_dry_run_shows_the_hours_and_starts_nothing(command, monkeypatch, tmp_path):
    monkeypatch.setattr(commands, "make_backend", None)

    outcome = command("pareto", "--dry-run")

    assert outcome.status == 0 and not list(tmp_path.iterdir())
    assert "8 points" in outcome.out and "At least 2.3 hours" in outcome.out


@pytest.mark.skipif(not os.environ.get("CI"), reason="five accuracy runs; CI=true runs it")
def test_a_rehearsal_runs_whole_passes_and_accuracy_at_each_concurrency(pareto):
    outcome = pareto()

    curve = curve_of(outcome)
    assert (outcome.status, curve["status"], curve["measured_by"]) == (0, "valid", "rehearsal")
    assert "Endpoints rehearsal" in outcome.out and curve["bundle"] is None
    assert [point["concurrency"] for point in curve["points"]] == [1, 3, 4, 5, 6]
    for point in curve["points"]:
        result = (outcome / point["folder"]).result
        assert result["requests"]["completed"] % 6 == 0
        assert point["system_tps"] == result["tokens_per_s"]
        assert (point["accuracy"]["exact_match"], point["accuracy_status"]) == (100, "valid")
        if point["offline"] == "none":
            assert point["tps_per_user"] == 1000 / result["tpot_ms"]["p90"]
            assert point["ttft_p90_ms"] == result["ttft_ms"]["p90"]
            scored = (outcome / f"{point['folder']}-accuracy").result
            assert scored["settings"]["max_concurrency"] == point["concurrency"]


def test_resume_keeps_the_finished_points_and_refuses_other_work(pareto, tmp_path):
    async def refuse():
        raise RequestError("injected")
        yield

    broken = ScriptedBackend(script=lambda _: (tmp_path / "out/r4").exists() and refuse())
    failed = pareto("--no-accuracy", broken)
    assert failed.status == 1 and "--resume" in failed.err
    before = curve_of(failed)["points"]
    assert [point["status"] for point in before] == ["valid", "valid", "failed"]

    assert "already holds a curve" in pareto("--no-accuracy").err
    assert "cannot be resumed" in pareto("--no-accuracy --resume --samples 5").err
    resumed = pareto("--no-accuracy --resume")

    points = curve_of(resumed)["points"]
    assert (resumed.status, points[:2], len(points)) == (0, before[:2], 5)
    assert (resumed / "r4-attempt-1").result["status"] == "failed"


def test_an_agentic_curve_has_inline_accuracy_and_no_offline_point(replay, serve, tmp_path):
    (tmp_path / "rules.toml").write_text(BRIEF_RULES)
    with serve(agent()) as server:
        flags = f"--url {server.url} --rules rules.toml --max-concurrency 5"
        outcome = replay(flags, word="pareto")

    points = curve_of(outcome)["points"]
    assert (outcome.status, [point["offline"] for point in points]) == (0, ["none"] * 4)
    for point in points:
        result = (outcome / point["folder"]).result
        assert result["window"]["drained_s"] and result["requests"]["issued"] % 3 == 0
        assert result["window"]["requests"] >= point["concurrency"]
        assert point["e2e_avg_interactivity"] == result["e2e_avg_interactivity"] > 0
        assert point["accuracy"]["inline_accuracy"] == 75


def test_each_point_can_be_sent_from_several_hosts(bench, relays, tmp_path):
    (tmp_path / "rules.toml").write_text(BRIEF_RULES)
    flags = "--rules rules.toml --max-concurrency 5 --no-accuracy --ray-address auto"

    outcome = bench(flags, word="pareto")

    points = curve_of(outcome)["points"]
    assert (outcome.status, len(points), len(relays)) == (0, 5, 1)
    for point in points:
        result = (outcome / point["folder"]).result
        assert len(result["hosts"]) == min(point["concurrency"], 3)
        assert result["requests"]["completed"] % 6 == 0


@pytest.mark.parametrize(
    ("flags", "rules", "message"),
    [
        ("--max-concurrency 32", "", "ends above it"),
        ("--min-concurrency 32 --max-concurrency 34", "", "no room for 7 points"),
        ("--concurrency 72", "", "outside the curve"),
        ("--request-rate 2", "", "takes no --request-rate"),
        ("--offline dedicated --samples 8", "", "--offline elected"),
        ("--system s.json", "", "needs --client"),
        ("--resume", "", "--output-dir"),
        ("--rules r.toml", "windows = 1", "has the key `windows`"),
        ("--rules r.toml", "duration_s = nan", "duration_s cannot be"),
        ("--rules r.toml", "seeds.model_seed = '1'", "[seeds] needs"),
        ("--client no-such-program --url http://127.0.0.1", "", "is not a program"),
        ("--client sh --url http://127.0.0.1 --ramp 5", "", "does not follow --ramp"),
    ],
)
def test_bad_input_is_refused_before_any_run(command, flags, rules, message):
    Path("r.toml").write_text(rules)

    outcome = command("pareto", "--dry-run", *flags.split())

    assert outcome.status == 2 and message in outcome.err


def test_a_stored_curve_is_drawn_as_steps(command, tmp_path):
    shutil.copytree(STORED, tmp_path / "curve")

    assert command("report", "curve").status == 0

    page = (tmp_path / "curve/report.html").read_text()
    assert "Endpoints rehearsal" in page and '"shape":"vh"' in page.replace('": "', '":"')
    assert "Name a point" in command("compare", "curve", "curve").err
