"""MLPerf's benchmarks, on small files in their own columns, with a backend that echoes."""

import gzip
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
import pytest

from harness.cli import commands
from loadgen_harness.benchmarks import load_benchmark
from loadgen_harness.errors import SetupError
from tests.harness.scripted import ScriptedBackend

TEXTS = ["w20 w21 w22", "w30 w31 w32 w33"]
IDS = [[1, 20, 21, 22, 3], [1, 30, 31, 32, 33, 3]]
LLAMA = {"input": TEXTS, "tok_input": IDS, "output": TEXTS}
QUESTIONS = {"dataset": ["gpqa", "mmlu_pro"], "ground_truth": ["A", "B"]}
FILES = {
    "deepseek-r1": {"text_input": TEXTS, "tok_input": [[9], [9]], **QUESTIONS},
    "gpt-oss-120b": {"input_tokens": IDS, **QUESTIONS},
    "llama2-70b-99": {**LLAMA, "question": ["w9", "w9"]},
    "llama2-70b-99.9": LLAMA,
    "llama3.1-405b": {**LLAMA, "gt_output": TEXTS, "metric": ["rouge", "qa_em"]},
    "llama3.1-8b": {**LLAMA, "instruction": [{"llama": "w9 {input}"}] * 2},
    "llama3.1-8b-edge": LLAMA,
    "mixtral-8x7b": {**LLAMA, "gt_output": [TEXTS[0], "33"], "dataset": ["OpenOrca", "GSM8K"]},
}
SCORES = {
    "deepseek-r1": "{'exact_match': 0.0, 'tokens_per_sample': 4.5, 'num-samples': 2}",
    "gpt-oss-120b": "'exact_match': 0.0",
    "llama2-70b-99": "{'rouge1': 100.0,",
    "llama2-70b-99.9": "{'rouge1': 100.0,",
    "llama3.1-405b": "{'rougeL': 100.0, 'exact_match': 100.0,",
    "llama3.1-8b": "{'rouge1': '100.0',",
    "llama3.1-8b-edge": "{'rouge1': '100.0',",
    "mixtral-8x7b": "'rougeLsum': 100.0, 'gsm8k': 100.0,",
}


def save(path, columns):
    frame, path = pd.DataFrame(columns), Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json":
        frame.to_json(path, orient="records")
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_pickle(path)


ADAPTIVE, OWN_HEAD = {"speculative_steps": None}, {"draft_head": "heads/mine"}
DRAFTS_FEWER = "the engine drafts fewer tokens in a larger batch, which --speculative-steps 3 stops"


@dataclass
class Speculating(ScriptedBackend):
    steps: int = 3
    settings: dict = field(default_factory=dict)

    async def start(self):
        info = await super().start()
        return replace(info, speculative_steps=self.steps, settings=self.settings)


@pytest.fixture
def official(run, benchmark_file):
    """The benchmark's own model by name, with the tiny tokenizer."""

    def official(name, flags="", backend=None, *, columns=None):
        benchmark = load_benchmark(name)
        for file in {benchmark.dataset, benchmark.for_accuracy().dataset}:
            if columns is not False:
                save(file, columns or FILES[name])
        common = f"--benchmark {name} --tokenizer {benchmark_file.parent / 'model'}"
        return run(f"{common} {flags}", backend or ScriptedBackend(context_length=10**5))

    return official


@pytest.mark.parametrize("name", FILES)
def test_each_runs_and_is_scored_as_its_own_script_would(official, name):
    backend = ScriptedBackend(context_length=10**5)
    outcome = official(name, "--accuracy", backend)

    assert outcome.status == 0, outcome.err
    assert SCORES[name] in (outcome.folder / "accuracy.txt").read_text()
    assert {tuple(request.input_ids) for request in backend.requests} == set(map(tuple, IDS))
    defined = load_benchmark(name).for_accuracy()
    assert backend.requests[-1].max_new_tokens == defined.max_new_tokens
    assert backend.requests[-1].temperature == defined.sampling.temperature
    assert backend.requests[-1].min_new_tokens >= defined.sampling.min_new_tokens
    assert outcome.result["deviations"][1:] == [f"the sample count is 2, not {defined.samples}"]


def test_gpt_oss_has_its_own_data_and_limit_in_each_mode(official):
    save("download/gpt-oss/perf/perf_eval_ref.parquet", {"input_tokens": IDS[:1]})
    save("download/gpt-oss/acc/acc_eval_ref.parquet", FILES["gpt-oss-120b"])
    backend = ScriptedBackend(context_length=10**5)
    flags = "--mode both --min-duration 0 --dataset download"
    outcome = official("gpt-oss-120b", flags, backend, columns=False)

    assert outcome.status == 0, outcome.err
    settings = [(outcome / mode).result["settings"] for mode in ("performance", "accuracy")]
    assert [(each["samples"], each["max_new_tokens"]) for each in settings] == [
        (1, 10000),
        (2, 32768),
    ]
    assert not any("data set" in text for text in (outcome / "performance").result["deviations"])
    assert (len((outcome / "accuracy").rows), backend.requests[-1].max_new_tokens) == (2, 32768)


