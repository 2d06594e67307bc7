"""Find the function calls in a reply, as MLPerf's reference client does."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from accuracy.scorer import ReplyMessage
from accuracy.text.tool_calls import parse_json

_NOT_FUNCTIONS = """
    Example For Here Note The This assert class def dict enumerate except filter float for from if
    import int isinstance len list map print raise range return set str try tuple type while with
    zip
"""
_SKIPPED = frozenset(_NOT_FUNCTIONS.split())
_OPENING = re.compile(r"\b([A-Za-z_]\w*+)\s*+\(")
_BRACKET_OR_STRING = re.compile(r"""(?s)[()]|(['"])(?:\\.|(?!\1).)*+\1?""")
_DECLARED = re.compile(r"\s*+(?:[A-Za-z_]\w*+(?:\s*+:\s*+\w++)?\s*+)?")
_UNREADABLE = ValueError, SyntaxError, TypeError, MemoryError, RecursionError


class FunctionCall(NamedTuple):
    name: Any
    arguments: Any
    """An object, unless the model wrote something else."""


def structured_calls(reply: ReplyMessage) -> list[FunctionCall]:
    """Return the reply's `tool_calls`, or those of a text that is nothing but their JSON."""
    calls: Sequence[Mapping[str, Any]] = reply.tool_calls or _objects(reply)
    functions = [call.get("function") for call in calls]
    found = []
    for function in functions:
        if not isinstance(function, dict):
            return []
        # Arguments that were encoded twice are accepted.
        arguments = parse_json(parse_json(function.get("arguments", {}), {}), {})
        found.append(_call(function.get("name"), arguments))
    return found


def find_calls(reply: ReplyMessage) -> list[FunctionCall]:
    """Return the structured calls, or else a JSON list of calls, or else those in Python."""
    if calls := structured_calls(reply):
        return calls
    if (listed := _objects(reply)) and all("name" in each for each in listed):
        return [_call(each["name"], parse_json(each.get("arguments", {}), {})) for each in listed]
    return list(_python_calls(reply.reasoning + reply.text))


def _call(name: Any, arguments: Any) -> FunctionCall:
    """Reduce the arguments to JSON's types, since the matching tests types exactly."""
    try:
        return FunctionCall(name, json.loads(json.dumps(arguments)))
    except _UNREADABLE:
        return FunctionCall(name, None)


def _objects(reply: ReplyMessage) -> list[dict[str, Any]]:
    value = parse_json((reply.reasoning + reply.text).strip())
    is_objects = isinstance(value, list) and all(isinstance(each, dict) for each in value)
    return value if is_objects else []


def _python_calls(text: str) -> Iterator[FunctionCall]:
    at = 0
    while opening := _OPENING.search(text, at):
        at = opening.end()
        if opening[1] in _SKIPPED or (end := _closing(text, at)) is None:
            continue
        inside, at = text[at:end].strip(), end
        is_signature = inside and all(map(_DECLARED.fullmatch, inside.split(",")))
        if not is_signature:
            yield _call(opening[1], _keywords(inside))


def _closing(text: str, start: int) -> int | None:
    """Find the parenthesis that closes the one just before `start`."""
    depth = 1
    for token in _BRACKET_OR_STRING.finditer(text, start):
        depth += (token[0] == "(") - (token[0] == ")")
        if not depth:
            return token.start()
    return None


def _keywords(inside: str) -> dict[str, Any] | None:
    """Read keyword arguments without running them. Positional ones are dropped."""
    try:
        with warnings.catch_warnings(action="ignore"):
            call = ast.parse(f"f({inside})", mode="eval").body
        keywords = call.keywords if isinstance(call, ast.Call) else []
        return {each.arg: _literal(each.value) for each in keywords if each.arg}
    except _UNREADABLE:
        return None


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)
