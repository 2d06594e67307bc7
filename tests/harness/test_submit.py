"""`submit`, on real LoadGen and a scripted backend."""

import hashlib
import json
import re
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends import Chunk, RequestError
from harness.cli import commands
from harness.submit import hardware
from harness.submit.submission import read_system_file
from loadgen_harness.errors import Error
from loadgen_harness.findings import NOT_SCORED
from loadgen_harness.folder import locked
from submission_checker.descriptions import SYSTEM_FIELDS
from submission_checker.tree import CheckReport, check_tree
from tests.harness.scripted import EOS, ScriptedBackend, echo, sample_of
from tests.harness.test_official import FILES, save

RULES = """
[compliance.TEST06]
min_queries = 4
"""
SYSTEM = dict.fromkeys(SYSTEM_FIELDS, "given") | {
    "division": "closed",
    "submitter": "Acme",
    "status": "available",
    "system_type": "datacenter",
    "number_of_nodes": 1,
    "accelerators_per_node": 0,
}
RESULT = Path("submission/open/anonymous/results/system/tiny/Offline")
RUNS = Path("submission-runs/system/tiny/Offline")
KINDS = ("performance", "accuracy", "TEST06")


@pytest.fixture(scope="module")
def rules(benchmark_file):
    path = benchmark_file.with_name("submitted.toml")
    path.write_text(benchmark_file.read_text() + RULES)
    return path


@pytest.fixture
def submit(command, rules, monkeypatch):
    def submit(flags="", backend=None):
        backend = backend or ScriptedBackend()
        monkeypatch.setattr(commands, "make_backend", lambda *_: backend)
        outcome = command("submit", "--benchmark", rules, *flags.split())
        outcome.backend = backend
        return outcome

    return submit


@pytest.fixture(scope="module")
def first_submission(rules, tmp_path_factory):
    folder = tmp_path_factory.mktemp("submitted")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(commands, "make_backend", lambda *_: ScriptedBackend())
        assert commands.execute(["submit", "--benchmark", str(rules), "--strict"]) == 0
    return folder


