import hashlib
import json
from pathlib import Path

import pytest

from accuracy.aggregate import ScoredSample, estimates
from accuracy.questions import prepared
from accuracy.scorer import Question, ReplyMessage, ScoringOptions, Verdict
from accuracy.scripts import Script
from accuracy.sources.run import score_run
from accuracy.tasks import scorers
from dataset import DatasetError, Sample, read_records, write_samples
from dataset.columns.bfcl import as_tools, is_bfcl, read_bfcl, read_mlperf_selection
from dataset.columns.record import RecordColumns
from perf.bfcl import our_verdicts, replies_to
from tests.accuracy.rows import call, score_rows, write_rows

DATA = Path(__file__).resolve().parents[3] / "shared" / "data" / "bfcl"


def function(kind="integer", items=None):
    schema = {"type": kind, "description": "X."} | ({"items": {"type": items}} if items else {})
    parameters = {"type": "dict", "properties": {"x": schema}, "required": []}
    return [{"name": "m.f", "parameters": parameters}]


def judge(subset, answers, reply, kind="integer", items=None):
    reference = json.dumps([{"m.f": {"x": allowed}} for allowed in answers])
    question = Question("bfcl", reference, subset, {"function": function(kind, items)})
    return scorers()["bfcl"].judge.judge(reply, *prepared([question], ScoringOptions()))


def calls(*values):
    return ReplyMessage(tool_calls=[call("m_f", x=value) for value in values])


@pytest.mark.skipif(not DATA.exists(), reason="needs BFCL's files in ../shared")
def test_tools_and_verdicts_are_the_official_ones():
    """`python -m perf.bfcl` found the results with these digests equal to bfcl-eval 2026.3.23."""

    def digest(value):
        return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]

    rows = list(read_mlperf_selection(DATA))
    verdicts = our_verdicts(rows, [list(replies_to(row, 5)) for row in rows])
    assert (len(rows), sum(map(sum, verdicts)), digest(verdicts)) == (995, 2142, "4a2b30ab0bab3d95")
    assert digest([as_tools(row.extra["function"]) for row in rows]) == "f3c645e3d5c85153"


@pytest.mark.parametrize(
    ("language", "kind", "items", "allowed", "right", "wrong"),
    [
        ("python", "integer", None, [1, 2], 2, 2.0),
        ("python", "integer", None, [1], 1, True),
        ("python", "float", None, [2.0], 2, 10**400),
        ("python", "string", None, ["New York, NY"], "new-york ny", "New York"),
        ("python", "integer", None, ["a.b"], "a.b", "A.B"),
        ("python", "array", "float", [[1.0, 2.0]], [1.0, 2.0], [1, 2]),
        ("python", "array", "string", [["a", "b"], ""], [], ["b", "a"]),
        ("python", "dict", None, [{"a": ["X"], "b": [1, ""]}], {"a": "x"}, {"b": 1}),
        ("python", "array", "dict", [[{"a": [1, 2]}]], [{"a": 2}], [{"a": 2, "b": 1}]),
        ("java", "long", None, [5], "5L", "5"),
        ("java", "integer", None, [5], "5", "5" * 5000),
        ("java", "Array", "integer", [[1, 2]], "new int[]{1, 2}", "[1, 2]"),
        ("java", "ArrayList", "String", [["a"]], 'new ArrayList<>(Arrays.asList("a"))', "a"),
        ("java", "HashMap", None, [{"k": [1]}], 'new HashMap<>() {{ put("k", 1); }}', "{}"),
        ("javascript", "String", None, ["a"], "'a'", "'a"),
        ("javascript", "array", "float", [[1.5]], "[1.5]", "[1.6]"),
        ("javascript", "dict", None, [{"k": [True]}], "{k: true}", "{j: true}"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_values(language, kind, items, allowed, right, wrong):
    verdicts = [
        judge(f"simple_{language}", [allowed], calls(x), kind, items) for x in (right, wrong)
    ]
    assert [verdict.correct for verdict in verdicts] == [True, False]
    assert verdicts[1].detail.startswith("m_f: `x` is ")


@pytest.mark.parametrize(
    ("reply", "correct"),
    [
        (calls(2, 1), True),
        (calls(1, 1), False),
        (calls(1, 2, 2), False),
        (ReplyMessage("Use m_f(x) twice: m_f(x=1), then print(m_f(x=2))."), True),
        (ReplyMessage(json.dumps([{"name": "m_f", "arguments": {"x": x}} for x in (1, 2)])), True),
        (ReplyMessage("m_f(x=1), m_f(x=2)", reasoning="Try m_f(x=3). "), False),
        (ReplyMessage("m_f(x=1), m_f(x={2})"), False),
        (ReplyMessage(tool_calls=[{"function": {"name": "m_f", "arguments": "[1]"}}] * 2), False),
        (ReplyMessage("[" * 100_000), False),
    ],
)
def test_parallel_calls_in_each_form(reply, correct):
    assert judge("parallel", [[1], [2]], reply).correct is correct


def test_only_a_structured_call_counts_for_relevance():
    replies = calls(1), ReplyMessage("m_f(x=1)")
    assert [judge("irrelevance", [], reply).correct for reply in replies] == [False, True]
    assert [judge("live_relevance", [], reply).correct for reply in replies] == [True, False]


def test_right_calls_that_the_official_rules_reject_are_marked():
    typed, ordered = (
        judge("simple_java", [[5]], calls(5)),
        judge("parallel", [[1, 2], [1]], calls(1, 2)),
    )
    assert (typed.correct, ordered.correct) == (False, False)
    assert "must be strings" in typed.fault and "order" in ordered.fault
    assert judge("simple_java", [[5]], calls(6)).fault is None


def test_the_categories_are_weighted_as_in_mlperf():
    results = {
        **{"simple_python": [1, 1, 1], "simple_java": [0], "parallel": [1, 1]},
        **{"live_simple": [1, 0, 0], "live_parallel": [1], "live_relevance": [0]},
        **{"irrelevance": [1], "live_irrelevance": [1, 0, 0, 0, 0]},
    }
    outcomes = [
        ScoredSample(
            sample=0, question=Question("bfcl", "", name), verdict=Verdict(correct=bool(x))
        )
        for name, own in results.items()
        for x in own
    ]
    totals = estimates(outcomes, Script())
    assert {name: total.value for name, total in totals.items()} == pytest.approx(
        {"bfcl_overall": 900 / 17, "bfcl_normalized": (75 + 50 + 60) / 3}
        | {"bfcl_non_live": 75, "bfcl_live": 50, "bfcl_irrelevance": 60}
    )
    assert list(estimates(outcomes[:3], Script())) == ["bfcl_overall"]


ROW = {
    "task": "bfcl",
    "id": "live_simple_3-2-1",
    "function": function("float"),
    "reference": [{"m.f": {"x": [1.5]}}],
    "tool_calls": [call("m_f", x=1.5)],
}


def test_responses(tmp_path):
    bare = ROW | {"tool_calls": [{"name": "m_f", "arguments": {"x": 1.5}}]}
    in_text = ROW | {"tool_calls": None, "response": "m_f(x=2.5)"}
    unneeded = ROW | {"id": "irrelevance_0", "reference": None}
    rows = score_rows(tmp_path, ROW, bare, in_text, unneeded)
    assert [row["correct"] for row in rows] == [True, True, False, False]
    assert rows[2]["detail"] == "m_f: `x` is 2.5, not one of [1.5]"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"id": "multi_turn_base_0"}, "needs BFCL's `id`"),
        ({"reference": None}, "the reference must be the `ground_truth`"),
        ({"reference": [{"g": {}}]}, "the reference calls `g`"),
        ({"function": None}, "`function` must be the list"),
        ({"function": function("array")}, "`x` of `m.f` has no type"),
        ({"tool_calls": "m_f(x=1)"}, "`tool_calls` must be a list"),
    ],
)
def test_a_bad_row_is_named(tmp_path, capsys, change, complaint):
    assert score_rows(tmp_path, ROW, ROW | change) == 2
    assert f"in.jsonl:2: {complaint}" in capsys.readouterr().err


