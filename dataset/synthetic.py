"""Synthetic prompts: random words, with an exact number of tokens."""

import random
import re
from itertools import islice
from pathlib import Path

from dataset import limits
from dataset.tokenize.tokenizer import Tokenizer, encode_prompt
from dataset.types import MOONCAKE_BLOCK, DatasetError, Row, SyntheticPrompt

_MOST_WORDS = 4096
_WORDS_AT_ONCE = 256
_WORD_TOKEN = re.compile("[ Ġ▁]?([a-z]{2,})")


def synthetic_rows(
    count: int, input_tokens: int, *, output_tokens: int | None = None, seed: int = 0
) -> list[Row]:
    """Make rows of `input_tokens`, chat template included. `output_tokens` sets ignore_eos."""
    if not 1 <= count <= limits.ROWS:
        raise DatasetError(f"the number of samples must be from 1 to {limits.ROWS}, not {count}")
    for length in (input_tokens, 1 if output_tokens is None else output_tokens):
        if not 1 <= length <= limits.STATED_TOKENS:
            raise DatasetError(f"a length must be from 1 to {limits.STATED_TOKENS}, not {length}")
    return [
        Row(
            prompt=SyntheticPrompt(input_tokens, f"{seed} {line}"),
            max_new_tokens=output_tokens,
            ignore_eos=output_tokens is not None,
            path=Path("synthetic"),
            line=line,
        )
        for line in range(1, count + 1)
    ]


class SyntheticWriter:
    """Writes prompts from one-token words, so a server that gets the text counts the same."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._words = _one_token_words(tokenizer)
        self.ids = list(self._words)
        # The first word has no space in front of it, so it is counted with the template.
        self._lead = "Continue:"
        bare = encode_prompt(self._lead, tokenizer)
        probe = self.ids[:64]
        filled = encode_prompt(self.text(probe), tokenizer)
        cut = next((at for at, id_ in enumerate(bare) if filled[at : at + 1] != (id_,)), len(bare))
        self.opening, self.closing = bare[:cut], bare[cut:]
        if len(probe) < 2 or filled != (*self.opening, *probe, *self.closing):
            raise DatasetError(
                f"`{tokenizer.name_or_path}` has no words that are one token each, to make a "
                "prompt of an exact length from; use a data set of text"
            )

    def write(self, prompt: SyntheticPrompt) -> tuple[tuple[int, ...], str | None]:
        """Return the ids and the user's text, which is None if the template alone is too long."""
        ids: list[int] = []
        size = min(prompt.block_tokens or MOONCAKE_BLOCK, prompt.tokens)
        for block in prompt.blocks[: prompt.tokens // size + 1]:
            ids += random.Random(f"block {block}").choices(self.ids, k=size)
        ids += random.Random(prompt.seed).choices(self.ids, k=max(prompt.tokens - len(ids), 0))
        words = ids[len(self.opening) : max(prompt.tokens - len(self.closing), 0)]
        if not words:
            return tuple(ids[: prompt.tokens]), None
        return (*self.opening, *words, *self.closing), self.text(words)

    def text(self, ids: list[int]) -> str:
        return self._lead + "".join(map(self._words.__getitem__, ids))


def _one_token_words(tokenizer: Tokenizer) -> dict[int, str]:
    """Find the commonest (lowest-id) one-token words, each with its leading space."""
    words: dict[str, None] = {}
    for id_ in range(len(tokenizer)):
        if match := _WORD_TOKEN.fullmatch(str(tokenizer.convert_ids_to_tokens(id_) or "")):
            words[f" {match[1]}"] = None
            if len(words) == _MOST_WORDS:
                break
    lead, left = tokenizer.encode("a", add_special_tokens=False), iter(words)
    found: dict[int, str] = {}
    while batch := list(islice(left, _WORDS_AT_ONCE)):
        encoded = tokenizer([f"a{word}" for word in batch], add_special_tokens=False)["input_ids"]
        found |= {ids[-1]: w for w, ids in zip(batch, encoded, strict=True) if ids[:-1] == lead}
    return found