def test_a_context_too_short_for_the_second_mode_is_found_before_the_first(official):
    backend = ScriptedBackend(context_length=20000)
    outcome = official("gpt-oss-120b", "--mode both --min-duration 0", backend)

    assert (outcome.status, backend.requests) == (2, [])
    assert "32774" in outcome.err


def test_a_whole_renamed_file_is_official_and_held_to_both_bounds(official):
    save("renamed.json", {key: values * 2500 for key, values in LLAMA.items()})
    outcome = official("llama3.1-8b-edge", "--accuracy --dataset renamed.json", columns=False)

    assert outcome.status == 1
    assert [text.split()[1] for text in outcome.result["deviations"]] == ["tokenizer"]
    assert outcome.result["settings"]["accuracy_ceilings"] == {"gen_len": 3356224.3}
    assert "gen_len is 65000" in outcome.reasons


def test_the_official_name_does_not_make_a_file_official(official):
    outcome = official("llama3.1-8b", "--accuracy", columns={"input": TEXTS, "output": TEXTS})
    assert outcome.result["deviations"][-1].endswith("not MLCommons' cnn_eval.json")


def test_a_stand_in_is_sent_the_text_in_the_prompt_format(official):
    backend = ScriptedBackend()
    foreign = {**LLAMA, "tok_input": [[128000, 9370], [128000, 553]]}
    outcome = official("llama3.1-8b", "--accuracy --skip-samples 1", backend, columns=foreign)

    assert "sending the text" in outcome.err
    assert {tuple(request.input_ids) for request in backend.requests} == {
        (*[0] * 18, 30, 31, 32, 33, 0)
    }
    assert "the data starts at row 2, not 1" in outcome.result["deviations"]


@pytest.fixture
def prepare(command, benchmark_file):
    def prepare(flags):
        model = benchmark_file.parent / "model"
        return command("prepare", "--model", model, "--output", "ready.jsonl", *flags.split())

    return prepare


def prepared():
    return [json.loads(line) for line in Path("ready.jsonl").read_text().splitlines()]


def test_the_official_prompts_are_sent_whole_unless_a_flag_bounds_them(prepare):
    save("cnn_eval.json", {"tok_input": [[20] * 2500, [21] * 2048], "output": TEXTS})
    assert prepare("--benchmark llama3.1-8b").status == 0
    assert len(prepared()[0]["input_ids"]) == 2500
    assert prepare("--benchmark llama3.1-8b --overlong skip").status == 0
    assert len(prepared()[0]["input_ids"]) == 2048
    assert prepare("--benchmark llama3.1-8b --max-input-tokens 2499").status == 2
    Path("cnn_eval.json").rename("mine.json")
    assert prepare("--benchmark llama3.1-8b --dataset mine.json").status == 2


def test_a_file_in_other_columns_is_read_by_the_usual_names(prepare):
    Path("mine.csv").write_text("Question,Answer,Story\nw20 w21,007,w40\n")
    assert prepare("--benchmark deepseek-r1 --dataset mine.csv").status == 0
    assert prepared() == [{"input_ids": [1, 20, 21, 3], "reference": "007"}]
    assert prepare("--benchmark llama3.1-8b --dataset mine.csv --prompt-column Story").status == 0
    assert prepared()[0]["input_ids"][-2:] == [40, 0]


def test_a_gzipped_download_is_found_under_data(prepare):
    file = Path("data/open_orca", load_benchmark("llama2-70b").dataset)
    save(file, LLAMA)
    Path(f"{file}.gz").write_bytes(gzip.compress(file.read_bytes()))
    file.unlink()
    assert prepare("--benchmark llama2-70b").status == 0
    assert [row["input_ids"] for row in prepared()] == IDS


@pytest.mark.parametrize("flags", ["", "--dataset .", "--dataset absent.pkl"])
def test_a_missing_file_comes_with_where_to_get_it(official, flags):
    outcome = official("deepseek-r1", flags, columns=False)
    assert outcome.status == 2
    assert "mlcommons-storage.org/metadata/deepseek-r1-datasets-fp8-eval.uri" in outcome.err


MBXP = {**LLAMA, "gt_output": ["assert True"] * 2, "dataset": ["MBXP"] * 2}
LIVECODEBENCH = {"text_input": TEXTS, "dataset": ["livecodebench"] * 2, "ground_truth": ["1", "2"]}


