"""Find the tool calls in a reply's text as it streams, and give them OpenAI's form.

Models write a call in one of three ways:

    Qwen2.5, Qwen3  <tool_call> {"name": "f", "arguments": {"x": 1}} </tool_call>
    Qwen3.5         <tool_call> <function=f> <parameter=x> 1 </parameter> </function> </tool_call>
    Llama 3         {"name": "f", "parameters": {"x": 1}}, at the start of the reply
"""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from mtp_engine.server.text import partial_match

OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_JSON_HEAD = (
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<json>[^"\\<\n]+)"\s*,\s*'
    r'"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_TAGGED_HEAD = re.compile(rf"\s*{OPEN}\s*(?:{_JSON_HEAD}|<function=(?P<xml>[^<>\n]+)>)")
_BARE_HEAD = re.compile(rf"\s*{_JSON_HEAD}")
_LONGEST_BARE_HEAD = 200
_XML_PART = re.compile(rf"<parameter=([^<>\n]+)>|(?=</function>|{_CLOSE})")
_CALL_END = re.compile(rf"{_CLOSE}|(?={OPEN})")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_DECODE_ERRORS = msgspec.DecodeError, ValueError, RecursionError


def call_opening(example: str, example_name: str, name: str | None) -> str | None:
    """Return the text that begins a call to `name`, or to any tool, in the style of `example`."""
    for pattern in (_TAGGED_HEAD, _BARE_HEAD):
        for head in reversed(list(pattern.finditer(example))):
            before, found, after = head[0].lstrip().partition(example_name)
            if found:  # The model's next token usually includes a final space or equals sign.
                return (before if name is None else before + name + after).rstrip(" =")
    return None


class CallParser:
    """Splits one choice into content and calls. How its text is cut into pieces changes nothing.

    A call's name is sent as soon as it is known, so that a client's TTFT does not span the call.
    """

    def __init__(self, schemas: Mapping[str, Any], opening: str, *, parallel: bool) -> None:
        """Take the schema of each tool's parameters, and the text that the prompt began for it."""
        self._schemas, self._text, self._parallel = schemas, opening, parallel
        self._state: Callable[[], bool] = self._start
        """Reads on in `_text`, and returns False if it needs more."""
        self._is_last = self._is_bare = self._in_string = self._is_escaped = False
        self._depth = self._parameters = self.calls = 0
        self._name = self._content = ""
        self._deltas: dict[int, dict[str, Any]] = {}

    def feed(self, text: str, *, is_last: bool) -> tuple[str, list[dict[str, Any]]]:
        """Return the new content, and a `tool_calls` delta for each call that has grown."""
        self._text += text
        self._is_last, self._content, self._deltas = is_last, "", {}
        while self._state():
            pass
        kept = (delta for index, delta in self._deltas.items() if self._parallel or not index)
        return self._content, list(kept)

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _enter(self, state: Callable[[], bool], skip: int = 0) -> bool:
        self._state = state
        self._take(skip)
        return True

    def _begin_call(self, name: str) -> None:
        self._deltas[self.calls] = {
            "index": self.calls,
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": name, "arguments": ""},
        }
        self._name, self._depth, self._parameters = name, 0, 0
        self.calls += 1

    def _add_arguments(self, text: str) -> None:
        if text:
            index = self.calls - 1
            delta = self._deltas.setdefault(index, {"index": index, "function": {"arguments": ""}})
            delta["function"]["arguments"] += text

    def _start(self) -> bool:
        if head := _BARE_HEAD.match(self._text, endpos=_LONGEST_BARE_HEAD):
            self._is_bare = head["json"] in self._schemas
        elif not self._is_last and len(self._text) < _LONGEST_BARE_HEAD:
            start = "".join(self._text.split())[:7]
            if '{"name"'.startswith(start) or '{"type"'.startswith(start):
                return False
        return self._enter(self._between_calls if self._is_bare else self._plain_text)

    def _plain_text(self) -> bool:
        """Pass content on. White space waits, since that around a call is dropped."""
        before, tag, _ = self._text.partition(OPEN)
        if not (tag or self._is_last):
            before = before[: partial_match(before, OPEN)]
        keeps_space = self._is_last and not (tag or self.calls)
        self._content += self._take(len(before if keeps_space else before.rstrip()))
        return bool(tag) and self._enter(self._tagged_call)

    def _tagged_call(self) -> bool:
        if head := _TAGGED_HEAD.match(self._text):
            self._begin_call(head["json"] or head["xml"])
            return self._enter(self._json if head["json"] else self._xml, head.end())
        before, tag, _ = self._text.partition(_CLOSE)
        if not (tag or self._is_last):
            return False
        block = self._take(len(before + tag))
        try:  # Its keys may be in another order, or it may have no arguments.
            call = msgspec.json.decode(before.partition(OPEN)[2], type=_WholeCall)
        except _DECODE_ERRORS:
            self._content += block
        else:
            self._begin_call(call.name)
            arguments = call.arguments or call.parameters or {}
            self._add_arguments(arguments if isinstance(arguments, str) else _dumps(arguments))
        return self._enter(self._plain_text)

    def _json(self) -> bool:
        """Pass the arguments on as the model wrote them, up to the brace that closes them."""
        for place, letter in enumerate(self._text):
            if self._in_string:
                self._in_string = self._is_escaped or letter != '"'
                self._is_escaped = not self._is_escaped and letter == "\\"
                continue
            self._in_string = letter == '"'
            self._depth += (letter == "{") - (letter == "}")
            if not self._depth or letter == "<":
                self._add_arguments(self._take(place + (letter != "<")))
                return self._enter(self._between_calls)
        self._add_arguments(self._take(len(self._text)))
        return False

    def _xml(self) -> bool:
        part = _XML_PART.search(self._text)
        if part and part[1]:
            value, tag, _ = self._text[part.end() :].partition("</parameter>")
            if not (tag or self._is_last):
                return False
            self._take(part.end() + len(value + tag))
            properties = self._schemas.get(self._name, {}).get("properties")
            schema = properties.get(part[1]) if isinstance(properties, dict) else None
            typed = _as_json(value.removeprefix("\n").removesuffix("\n"), set(_types(schema)))
            self._add_arguments(f"{', ' if self._parameters else '{'}{_dumps(part[1])}: {typed}")
            self._parameters += 1
            return bool(tag)  # Arguments that were cut short stay open, as they do in JSON.
        if not (part or self._is_last):
            return False
        self._add_arguments("}" if self._parameters else "{}")
        return self._enter(self._between_calls)

    def _between_calls(self) -> bool:
        if not self._is_bare:
            end = _CALL_END.search(self._text)
            return end is not None and self._enter(self._plain_text, end.end())
        if head := _BARE_HEAD.search(self._text):
            self._begin_call(head["json"])
        return head is not None and self._enter(self._json, head.end())


class _WholeCall(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | str | None = None
    parameters: dict[str, Any] | None = None


def _dumps(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _types(schema: object) -> Iterator[str]:
    if isinstance(schema, dict):
        named, choices = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
        yield from map(str, named if isinstance(named, list) else [named])
        for choice in choices if isinstance(choices, list) else ():
            yield from _types(choice)


def _as_json(text: str, types: set[str]) -> str:
    """Convert an XML parameter. Its text has no quotes, so only its schema tells 1 from "1"."""
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    if "string" not in types or (literal == "null" and "null" in types):
        with suppress(*_DECODE_ERRORS):
            msgspec.json.decode(literal)
            return literal
    return _dumps(text)