@pytest.fixture
def finished(first_submission, submit, tmp_path):
    """The working folder holds a whole submission of Offline, and its runs."""
    shutil.copytree(first_submission, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def official(submit, benchmark_file):
    def official(name, flags="", backend=None, **system):
        save("rows.json", FILES[name])
        Path("box.json").write_text(json.dumps(SYSTEM | system))
        data = f"--dataset rows.json --tokenizer {benchmark_file.parent / 'model'}"
        backend = backend or ScriptedBackend(context_length=10**5)
        return submit(f"--benchmark {name} {data} --system box.json {flags}", backend)

    return official


def read(path):
    return json.loads(Path(path).read_text())


def edit(path, **changes):
    Path(path).write_text(json.dumps(read(path) | changes))


def plan(outcome):
    """What is said of each run."""
    lines = outcome.out.partition("  Runs ")[2].partition("  Time ")[0].splitlines()[1:]
    return dict(tuple(map(str.strip, line.strip().split("  ", 1))) for line in lines)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


# The tree


def test_the_tree_passes_the_strict_check(finished, rules):
    report = check_tree(Path("submission"), "v6.1")
    [result] = report.results
    assert (report.findings, result.accuracy) == ([], {"exact_match": "100.0"})
    assert result.score.value == pytest.approx(
        read(RUNS / "performance/result.json")["tokens_per_s"], rel=1e-4
    )
    source = Path("submission/open/anonymous/src")
    assert (source / "tiny/benchmark.toml").read_text() == rules.read_text()
    assert (source / "loadgen-harness/harness/load/sut.py").is_file()


def test_a_long_log_is_truncated_and_hashed_and_its_original_kept(finished, submit):
    original = RUNS / "accuracy/mlperf_log_accuracy.json"
    whole = original.read_bytes().replace(b"},", b"}," + b" " * 4000)
    original.write_bytes(whole)
    assert submit("--strict").status == 0
    kept = (RESULT / "accuracy" / original.name).read_bytes()
    assert kept == whole[:4096] + b"\n\n...\n\n" + whole[-4096:]
    scores = (RESULT / "accuracy/accuracy.txt").read_text()
    assert scores.endswith(f"\nhash={hashlib.sha256(whole).hexdigest()}\n")
    assert original.read_bytes() == whole


def test_an_official_benchmark_fails_only_on_its_stand_ins(official):
    flags = "--round v5.1 --min-duration 0 --target-qps 2000 --ttft-limit-ms 60000"
    outcome = official("deepseek-r1", f"{flags} --tpot-limit-ms 60000", retraining="no")
    assert (outcome.status, outcome.backend.starts) == (1, 1)
    report = check_tree(Path("submission"), "v5.1")
    assert [result.paths.scenario for result in report.results] == ["Offline", "Server"]
    assert {finding.rule for finding in report.findings} - {"latency"} == {
        *("duration", "sample-count", "query-count", "accuracy", "output-length"),
        *("accuracy-log", "loadgen-version"),
    }
    assert "pip install 'mlcommons-loadgen>=5.0,<6.0'" in outcome.err
    top = Path("submission/closed/Acme")
    assert (top / "compliance/box/deepseek-r1/Server/TEST06/verify_accuracy.txt").is_file()
    measurements = read(top / "measurements/box/deepseek-r1/Server/box.json")
    assert (measurements["retraining"], measurements["weight_data_types"]) == ("no", "not stated")
    assert "retraining" not in read(top / "systems/box.json")


def test_a_cheat_fails_the_submission_until_its_run_is_repeated(finished, submit):
    async def padding(request):
        yield Chunk(token_ids=[*echo(request), EOS], finish_reason="stop")

    shutil.rmtree(RUNS / "TEST06")
    cheated = submit(backend=ScriptedBackend(script=padding))
    assert cheated.status == 1
    assert "error [compliance]" in cheated.out
    assert "Invalid runs: Offline TEST06. Once the cause is gone, add --retry" in cheated.out
    assert (submit().status, submit("--retry-invalid --strict").status) == (1, 0)
    assert read(RUNS / "replaced/TEST06-1/result.json")["status"] == "invalid"


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("", 0, "PASSED"),
        ("--strict", 1, "--strict fails on the deviations"),
        ("--strict --division open", 1, "--strict fails on the fields that are not stated"),
    ],
)
def test_strict_fails_on_what_the_checker_cannot_see(
    finished, submit, monkeypatch, flags, status, message
):
    cached = "prompts were served from a prefix cache"
    for path in RUNS.glob("*/result.json"):
        edit(path, benchmark="llama3.1-8b", deviations=[cached])
    Path("box.json").write_text(json.dumps(SYSTEM))
    monkeypatch.setattr("harness.submit.command.check_tree", CheckReport)  # It finds nothing.
    outcome = submit(f"--from-runs {RUNS} --benchmark llama3.1-8b --system box.json {flags}")
    assert (outcome.status, message in outcome.out) == (status, True)
    assert ("fails on the deviations" in outcome.out) == (flags == "--strict")
    assert f"in every run: {cached}" in outcome.err
    [readme] = Path("submission").glob("*/Acme/results/box/*/Offline/README.md")
    assert f"Deviation: {cached}" in readme.read_text()


# The plan


def test_the_plan_has_every_required_run_and_its_time(official):
    Path("user.conf").write_text("*.Offline.target_qps = 20\n")
    outcome = official("llama3.1-8b", "--dry-run --target-qps 10 --scenario interactive")
    runs = plan(outcome)
    assert list(runs) == [f"{s} {kind}" for s in ("Offline", "Interactive") for kind in KINDS]
    assert runs["Offline performance"] == "13,200 requests, about 11 min"
    assert runs["Interactive performance"].endswith("at 10 requests/s, about 10 min")
    assert runs["Interactive TEST06"] == "100 requests at 10 requests/s, about 10 s"
    assert "Time      about 21 min" in outcome.out
    assert "in every run: the sample count is 2, not 13368" in outcome.err
    assert (outcome.status, outcome.backend.starts, list(Path().glob("submission*"))) == (0, 0, [])


