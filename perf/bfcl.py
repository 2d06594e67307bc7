"""Our BFCL tools and verdicts beside the official ones, on right calls and on mutated ones.

The peer is a Python with MLPerf's reference client (`inference-endpoint`) and bfcl-eval. Of the
latter's dependencies it needs only tenacity and the three tree-sitter packages.

python -m perf.bfcl --peer-python peer/bin/python BFCL_DATA_DIR
"""

import argparse
import json
import random
import subprocess
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from accuracy.questions import questions_of
from accuracy.scorer import MessageJudge, ReplyMessage, ScoringOptions
from accuracy.tasks import scorers
from dataset import Row
from dataset.columns.bfcl import SUBSETS, TASK, as_tools, read_bfcl, tool_name
from loadgen_harness.arguments import path
from loadgen_harness.flags import whole

Calls = list[tuple[str, Any]]

_PEER = """
import collections, json, sys, types
# The real table imports every vendor's SDK. This is all that the checker reads of it.
table = collections.defaultdict(lambda: types.SimpleNamespace(underscore_to_dot=True))
sys.modules["bfcl_eval.constants.model_config"] = types.SimpleNamespace(MODEL_CONFIG_MAPPING=table)
from inference_endpoint.dataset_manager.predefined import bfcl_v4
from inference_endpoint.evaluation.bfcl_v4_scorer import BFCLv4Scorer, FunctionCallExtractor
scorer = object.__new__(BFCLv4Scorer)

def verdict(subset, functions, answer, reply):
    calls = reply["tool_calls"]
    output = json.dumps(calls) if calls else reply["reasoning"] + reply["text"]
    try:
        found = FunctionCallExtractor.extract(output, default="[]")
        if "relevance" not in subset:
            return bool(scorer._score_ast(found, answer, functions, subset))
    except Exception:
        return None
    score = scorer._score_hallucination if "irr" in subset else scorer._score_relevance
    return bool(score(output))

print(json.dumps([
    [bfcl_v4._convert_bfcl_functions_to_tools(row[1]), [verdict(*row, each) for each in replies]]
    for *row, replies in json.load(sys.stdin)
]))
"""
_ODD_VALUES = json.loads(
    """[null, "", true, 0, 1, 1.0, "1", "true", [], {}, [1], ["a"], [{}], [[1]], {"a": 1}]"""
)


def _chosen(allowed: Any, rng: random.Random) -> Any:
    """Resolve an answer's alternatives, which an object also lists for each of its keys."""
    if isinstance(allowed, list):
        return [_chosen(item, rng) for item in allowed]
    if not isinstance(allowed, dict):
        return allowed
    picks = {
        key: rng.choice(each) if each and isinstance(each, list) else each
        for key, each in allowed.items()
    }
    return {key: _chosen(pick, rng) for key, pick in picks.items() if pick != ""}


def _source(value: Any, schema: dict[str, Any], rng: random.Random) -> str:
    """Write a value as Java or JavaScript."""
    kind, typed = schema.get("type"), json.dumps(value)
    if isinstance(value, list) and kind in ("Array", "ArrayList", "array"):
        items = [_source(item, schema["items"], rng) for item in value]
        if schema["items"]["type"] in ("String", "char") and kind != "Array":
            items = list(map(json.dumps, value))
        listed, added = ", ".join(items), " ".join(f"add({item});" for item in items)
        forms = {
            "Array": [f"new Object[]{{{listed}}}"],
            "ArrayList": [
                f"new ArrayList<>(Arrays.asList({listed}))",
                "new ArrayList<T>() {{ " + added + " }}",
            ],
            "array": [f"[{listed}]", f"new Array({listed})"],
        }
        return rng.choice(forms[kind])
    if isinstance(value, dict) and kind == "HashMap":
        puts = " ".join(f'put("{key}", {json.dumps(each)});' for key, each in value.items())
        return "new HashMap<String, Object>() {{ " + puts + " }}"
    return value if isinstance(value, str) else typed + "L" * (kind == "long")


def _right_calls(row: Row, rng: random.Random) -> Calls:
    schemas = {each["name"]: each["parameters"]["properties"] for each in row.extra["function"]}
    calls = []
    for call in json.loads(row.reference or "[]"):
        [(name, allowed)] = call.items()
        arguments = _chosen(allowed, rng)
        if "java" in (row.subset or ""):
            own = schemas[name]
            arguments = {key: _source(v, own.get(key, {}), rng) for key, v in arguments.items()}
        calls.append((tool_name(name), arguments))
    return calls


