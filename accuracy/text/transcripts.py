"""Count the word errors in a transcript. The libraries for it are in the `audio` extra."""

from collections.abc import Callable
from functools import cache
from string import ascii_lowercase, digits

from accuracy.errors import ScoringError

SYMBOLS = f" {ascii_lowercase}'{digits}$%+-"
"""The characters that MLPerf's Whisper benchmark keeps, in the order of their logged indices."""

_MOST_JOINED = 3
_NOT_IN_WHISPER = ("cause", "dunno", "kinda", "sorta")
"""Words that the library rewrites, although OpenAI's own normalizer leaves them alone."""


def only_symbols(text: str) -> str:
    return "".join(character for character in text.lower().strip() if character in SYMBOLS)


@cache
def normalizer() -> Callable[[str], str]:
    """Load Whisper's English normalizer, or say how to install the extra."""
    try:
        import rapidfuzz  # noqa: F401
        from whisper_normalizer.english import EnglishTextNormalizer
    except ImportError as error:
        raise ScoringError(
            "scoring a transcript needs the `audio` extra: pip install whisper-normalizer rapidfuzz"
        ) from error
    english = EnglishTextNormalizer()
    for word in _NOT_IN_WHISPER:
        english.replacers.pop(rf"\b{word}\b", None)
    normalize: Callable[[str], str] = english
    return normalize


def word_errors(heard: list[str], said: list[str]) -> int:
    """Count the fewest substitutions, insertions and deletions that turn one into the other."""
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.distance(heard, said)


def join_compounds(heard: list[str], said: list[str]) -> tuple[list[str], list[str]]:
    """Join the words that together equal one word on the other side, as MLPerf does.

    The two lists are walked in step, so after a missing or added word few are joined.
    """
    heard, said = heard.copy(), said.copy()
    at = 0
    while at < min(len(heard), len(said)):
        for words, other in ((heard, said), (said, heard)):
            for end in range(at + 2, at + _MOST_JOINED + 1):
                if words[at] != other[at] == "".join(words[at:end]):
                    words[at:end] = [other[at]]
        at += 1
    return heard, said
