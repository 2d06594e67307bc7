"""Decode replies from token ids, a batch at a time."""

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

from accuracy.log import Entry
from accuracy.scorer import ReplyMessage
from accuracy.scripts import Script
from accuracy.text.thinking import OPEN, after_thinking
from dataset import Tokenizer

_BATCH_TOKENS = 200_000
_BATCH_ENTRIES = 1000


@dataclass(frozen=True, slots=True)
class DecodedReply:
    sample: int
    text: str
    tokens: int
    """The number of tokens generated, including a stop token."""
    cut_off: bool = False
    has_unknown_ids: bool = False
    only_thinking: bool = False
    """Whether the reply ended before its thinking did."""
    message: ReplyMessage | None = None
    """The reply's parts as the server sent them, for the scorers that read those."""

    def with_answer(self, answer: str | None) -> "DecodedReply":
        """Score `answer` in place of the whole text, unless it is None."""
        return self if answer is None else replace(self, text=answer, only_thinking=not answer)


def decode_replies(
    entries: Iterable[Entry],
    tokenizer: Tokenizer,
    script: Script,
    *,
    thinking_opened: Container[int] = (),
    max_new_tokens: int | None = None,
) -> Iterator[DecodedReply]:
    """Decode a log's replies. The prompts of the samples in `thinking_opened` end in `<think>`."""
    vocabulary = len(tokenizer)
    stops = {*tokenizer.all_special_ids}
    stops |= {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    special = re.compile("|".join(map(re.escape, tokenizer.convert_ids_to_tokens(list(stops)))))
    for batch in _batches(entries):
        batch_ids = [entry.token_ids for entry in batch]
        texts = _decode(batch_ids, tokenizer, not script.keeps_special_tokens)
        # The markers of thinking may be special tokens.
        marked = _decode(batch_ids, tokenizer, False) if script.skips_thinking else texts
        for entry, text, whole in zip(batch, texts, marked, strict=True):
            ids = entry.token_ids
            cut_off = (
                len(ids) >= max_new_tokens and ids[-1] not in stops if max_new_tokens else False
            )
            reply = DecodedReply(
                entry.qsl_idx, text, len(ids), cut_off, max(ids, default=0) >= vocabulary
            )
            if script.skips_thinking:
                answer = after_thinking(OPEN * (entry.qsl_idx in thinking_opened) + whole)
                reply = reply.with_answer(answer and special.sub("", answer).strip())
            yield reply


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    tokens = 0
    for entry in entries:
        batch.append(entry)
        tokens += len(entry.token_ids)
        if tokens >= _BATCH_TOKENS or len(batch) >= _BATCH_ENTRIES:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


def _decode(batch: list[tuple[int, ...]], tokenizer: Tokenizer, skip_special: bool) -> list[str]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or tokenizer.clean_up_tokenization_spaces:
        return [str(tokenizer.decode(list(ids), skip_special_tokens=skip_special)) for ids in batch]
    return list(backend.decode_batch(batch, skip_special_tokens=skip_special))  # on every core
