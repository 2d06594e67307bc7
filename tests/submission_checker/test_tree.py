import csv
import io
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen_harness.benchmarks import ROUNDS, official_benchmarks
from submission_checker import reports
from submission_checker.accuracy import write_truncated
from submission_checker.findings import Rule
from submission_checker.reports import as_csv
from submission_checker.tree import check_tree
from tests.submission_checker.breakages import BREAKAGES, LOG06
from tests.submission_checker.trees import (
    DETAIL,
    REPLIES,
    TPOT,
    Tree,
    edit_json,
    edit_run,
    remove,
    reply_log,
    swap,
    write,
)

PROJECT = Path(__file__).parents[2]
PUBLISHED = PROJECT.parent / "shared/submissions"
OWN = """format = 1
extends = "smollm2-135m"
samples = 8
min_duration_s = 1
scenarios.Server.tpot_limit_ms = 12
"""


def rows(report):
    return list(csv.DictReader(io.StringIO(as_csv(report))))


@pytest.mark.parametrize(
    ("version", "name"), [(v, name) for v in ROUNDS for name in official_benchmarks(v)]
)
def test_a_valid_tree_has_no_findings(tmp_path, version, name):
    tree = Tree(tmp_path, name, version)
    report = tree.check()
    assert report.findings == []
    assert {row["Scenario"] for row in rows(report)} == set(tree.benchmark.scenarios)


@pytest.mark.parametrize("breakage", BREAKAGES, ids=lambda breakage: breakage.name)
def test_a_breakage_is_found_by_its_rule_and_no_other(tmp_path, breakage):
    tree = Tree(tmp_path, **breakage.tree)
    breakage.apply(tree)
    report = tree.check()
    assert {(f.level, f.rule) for f in report.findings} == {(breakage.level, breakage.rule)}
    assert all(f.found and f.expected and f.remedy for f in report.findings)
    assert report.passed() == (breakage.level == "suspicious")
    assert not report.passed(strict=True)


def test_every_rule_is_tested_and_documented():
    of_bundles = {Rule.ENDPOINTS, Rule.STEADY_STATE}  # test_pareto_client.py breaks these.
    assert {breakage.rule for breakage in BREAKAGES} == set(Rule) - {Rule.POWER} - of_bundles
    manual = (PROJECT / "docs/submitting.md").read_text()
    assert set(re.findall(r"^\| `([a-z-]+)` \|", manual, re.MULTILINE)) >= set(Rule)


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs ../shared/submissions")
@pytest.mark.parametrize(
    ("name", "suspicious"),
    [("nvidia-llama3.1-405b", []), ("google-deepseek-r1", [("an empty log", f"Server/{LOG06}")])],
)
def test_published_trees_give_the_official_rows(monkeypatch, name, suspicious):
    monkeypatch.chdir(PUBLISHED / name / "tree")
    report = check_tree(Path(), "v6.0")
    assert report.passed()
    assert rows(report) == json.loads((PUBLISHED / name / "expected.json").read_text())["rows"]
    assert [(f.found, "/".join(f.path.parts[-4:])) for f in report.findings] == suspicious
    assert report.passed(strict=True) == (not suspicious)


def test_all_faults_are_found_in_one_pass_and_void_only_their_results(tmp_path):
    tree = Tree(tmp_path)
    edit_run(tree.performance, {TPOT: 90_000_000}, effective_min_duration_ms=10)
    swap(tree.accuracy / "accuracy.txt", "3515.0927", "4400")
    remove(tree.interactive / "TEST06")
    report = tree.check()
    assert [(f.rule, f.found, f.expected) for f in report.findings] == [
        ("compliance", "no such folder", "the files of TEST06"),
        ("duration", "effective_min_duration_ms = 10", "600000 or more"),
        ("latency", "p99 TPOT = 90 ms", "under 80 ms in Server"),
        ("output-length", "tokens_per_sample = 4400", "at least 3497.60466 and at most 4274.85014"),
    ]
    assert [row["Scenario"] for row in rows(report)] == ["Offline"]
    edit_json(tree.system, cooling="")
    assert rows(tree.check()) == []


def test_the_seeds_of_another_round_name_it(tmp_path):
    Tree(tmp_path, version="v6.0")
    remedies = [f.remedy for f in check_tree(tmp_path, "v6.1").findings if f.rule == "seeds"]
    assert remedies and all("--version v6.0" in remedy for remedy in remedies)


