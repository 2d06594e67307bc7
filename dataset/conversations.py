"""Conversations, as OpenAI's API and ShareGPT write them."""

import json
from typing import Any

from dataset.columns import Columns, is_empty
from dataset.formats.records import fold
from dataset.row import Message

ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_call"), "tool"),
}
_MESSAGE_KEYS = ("role", "content", "from", "value")


class NoQuestion(Exception):
    """A ShareGPT log in which the user says nothing. The public dumps have some."""


def read_conversation(columns: Columns, column: str) -> tuple[list[Message], str | None]:
    """What to send, and the assistant's reply to it if the row has one."""
    turns = columns.nested(column)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        columns.fail(f'`{column}` must be a list of {{"role": ..., "content": ...}} objects')
    messages = [_message(columns.inner(turn)) for turn in turns]
    columns.check_encodable(json.dumps(messages, ensure_ascii=False, default=str), column)
    if fold(column) in ("conversations", "conversation"):
        messages = _first_exchange(messages)
    if not any(map(_is_question, messages)):
        columns.fail(f"`{column}` has no text from the user; add it or remove the row")
    if messages[-1]["role"] == "assistant":
        return messages[:-1], columns.as_text(messages[-1]["content"], column)
    return messages, None


def _first_exchange(messages: list[Message]) -> list[Message]:
    first = next((at for at, message in enumerate(messages) if _is_question(message)), None)
    if first is None:
        raise NoQuestion
    system = [turn for turn in messages[:first] if turn["role"] == "system" and turn["content"]]
    reply = [turn for turn in messages[first + 1 : first + 2] if turn["role"] == "assistant"]
    return [*system, messages[first], *reply]


def _is_question(message: Message) -> bool:
    return bool(message["role"] == "user" and message["content"].strip())


def _message(turn: Columns) -> Message:
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    role = _OTHER_NAMES.get(role, role)
    if role not in ROLES:
        turn.fail(f"a message's `role` must be one of {', '.join(ROLES)}, not {role!r:.40}")
    content = turn.get("content" if turn.has("content") else "value")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if is_empty(content) and turn.filled(["tool_calls"]):
        content = ""
    if not isinstance(content, str):
        turn.fail(f"a message's `content` must be text, not {content!r:.60}")
    others = {
        key: value
        for key, value in turn.record.items()
        # Parquet gives every turn the keys of all, and ShareGPT's others mean nothing to a server.
        if fold(key) not in _MESSAGE_KEYS and value is not None and turn.has("role")
    }
    return {"role": role, "content": content, **others}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
