"""Random words, lengths and block hashes that are the same in every process."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dataset import limits
from dataset.synthetic import SyntheticWriter
from dataset.tokenize.budget import LengthBudget
from dataset.tokenize.tokenizer import Tokenizer
from dataset.types import DatasetError
from dataset.workloads.types import LiveReply

Array = NDArray[Any]
TEXT_BLOCK = 16
_DEVIATIONS = 4
"""Where a normal distribution is cut off, so that the longest prompt is known before the run."""


def stable_hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def scramble(values: Array) -> Array:
    """Hash each of these uint64, with the constants of SplitMix64."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    hashes: Array = values ^ (values >> 31)
    return hashes


def _positions(count: int) -> Array:
    return np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def prefix_hashes(values: Array) -> Array:
    """Hash the first value, the first two, and so on."""
    return np.cumsum(scramble(values.astype(np.uint64) + _positions(len(values))))


def text_blocks(ids: Array) -> list[tuple[int, int]]:
    hashes = prefix_hashes(ids)[TEXT_BLOCK - 1 :: TEXT_BLOCK].tolist()
    return list(zip(hashes, range(TEXT_BLOCK, len(ids) + 1, TEXT_BLOCK), strict=True))


def common_length(one: Array | Sequence[int], other: Array | Sequence[int]) -> int:
    """Count the leading tokens that are equal."""
    length = min(len(one), len(other))
    different = np.flatnonzero(np.asarray(one[:length]) != np.asarray(other[:length]))
    return int(different[0]) if len(different) else length


def reply_ids(reply: LiveReply, tokenizer: Tokenizer) -> list[int]:
    """Return a reply's tokens. Many servers send only its text."""
    return list(reply.token_ids) or tokenizer.encode(reply.text, add_special_tokens=False)


def reused_tokens(ids: Array, earlier: Array, reply: Sequence[int]) -> int:
    """Count what an earlier turn left in the cache. Its last token was never fed to the model."""
    return common_length(ids, np.concatenate([earlier, np.array(reply[:-1], np.int64)]))


def reply_budget(budget: LengthBudget, new_tokens: int | None) -> LengthBudget:
    """Return the budget for a turn. Unlike in LoadGen's runs, a reply may be one token."""
    if new_tokens is None:
        return budget
    most = budget.max_new_tokens if budget.caps_rows else new_tokens
    return replace(budget, max_new_tokens=max(min(new_tokens, most), 1))


class RandomWords:
    """Draws one-token words, each decided by a key and its position."""

    def __init__(self, tokenizer: "Tokenizer | None") -> None:
        if tokenizer is None:
            raise DatasetError(
                "the model's tokenizer is needed to make prompts of given lengths; give --tokenizer"
            )
        self.tokenizer = tokenizer
        self.writer = SyntheticWriter(tokenizer)
        self._ids = np.array(self.writer.ids)

    def draw(self, keys: int | Array, count: int) -> Array:
        """Draw `count` ids, with one key for all or a key for each."""
        drawn = scramble(_positions(count) + np.asarray(keys, np.uint64))
        ids: Array = self._ids[drawn % np.uint64(len(self._ids))]
        return ids


@dataclass(frozen=True, slots=True)
class Lengths:
    """The value of --isl or --osl: fixed, uniform or normal."""

    least: int
    most: int
    normal: NormalDist | None = None

    @classmethod
    def parse(cls, value: int | str, flag: str) -> Self:
        first, *second = map(int, re.split("[-~]", str(value)))
        lengths = cls(first, max([first, *second]))
        if "~" in str(value):
            spread = _DEVIATIONS * second[0]
            normal = NormalDist(first, second[0]) if spread else None
            lengths = cls(max(first - spread, 1), first + spread, normal)
        if lengths.most > limits.STATED_TOKENS:
            raise DatasetError(f"{flag} {value} reaches over {limits.STATED_TOKENS:,}; lower it")
        return lengths

    def draw(self, *key: object) -> int:
        if self.least == self.most:
            return self.least
        bits = stable_hash(*key)
        if self.normal is None:
            return self.least + bits % (self.most - self.least + 1)
        drawn = round(self.normal.inv_cdf(((bits >> 12) + 0.5) / 2**52))
        return min(max(drawn, self.least), self.most)
