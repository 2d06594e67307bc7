"""Prompt lookup: where a text repeats itself, guess that it goes on as it did before."""

from collections.abc import Collection, Sequence

MATCH_LENGTHS = 8, 5, 3
"""The n-gram sizes to match, longest first. After a shorter match, a draft head does better."""
WINDOW = 4096


def as_text(tokens: Sequence[int]) -> str:
    """Write the latest tokens as a string, which can be searched without a Python loop."""
    return "".join(map(chr, tokens[-WINDOW:]))


def next_token(text: str, lengths: Collection[int]) -> tuple[int, int]:
    """Return the longest of `lengths` that matches, or 0, and the token after its latest match."""
    best = 0, 0
    for length in sorted(lengths):
        if not text or (found := text.rfind(text[-length:], 0, -1)) < 0:
            break
        best = length, ord(text[found + length])
    return best


def continuation(tokens: Sequence[int], count: int) -> list[int]:
    """Return the `count` tokens after the latest earlier match of the text's end, if any."""
    text = as_text(tokens)
    for length in MATCH_LENGTHS:
        if (found := text.rfind(text[-length:], 0, -1)) >= 0:
            since = text[found + length :]  # shorter than `count` in a loop, which then goes on
            return [ord(since[index % len(since)]) for index in range(count)]
    return []