QUESTION = {
    "id": "parallel_0",
    "question": [[{"role": "system", "content": None}, {"role": "user", "content": "Go."}]],
    "function": function("float"),
}
ANSWER = {"id": "parallel_0", "ground_truth": ROW["reference"]}


def write_set(folder, question=QUESTION, answer=ANSWER):
    if answer:
        write_rows(folder / "possible_answer" / "set.json", [answer])
    return write_rows(folder / "set.json", [question])


def test_a_run_on_bfcl_files_is_scored_by_its_stored_tool_calls(tmp_path):
    path = write_set(tmp_path)
    [(line, record)], [row] = read_records(path), read_bfcl(path)
    assert is_bfcl(RecordColumns(record, path, line))
    assert not is_bfcl(RecordColumns({"id": "1", "question": ["Why?"]}, path, line))
    assert [turn["content"] for turn in row.prompt] == ["", "Go."]
    [tool] = as_tools(row.extra["function"])
    assert tool["function"]["name"] == "m_f"
    assert tool["function"]["parameters"]["properties"]["x"]["type"] == "number"

    sample = Sample((1,), row.reference, subset=row.subset, task=row.task, extra=row.extra)
    write_samples([sample] * 3, tmp_path / "samples.jsonl")
    replies = (
        {"sample": at, "text": "", "output_tokens": 5, "tool_calls": [call("m_f", x=x)]}
        for at, x in enumerate((1.5, 1.5, 2))
    )
    write_rows(tmp_path / "requests.jsonl", replies)
    targets = {"bfcl_overall": 66.67}
    settings = {"tokenizer": str(tmp_path), "scorer": "auto", "accuracy_targets": targets}
    result = {"format": 1, "mode": "accuracy", "status": "valid", "settings": settings}
    write_rows(tmp_path / "result.json", [result])
    score = score_run(tmp_path)
    assert (score.metrics["bfcl_overall"], score.problems, score.notes) == (66.67, [], [])


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"answer": None}, "possible_answer/set.json: is missing"),
        ({"answer": ANSWER | {"id": "parallel_1"}}, "has no `ground_truth` for parallel_0"),
        ({"question": QUESTION | {"id": "multi_turn_base_0"}}, "single-turn sets"),
        ({"question": QUESTION | {"function": [{"name": "f"}]}}, "set.json:1: is not a question"),
    ],
)
def test_bad_files_are_named(tmp_path, files, complaint):
    with pytest.raises(DatasetError, match=complaint):
        list(read_bfcl(write_set(tmp_path, **files)))


def test_the_selection_needs_all_of_its_rows(tmp_path):
    write_rows(tmp_path / "BFCL_v4_irrelevance.json", [QUESTION | {"id": "irrelevance_0"}] * 23)
    with pytest.raises(DatasetError, match="has 23 rows, and MLPerf takes the first 24"):
        list(read_mlperf_selection(tmp_path))
