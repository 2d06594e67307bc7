import json
from functools import partial

import pytest

from accuracy.cli import main
from tests.accuracy.rows import score_rows


@pytest.fixture
def score(tmp_path):
    return partial(score_rows, tmp_path)


def row(task, response, reference, **more):
    return {"task": task, "response": response, "reference": reference, **more}


def test_rows_gain_their_verdicts_and_keep_the_rest(score):
    rows = [row("aime", "Answer: 7", 7, id="a", fault="old"), row("qa_em", "Oslo", "Rome")]
    assert score(*rows, row("choice", None, "A")) == [
        row("aime", "Answer: 7", 7, id="a", extracted=7, correct=True),
        rows[1] | {"scores": {"exact_match": 0}},
        row("choice", None, "A", extracted=None, correct=False),
    ]


def test_a_row_without_a_reference_is_left_out_or_named(score, capsys):
    rows = score(row("text", "a", "a"), row("text", "a", None), row("aime", "Answer: 1", None))
    assert [each["correct"] for each in rows] == [True, None, False]
    printed = " ".join(capsys.readouterr().out.split())
    assert "text 1 exact_match 100.00" in printed and "lowers the score: 1" in printed


def test_an_answer_that_would_never_be_judged_is_wrong_and_the_rest_go_on(score, monkeypatch):
    monkeypatch.setattr("accuracy.pool.CPU_LIMIT_S", 0.5)
    monkeypatch.setattr("accuracy.pool.usable_cpus", lambda: 1)
    slow, quick = score(row("math500", r"\boxed{9**9**9**9}", "x"), row("aime", r"\boxed{1}", "1"))
    assert (slow["correct"], quick["correct"]) == (False, True)
    assert "not judged within" in slow["detail"]


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (row("bleu", "", ""), "in.jsonl:2: there is no task 'bleu'"),
        ({"task": "aime", "response": ""}, "in.jsonl:2: has no `reference`"),
        (row("aime", ["x"], "1"), "in.jsonl:2: `response` must be text"),
        (row("lcb_exec", "", "{}"), "--allow-code-execution"),
    ],
)
def test_a_bad_row_is_named(score, capsys, tmp_path, bad, complaint):
    assert score(row("aime", "", "1"), bad) == 2
    assert complaint in capsys.readouterr().err
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        ("", "give one of"),
        ("run --responses a --output b", "give one of"),
        ("--responses a", "go together"),
        ("run --dtype int64", "--dtype goes only with"),
        ("--mlperf-accuracy-file a", "needs --dataset-file"),
    ],
)
def test_the_three_forms_do_not_mix(capsys, argv, complaint):
    assert main(argv.split()) == 2
    assert complaint in capsys.readouterr().err


SOLUTION = "She sells 9 * 2 = <<9*2=1018>>1018 eggs.\n#### 1,018"


@pytest.mark.parametrize(
    ("task", "right", "reference", "more"),
    [
        ("gsm8k", "The answer is 1018", SOLUTION, {}),
        ("math500", r"\boxed{1018}", SOLUTION, {}),
        ("key_phrase", "It is 1,018 eggs.", SOLUTION, {}),
        ("text", "Roma", ["Rome", "Roma"], {}),
        ("text", "Roma", {"text": ["Rome", "Roma"], "answer_start": [0, 9]}, {}),
        ("text", "Rome", "Rome", {"key_phrase": ""}),
        ("text", "In Roma.", None, {"key_phrase": ["Rome", "Roma"]}),
        ("choice", "Answer: B", 1, {"choices": ["Oslo", "Rome"]}),
        ("mmlu_pro", "Answer: B", "Rome", {"options": ["Oslo", "Rome"]}),
    ],
)
def test_a_reference_is_read_as_in_a_data_set(score, task, right, reference, more):
    rows = score(*(row(task, reply, reference, **more) for reply in (right, "Answer: A, or 7")))
    assert [each["correct"] for each in rows] == [True, False]
    assert rows[0]["reference"] == reference


def test_the_advice_on_replies_that_contain_their_reference_works(score, capsys, tmp_path):
    score(row("text", "It is Rome.", "Rome"), row("text", "Oslo", "Oslo"))
    assert "--scorer" not in capsys.readouterr().out
    score(*[row("text", "It is Rome.", "Rome")] * 3, row("text", "Romeo", "Rome"))
    printed = capsys.readouterr().out
    assert "3 of 4 replies contain their reference" in printed
    advice = printed.partition("score with ")[2].split()[:2]
    files = ["--responses", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
    assert main([*files, *advice]) == 0
    assert "key_phrase 4 exact_match 75.00" in " ".join(capsys.readouterr().out.split())


def test_lists_in_a_csv_are_read_as_in_a_data_set(tmp_path):
    source, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    cell = "\"['Rome', 'Roma']\""
    header = "Task,Response,Reference,references,key_phrase"
    source.write_text(
        f"{header}\ntext,Roma,Rome,{cell},\ntext,In Roma,,,{cell}\ntext,Oslo,Rome,,\n"
    )
    assert main(["--responses", str(source), "--output", str(output)]) == 0
    rows = map(json.loads, output.read_text().splitlines())
    assert [each["correct"] for each in rows] == [True, True, False]
