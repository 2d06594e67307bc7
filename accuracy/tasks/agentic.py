"""MLPerf's inline accuracy: how closely each reply of a replay follows the recorded turn.

The shell commands are only compared. None is run.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import dropwhile
from statistics import fmean
from typing import Any

from accuracy.errors import ScoringError
from accuracy.scorer import MessageJudge, Question, ReplyMessage, Scorer, ScoringOptions, Verdict
from accuracy.text.tool_calls import in_openai_form, parse_json

METRIC = "inline_accuracy"

# Only these programs count. Those joined by `=` count as the first of them.
_NAMES = """
    alias apt=apt-get awk=gawk cat=less=more conda cp curl=wget cut cython date diff export false
    find=locate git grep=ag=egrep=fgrep=rg head ls make mkdir mv pip=pip3 pylint pytest
    python=py=python2=python3 rm sed sort source=. tail tee timeout touch tr true uniq unset wc
    which xargs yum
"""
_PROGRAMS = {name: group.split("=")[0] for group in _NAMES.split() for name in group.split("=")}
_PROGRAMS |= {"sphinx-build": "sphinx", "sphinx-quickstart": "sphinx"}
_BEFORE_A_PROGRAM = re.compile(r"(?a)(?!\d)\w+=.*|command|env|exec|nice|sudo|time")
_QUOTATION = re.compile(r"""`[^`]*+`|'[^']*+'|"(?:\\.|[^"\\])*+\"""")
_WORKFLOW = re.compile(r"sim_\d+")


def inline_accuracy(
    turns: Iterable[tuple[str, Mapping[str, Any], ReplyMessage | None]],
) -> float | None:
    """Score a replay from 0 to 100, or return None if no turn has anything to compare.

    Each turn that was issued gives its conversation's id, the recorded assistant message, and the
    reply, which is None if none came.
    """
    verdicts = (judge_turn(name, turn, reply or ReplyMessage()) for name, turn, reply in turns)
    scores = [verdict.scores[METRIC] for verdict in verdicts if verdict.scores]
    return round(fmean(scores), 2) if scores else None


def judge_turn(conversation: str, recorded: Mapping[str, Any], reply: ReplyMessage) -> Verdict:
    """Compare intent codes in a workflow conversation, and programs in any other."""
    if _WORKFLOW.fullmatch(conversation):
        listed = recorded.get("intent_codes") or ()
        if not (codes := {code.upper() for code in listed if code and isinstance(code, str)}):
            return Verdict(detail="the recorded turn has no `intent_codes`")
        intent = _intent(reply)
        return Verdict(extracted=intent, scores={METRIC: 100.0 * (intent in codes)})
    if not (expected := Counter(_programs(recorded.get("tool_calls") or ()))):
        return Verdict(detail="the recorded turn runs no program that counts")
    named = list(_programs(reply.tool_calls))
    given = Counter(named)
    score = 100 * (given & expected).total() / (given | expected).total()
    return Verdict(extracted=" ".join(named) or None, scores={METRIC: score})


def _intent(reply: ReplyMessage) -> str | None:
    """Find the first `intent: I042`, or else the last bare code. The reasoning is read first."""
    texts = reply.reasoning, reply.text
    labelled = [code for text in texts for code in re.findall(r"(?i)\bintent:\s*(I\d{3})\b", text)]
    bare = [code for text in texts for code in re.findall(r"\bI\d{3}\b", text)[-1:]]
    return next(map(str.upper, labelled + bare), None)


def _programs(calls: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    for command in _commands(calls):
        for simple in re.split(r"&&|[|;\n]", _QUOTATION.sub(" ", command)):
            path = next(dropwhile(_BEFORE_A_PROGRAM.fullmatch, simple.split()), "")
            name = re.sub(r"(\.\d+){1,2}$", "", path.rpartition("/")[2].lower())  # python3.11
            if name in _PROGRAMS:
                yield _PROGRAMS[name]


def _commands(calls: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    for call in calls:
        match call.get("function"):
            case {"name": "bash", "arguments": typed} if isinstance(got := parse_json(typed), dict):
                if isinstance(command := got.get("command") or got.get("cmd"), str):
                    yield command


def _recorded(question: Question) -> dict[str, Any]:
    turn = parse_json(question.reference or "{}")
    if isinstance(turn, dict) and isinstance(turn.get("intent_codes") or [], list):
        calls = in_openai_form(turn.get("tool_calls") or [])
        if calls is not None:
            return turn | {"tool_calls": calls}
    raise ScoringError(
        f"{question.place}: the reference must be the recorded assistant message, an object with "
        f"a list of `tool_calls` or `intent_codes`, not {question.reference!s:.60}"
    )


def _judge(reply: ReplyMessage, question: Question) -> Verdict:
    turn = _recorded(question)
    conversation = question.extra.get("conversation_id") or turn.get("conversation_id")
    if conversation is None and turn.get("intent_codes"):
        conversation = "sim_0"
    return judge_turn(str(conversation), turn, reply)


def _check(questions: Sequence[Question], options: ScoringOptions) -> Sequence[Question]:
    verdicts = [_judge(ReplyMessage(), question) for question in questions]
    if not any(verdict.scores for verdict in verdicts):
        raise ScoringError(
            f"{questions[0].place}: {verdicts[0].detail}, and no other can be scored. "
            "A reference needs `tool_calls` of `bash`, or `intent_codes`"
        )
    return questions


SCORERS = (
    Scorer(
        "agentic",
        MessageJudge(_judge),
        metric=None,
        grades=(METRIC,),
        prepare=_check,
        needs_reference=False,
    ),
)