@pytest.mark.parametrize(
    ("name", "flags", "scenarios", "kinds"),
    [
        ("gpt-oss-120b", "", ["Offline", "Server"], [*KINDS[:2], "TEST07", "TEST09"]),
        ("llama3.1-8b-edge", "", ["Offline", "SingleStream"], KINDS[:2]),
        ("deepseek-r1", "--division open --scenario Server", ["Server"], KINDS[:2]),
    ],
)
def test_the_benchmark_and_the_division_decide_the_runs(official, name, flags, scenarios, kinds):
    outcome = official(name, f"--dry-run --target-qps 5 {flags}", system_type="datacenter,edge")
    assert list(plan(outcome)) == [f"{scenario} {kind}" for scenario in scenarios for kind in kinds]


def test_the_default_benchmark_needs_no_flag(command):
    outcome = command("submit", "--dry-run")
    assert outcome.out.startswith("smollm2-135m, v6.1, open division")
    assert list(plan(outcome)) == [f"Offline {kind}" for kind in KINDS]
    assert (outcome.status, "deviation" in outcome.err) == (0, False)


def test_a_prompt_too_long_is_found_before_the_first_run(submit):
    outcome = submit(backend=ScriptedBackend(context_length=20))
    assert (outcome.status, outcome.backend.requests) == (2, [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--division closed", "tiny is not an MLPerf benchmark"),
        ("--submitter ../Acme", "cannot name a folder"),
        ("--runs-dir submission/runs", "must lie outside the tree"),
        ("--output-dir taken/tree", "taken is a file"),
        ("--system absent.json", "absent.json: cannot be read"),
        ("--benchmark llama3.1-405b --round v6.1", "Give --round v5.1 or v6.0"),
        ("--benchmark deepseek-r1 --round v5.1 --scenario Interactive", "has no Interactive"),
        ("--benchmark deepseek-r1.toml", "Give it a `name` of its own"),
        ("--from-runs .", "holds no result.json in it or below it"),
    ],
)
def test_what_cannot_work_is_refused_at_once(submit, flags, message):
    Path("taken").touch()
    Path("deepseek-r1.toml").write_text('format = 1\nextends = "deepseek-r1"\nsamples = 2')
    outcome = submit(flags)
    assert (outcome.status, outcome.backend.starts, list(Path().glob("submission*"))) == (2, 0, [])
    assert message in outcome.err


def test_another_tools_result_is_never_overwritten(finished, submit):
    (RESULT / "README.md").write_text("By hand")
    before = contents("submission")
    outcome = submit()
    assert (outcome.status, contents("submission")) == (2, before)
    assert "holds a result that `submit` did not write" in outcome.err


# The system


def test_all_that_is_missing_is_named_before_anything_runs(official):
    changes = {"cooling": " ", "Cooling": "air", "host_memory_configuration": None}
    outcome = official("llama3.1-8b", status="sold out", submitter="", **changes)
    assert (outcome.status, outcome.backend.starts) == (2, 0)
    for message in (
        '{\n  "host_memory_configuration": "",\n  "cooling": ""\n}',
        "The file has 'Cooling'. Did you mean 'cooling'?",
        "box.json: found status = 'sold out', expected 'available' or",
        "Give --submitter",
        "Server needs --target-qps",
    ):
        assert message in outcome.err


def test_the_file_overrides_the_detected_hardware(finished, submit):
    fields = SYSTEM | {"host_memory_capacity": "", "framework": ""}
    Path("box.json").write_text(json.dumps(fields))
    assert submit("--from-runs submission-runs --system box.json --strict").status == 0
    system = read("submission/open/Acme/systems/box.json")
    assert system["host_memory_capacity"].endswith(" GiB")
    assert (system["operating_system"], system["framework"]) == ("given", "scripted")
    assert (system["division"], system["accelerators_per_node"]) == ("open", "0")


@pytest.mark.parametrize("elsewhere", ["server", "harness"])
def test_this_machine_does_not_describe_another(finished, submit, elsewhere):
    path = RUNS / "performance/result.json"
    if elsewhere == "server":
        backend = {"endpoints": [{"url": "http://gpus.invalid:8000"}]}
        edit(path, settings=read(path)["settings"] | {"backend": backend})
    else:
        edit(path, system=read(path)["system"] | {"cpu": "Z80"})
    outcome = submit("--from-runs submission-runs")
    system = read("submission/open/anonymous/systems/system.json")
    assert system["host_processor_model_name"] == "not stated"
    assert system["hw_notes"].endswith("not known: number_of_nodes, accelerators_per_node")
    assert "host_processor_model_name" in outcome.err


