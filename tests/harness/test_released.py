"""What release 6bc14c2 stored still opens and resumes, and its flags and names still exist.

That release wrote the folders in old_runs/6bc14c2, with the commands below and `echo.py`. Only its
working folder and the name of its processor were replaced, and the HTML reports left out.
"""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest

from harness.cli import commands
from harness.cli.parser import build_parser
from harness.results.system import describe_system
from loadgen_harness.errors import SetupError
from tests.harness.conftest import write_tokenizer

STORED = Path(__file__).with_name("old_runs") / "6bc14c2"
SUBMITTED = "submission-runs/system/tiny/Offline"
PUBLIC = {
    "backends": "Backend BackendError BackendInfo BackendOptions Chunk DraftCounts Request "
    "RequestError Usage",
    "mtp_engine": "Completion Engine EngineConfig ModelError SamplingParams Update",
}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    write_tokenizer(tmp_path / "tiny")
    here = {"{folder}": str(tmp_path), "{processor}": describe_system()["cpu"]}
    for path in tmp_path.rglob("*.json"):
        text = path.read_text()
        for placeholder, value in here.items():
            text = text.replace(placeholder, value)
        path.write_text(text)


@pytest.fixture
def again(command):
    return lambda words: command(*words.split(), "--benchmark", "tiny.toml", "--backend", "echo.py")


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    "folder",
    [
        "accuracy",
        "missed-target",
        "sweep",
        "sweep/concurrency-2",
        "peak",
        "peak/probe-1",
        SUBMITTED,
    ],
)
def test_a_stored_folder_has_a_report(command, folder):
    outcome = command("report", folder)

    assert (outcome.status, outcome.err) == (0, "")
    assert all("tiny" in Path(page).read_text() for page in outcome.out.splitlines())


def keeps(new, old):
    """Whether `new` is `old` with keys added, at any depth."""
    if not isinstance(old, dict):
        return new == old
    return all(key in new and keeps(new[key], value) for key, value in old.items())


def test_an_interrupted_accuracy_run_resumes(again):
    earlier = Path("accuracy/requests.jsonl").read_text()
    outcome = again("run --mode accuracy --max-concurrency 1 --output-dir accuracy --resume")

    result = read("accuracy/result.json")
    assert (outcome.status, result["resumed"], result["accuracy"]["exact_match"]) == (0, 3, 100)
    assert Path("accuracy/requests.jsonl").read_text().startswith(earlier)


def test_an_interrupted_sweep_resumes(again):
    earlier = read("sweep/sweep.json")
    outcome = again("sweep --concurrency 1,2 --output-dir sweep --resume")

    first, second = read("sweep/sweep.json")["points"]
    assert (outcome.status, second["folder"]) == (0, "concurrency-2-attempt-2")
    assert keeps(first, earlier["points"][0])
    assert read("sweep/sweep.json")["deviations"] == []


@pytest.mark.parametrize(
    "words", ["sweep --concurrency 1,2 --output-dir sweep", "find-peak --output-dir peak"]
)
def test_the_local_engine_resumes_a_series_with_a_chain(again, command, monkeypatch, words):
    def stop(plan):
        raise SetupError(f"a tree of {plan.spec.draft_tree}")

    monkeypatch.setattr(commands, "make_backend", stop)
    assert "a tree of 0" in command(*words.split(), "--resume").err
    assert "a tree of None" in command(*words.split()).err


def test_an_interrupted_peak_search_resumes(again):
    earlier = read("peak/peak.json")
    outcome = again("find-peak --max-probes 2 --target-qps 200 --output-dir peak --resume")

    peak = read("peak/peak.json")
    assert [probe["outcome"] for probe in peak["probes"]] == ["valid", "unfinished", "valid"]
    assert (outcome.status, peak["target_qps"]) == (0, earlier["probes"][1]["target_qps"])
    assert keeps(peak["probes"][0], earlier["probes"][0])


def test_a_half_finished_submission_resumes(again):
    timed = Path(SUBMITTED, "performance/result.json").read_text()
    outcome = again("submit --max-concurrency 1")

    assert outcome.status == 0, outcome.out + outcome.err
    assert Path(SUBMITTED, "performance/result.json").read_text() == timed
    assert read(f"{SUBMITTED}/accuracy/result.json")["resumed"] == 3
    assert not Path(SUBMITTED, "replaced").exists()


@pytest.mark.parametrize(
    "words",
    [
        "run --mode accuracy --output-dir accuracy",
        "sweep --concurrency 1,2 --output-dir sweep",
        "find-peak --output-dir peak",
    ],
)
def test_other_work_is_not_resumed(again, words):
    outcome = again(f"{words} --resume --seed 1")

    assert outcome.status == 2 and "cannot be resumed" in outcome.err


def test_a_submission_of_other_work_starts_again(again):
    assert again("submit --max-concurrency 1 --seed 1 --dry-run").out.count("of --seed") == 2


def test_scoring_again_replaces_the_stored_verdict(command):
    earlier = read("missed-target/result.json")
    assert command("score", "missed-target").status == 1
    result = read("missed-target/result.json")
    assert result.items() >= earlier.items()

    result["settings"]["accuracy_ceilings"] = {}
    Path("missed-target/result.json").write_text(
        json.dumps(earlier | {"settings": result["settings"]})
    )
    assert command("score", "missed-target").status == 0
    assert read("missed-target/result.json")["reasons"] == []


def test_every_flag_is_still_there():
    [commands] = [action.choices for action in build_parser()._subparsers._group_actions]
    for name, flags in read(STORED / "flags.json").items():
        actions = commands[name]._option_string_actions
        for flag, takes in flags.items():
            assert (actions[flag].nargs == 0) == (takes == "switch"), (name, flag)
            for choice in takes if isinstance(takes, list) else ():
                action = actions[flag]
                assert choice in action.choices if action.choices else action.type(choice)


@pytest.mark.parametrize("package", PUBLIC)
def test_every_public_name_is_still_there(package):
    assert set(PUBLIC[package].split()) <= set(import_module(package).__all__)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("sweep --lg-model-name tiny.toml-interactive", "a sweep has no Interactive scenario"),
        (f"run --benchmark tiny.toml --seed +{2**64}", "--seed: needs a whole number"),
    ],
)
def test_what_was_refused_still_is(command, words, complaint):
    outcome = command(*words.split(), "--backend", "echo.py")

    assert outcome.status == 2 and complaint in outcome.err


@pytest.mark.parametrize(
    ("folder", "left"), [("o", "resume.json samples.jsonl"), ("performance", "requests.jsonl")]
)
def test_an_accuracy_run_without_replies_resumes(again, folder, left):
    Path(folder).mkdir()
    for name in left.split():
        Path(folder, name).touch()

    assert again(f"run --mode accuracy --output-dir {folder} --resume").status == 0


def test_one_request_is_not_a_plural(again):
    assert "Offline performance: 1 request\n" in again("run --samples 1").err
