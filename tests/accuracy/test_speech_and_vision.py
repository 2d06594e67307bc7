import json
import random
import struct
import sys

import jiwer
import pytest

from accuracy.aggregate import ratio_estimate
from accuracy.cli import main
from accuracy.log import logged_text
from accuracy.scorer import Question
from accuracy.scripts import script_of
from accuracy.tasks import scorers
from accuracy.text.transcripts import normalizer
from tests.accuracy.rows import score_rows, write_rows


def judge(task, reply, reference):
    return scorers()[task].judge(reply, Question(task, reference))


def product(category, **changes):
    return json.dumps({"category": category, "brand": "b", "is_secondhand": False} | changes)


def test_wer_is_jiwers_over_all_words(tmp_path, capsys):
    rng, words = random.Random(0), ["a", "Colour", "color,", "twenty", "one", "won't", "um", "cat"]
    pairs = [[" ".join(rng.choices(words, k=rng.randrange(12))) for _ in "ab"] for _ in range(40)]
    score_rows(tmp_path, *({"task": "wer", "reference": a, "response": b} for a, b in pairs))
    expected = jiwer.wer(*(list(map(normalizer(), side)) for side in zip(*pairs, strict=True)))
    assert f"wer 40 wer {100 * expected:.2f}" in " ".join(capsys.readouterr().out.split())


def test_the_normalizer_rewrites_only_what_whispers_does():
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    assert normalizer().replacers == EnglishTextNormalizer({}).replacers
    assert normalizer()("The cause: Mr. Grey's colour") == "the cause mister gray is color"


@pytest.mark.parametrize(
    ("reply", "reference", "usual", "mlperf"),
    [
        (" Good night, Sir.", "GOODNIGHT SIR", (2, 2), (0, 2)),
        ("nevertheless yes", "never the less yes", (3, 4), (0, 4)),
        ("abcd", "a b c d", (4, 4), (4, 4)),
        ("so good night", "goodnight", (3, 1), (3, 1)),
        ("yes (laughs)", "yes", (0, 1), (1, 1)),
        ("", "go on", (2, 2), (2, 2)),
    ],
)
def test_word_errors(reply, reference, usual, mlperf):
    found = [judge(task, reply, reference).fractions["wer"] for task in ("wer", "wer_mlperf")]
    assert found == [usual, mlperf]


def test_a_transcript_that_is_never_judged_has_every_word_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr("accuracy.pool.CPU_LIMIT_S", 0.2)
    [row] = score_rows(tmp_path, {"task": "wer", "response": "(" * 10**6, "reference": "go on"})
    assert row["fractions"] == {"wer": [2, 2]} and "not judged within" in row["detail"]


def test_without_the_extra_the_message_says_what_to_install(tmp_path, monkeypatch, capsys):
    normalizer.cache_clear()
    monkeypatch.setitem(sys.modules, "whisper_normalizer.english", None)
    assert score_rows(tmp_path, {"task": "wer", "response": "a", "reference": "a"}) == 2
    assert "pip install whisper-normalizer" in capsys.readouterr().err


def test_the_interval_of_a_ratio_of_sums():
    # The residuals are 1, -1, 2, -2 and 0, and Student's t for 4 degrees of freedom is 2.776.
    estimate = ratio_estimate([(6, 10), (9, 20), (17, 30), (18, 40), (0, 0)])
    margin = 2.776 * (10 * 5 / 4) ** 0.5
    assert (estimate.value, *estimate.interval) == pytest.approx(
        (50, 50 - margin, 50 + margin), 1e-3
    )
    assert ratio_estimate([(3, 1), (2, 1)] * 3).interval[0] > 100


@pytest.mark.parametrize(
    ("reply", "fraction"),
    [
        (product(" A >  B > C"), (6, 6)),
        (product("A > X > C > D", is_secondhand="No"), (2, 7)),
        (product("A", is_secondhand=1), (2, 4)),
        (product("a > B"), (0, 5)),
        (product("A", is_secondhand=None), (0, 6)),
        (product("A", brand=None), (0, 6)),
        (product("A", color="red"), (0, 6)),
        (f"```json\n{product('A')}\n```", (0, 6)),
        ("\ud800", (0, 6)),
    ],
    ids=ascii,
)
def test_category_f1(reply, fraction):
    verdict = judge("category_f1", reply, "A > B > C")
    assert verdict.fractions == {"category_f1": fraction}
    assert bool(verdict.fault) == reply.startswith("`")


def score_log(folder, scorer, references, entries):
    write_rows(folder / "data.jsonl", ({"prompt": "?", "reference": text} for text in references))
    log = [{"qsl_idx": at, "data": data.hex()} for at, data in enumerate(entries)]
    write_rows(folder / "log.json", [log])
    files = ["--mlperf-accuracy-file", folder / "log.json", "--dataset-file", folder / "data.jsonl"]
    return main([*map(str, files), "--scorer", scorer, "--output-dir", str(folder)])


@pytest.mark.parametrize(
    ("scorer", "references", "replies", "text"),
    [
        (
            "whisper",
            ["go on now", "yes"],
            [" Go on, now!", "No."],
            "Word Error Rate: 25.0%, accuracy=75.0%\n",
        ),
        (
            "qwen3-vl",
            ["A > B > C", "É"],
            [product("A"), product("É > F > G")],
            'Results\n\n{"f1": 0.5}\n\n',
        ),
    ],
)
def test_a_log_of_text_gives_the_official_accuracy_txt(tmp_path, scorer, references, replies, text):
    entries = [logged_text(reply, script_of(scorer)) for reply in replies]
    assert score_log(tmp_path, scorer, references, entries) == 0
    assert (tmp_path / "accuracy.txt").read_text() == text
    assert "tokens_per_sample" not in (tmp_path / "scores.json").read_text()


def test_whispers_log_holds_its_characters_as_int64():
    logged = logged_text(" Az, 9'-é", script_of("whisper"))
    assert struct.unpack("<6q", logged) == (1, 26, 0, 37, 27, 41)


@pytest.mark.parametrize("scorer", ["whisper", "qwen3-vl"])
def test_a_log_of_token_ids_is_refused(tmp_path, capsys, scorer):
    assert score_log(tmp_path, scorer, ["a"], [struct.pack("<2i", 50, 60)]) == 2
    assert "entry 1: `data` is not" in capsys.readouterr().err
