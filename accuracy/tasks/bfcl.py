"""BFCL's single-turn sets, judged and weighted as MLPerf's reference client does."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from accuracy.bfcl.calls import find_calls, structured_calls
from accuracy.bfcl.languages import JAVA, JAVASCRIPT, PYTHON, CallLanguage
from accuracy.bfcl.matching import ExpectedCall, mismatch
from accuracy.errors import ScoringError
from accuracy.scorer import MessageJudge, Question, ReplyMessage, Scorer, ScoringOptions, Verdict
from dataset.columns.bfcl import CATEGORY_OF, RELEVANCE, SUBSETS, TASK, subset_of, tool_name

_LANGUAGES = {"simple_java": JAVA, "simple_javascript": JAVASCRIPT}
_MOST_SHOWN = 500


class _Items(msgspec.Struct):
    type: str = ""


class _Parameter(msgspec.Struct):
    type: str = ""
    items: _Items = msgspec.field(default_factory=_Items)


class _Parameters(msgspec.Struct):
    properties: dict[str, _Parameter] = {}
    required: list[str] = []


class _Function(msgspec.Struct):
    name: str
    parameters: _Parameters


def _judge(reply: ReplyMessage, question: Question) -> Verdict:
    expected = _expected(question)
    calls = find_calls(reply) if expected else structured_calls(reply)
    shown = json.dumps([call._asdict() for call in calls])[:_MOST_SHOWN] if calls else None
    if not expected:
        return Verdict(extracted=shown, correct=bool(calls) == (question.subset == RELEVANCE))
    language = _language(question)
    reason, fault = mismatch(calls, expected, language), None
    if reason and language.read and not mismatch(calls, expected, replace(language, read=None)):
        fault = "Java and JavaScript values must be strings, whatever type the tool declares"
    elif reason and not mismatch(calls[::-1], expected, language):
        fault = "right calls are rejected for their order"
    return Verdict(extracted=shown, correct=reason is None, fault=fault, detail=reason)


def _language(question: Question) -> CallLanguage:
    return _LANGUAGES.get(question.subset or "", PYTHON)


def _expected(question: Question) -> list[ExpectedCall]:
    """Join the answer with its functions. It is empty where only making a call is judged."""
    if CATEGORY_OF.get(question.subset or "") in ("irrelevance", None):
        return []
    try:
        answer = msgspec.json.decode(
            question.reference or "[]", type=list[dict[str, dict[str, list[Any]]]]
        )
    except msgspec.DecodeError:
        answer = []
    if not answer or any(len(call) != 1 for call in answer):
        raise ScoringError(
            f"{question.place}: the reference must be the `ground_truth` from BFCL's "
            'possible_answer/, such as [{"f": {"x": [1, 2]}}], '
            f"not {question.reference!s:.60}"
        )
    try:
        functions = msgspec.convert(question.extra.get("function"), list[_Function])
    except msgspec.ValidationError as error:
        raise ScoringError(
            f"{question.place}: `function` must be the list in BFCL's question ({error})"
        ) from None
    return [_joined(*each, functions, question) for call in answer for each in call.items()]


def _joined(
    name: str, allowed: dict[str, list[Any]], functions: list[_Function], question: Question
) -> ExpectedCall:
    parameters = next((each.parameters for each in functions if each.name == name), None)
    if parameters is None:
        raise ScoringError(
            f"{question.place}: the reference calls `{name}`, which `function` does not list; "
            "take both from the same row of BFCL"
        )
    types, declared = _language(question).types, {}
    for key, each in parameters.properties.items():
        is_list = types.get(each.type) is list
        if each.type not in types or (is_list and each.items.type not in types):
            raise ScoringError(
                f"{question.place}: `{key}` of `{name}` has no type that {question.subset} "
                f"knows; it and a list's `items` need one of {', '.join(types)}"
            )
        declared[key] = each.type, each.items.type if is_list else ""
    return ExpectedCall(tool_name(name), allowed, declared, parameters.required)


def _prepare(questions: Sequence[Question], options: ScoringOptions) -> list[Question]:
    ready = []
    for question in questions:
        subset = subset_of(question.subset or str(question.extra.get("id")))
        if subset is None:
            raise ScoringError(
                f"{question.place}: needs BFCL's `id`, such as parallel_7, or a `subset`. "
                f"The single-turn ones are {', '.join(SUBSETS)}"
            )
        ready.append(replace(question, subset=subset))
        _expected(ready[-1])
    return ready


def _weights(category: str | None, questions: Sequence[Question]) -> list[float]:
    """Weigh the replies for one category's score, or for the mean of the categories if None.

    Each level of the tree shares its weight equally among the branches that have replies.
    """
    paths = [_path(question.subset or "") for question in questions]
    counts = Counter(path for path in paths if path and category in (None, path[0]))
    nodes = {path[: depth + 1] for path in counts for depth in range(len(path))}
    branches = Counter(node[:-1] for node in nodes)
    weights = {path: 1 / count for path, count in counts.items()}
    for path in weights:
        for depth in range(len(path)):
            weights[path] /= branches[path[:depth]]
    return [weights.get(path, 0.0) for path in paths]


def _path(subset: str) -> tuple[str, ...]:
    """Place a subset in the tree of means. Live rows are pooled, and the `simple` sets are one."""
    category = CATEGORY_OF.get(subset)
    if category in (None, "live"):
        return (category,) if category else ()
    return (str(category), "simple" if subset.startswith("simple") else subset, subset)


SCORERS = (
    Scorer(
        TASK,
        MessageJudge(_judge),
        metric="bfcl_overall",
        prepare=_prepare,
        needs_reference=False,
        weighted={"bfcl_normalized": partial(_weights, None)}
        | {f"bfcl_{name}": partial(_weights, name) for name in CATEGORY_OF.values()},
    ),
)