def test_a_gpu_is_listed_unless_the_engine_ran_on_the_cpu(monkeypatch):
    def nvidia_smi(argv, **_):
        assert "--query-gpu=name,memory.total" in argv
        return SimpleNamespace(stdout="NVIDIA H100, 81559\nNVIDIA H100, 81559\n")

    fake = SimpleNamespace(run=nvidia_smi, SubprocessError=subprocess.SubprocessError)
    monkeypatch.setattr(hardware, "subprocess", fake)
    served = hardware.detect_hardware("vllm", {})
    assert served["system_name"] == "2x NVIDIA H100"
    assert served["accelerator_memory_capacity"] == "81559 MiB"
    assert hardware.detect_hardware("local", {"runner": "torch", "device": "cuda"}) == served
    assert hardware.detect_hardware("local", {"runner": "cpu"})["accelerators_per_node"] == "0"


@pytest.mark.parametrize(
    ("options", "types"),
    [
        ({"runner": "cpu", "dtype": "float32"}, "as in the checkpoint"),
        ({"runner": "cpu", "dtype": "bfloat16"}, "bfloat16"),
        ({"runner": "cpu", "quantization": "int8"}, "int8"),
        ({"runner": "torch", "dtype": "float16"}, "float16"),
    ],
)
def test_the_engine_tells_the_type_of_its_weights(finished, submit, options, types):
    for path in RUNS.glob("*/result.json"):
        edit(path, backend="local", settings=read(path)["settings"] | {"backend": options})
    assert submit("--from-runs submission-runs").status == 0
    assert read(RESULT / "measurements.json")["weight_data_types"] == types


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_system_file_is_read_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "box.json"
    path.write_text('{"cooling ": " à eau",\r\n"hw_notes": "", "count": 0}', encoding=encoding)
    assert read_system_file(path) == {"cooling": "à eau", "count": "0"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"cooling": "air",\n}', "line 3"),
        (b'{"cooling": "air", "cooling": "water"}', "'cooling' has two values"),
        (b'{\n"cooling": "\xe0 eau"}', "box.json:2: is not UTF-8"),
        (b'{"number_of_nodes": NaN}', "not valid JSON: Out of range"),
        (b"[]", "must hold one JSON object"),
    ],
)
def test_a_broken_system_file_is_refused(tmp_path, content, message):
    (tmp_path / "box.json").write_bytes(content)
    with pytest.raises(Error, match=message):
        read_system_file(tmp_path / "box.json")


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(SYSTEM_FIELDS), st.text().map(str.strip).filter(bool)))
def test_text_comes_out_of_a_system_file_as_it_went_in(tmp_path_factory, fields):
    path = tmp_path_factory.getbasetemp() / "any-system.json"
    path.write_text(json.dumps(fields, ensure_ascii=False), encoding="utf-8")
    assert read_system_file(path) == fields


# Continuing


def test_finished_runs_are_kept_without_starting_the_backend(finished, submit):
    before = contents(RUNS), contents(RESULT)
    outcome = submit()
    assert (outcome.status, outcome.backend.starts) == (0, 0)
    assert (contents(RUNS), contents(RESULT)) == before
    assert set(plan(outcome).values()) == {"kept, valid"}


@pytest.mark.parametrize(
    ("flags", "again", "cause"),
    [
        ("--min-queries 12", ["performance"], "load"),
        ("--max-new-tokens 12", KINDS, "data"),
        ("--round v6.0", KINDS, "round"),
        ("--stall-timeout 5 --submitter Acme", [], None),
    ],
)
def test_a_changed_flag_repeats_only_the_runs_that_it_bears_on(
    finished, submit, flags, again, cause
):
    runs = plan(submit(f"--dry-run {flags}"))
    for kind in KINDS:
        expected = f"(again: a change of {cause}" if kind in again else "kept"
        assert expected in runs[f"Offline {kind}"]


def test_a_run_whose_logs_are_gone_is_not_kept(finished, submit):
    (RUNS / "accuracy/mlperf_log_accuracy.json").unlink()
    assert "again: its logs are gone" in plan(submit("--dry-run"))["Offline accuracy"]


