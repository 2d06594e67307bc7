"""The figures here are those of the official checker, written out."""

import pytest

from loadgen_harness.benchmarks import (
    ROUNDS,
    BenchmarkError,
    SpeculationRule,
    bundled_benchmarks,
    load_benchmark,
    official_benchmarks,
)
from loadgen_harness.benchmarks.loading import _bundled
from loadgen_harness.benchmarks.parsing import check_file
from loadgen_harness.files import read_toml

LLAMA2_LENGTH = {"tokens_per_sample": (265.005, 323.895)}
FIGURES = {
    "deepseek-r1": (
        4388,
        {"Server": (2000, 80), "Interactive": (1500, 15)},
        {"exact_match": 80.544618},
        {"tokens_per_sample": (3497.60466, 4274.85014)},
    ),
    "gpt-oss-120b": (
        6396,
        {"Server": (3000, 80), "Interactive": (2000, 15)},
        {"exact_match": 82.2987},
        {"tokens_per_sample": (None, 10998.9)},
    ),
    "llama2-70b-99": (
        24576,
        {"Server": (2000, 200), "Interactive": (450, 40)},
        {"rouge1": 43.986888, "rouge2": 21.814848, "rougeL": 28.330038},
        LLAMA2_LENGTH,
    ),
    "llama2-70b-99.9": (
        24576,
        {"Server": (2000, 200), "Interactive": (450, 40)},
        {"rouge1": 44.3867688, "rouge2": 22.0131648, "rougeL": 28.5875838},
        LLAMA2_LENGTH,
    ),
    "llama3.1-405b": (
        8313,
        {"Server": (6000, 175), "Interactive": (4500, 80)},
        {"rougeL": 21.449934, "exact_match": 89.232165},
        {"tokens_per_sample": (616.212, 753.148)},
    ),
    "llama3.1-8b": (
        13368,
        {"Server": (2000, 100), "Interactive": (500, 30)},
        {"rouge1": 38.391408, "rouge2": 15.748425, "rougeL": 24.250743, "rougeLsum": 35.43507},
        {"gen_len": (7350879.6, 8984408.4)},
    ),
    "llama3.1-8b-edge": (
        5000,
        {},
        {"rouge1": 38.6694, "rouge2": 15.953553, "rougeL": 24.391125, "rougeLsum": 35.76276},
        {"gen_len": (2746001.7, 3356224.3)},
    ),
    "mixtral-8x7b": (
        15000,
        {"Server": (2000, 200)},
        {"rouge1": 45.142911, "rouge2": 23.119074, "rougeL": 30.156192}
        | {"gsm8k": 72.9234, "mbxp": 59.5584},
        {"tokens_per_sample": (130.356, 160.49)},
    ),
}


@pytest.mark.parametrize("name", FIGURES)
def test_figures(name):
    samples, limits, scores, lengths = FIGURES[name]
    benchmark = load_benchmark(name)

    assert (benchmark.samples, benchmark.min_duration_s) == (samples, 600)
    assert limits == {
        scenario: (rules.ttft_limit_ms, rules.tpot_limit_ms)
        for scenario, rules in benchmark.scenarios.items()
        if rules.ttft_limit_ms
    }
    floors = {metric: least for metric, (least, _) in lengths.items() if least}
    assert benchmark.accuracy_targets == scores | floors
    assert benchmark.accuracy_ceilings == {metric: most for metric, (_, most) in lengths.items()}


def test_what_each_round_has():
    assert {name: FIGURES.keys() - official_benchmarks(name).keys() for name in ROUNDS} == {
        "v5.1": {"gpt-oss-120b"},
        "v6.0": set(),
        "v6.1": {"llama2-70b-99", "llama3.1-405b", "mixtral-8x7b"},
    }
    official = [each for each in bundled_benchmarks() if each.official]
    assert [each.name for each in official if not each.reference_client] == [
        *FIGURES,
        "qwen3-vl-235b-a22b",
        "whisper",
    ]


def test_the_default_round_is_the_newest_that_has_the_benchmark():
    rounds = [load_benchmark(name).round for name in ("mixtral-8x7b", "deepseek-r1")]
    assert rounds == ["v6.0", "v6.1"]
    with pytest.raises(BenchmarkError, match=r"`6\.0` is not a round; did you mean `v6\.0`"):
        load_benchmark("deepseek-r1", "6.0")


@pytest.mark.parametrize(
    ("name", "round", "required"),
    [
        ("deepseek-r1", "v5.1", (("Offline",), ("Server",))),
        ("deepseek-r1", "v6.0", (("Offline",), ("Server", "Interactive"))),
        ("mixtral-8x7b", "v6.0", (("Offline",), ("Server",))),
        ("llama3.1-8b-edge", "v6.1", (("Offline",), ("SingleStream",))),
        ("smollm2-135m", "v6.1", (("Offline",),)),
    ],
)
def test_required_scenarios(name, round, required):
    assert load_benchmark(name, round).required_scenarios == required