@pytest.mark.parametrize("value", ["3497.60466", "3900", "4274.85014"])
def test_the_bounds_of_a_band_pass(tmp_path, value):
    tree = Tree(tmp_path)
    swap(tree.accuracy / "accuracy.txt", "3515.0927", value)
    assert tree.findings() == set()


def test_other_harnesses_habits_pass(tmp_path):
    tree = Tree(tmp_path, "llama3.1-8b")
    write(tree.server / LOG06, reply_log(([7, 8, 9], [7, 8], 3), kind="q"))
    write(tmp_path / "README.md", "Ours.")
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        write(path, path.read_bytes().replace(b"\n", b"\r\n"))
    tree.server.rename(tree.results / "server")
    tree.results.rename(tree.results.with_name("llama3_1-8b"))
    assert tree.findings() == set()
    assert {row["MlperfModel"] for row in rows(tree.check())} == {"llama3.1-8b"}


def test_the_open_division_maps_names_and_waives_targets_and_tests(tmp_path):
    tree = Tree(tmp_path, division="open", scenarios=["Server"])
    swap(tree.accuracy / "accuracy.txt", "80.9473", "12.5")
    remove(tree.server / "TEST06")
    tree.results.rename(tree.results.with_name("pruned"))
    write(tree.top / "model_mapping.json", '{"pruned": "deepseek-r1"}')
    write(tree.results.with_name("pruned") / "MultiStream/anything", "")
    assert tree.findings() == {("not checked", "scenario")}
    [row] = rows(tree.check())
    assert (row["Model"], row["MlperfModel"]) == ("pruned", "deepseek-r1")
    assert row["Accuracy"] == "exact_match: 12.5  TOKENS_PER_SAMPLE: 3515.0927"


def test_an_edge_system_may_infer_offline_from_single_stream(tmp_path):
    tree = Tree(tmp_path, "llama3.1-8b-edge")
    shutil.copytree(tree.results / "SingleStream", tree.offline, dirs_exist_ok=True)
    assert tree.findings() == set()
    assert [(row["Result"], row["Units"], row["inferred"]) for row in rows(tree.check())] == [
        ("0.25", "Samples/s", "1"),
        ("4000.0", "Latency (ms)", "0"),
    ]


def test_the_default_benchmark_is_held_to_its_own_rules(tmp_path):
    tree = Tree(tmp_path, "smollm2-135m", "v6.1", "open")
    assert tree.findings() == set()
    assert "own rules" in reports.as_text(tree.check())
    write(tree.accuracy / "accuracy.txt", f"'exact_match': 1.0\nhash={'0' * 64}\n")
    remove(tree.server / "TEST06")
    remove(tree.offline)
    assert tree.findings() == {("error", rule) for rule in ("accuracy", "compliance", "scenario")}


def test_a_users_benchmark_is_held_to_the_definition_in_the_tree(tmp_path):
    write(tmp_path / "mine.toml", OWN)
    tree = Tree(tmp_path / "tree", tmp_path / "mine.toml", "v6.1", "open")
    [finding] = tree.check().findings
    assert "src/mine/benchmark.toml" in finding.remedy
    write(tree.source / "mine/benchmark.toml", OWN)
    assert tree.findings() == set()
    assert {row["MlperfModel"] for row in rows(tree.check())} == {"mine"}
    edit_run(tree.performance, {TPOT: 13_000_000})
    assert tree.findings() == {("error", "latency")}
    write(tree.source / "mine/benchmark.toml", OWN + "smaples = 3\n")
    [finding] = tree.check().findings
    assert finding.path.name == "benchmark.toml" and "smaples" in finding.found


def test_a_log_left_whole_must_match_its_hash(tmp_path):
    write(tmp_path / "mine.toml", OWN)
    tree = Tree(tmp_path / "tree", tmp_path / "mine.toml", "v6.1", "open")
    write(tree.source / "mine/benchmark.toml", OWN)
    write(tmp_path / "log", reply_log(*[([7, 8], [7], 2)] * 8))
    scores = (tree.accuracy / "accuracy.txt").read_text().partition("hash=")[0]
    write_truncated(tmp_path / "log", scores, tree.accuracy)
    assert tree.findings() == set()
    swap(tree.accuracy / REPLIES, "08", "09")
    assert tree.findings() == {("suspicious", "hash")}