@pytest.mark.parametrize(
    ("name", "columns", "flags", "complaint"),
    [
        ("mixtral-8x7b", {**MBXP, "id": ["python_f"] * 2}, "", "--allow-code-execution"),
        ("mixtral-8x7b", {**MBXP, "id": ["ruby_f"] * 2}, "--allow-code-execution", "ruby"),
        ("deepseek-r1", LIVECODEBENCH, "--allow-code-execution", "--livecodebench-tests"),
        ("deepseek-r1", {**LIVECODEBENCH, "dataset": ["poems"] * 2}, "", "--scorer"),
        ("deepseek-r1", None, "--scorer rogue", "no scorer `rogue`"),
    ],
)
def test_a_run_that_could_not_be_scored_does_not_start(
    official, monkeypatch, tmp_path, name, columns, flags, complaint
):
    for variable in ("PATH", "HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path))
    backend = ScriptedBackend()
    outcome = official(name, f"--mode both {flags}", backend, columns=columns)

    assert (outcome.status, backend.starts, outcome.folder.exists()) == (2, 0, False)
    assert complaint in outcome.err


def test_a_performance_run_needs_no_leave_to_run_code(official):
    assert official("deepseek-r1", "--min-duration 0", columns=LIVECODEBENCH).status == 0


@pytest.mark.parametrize(
    ("name", "flags", "options", "expected"),
    [
        ("deepseek-r1", "--scenario Interactive", {"settings": {"speculative_steps": 3}}, []),
        ("deepseek-r1", "--scenario Interactive", {"settings": {"endpoints": [{}]}}, []),
        ("deepseek-r1", "--scenario Interactive", {"settings": ADAPTIVE}, [DRAFTS_FEWER]),
        (
            "deepseek-r1",
            "--scenario Interactive",
            {"settings": {"endpoints": [OWN_HEAD, OWN_HEAD | ADAPTIVE]}},
            [DRAFTS_FEWER, "the draft head is heads/mine, not deepseek-ai/DeepSeek-R1"],
        ),
        (
            "deepseek-r1",
            "--scenario Interactive",
            {"steps": 2, "settings": OWN_HEAD},
            [
                "the number of speculative steps is 2, not 3",
                "the draft head is heads/mine, not deepseek-ai/DeepSeek-R1",
            ],
        ),
        (
            "gpt-oss-120b",
            "--scenario Interactive --round v6.0",
            {},
            ["speculative decoding is not allowed in gpt-oss-120b Interactive in v6.0"],
        ),
        (
            "deepseek-r1",
            "--scenario Interactive --round v5.1",
            {"steps": 0},
            ["deepseek-r1 has no Interactive scenario in v5.1"],
        ),
        (
            "mixtral-8x7b",
            "--scenario Server --round v6.1",
            {"steps": 0},
            ["mixtral-8x7b is not a benchmark of v6.1"],
        ),
    ],
)
def test_departures_from_the_rounds_rules(official, name, flags, options, expected):
    backend = Speculating(context_length=10**5, **options)
    outcome = official(name, f"--accuracy --target-qps 500 {flags}", backend)
    assert outcome.result["deviations"][2:] == expected


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("", (0, None)),
        ("--speculative-steps 2", (2, None)),
        ("--prompt-lookup", (None, 0)),
        ("--draft-tree 8", (None, 8)),
        ("--scenario Interactive --target-qps 1", (None, 0)),
        ("--url http://127.0.0.1:1", (None, None)),
    ],
)
def test_the_engine_speculates_by_the_rules_unless_told(command, monkeypatch, flags, steps):
    def stop(plan):
        raise SetupError(f"{plan.spec.speculative_steps, plan.spec.draft_tree} steps")

    monkeypatch.setattr(commands, "make_backend", stop)
    save("rows.pkl", FILES["deepseek-r1"])
    outcome = command("run", "--benchmark", "deepseek-r1", "--dataset", "rows.pkl", *flags.split())
    assert f"error: {steps} steps" in outcome.err


def test_the_list(command):
    assert [line.split()[0] for line in command("benchmarks").out.splitlines()[1:10]] == [
        "smollm2-135m",
        *FILES,
    ]
    assert "mixtral" not in command("benchmarks", "--round", "v6.1").out


def test_one_in_full(command, benchmark_file):
    shown = " ".join(command("benchmarks", "gpt-oss-120b").out.split())
    for fact in (
        "for accuracy acc/acc_eval_ref.parquet: 4,395 samples",
        "Interactive p99 TTFT 2000 ms; p99 TPOT 15 ms; may speculate 3 steps",
        "exact_match at least 82.2987 (99% of 83.13)",
        "mean reply 1150.38 to 1406.02 tokens",
    ):
        assert fact in shown
    assert "may speculate" not in command("benchmarks", "gpt-oss-120b", "--round", "v6.0").out
    assert "not an MLPerf benchmark" in command("benchmarks", benchmark_file).out
    assert "did you mean `deepseek-r1`" in command("benchmarks", "deepseek").err
