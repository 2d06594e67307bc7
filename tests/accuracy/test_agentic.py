import json
from pathlib import Path

import pytest

from accuracy.scorer import ReplyMessage
from accuracy.tasks.agentic import inline_accuracy, judge_turn
from tests.accuracy.rows import call, score_rows

DATA = Path(__file__).resolve().parents[3] / "shared/data/mlperf_agentic/agentic_coding.jsonl"
RECORDED = {"tool_calls": [call("bash", command="cd x && rg a | grep b; python3.11 t.py")]}


@pytest.mark.parametrize(
    ("reply", "programs", "score"),
    [
        (call("bash", cmd="sudo A=1 /bin/GREP x\negrep y || py"), "grep grep python", 100),
        (call("bash", command='grep \'a | ls\' "b\\"; ls" `x; ls` | less'), "grep cat", 25),
        (call("sh", command="grep x"), None, 0),
        ({"function": {"name": "bash", "arguments": '{"command": "grep'}}, None, 0),
    ],
)
def test_a_coding_turn_is_scored_by_the_programs_that_it_names(reply, programs, score):
    verdict = judge_turn("django-1", RECORDED, ReplyMessage("grep", tool_calls=[reply]))
    assert (verdict.extracted, verdict.scores) == (programs, {"inline_accuracy": score})


@pytest.mark.parametrize(
    ("text", "reasoning", "intent"),
    [
        ("Intent: i042, not intent: I007", "I001", "I042"),
        ("intent: I042", "intent: I007", "I007"),
        ("I007 or I042", "", "I042"),
        ("I042", "I007", "I007"),
        ("I0420, i042", "", None),
    ],
)
def test_a_workflow_turn_is_scored_by_its_intent(text, reasoning, intent):
    verdict = judge_turn("sim_3", {"intent_codes": ["i042", None]}, ReplyMessage(text, reasoning))
    assert verdict.extracted == intent
    assert verdict.scores == {"inline_accuracy": 100 * (intent == "I042")}


def test_a_missing_reply_scores_nothing_and_a_turn_without_a_reference_is_left_out():
    same = ReplyMessage(tool_calls=RECORDED["tool_calls"])
    unscored = [("a", {"content": "Done."}, same), ("sim_1", RECORDED, same)]
    assert inline_accuracy([("a", RECORDED, same), ("a", RECORDED, None), *unscored]) == 50
    assert inline_accuracy(unscored) is None


@pytest.mark.skipif(not DATA.exists(), reason="needs MLPerf's conversations in ../shared")
def test_the_score_is_the_reference_clients_when_each_reply_is_the_turn_before():
    rows = map(json.loads, DATA.read_bytes().splitlines())
    turns = [row for row in rows if row["role"] == "assistant"]
    replies = [None, *(ReplyMessage(tool_calls=turn["tool_calls"]) for turn in turns[:-1])]
    names = (turn["conversation_id"] for turn in turns)
    assert inline_accuracy(zip(names, turns, replies, strict=True)) == 36.14


def test_responses(tmp_path, capsys):
    row = {"task": "agentic", "response": ""}
    rows = score_rows(
        tmp_path,
        row | {"reference": RECORDED, "tool_calls": [call("bash", command="grep; grep; py; ls")]},
        row | {"reference": {"intent_codes": ["I042"]}, "reasoning_content": "intent: I042"},
        row | {"reference": {"content": "Done."}},
    )
    assert [each.get("scores", {}).get("inline_accuracy") for each in rows] == [75, 100, None]
    assert "agentic 2 inline_accuracy 87.50" in " ".join(capsys.readouterr().out.split())
    for reference, complaint in (("ls", "the recorded assistant message"), ({}, "no other can")):
        assert score_rows(tmp_path, row | {"reference": reference}) == 2
        assert complaint in capsys.readouterr().err
