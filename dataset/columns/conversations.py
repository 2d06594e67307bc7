"""Read a conversation, in the layouts that chat APIs, fine-tuning and benchmark tools use."""

import json
from collections.abc import Iterator
from typing import Any

from dataset.columns.media import has_image_parts, read_parts
from dataset.columns.record import RecordColumns, is_empty
from dataset.formats.records import fold
from dataset.types import Message
from loadgen_harness.media import content_text

ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "ai", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function_call"), "tool"),
}
_CONTENTS = ("content", "value", "parts", "text")
LOGS = ("conversations", "conversation")
"""Columns of which only the first exchange is sent, as vLLM and SGLang do."""
_EXCHANGE = {
    "system": ("system",),
    "user": ("user", "human", "input"),
    "assistant": ("assistant", "output"),
}


class NoQuestion(Exception):
    """A ShareGPT log in which the user says nothing. The public dumps have some."""


def read_conversation(columns: RecordColumns, column: str) -> tuple[list[Message], str | None]:
    """Return the messages to send, and any recorded reply."""
    messages = read_messages(columns, column)
    if fold(column) in LOGS:
        columns.has_later_turns = sum(map(is_question, messages)) > 1
        messages = _first_exchange(messages)
    if not any(map(is_question, messages)):
        columns.fail(f"`{column}` has no text from the user; add it or remove the row")
    if messages[-1]["role"] == "assistant":
        return messages[:-1], columns.as_text(messages[-1]["content"], column)
    return messages, None


def read_messages(columns: RecordColumns, column: str) -> list[Message]:
    turns = columns.nested(column)
    if isinstance(turns, list) and all(map(is_conversation, turns)) and turns:  # BFCL
        turns, columns.has_later_turns = turns[0], len(turns) > 1
    if isinstance(turns, list):
        turns = list(_with_roles(turns, alternates=fold(column) in LOGS))
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        columns.fail(f'`{column}` must be a list of {{"role": ..., "content": ...}} objects')
    messages = [_message(columns.inner(turn)) for turn in turns]
    columns.check_encodable(json.dumps(messages, ensure_ascii=False, default=str), column)
    return messages


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_has_role, value))


def is_exchange(value: Any) -> bool:
    """Recognise a question with its reply: `["q", "a"]` or `{"human": "q", "assistant": "a"}`."""
    if isinstance(value, dict):
        return not _has_role(value) and not value.keys().isdisjoint(_EXCHANGE["user"])
    return isinstance(value, list) and list(map(type, value)) == [str, str]


def joined_parts(content: Any) -> Any:
    """Join content that is a list of text parts. Return any other as it is."""
    parts = content.get("parts") if isinstance(content, dict) else content
    if isinstance(parts, list) and all(map(_is_text_part, parts)):
        return "\n".join(part["text"] for part in parts)
    return content


def _has_role(turn: Any) -> bool:
    return isinstance(turn, dict) and not {"role", "from"}.isdisjoint(map(fold, map(str, turn)))


def _with_roles(turns: list[Any], *, alternates: bool) -> Iterator[Any]:
    for at, turn in enumerate(turns):
        if is_exchange(turn):
            texts = turn if isinstance(turn, dict) else {"user": turn[0], "assistant": turn[1]}
            for role, keys in _EXCHANGE.items():
                yield from ({"role": role, "content": texts[key]} for key in keys if texts.get(key))
        elif alternates and not _has_role(turn):
            fields = turn if isinstance(turn, dict) else {"content": turn}
            yield {"from": ("user", "assistant")[at % 2], **fields}
        else:
            yield turn


def _first_exchange(messages: list[Message]) -> list[Message]:
    first = next((at for at, message in enumerate(messages) if is_question(message)), None)
    if first is None:
        raise NoQuestion
    system = [turn for turn in messages[:first] if turn["role"] == "system" and turn["content"]]
    reply = [turn for turn in messages[first + 1 : first + 2] if turn["role"] == "assistant"]
    return [*system, messages[first], *reply]


def is_question(message: Message) -> bool:
    return bool(message["role"] == "user" and content_text(message["content"]).strip())


def _message(turn: RecordColumns) -> Message:
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    role = _OTHER_NAMES.get(role, role)
    if role not in ROLES:
        turn.fail(f"a message's `role` must be one of {', '.join(ROLES)}, not {role!r:.40}")
    source = next(iter(turn.present(_CONTENTS)), "content")
    content = joined_parts(turn.get(source))
    if is_empty(content) and turn.filled(["tool_calls"]):
        content = ""
    if role in ("user", "tool") and has_image_parts(turn.get(source)):
        content = read_parts(turn, turn.get(source))
    elif not isinstance(content, str):
        turn.fail(f"a message's `content` must be text, not {content!r:.60}")
    others = {
        key: value
        for key, value in turn.record.items()
        # Parquet gives every turn the keys of all, and ShareGPT's others mean nothing to a server.
        if fold(key) not in ("role", "from", "value", source)
        and value is not None
        and turn.has("role")
    }
    return {"role": role, "content": content, **others}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