def test_a_failed_run_stops_it_and_only_the_missing_replies_are_made(finished, submit):
    def refuse_one(request):
        if sample_of(request) == 4:
            raise RequestError("no")

    for folder in ("submission", RUNS / "accuracy", RUNS / "TEST06"):
        shutil.rmtree(folder)
    failed = submit(backend=ScriptedBackend(script=refuse_one))
    assert (failed.status, contents("submission"), (RUNS / "TEST06").exists()) == (1, {}, False)
    assert "A run failed, so the tree was not written" in failed.err
    assert submit("--strict").status == 0
    assert read(RUNS / "accuracy/result.json")["resumed"] == 5


def test_replies_that_were_not_scored_are_not_made_again(finished, submit):
    edit(RUNS / "accuracy/result.json", status="invalid", reasons=[NOT_SCORED], accuracy=None)
    outcome = submit("--retry-invalid --strict")
    assert (outcome.status, outcome.backend.starts) == (0, 0)
    assert plan(outcome)["Offline accuracy"] == "kept, yet to be scored"


@pytest.mark.parametrize(("signum", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_it_continues_after_a_signal(finished, submit, launch, rules, signum, status):
    shutil.rmtree(RUNS / "accuracy")
    timed, rows = contents(RUNS / "performance"), RUNS / "accuracy/requests.jsonl"
    flags = ["--benchmark", rules, "--runs-dir", "submission-runs"]
    harness = launch("-m", "tests.harness.scripted", '{"slots": 1, "ttft_s": 1}', "submit", *flags)
    harness.wait_until(lambda: rows.exists() and "\n" in rows.read_text())
    harness.process.send_signal(signum)
    assert harness.finish(120).status == status
    answered = rows.read_text().count("\n")

    outcome = submit("--strict")
    assert (outcome.status, contents(RUNS / "performance")) == (0, timed)
    assert len(outcome.backend.requests) == 1 + 6 - answered  # One is the warm-up.


def test_two_at_once_are_refused(finished, submit):
    with locked(RUNS.parent, ".lock"):
        outcome = submit()
    assert (outcome.status, "in use by a run that is still going" in outcome.err) == (2, True)


def test_runs_of_two_servers_are_not_mixed(finished, submit):
    edit(RUNS / "performance/result.json", model="another")
    shutil.rmtree(RUNS / "TEST06")
    outcome = submit()
    assert (outcome.status, outcome.backend.requests) == (2, [])
    assert "is a run of another on scripted, and now it would be echo" in outcome.err


def set_backend(kind, backend):
    path = RUNS / kind / "result.json"
    edit(path, settings=read(path)["settings"] | {"backend": backend})


@pytest.mark.parametrize(
    "backend", [{"quantization": "int8"}, {"endpoints": [{"url": "", "quantization": "int8"}]}]
)
def test_a_quantized_speed_is_not_packaged_with_another_accuracy(finished, submit, backend):
    set_backend("performance", backend)
    packaged = submit("--from-runs submission-runs")
    shutil.rmtree(RUNS / "accuracy")
    continued = submit()

    for outcome in (packaged, continued):
        assert (outcome.status, outcome.backend.requests) == (2, [])
        assert "quantization int8" in outcome.err


def test_a_runs_warnings_go_with_it_into_the_tree(finished, submit):
    edit(RUNS / "performance/result.json", warnings=["the reply came in one piece"])
    assert "in Offline performance, the reply came in one piece" in submit().err
    assert "- Warning: the reply came in one piece" in (RESULT / "README.md").read_text()


# Packaging


def test_the_folders_of_run_are_packaged_and_left_as_they_are(run, submit, rules):
    assert run(f"--benchmark {rules} --mode both", into="mine/both").status == 0
    without_test = submit("--from-runs mine")
    assert (without_test.status, "the files of TEST06" in without_test.out) == (1, True)
    assert run(f"--benchmark {rules} --compliance TEST06", into="test").status == 0
    before = contents("mine")
    outcome = submit("--from-runs mine test --strict")
    assert (outcome.status, outcome.backend.starts, contents("mine")) == (0, 0, before)
    log = "mlperf_log_detail.txt"
    assert (RESULT / "performance/run_1" / log).read_bytes() == before[
        Path("both/performance", log)
    ]


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "", "are both Offline performance runs"),
        ({"model": "another"}, "", "Package one model at a time"),
        ({"format": 2}, "", "result.json: has format 2"),
        ({"status": "failed"}, "--round v6.0", "have the seeds of v6.1"),
        ({"status": "failed"}, "--benchmark deepseek-r1", "runs of tiny, not of deepseek-r1"),
        ({"status": "failed"}, "--scenario Server", "holds no run of Server"),
    ],
)
def test_runs_that_do_not_belong_together_are_refused(finished, submit, changes, flags, message):
    shutil.copytree(RUNS / "performance", "other")
    edit("other/result.json", **changes)
    outcome = submit(f"--from-runs submission-runs other --output-dir new {flags}")
    assert (outcome.status, Path("new").exists()) == (2, False)
    assert message in outcome.err


