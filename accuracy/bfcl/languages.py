"""BFCL's parameter types, and how it reads Java and JavaScript values from their source text.

Text that is not a literal of the declared type stays text: it may be a variable's name.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_WHOLE, _DECIMAL = r"-?\d+", r"-?\d+(?:\.\d+)?"
_SCIENTIFIC = rf"{_DECIMAL}(?:[eE][-+]?\d+)?"
_BOOLEANS = {"true": True, "false": False}


@dataclass(frozen=True, slots=True)
class CallLanguage:
    types: Mapping[str, type]
    """The Python type of each type that a parameter can declare."""
    read: Callable[[str, str, str], Any] | None = None
    """Reads source text, given its declared type and that of its items. None for Python."""


def _number(text: str, kind: type, digits: str, suffix: str = "") -> Any:
    with suppress(ValueError):  # Python refuses thousands of digits.
        if found := re.match(f"({digits}){suffix}$", text):
            return kind(found[1])
    return text


def _untyped(text: str, quotes: str) -> Any:
    """Read a value whose type is not declared."""
    if text and text[0] == text[-1] and text[0] in quotes:
        return text[1:-1]
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return _BOOLEANS.get(text, text)


def _split(items: str) -> list[str]:
    """Split at every comma, even one inside a string, as BFCL does."""
    return [item.strip() for item in items.split(",")]


_JAVA_NUMBERS: Mapping[str, tuple[type, str, str]] = {
    **dict.fromkeys(("byte", "short", "integer"), (int, _WHOLE, "")),
    "long": (int, _WHOLE, "[lL]"),
    "float": (float, _SCIENTIFIC, "[fF]"),
    "double": (float, _SCIENTIFIC, ""),
}


def _read_java(text: str, declared: str, of_items: str = "any") -> Any:
    if declared in _JAVA_NUMBERS:
        return _number(text, *_JAVA_NUMBERS[declared])
    if declared == "Array" and (array := re.search(r"new\s+\w+\[]\s*\{([^}\n]*)}", text)):
        return [_read_java(item, of_items) for item in _split(array[1]) if item]
    if declared == "ArrayList" and (items := _java_list_items(text)) is not None:
        is_quoted = of_items in ("String", "char")
        return [item[1:-1] if is_quoted else _read_java(item, of_items) for item in items]
    if declared == "HashMap":
        return _java_map(text)
    return _BOOLEANS.get(text, text) if declared == "boolean" else text


def _java_list_items(text: str) -> list[str] | None:
    new = r"new\s+ArrayList<\w*>"
    if listed := re.search(rf"{new}\(Arrays\.asList\((.+?)\)\)", text):
        return _split(listed[1])
    if block := re.search(rf"(?s){new}" + r"\(\)\s*\{\{\s*(.+?)}}", text):
        return [item.strip() for item in re.findall(r"add\((.+?)\)", block[1])]
    return [] if re.search(rf"{new}\(\)", text) else None


def _java_map(text: str) -> Any:
    new = r"new\s+HashMap<.*?>\s*\(\)"
    if block := re.search(rf"(?s){new}" + r"\s*\{([^}]*)}", text):
        entries = re.findall(r'put\("(.*?)",\s*(.*?)\)', block[1])
        return {key: _java_value(value.strip()) for key, value in entries}
    return {} if re.search(new, text) else text


def _java_value(text: str) -> Any:
    suffixed = (_number(text, *_JAVA_NUMBERS[name]) for name in ("long", "float"))
    return next((each for each in suffixed if each != text), _untyped(text, '"'))


_JS_QUOTES = "'\""
_JS_NUMBERS: Mapping[str, tuple[type, str, str]] = {
    "integer": (int, _WHOLE, ""),
    "Bigint": (int, _WHOLE, "n"),
    "float": (float, _DECIMAL, ""),
}
_JS_ROWS = r"\s*\[.*?]\s*(?:,\s*\[.*?]\s*)*"


def _read_javascript(text: str, declared: str, of_items: str = "") -> Any:
    if declared in _JS_NUMBERS:
        return _number(text, *_JS_NUMBERS[declared])
    if declared == "array":
        return _js_array(text.strip(), of_items)
    if declared == "dict":
        return _js_object(text.strip())
    if declared == "String" and text.startswith(tuple(_JS_QUOTES)):
        return _untyped(text, _JS_QUOTES)
    return _BOOLEANS.get(text, text) if declared == "Boolean" else text


def _js_array(text: str, of_items: str) -> Any:
    if table := re.match(rf"\[{_JS_ROWS}]|new\s+Array\({_JS_ROWS}\)", text):
        rows = re.findall(r"\[(.*?)]", table[0])
        rows[0] = rows[0].strip().removeprefix("[")
        return [[_untyped(item, _JS_QUOTES) for item in _split(row)] for row in rows]
    if not (flat := re.match(r"\[(.*?)]|new\s+Array\((.*?)\)", text)):
        return text
    inside = (flat[1] or flat[2] or "").strip()
    return [
        _read_javascript(item, of_items) if of_items else _untyped(item, _JS_QUOTES)
        for item in (_split(inside) if inside else ())
    ]


def _js_object(text: str) -> Any:
    """Read up to the first closing brace, so that a nested object stays text."""
    if not (braces := re.match(r"\{(.*?)}", text)):
        return text
    entries = re.findall(r"([^:]+):\s*(.*?)(?:$|,\s*(?=[^,]+:))", braces[1])
    return {key.strip().strip(_JS_QUOTES): _js_value(value.strip()) for key, value in entries}


def _js_value(text: str) -> Any:
    if text.startswith("[") and text.endswith("]"):
        return _js_array(text, "")
    return _untyped(text.strip(_JS_QUOTES).strip(), _JS_QUOTES)


def _types(names: Mapping[type, str]) -> dict[str, type]:
    return {name: kind for kind, listed in names.items() for name in listed.split()}


PYTHON = CallLanguage(
    _types({str: "string any", bool: "boolean", list: "array tuple", dict: "dict"})
    | {"integer": int, "float": float}
)
JAVA = CallLanguage(
    _types({str: "String char any", bool: "boolean", list: "Array ArrayList", dict: "HashMap"})
    | {name: kind for name, (kind, _, _) in _JAVA_NUMBERS.items()},
    _read_java,
)
JAVASCRIPT = CallLanguage(
    _types({str: "String any", bool: "Boolean", list: "array", dict: "dict"})
    | {name: kind for name, (kind, _, _) in _JS_NUMBERS.items()},
    _read_javascript,
)