def _mutated_value(value: Any, rng: random.Random) -> Any:
    if value and isinstance(value, dict) and rng.random() < 0.9:
        key = rng.choice(list(value))
        others = {name: each for name, each in value.items() if name != key}
        changed = value | {key: _mutated_value(value[key], rng)}
        return rng.choice([changed] * 8 + [others, value | {"other": 1}])
    if value and isinstance(value, list) and rng.random() < 0.9:
        at = rng.randrange(len(value))
        items = [*value[:at], _mutated_value(value[at], rng), *value[at + 1 :]]
        return rng.choice([items, items, value[::-1], value[1:], value[at]])
    near: list[Any] = [rng.choice(_ODD_VALUES), json.dumps(value), [value]]
    if isinstance(value, str):
        at = rng.randrange(len(value) + 1)
        near += [value.swapcase(), f"'{value}'", value[:at] + value[at + 1 :]]
        near += [value[:at] + rng.choice(" ,./-_*^'\"\nLf0[]{}():") + value[at:] for _ in range(3)]
    elif isinstance(value, int | float):
        near += [int(value), float(value), value + 1]
    return rng.choice(near)


def _mutated(calls: Calls, rng: random.Random) -> Calls:
    calls = rng.sample(calls, len(calls))
    (name, arguments), *rest = calls or [("f", {"x": 1})]
    if rng.random() < 0.8:
        return [(name, _mutated_value(arguments, rng)), *rest]
    return rng.choice(
        [calls, rest, [*calls, (name, arguments)], [(name.upper(), arguments), *rest]]
    )


def _as_reply(calls: Calls, form: str) -> ReplyMessage:
    native = [{"function": {"name": name, "arguments": json.dumps(own)}} for name, own in calls]
    if form == "tool_calls":
        return ReplyMessage("Let me see(that=1).", tool_calls=native)
    if form == "python":
        objects = ((name, own if isinstance(own, dict) else {}) for name, own in calls)
        typed = (f"{n}({', '.join(f'{k}={v!r}' for k, v in own.items())})" for n, own in objects)
        return ReplyMessage(
            f"[{', '.join(typed)}]", reasoning="Note (it's easy) that f(x) won't do. "
        )
    listed = [{"name": name, "arguments": own} for name, own in calls]
    return ReplyMessage(json.dumps(listed if form == "list" else native))


def replies_to(row: Row, mutations: int) -> Iterator[ReplyMessage]:
    """Yield a reply built from the row's answer, then repeatable mutations in every form."""
    rng = random.Random(row.extra["id"])
    yield _as_reply(_right_calls(row, rng), "tool_calls")
    for _ in range(mutations):
        form = rng.choice(["tool_calls", "tool_calls", "python", "list", "tool_calls as text"])
        yield _as_reply(_mutated(_right_calls(row, rng), rng), form)


def our_verdicts(rows: list[Row], replies: list[list[ReplyMessage]]) -> list[list[bool]]:
    judge = scorers()[TASK].judge
    assert isinstance(judge, MessageJudge)
    pairs = zip(questions_of(rows, TASK, ScoringOptions()), replies, strict=True)
    return [[bool(judge.judge(each, asked).correct) for each in own] for asked, own in pairs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=path, help="BFCL_v4_*.json, with possible_answer/")
    add("--peer-python", type=path, required=True, help="a Python that has both packages")
    add("--mutations", type=whole(0), default=20, metavar="N", help="for each row")
    args = parser.parse_args()
    files = (args.folder / f"BFCL_v4_{subset}.json" for subset in SUBSETS)
    rows = [row for file in files if file.exists() for row in read_bfcl(file)]
    if not rows:
        parser.error(f"{args.folder} has none of BFCL's single-turn files")
    replies = [list(replies_to(row, args.mutations)) for row in rows]
    given = [
        [row.subset, row.extra["function"], row.reference, list(map(asdict, own))]
        for row, own in zip(rows, replies, strict=True)
    ]
    command = [args.peer_python, "-Wignore", "-c", _PEER]
    peer = json.loads(subprocess.check_output(command, input=json.dumps(given), text=True))
    counts = Counter({"Different verdicts": 0, "Different tools": 0})
    results = zip(rows, replies, our_verdicts(rows, replies), peer, strict=True)
    for row, own, ours, (tools, theirs) in results:
        counts["Rows"] += 1
        counts["Different tools"] += json.dumps(as_tools(row.extra["function"])) != json.dumps(
            tools
        )
        for reply, our, their in zip(own, ours, theirs, strict=True):
            counts[{True: "Right", False: "Wrong", None: "Crash the peer"}[their]] += 1
            if our != bool(their):
                counts["Different verdicts"] += 1
                print(f"{row.extra['id']}: {our} for us, {their} for the peer: {reply}")
    for name, count in sorted(counts.items()):
        print(f"{name}: {count:,}")
    return int(bool(counts["Different verdicts"] or counts["Different tools"]))


if __name__ == "__main__":
    raise SystemExit(main())
