"""Inference results that the reference client made in place of LoadGen."""

import json

import pytest
import yaml

from loadgen_harness.benchmarks import ROUNDS
from tests.submission_checker.trees import Tree, edit_json, remove, swap, write

SUMMARY, SCORES = "performance/result_summary.json", "accuracy/accuracy_results.json"


def as_the_clients(tree, scenario, entry):
    folder, seeds = tree.results / scenario, ROUNDS["v6.1"]
    for name in ("performance", "accuracy", "user.conf", *tree.benchmark.compliance):
        remove(folder / name)
    runtime = {
        "min_duration_ms": 600_000,
        "dataloader_random_seed": seeds.sample_index_rng_seed,
        "scheduler_random_seed": seeds.schedule_rng_seed,
    }
    pattern = {"type": "poisson" if scenario != "SingleStream" else "agentic_inference"}
    config = {"type": "online", "settings": {"runtime": runtime, "load_pattern": pattern}}
    write(folder / "config.yaml", yaml.safe_dump(config))
    times = {"avg": 2e7, "early_stopping_percentiles": {"90.0": 3e7, "99.0": 4e7}}
    summary = {"n_samples_completed": 20_000, "duration_ns": 7e11, "tps": 987.5, "qps": 7}
    write(folder / SUMMARY, json.dumps(summary | dict.fromkeys(("ttft", "tpot", "latency"), times)))
    entry |= {"total_samples": tree.benchmark.for_accuracy().samples}
    write(folder / SCORES, json.dumps({"accuracy_scores": [entry]}))
    return folder


@pytest.fixture
def tree(tmp_path):
    tree = Tree(tmp_path, version="v6.1")
    as_the_clients(tree, "Server", {"score": 0.82, "output_sequence_lengths": {"avg": 3900}})
    return tree


def test_a_result_of_the_client_stands_beside_loadgens(tree):
    report = tree.check()

    [result] = [each for each in report.results if each.paths.scenario == "Server"]
    assert not report.findings
    assert (result.score.value, result.accuracy["exact_match"]) == (987.5, "82.0000")


@pytest.mark.parametrize(
    ("damage", "level", "rule"),
    [
        (lambda f: swap(f / "config.yaml", "scheduler_random", "other"), "error", "seeds"),
        (lambda f: swap(f / "config.yaml", "600000", "1000"), "error", "duration"),
        (lambda f: swap(f / "config.yaml", "online", "offline"), "error", "scenario"),
        (lambda f: write(f / "config.yaml", "a: ["), "error", "unreadable-file"),
        (lambda f: remove(f / SCORES), "error", "missing-file"),
        (lambda f: write(f / SCORES, '{"accuracy_scores": [3]}'), "error", "unreadable-file"),
        (lambda f: swap(f / SCORES, "4388", "100"), "error", "sample-count"),
        (lambda f: swap(f / SCORES, "0.82", "0.5"), "suspicious", "accuracy"),
        (lambda f: swap(f / SCORES, "3900", "9000"), "suspicious", "accuracy"),
        (lambda f: swap(f / SUMMARY, "40000000.0", "9e9"), "error", "latency"),
        (lambda f: edit_json(f / SUMMARY, tps="fast"), "error", "result"),
        (lambda f: edit_json(f / SUMMARY, duration_ns=1e9), "suspicious", "duration"),
        (lambda f: edit_json(f / SUMMARY, n_samples_failed=1), "suspicious", "validity"),
        (lambda f: write(f / "audit/audit_a.json", '{"passed": false}'), "error", "compliance"),
    ],
)
def test_each_fault_has_its_finding(tree, damage, level, rule):
    damage(tree.server)

    assert tree.findings() == {(level, rule)}


def test_the_vision_benchmark_is_held_to_its_whole_latency(tmp_path):
    tree = Tree(tmp_path, "qwen3-vl-235b-a22b", "v6.1")
    folder = as_the_clients(tree, "Server", {"score": 0.79})
    edit_json(folder / SUMMARY, n_samples_completed=50_000)
    report = tree.check()
    assert not report.findings and 7 in [each.score.value for each in report.results]

    swap(folder / SUMMARY, "40000000.0", "13e9")

    assert tree.findings() == {("error", "latency")}


def test_the_edge_agent_is_scored_by_its_mean_latency_and_by_bfcl(tmp_path):
    tree = Tree(tmp_path, "qwen3.6-27b", "v6.1")
    breakdown = {"overall_accuracy": 86.0, "normalized_single_turn_score": 80.0}
    as_the_clients(tree, "SingleStream", {"score": 0.86, "breakdown": breakdown})

    report = tree.check()

    assert report.results[0].score.value == 20
    assert [each.found for each in report.findings] == ["bfcl_normalized = 80"]
