"""Find a record's prompt, and read it in whichever shape it has."""

import re
from collections.abc import Sequence
from dataclasses import replace

from dataset import names
from dataset.columns import Columns, is_empty
from dataset.conversations import NoQuestion, read_conversation
from dataset.formats.records import fold
from dataset.row import Filler, Prompt, Row

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_BATCH_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")


def named_column(columns: Columns, wanted: Sequence[str]) -> str | None:
    return next(iter(columns.filled(wanted) or columns.present(wanted)), None)


def usual_prompt_column(columns: Columns) -> str | None:
    empty = []
    for group in names.PROMPTS:
        present = [column for column in columns.present(group) if not _is_count(columns, column)]
        filled = columns.filled(present)
        if filled == ["instruction", "input"]:  # Alpaca: one prompt in two parts
            return "instruction"
        if rivals := [other for other in filled if columns.get(other) != columns.get(filled[0])]:
            columns.fail(
                f"has both `{filled[0]}` and `{rivals[0]}`; choose one with --prompt-column"
            )
        if filled:
            return filled[0]
        if present and present[0] not in names.TOKEN_IDS:
            return present[0]
        empty += present
    return empty[0] if empty else None


def _is_count(columns: Columns, column: str) -> bool:
    return column in names.TOKEN_IDS[1:] and not isinstance(columns.nested(column), list)


def read_prompt(columns: Columns, column: str) -> tuple[Prompt, str | None]:
    """The prompt, and the reply to it where the column is a conversation that has one."""
    name = fold(column)
    holds_ids, holds_turns = name in map(fold, names.TOKEN_IDS), name in names.CONVERSATIONS
    is_list = holds_ids or holds_turns or name in ("turns", "source")
    value = columns.nested(column) if is_list else columns.get(column)
    if value == [] and name == "conversations":
        raise NoQuestion
    if is_empty(value):
        columns.fail(f"`{column}` is empty; fill it in or remove the row")
    first = value[0] if isinstance(value, list) else None
    if holds_ids or (type(first) is int and not holds_turns):
        if not isinstance(value, list) or set(map(type, value)) != {int} or min(value) < 0:
            columns.fail(
                f"`{column}` must be a list of whole numbers, 0 or more, not {value!r:.60}"
            )
        return tuple(value), None
    if isinstance(first, str) and name in ("turns", "source"):
        parts = [first] if name == "turns" else [str(sentence).strip() for sentence in value]
        value = " ".join(parts)
    if holds_turns or isinstance(value, list):
        return read_conversation(columns, column)
    return columns.as_text(value, column) or columns.fail(f"`{column}` has no text"), None


def with_context(columns: Columns, column: str, text: str) -> str:
    if column == "instruction" and (context := columns.first_text(("input", *names.CONTEXTS))):
        return f"{text}\n\n{context}"
    if column in names.QUESTIONS and (context := columns.first_text(names.CONTEXTS)):
        return f"{context}\n\n{text}"
    return text


def fill(prompt_format: str, columns: Columns) -> tuple[str, str]:
    """The format with each `{column}` replaced, and the part of it that follows the last."""

    def text_of(placeholder: re.Match[str]) -> str:
        return columns.text(placeholder[1]) or columns.fail(
            f"has no `{placeholder[1]}` for the benchmark's prompt format; {columns.listing}"
        )

    return _PLACEHOLDER.sub(text_of, prompt_format), _PLACEHOLDER.split(prompt_format)[-1]


def request_row(columns: Columns) -> Row | None:
    """A row of an OpenAI batch file, or of a trace."""
    if isinstance(body := columns.nested("body"), dict):
        return _batch_row(columns.inner(body), columns.text("url") or "")
    if (column := named_column(columns, names.INPUT_LENGTHS)) is None:
        return None
    tokens = columns.length(column, least=1) or columns.fail(f"`{column}` is empty; fill it in")
    blocks = columns.nested("hash_ids") or []
    if not isinstance(blocks, list) or not set(map(type, blocks)) <= {int}:
        columns.fail(f"`hash_ids` must be a list of whole numbers, not {blocks!r:.60}")
    new_tokens = next(map(columns.length, columns.filled(names.OUTPUT_LENGTHS)), None)
    return Row(
        prompt=Filler(tokens, "trace", tuple(blocks)),
        max_new_tokens=new_tokens,
        ignore_eos=new_tokens is not None,
        path=columns.path,
        line=columns.line,
    )


def _batch_row(body: Columns, url: str) -> Row:
    column = named_column(body, ("messages", "prompt", "input"))
    if column is None or (column == "input" and not url.endswith("/responses")):
        body.fail(f"is a request to {url or 'an API'!r:.60} that generates no text; remove it")
    prompt, reply = read_prompt(body, column)
    row = Row(
        prompt=prompt,
        chat_template=column != "prompt",
        reference=reply,
        max_new_tokens=next(map(body.length, body.filled(_BATCH_LIMITS)), None),
        ignore_eos=body.switch("ignore_eos"),
        path=body.path,
        line=body.line,
    )
    return with_system(row, body.first_text(["instructions"]))


def with_system(row: Row, system: str | None) -> Row:
    if system is None or not isinstance(row.prompt, str):
        return row
    turns = [{"role": "system", "content": system}, {"role": "user", "content": row.prompt}]
    return replace(row, prompt=turns)
