"""Tokenize rows into samples, and check their lengths before any request is sent."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeVar, cast, get_args

from dataset.samples import Sample, sample_of
from dataset.synthetic import SyntheticWriter
from dataset.tokenize.budget import CONTEXT_FLAG, LengthBudget, TooLong, too_long_message
from dataset.tokenize.tokenizer import (
    Tokenizer,
    as_messages,
    check_ids_spell,
    count_tokens,
    encode_prompt,
    encode_within,
    model_context_length,
    template_uses,
    with_template_kwargs,
)
from dataset.tokenize.truncation import truncate
from dataset.types import DatasetError, ExplicitPrompt, Message, Prompt, Row, SyntheticPrompt

Overlong = Literal["refuse", "truncate", "skip"]
OVERLONG_POLICIES: tuple[Overlong, ...] = get_args(Overlong)

_P = TypeVar("_P", bound=ExplicitPrompt)
_Encoded = tuple[tuple[int, ...], list[Message] | None]


@dataclass(frozen=True, slots=True)
class Prepared:
    samples: list[Sample]
    skipped: list[str]
    """The `file:line` of each row that was left out."""
    truncated: list[str]
    """The `file:line` of each row that was shortened."""
    context_needed: int = 0
    """The shortest context that holds every sample, its new tokens and the reserved slots."""
    unused_template_kwargs: Sequence[str] = ()
    ignores_tools: bool = False
    """Whether rows have tools, and the chat template has no place for them."""


def build_samples(
    rows: Sequence[Row],
    tokenizer: "Tokenizer | None",
    budget: LengthBudget,
    overlong: Overlong = "refuse",
    template_kwargs: Mapping[str, object] | None = None,
) -> Prepared:
    """Tokenize the rows and apply the length limit. With no tokenizer, text passes unchecked."""
    from tqdm import tqdm

    if overlong not in OVERLONG_POLICIES:
        raise ValueError(f"overlong must be one of {OVERLONG_POLICIES}, not {overlong!r}")
    if template_kwargs and tokenizer is not None:
        tokenizer = with_template_kwargs(tokenizer, template_kwargs)
    encoder, budget = RowEncoder(tokenizer), with_models_context(budget, tokenizer)
    too_long: list[tuple[Row, LengthBudget]] = []
    samples, context_needed, longest = [], 0, 0
    for row in tqdm(rows, "Tokenizing", unit="row", delay=2, leave=False, disable=None):
        own = budget.for_row(row.max_new_tokens)
        with errors_located_at(row):
            is_refused = bool(too_long) and overlong == "refuse"
            if (
                is_refused
                and isinstance(row.prompt, SyntheticPrompt)
                and row.prompt.tokens <= own.prompt_limit
            ):
                longest = max(longest, row.prompt.tokens)
                continue
            encoded = encoder.encode(row, own.prompt_limit)
            if encoded is None:
                too_long.append((row, own))
                if overlong == "truncate" and own.prompt_limit > 0:
                    shortened = encoder.shortened(row, own.prompt_limit)
                    encoded = encoder.encode(shortened, own.prompt_limit)
        longest = max(longest, len(encoded[0]) if encoded else 0)
        if encoded is None or is_refused:
            continue
        ids, messages = encoded
        new_tokens = None if row.max_new_tokens is None else own.max_new_tokens
        samples.append(sample_of(row, ids, messages, new_tokens))
        context_needed = max(context_needed, own.context_needed(len(ids)))
    is_dropped = overlong != "skip" and len(samples) < len(rows)
    if too_long and (is_dropped or not samples):
        counted = [TooLong(row.place, encoder.count(row), own) for row, own in too_long]
        raise DatasetError(too_long_message(counted, len(rows), longest))
    places = [row.place for row, _ in too_long]
    skipped, truncated = (places, []) if overlong == "skip" else ([], places)
    is_templated = any(sample.messages for sample in samples)
    unused = [
        name
        for name in template_kwargs or ()
        if not is_templated or (tokenizer is not None and not template_uses(tokenizer, name))
    ]
    has_tools = any(sample.tools and sample.messages for sample in samples)
    ignores_tools = has_tools and tokenizer is not None and not template_uses(tokenizer, "tools")
    return Prepared(samples, skipped, truncated, context_needed, unused, ignores_tools)


def require_text(rows: Sequence[Row], command: str) -> None:
    for row in rows:
        if row.media:
            raise DatasetError(f"{row.place}: has an image or audio, and {command} takes only text")


def with_models_context(budget: LengthBudget, tokenizer: "Tokenizer | None") -> LengthBudget:
    """Take the model's context length from its config.json, if the backend did not report it."""
    if budget.model_context_length or budget.context_flag != CONTEXT_FLAG or tokenizer is None:
        return budget
    most = model_context_length(tokenizer)
    is_credible = most is not None and (budget.context_length or 0) <= most
    return replace(budget, model_context_length=most) if is_credible else budget