def test_what_is_not_ours_is_listed_as_not_checked(tmp_path):
    tree = Tree(tmp_path, version="v6.1")
    for name in ("resnet50", "e2e-rag-qna", "qwen3.6-27b"):
        write(tree.results.with_name(name) / "Offline/anything", "")
    write(tree.server / "performance/power/server.log", "")
    report = tree.check()
    assert report.passed(strict=True)
    assert [f.level for f in report.findings] == ["not checked"] * 4
    assert [(r["Scenario"], r["has_power"]) for r in rows(report)] == [
        ("Interactive", "False"),
        ("Offline", "False"),
        ("Server", "True"),
    ]


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    root = tmp_path_factory.mktemp("trees")
    Tree(root, "gpt-oss-120b", scenarios=["Offline", "Server"])
    return Tree(root, "deepseek-r1", scenarios=["Offline", "Server"])


def render(tree):
    report = tree.check()
    for form in (reports.as_text, reports.as_json, reports.as_junit, reports.as_annotations):
        form(report).encode()
    as_csv(report)
    return report


def test_no_file_can_be_replaced_by_a_pipe_unnoticed(trees):
    for path in sorted(filter(Path.is_file, trees.server.rglob("*"))):
        content = path.read_bytes()
        path.unlink()
        os.mkfifo(path)
        assert [finding.path for finding in render(trees).findings] == [path]
        path.unlink()
        write(path, content)


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=4) | st.sampled_from([-1, 10**400]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_no_damage_gives_a_traceback(trees, data):
    files = sorted(filter(Path.is_file, trees.root.rglob("*")))
    path = data.draw(
        st.sampled_from([trees.system, trees.performance / DETAIL]) | st.sampled_from(files)
    )
    content = path.read_bytes()
    values = list(re.finditer(rb'(?<=": )("[^"]*"|[\w.]+)', content))
    if values and data.draw(st.booleans()):
        (start, end), patch = data.draw(st.sampled_from(values)).span(), data.draw(VALUES)
        patch = json.dumps(patch).encode()
    else:
        start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(content))] * 2)))
        patch = data.draw(st.binary(max_size=8) | st.just(b"[" * 100_000))
    try:
        write(path, content[:start] + patch + content[end:])
        assert len(render(trees).results) == 4
    finally:
        write(path, content)


def test_lines_that_loadgen_would_not_apply_are_not_held_against_the_log(tmp_path):
    tree = Tree(tmp_path)
    others = ("*.Offline", "llama2-70b.Server", "deepseek-r1-interactive.Server", "deepseek-r1.*")
    lines = [*(f"{each}.target_qps = 9" for each in others), "*.Server.target_qps = 2.5000001"]
    write(tree.server / "user.conf", "\n".join([*lines, "*.*.min_duration = 0x927C0"]))
    assert tree.check().findings == []


KEY = "Zq7" + "x4Lm9Tb2" * 4


@pytest.mark.parametrize(
    "text",
    [
        *("sk-{}", "sk-proj-{}", "hf_{}", "ghp_{}", "Authorization: Bearer {}"),
        *("export OPENAI_API_KEY={}", "HF_TOKEN='{}'", "x-api-key: {}", "--api-key {}"),
        *(
            '{{"api_keys": [\n  "{}"]}}',
            '{{"auth": {{"bearer": "{}"}}}}',
            r'"{{\"token\": \"{}\"}}"',
        ),
        *("https://me:{}@example.com/v1", "https://example.com/v1?code={}", "password = {}"),
    ],
)
def test_a_key_is_reported_and_never_shown(tmp_path, text):
    tree = Tree(tmp_path)
    paths = {tree.source / "deep/.env", tree.server / "user.conf", tmp_path / "README.md"}
    for path in paths:
        write(path, f"\n\n{text.format(KEY)}\n")
    report = tree.check()
    found = {each.path: each.found for each in report.findings if each.rule == "secret"}
    assert found.keys() == paths
    assert all(each.endswith("on line 3") for each in found.values())
    assert KEY[3:11] not in reports.as_text(report) + reports.as_json(report)


def test_hashes_placeholders_and_code_are_not_keys(tmp_path):
    tree = Tree(tmp_path)
    lines = [
        f'"dataset_sha256": "{"0a" * 32}", "key": "result_99_percentile"',
        '"eos_token": "token_128001"',
        "--api-key $KEY --api-key YOUR_API_KEY, Authorization: Bearer <token>, api_key=EMPTY",
        "token = tokens_int32[0]; api_key = config_v2.key; hf_hub_download_with_retries(x)",
        "https://example.com:8000/v1?api-version=2024-06-01, task-0123456789abcdef0123456789",
    ]
    write(tree.source / "notes.txt", "\n".join(lines))
    assert tree.check().findings == []
