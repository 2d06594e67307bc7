import ast
import json
import os
import struct
import subprocess
import sys
from dataclasses import replace

import pytest

from accuracy.cli import main
from accuracy.output import format_score
from accuracy.sources.run import score_run
from dataset import Sample, load_tokenizer, write_samples
from loadgen_harness.benchmarks import DEFAULT_BENCHMARK, load_benchmark
from loadgen_harness.findings import NOT_SCORED

MODEL = load_benchmark(DEFAULT_BENCHMARK).model
SAMPLES = [
    Sample((1,), "Paris"),
    Sample((1,), "It is Rome.", key_phrase="Rome"),
    Sample((1,), "3.5"),
    Sample((1,), "Oslo"),
]
REPLIES = [(3, "oslo."), (0, "Paris"), (2, "35"), (1, "It is Rome.")]


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(MODEL)


@pytest.fixture
def make_run(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("accuracy.sources.run.load_tokenizer", lambda *_: tokenizer)

    def entry(index, text):
        ids = (tokenizer.encode(text) + [tokenizer.eos_token_id] * 10)[:10]
        return {"qsl_idx": index, "data": struct.pack("<10i", *ids).hex().upper()}

    def make_run(samples=SAMPLES, replies=REPLIES, targets=None, more=(), **changes):
        folder = tmp_path / "accuracy"
        write_samples(samples, folder / "samples.jsonl")
        log = [entry(*reply) for reply in replies]
        (folder / "mlperf_log_accuracy.json").write_text(json.dumps(log))
        settings = {"tokenizer": MODEL, "accuracy_targets": targets or {}, **dict(more)}
        result = {"format": 1, "mode": "accuracy", "status": "valid", "settings": settings}
        (folder / "result.json").write_text(json.dumps(result | changes))
        return folder

    return make_run


def test_accuracy_txt_is_in_the_official_format(make_run):
    folder = make_run()
    score = score_run(folder)
    text = (folder / "accuracy.txt").read_text()
    assert text == (
        "\nResults\n\n{'exact_match': 75.0, 'rouge1': 75.0, 'rouge2': 25.0, 'rougeL': 75.0, "
        "'rougeLsum': 75.0, 'gen_len': 23, 'gen_num': 4, 'gen_tok_len': 40, "
        "'tokens_per_sample': 10.0}\n"
    )
    assert ast.literal_eval(text.splitlines()[-1]) == score.metrics
    assert score.problems == []


def test_scoring_again_brings_result_json_up_to_date(make_run):
    def result(**run):
        folder = make_run(**run)
        score_run(folder)
        saved = (folder / "result.json").read_text()
        score_run(folder)
        assert (folder / "result.json").read_text() == saved
        found = json.loads(saved)
        return found["status"], found.get("reasons"), found.get("accuracy", {}).get("exact_match")

    assert result(status="invalid", reasons=[NOT_SCORED]) == ("valid", [], 75)
    logged = "LoadGen logged an error: x"
    assert result(
        status="invalid", reasons=[logged, "scoring failed: y"], targets={"exact_match": 80}
    ) == ("invalid", [logged, "exact_match is 75, below its target of 80"], 75)
    assert result(status="failed", reasons=["z"]) == ("failed", ["z"], None)


def test_a_label_that_only_resembles_a_task_is_scored_as_text(make_run):
    samples = [Sample((1,), "18", task=label) for label in ("GSM8K", "HumanEval")]
    folder = make_run(samples, [(0, "It is 18."), (1, "No.")], more={"scorer": "auto"})
    assert {outcome.question.task for outcome in score_run(folder).outcomes} == {"text"}


def test_each_sample_is_scored_by_its_own_task_unless_the_run_names_no_scorer(make_run):
    samples = [Sample((1,), "18", task="gsm8k"), Sample((1,), "B", task="choice")]
    replies = [(0, "The answer is 18."), (1, "Answer: B")]
    metrics = score_run(make_run(samples, replies, more={"scorer": "auto"})).metrics
    assert (metrics["gsm8k"], metrics["exact_match"], "rouge1" in metrics) == (100, 100, False)
    assert score_run(make_run(samples, replies)).metrics["exact_match"] == 0


@pytest.mark.parametrize(
    ("run", "tokens"),
    [({}, 10), ({"retokenized": 4}, 7), ({"more": {"tokenizer": None}}, 7)],
)
def test_what_comes_from_requests_jsonl(make_run, run, tokens):
    folder = make_run(**run)
    rows = [{"sample": 0, "error": "refused"}] + [
        {"sample": index, "text": text, "output_tokens": 7, "error": None}
        | {"finish_reason": "length" if index == 2 else "stop"}
        for index, text in REPLIES
    ]
    (folder / "requests.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows) + '{"sa')
    score = score_run(folder)
    assert (score.metrics["exact_match"], score.metrics["tokens_per_sample"]) == (75, tokens)
    assert "Cut off by the length limit: 1" in format_score(score)
    saved = map(json.loads, (folder / "scores.jsonl").read_text().splitlines())
    assert [(row["correct"], row["cut_off"]) for row in saved] == [
        (index != 2, index == 2) for index in range(4)
    ]


def test_a_reply_without_its_text_is_named(make_run, capsys):
    folder = make_run(more={"tokenizer": None})
    (folder / "requests.jsonl").write_text('{"sample": 0, "output_tokens": 7}\n')
    assert main([str(folder)]) == 2
    assert (
        "requests.jsonl:1: is damaged (Object missing required field `text`"
        in capsys.readouterr().err
    )


def test_scoring_again_keeps_a_submissions_hash(make_run):
    path = make_run() / "accuracy.txt"
    score_run(path.parent)
    path.write_text(path.read_text() + "\nhash=abc\n")
    score_run(path.parent)
    assert path.read_text().endswith("hash=abc\n")


def with_ceiling(scorer, **ceilings):
    samples = [Sample((1,), "1", subset="aime")] * 4
    return {"samples": samples, "more": {"scorer": scorer, "accuracy_ceilings": ceilings}}


@pytest.mark.parametrize(
    ("run", "status", "words"),
    [
        ({}, 0, "no target applies"),
        ({"targets": {"exact_match": 75}}, 0, "PASS"),
        ({"targets": {"exact_match": 75.001}}, 1, "exact_match is 75, below its target of 75.001"),
        ({"targets": {"rouge1": 1}, "samples": [Sample((1,))] * 4}, 1, "nothing was scored on it"),
        ({"replies": REPLIES[:2]}, 1, "2 samples have no reply in the log (qsl_idx 1, 2)"),
        ({"replies": []}, 1, "0 of 4 samples answered"),
        ({"status": "failed"}, 1, "the run failed"),
        ({"status": "interrupted"}, 1, "the run was interrupted"),
        ({"more": {"accuracy_ceilings": {"tokens_per_sample": 10}}}, 0, "PASS"),
        ({"more": {"accuracy_ceilings": {"gen_len": 22}}}, 1, "23, above its ceiling of 22"),
        (with_ceiling("llama3.1-8b", tokens_per_sample=9), 1, "10, above its ceiling of 9"),
        (with_ceiling("deepseek-r1", gen_len=99), 1, "ceiling of 99, but it was not measured"),
        (with_ceiling("gpt-oss-120b", tokens_per_sample=9), 0, "MLPerf's checker does not apply"),
        ({"more": {"scorer": "bleu"}}, 2, "there is no scorer `bleu`"),
        ({"more": {"scorer": "humaneval"}}, 2, "--allow-code-execution"),
        ({"more": {"scorer": "deepseek-r1"}}, 2, "samples.jsonl:1: has no subset"),
        ({"more": {"tokenizer": None}}, 2, "requests.jsonl: is missing"),
        ({"mode": "performance"}, 2, "run again with --mode accuracy"),
        ({"format": 2}, 2, "has format 2"),
        ({"settings": {}}, 2, "field `tokenizer` - at `$.settings`"),
        ({"targets": {"rouge1": "high"}}, 2, "got `str` - at `$.settings.accuracy_targets"),
        ({"replies": [(4, "x")]}, 2, "not from the same run"),
        ({"replies": [(-1, "x")]}, 2, "not from the same run"),
    ],
)
def test_exit_status(make_run, capsys, run, status, words):
    assert main([str(make_run(**run))]) == status
    printed = capsys.readouterr()
    assert words in (printed.err if status == 2 else printed.out)


@pytest.mark.parametrize("name", ["result.json", "samples.jsonl", "mlperf_log_accuracy.json"])
def test_a_missing_file_is_named(make_run, capsys, name):
    folder = make_run()
    (folder / name).unlink()
    assert main([str(folder)]) == 2
    assert name in capsys.readouterr().err


@pytest.mark.parametrize(
    "run", [{"status": "failed"}, {"status": "interrupted"}, {"replies": REPLIES[:2]}]
)
def test_a_part_of_a_run_gets_no_accuracy_txt(make_run, run):
    folder = make_run(**run)
    for earlier in ("first", "second"):
        (folder / "accuracy.txt").write_text(earlier)
        assert score_run(folder).problems
    kept = {path.name: path.read_text() for path in folder.glob("accuracy.txt*")}
    assert kept == {"accuracy.txt.1.old": "first", "accuracy.txt.2.old": "second"}


def test_a_failed_request_is_not_counted_as_answered(make_run):
    folder = make_run(status="failed")
    log = folder / "mlperf_log_accuracy.json"
    log.write_text(json.dumps([{"qsl_idx": 3, "data": ""}, *json.loads(log.read_text())[1:]]))
    assert "3 of 4 samples answered" in format_score(score_run(folder))


def test_the_first_of_repeated_replies_counts(make_run):
    score = score_run(make_run(replies=[*REPLIES, (2, "3.5")]))
    assert (score.metrics["exact_match"], score.metrics["gen_num"]) == (75, 4)
    assert score.problems == [
        "1 sample has more than one reply in the log; the first counts (qsl_idx 2)"
    ]


def test_samples_without_a_reference_are_counted_apart(make_run):
    samples = [SAMPLES[0], Sample((1,), key_phrase="Milan"), Sample((1,)), Sample((1,))]
    score = score_run(make_run(samples))
    assert (score.metrics["exact_match"], score.metrics["rouge1"]) == (50, 100)
    assert "No reference, so only their length counts: 2" in format_score(score)
    assert "left out of ROUGE: 1" in format_score(score)


def test_with_no_references_there_are_only_lengths(make_run):
    score = score_run(make_run([Sample((1,))] * 4))
    assert list(score.metrics) == ["gen_len", "gen_num", "gen_tok_len", "tokens_per_sample"]
    assert score.problems == []


def test_the_module_scores_the_folder_of_a_run_in_both_modes(make_run):
    samples = [replace(sample, subset="café") for sample in SAMPLES]
    command = [sys.executable, "-m", "accuracy", make_run(samples).parent]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, env=ascii_only)
    assert (done.returncode, done.stderr) == (0, "")
    assert "exact_match         75.00" in done.stdout


def test_another_scorer_leaves_the_run_and_its_status_alone(make_run, tmp_path, capsys):
    samples = [Sample((1,), "Paris"), Sample((1,), "Rome")]
    folder = make_run(samples, [(0, "It is Paris."), (1, "In Rome.")], {"exact_match": 50})
    assert main([str(folder)]) == 1
    assert "2 of 2 replies contain their reference" in capsys.readouterr().out
    before = {path: path.read_bytes() for path in folder.iterdir()}

    rescore = [str(folder), "--scorer", "key_phrase", "--output-dir"]
    assert main([*rescore, str(tmp_path / "other")]) == 0
    assert "no target applies" in capsys.readouterr().out
    scores = json.loads((tmp_path / "other/scores.json").read_text())
    assert (scores["metrics"]["exact_match"], scores["targets"]) == (100, {})
    assert main([*rescore, str(folder)]) == 2
    assert main([str(folder), "--scorer", "text"]) == 1  # Its own scorer has its targets.
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert json.loads(before[folder / "result.json"])["status"] == "invalid"