def foretold(outcome):
    return dict(re.findall(r"bound to fail the checker's rule `(.*?)`: (.*)", outcome.err))


def test_the_rules_that_the_flags_fail_are_named_before_the_first_run(submit, rules):
    longer = rules.with_name("longer.toml")
    longer.write_text(rules.read_text().replace("min_duration_s = 0", "min_duration_s = 600"))
    flags = f"--benchmark {longer} --samples 4 --min-duration 0 --min-queries 8 --scorer rouge"
    flags += " --scenario Server"
    dry = submit(f"{flags} --dry-run")
    assert (dry.status, dry.backend.starts) == (0, 0)
    assert foretold(dry) == {
        "sample-count": "--samples 4 gives 4 samples, and the benchmark has 6",
        "duration": "--min-duration 0 is under the benchmark's 600 s",
        "validity": "with --min-queries 8, Server makes 8 requests, "
        "and LoadGen needs at least 459 to trust a p99",
        "accuracy": "--scorer rouge does not measure exact_match",
    }
    made = submit(flags)
    assert made.status == 1 and made.err.rindex("bound to fail") < made.err.index("Run 1 of")
    findings = check_tree(Path("submission"), "v6.1").findings
    assert {each.rule for each in findings if each.level == "error"} >= foretold(made).keys()
    assert "user-conf" not in {each.rule for each in findings}

    Path("user.conf").write_text("*.*.min_duration = 9\n*.*.performance_sample_count_override = 2")
    causes = foretold(submit(f"--benchmark {longer} --dry-run"))
    assert causes["duration"].startswith("min_duration in user.conf is under")
    assert causes["sample-count"].startswith("performance_sample_count_override in user.conf")


def test_a_user_conf_with_another_rate_than_the_run_is_found(submit):
    rates = "*.Offline.target_qps = 12.3456789\n*.SingleStream.target_latency = 0.7777777"
    Path("user.conf").write_text(rates)
    flags = "--scenario Server --scenario SingleStream --strict"
    outcome = submit(f"{flags} --target-qps 1234.5678 --ttft-limit-ms 60000.5")
    assert (outcome.status, foretold(outcome)) == (0, {})
    files = set(Path("submission").rglob("user.conf"))
    for path in files:
        path.write_text(re.sub(r"(target_\w+ = )", r"\g<1>8", path.read_text()))
    findings = check_tree(Path("submission"), "v6.1").findings
    assert {(each.rule, each.path) for each in findings} == {("user-conf", path) for path in files}
    assert len(files) == 3


def test_a_served_name_stays_text_in_the_readme(finished, submit):
    name = "<img src=x onerror=y> [a](b) *c*\n```\n# d"
    for path in RUNS.glob("*/result.json"):
        edit(path, model=name, deviations=[f"the model is {name}"])
    submit(f"--from-runs {RUNS}")
    readme = (RESULT / "README.md").read_text()
    assert r"the model is \<img src=x onerror=y\> \[a\](b) \*c\*\\n\`\`\`\\n\# d" in readme
    assert not re.search(r"(?<!\\)<", readme)
    blocks = readme.split("```")[1::2]
    assert [json.loads(each.removeprefix("json"))["model"] for each in blocks] == [name] * 3