def test_where_speculation_is_allowed():
    deepseek = SpeculationRule(head="deepseek-ai/DeepSeek-R1", steps=3)
    eagle = SpeculationRule(head="nvidia/gpt-oss-120b-Eagle3-long-context", steps=3)
    assert {
        (round, name, scenario): rules.speculation
        for round in ROUNDS
        for name, benchmark in official_benchmarks(round).items()
        for scenario, rules in benchmark.scenarios.items()
        if rules.speculation
    } == {
        ("v6.0", "deepseek-r1", "Interactive"): deepseek,
        ("v6.1", "deepseek-r1", "Interactive"): deepseek,
        ("v6.1", "gpt-oss-120b", "Interactive"): eagle,
    }


def test_compliance_tests():
    tests = {each.name: list(each.compliance) for each in bundled_benchmarks() if not each.agentic}
    assert tests.pop("llama3.1-8b-edge") == []
    assert tests.pop("gpt-oss-120b") == ["TEST07", "TEST09"]
    assert (tests.pop("qwen3-vl-235b-a22b"), tests.pop("whisper")) == ([], ["TEST01"])
    assert all(names == ["TEST06"] for names in tests.values())

    score, length = load_benchmark("gpt-oss-120b").compliance.values()
    assert (score.min_queries, score.logged_samples, score.min_score) == (990, 990, 60.698)
    assert (length.min_output_tokens, length.max_output_tokens) == (1150.38, 1406.02)


def test_gpt_oss_has_other_data_for_each_kind_of_run():
    benchmark = load_benchmark("gpt-oss-120b")
    kinds = benchmark.for_accuracy(), benchmark.for_test("TEST07"), benchmark.for_test("TEST09")
    assert [(each.dataset, each.samples, each.max_new_tokens) for each in kinds] == [
        ("acc/acc_eval_ref.parquet", 4395, 32768),
        ("acc/acc_eval_compliance_gpqa.parquet", 990, 10000),
        ("perf/perf_eval_ref.parquet", 6396, 10000),
    ]


@pytest.mark.parametrize(
    ("spelling", "name", "loadgen_key"),
    [
        ("llama3_1-8b-edge", "llama3.1-8b-edge", "llama3_1-8b-edge"),
        ("Llama3.1-405B", "llama3.1-405b", "llama3_1-405b"),
        ("llama2-70b", "llama2-70b-99.9", "llama2-70b"),
    ],
)
def test_other_spellings(spelling, name, loadgen_key):
    benchmark = load_benchmark(spelling)
    assert (benchmark.name, benchmark.loadgen_key) == (name, loadgen_key)


@pytest.mark.parametrize(
    ("name", "model", "is_it"),
    [
        ("llama3.1-8b", "meta-llama/Meta-Llama-3.1-8B-Instruct", True),
        ("llama3.1-8b-edge", "/models/Llama-3.1-8B-Instruct-quantized.w4a16/", True),
        ("llama3.1-8b", "meta-llama/Llama-3.1-8B", False),
        ("llama3.1-8b", "meta-llama/Llama-3.1-70B-Instruct", False),
        ("deepseek-r1", "nvidia/DeepSeek-R1-NVFP4", True),
        ("deepseek-r1", "/hub/models--deepseek-ai--DeepSeek-R1/snapshots/56d4", True),
        ("deepseek-r1", "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", False),
        ("deepseek-r1", "deepseek-ai/DeepSeek-R1-0528", False),
        ("deepseek-r1", "/models/deepseek-ai-DeepSeek-R1", True),
        ("llama3.1-8b", "/models/nvidia_Llama-3_1-8B-Instruct-FP8", True),
        ("llama3.1-8b", "/models/meta-llama-Meta-Llama-3.1-8B-Instruct", True),
        ("llama3.1-8b", "someone/Tuned-Meta-Llama-3.1-8B-Instruct", False),
        ("llama3.1-8b", "/models/amd-Llama-3.1-8B-Instruct-FP8-KV", True),
        ("gpt-oss-120b", "/models/tiny_random_gpt-oss-120b", False),
        ("gpt-oss-120b", "someone/tiny-random-gpt-oss-120b", False),
        ("deepseek-r1", "/work/deepseek-r1/models/tiny", False),
        ("smollm2-135m", "someone/SmolLM2-135M-Instruct", False),
    ],
)
def test_copies_of_the_model(name, model, is_it):
    assert load_benchmark(name).is_model(model) is is_it


@pytest.mark.parametrize("file", _bundled().values(), ids=list(_bundled()))
def test_a_bundled_file_passes_the_checks_that_loading_it_skips(file):
    checked, trusted = (check_file(read_toml(file), trusted=each) for each in (False, True))
    assert repr(checked) == repr(trusted)