def for_template(messages: list[Message]) -> list[Message]:
    """Parse the arguments of tool calls, as servers do before they apply the template."""
    return [_with_parsed_arguments(each) if "tool_calls" in each else each for each in messages]


def _with_parsed_arguments(message: Message) -> Message:
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        calls = []
        for call in message["tool_calls"]:
            arguments = json.loads(call["function"]["arguments"])
            calls.append({**call, "function": {**call["function"], "arguments": arguments}})
        return {**message, "tool_calls": calls}
    return message


class RowEncoder:
    def __init__(self, tokenizer: "Tokenizer | None") -> None:
        self._tokenizer = tokenizer
        self._has_checked_ids = False

    def count(self, row: Row) -> int | None:
        prompt = row.prompt
        if isinstance(prompt, SyntheticPrompt):
            return prompt.tokens
        if isinstance(prompt, tuple):
            return len(prompt)
        prompt, tokenizer = self._with_tools(row, prompt, "to count tokens")
        return count_tokens(prompt, tokenizer, chat_template=row.chat_template)

    def encode(self, row: Row, limit: int) -> _Encoded | None:
        """Return a row's ids and messages, or None if it has over `limit` tokens."""
        prompt, tokenizer = row.prompt, self._tokenizer
        if isinstance(prompt, SyntheticPrompt):
            if prompt.tokens > limit:
                return None
            ids, text = self.synthetic_writer.write(prompt)
            return ids, as_messages(text) if text else None
        if isinstance(prompt, tuple):
            if tokenizer is not None and row.text_of_ids and not self._has_checked_ids:
                check_ids_spell(prompt, *row.text_of_ids, tokenizer)
                self._has_checked_ids = True
            ids = prompt if tokenizer is None else encode_prompt(prompt, tokenizer)
            return (ids, None) if len(ids) <= limit else None
        messages = as_messages(prompt) if row.chat_template or isinstance(prompt, list) else None
        if messages and (tokenizer is None or row.media):  # Only a server can count an image.
            return (), messages
        prompt, tokenizer = self._with_tools(row, prompt, "to send text without the chat template")
        fitting = encode_within(prompt, tokenizer, limit, chat_template=row.chat_template)
        return None if fitting is None else (fitting, messages)

    def shortened(self, row: Row, limit: int) -> Row:
        prompt: Prompt
        if isinstance(row.prompt, SyntheticPrompt):
            prompt = replace(row.prompt, tokens=limit)
        else:
            whole, tokenizer = self._with_tools(row, row.prompt, "to shorten this prompt")
            prompt = truncate(whole, tokenizer, limit, row.closing, row.chat_template)
            if isinstance(prompt, list) and isinstance(row.prompt, list):  # Only texts were cut.
                pairs = zip(row.prompt, prompt, strict=True)
                prompt = [{**old, "content": new["content"]} for old, new in pairs]
        return replace(row, prompt=prompt)

    @cached_property
    def synthetic_writer(self) -> SyntheticWriter:
        return SyntheticWriter(self._require_tokenizer("to make a prompt of a given length"))

    def _with_tools(self, row: Row, prompt: _P, purpose: str) -> tuple[_P, Tokenizer]:
        """Return the prompt to template, and a tokenizer whose template gets the row's tools."""
        tokenizer = self._require_tokenizer(purpose)
        if not row.tools or isinstance(prompt, tuple):
            return prompt, tokenizer
        parsed = cast(_P, for_template(prompt)) if isinstance(prompt, list) else prompt
        return parsed, with_template_kwargs(tokenizer, {"tools": row.tools})

    def _require_tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise DatasetError(f"the model's tokenizer is needed {purpose}; give --tokenizer")
        return self._tokenizer


@contextmanager
def errors_located_at(row: Row) -> Iterator[None]:
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"{row.place}: {error}") from error
