"""Split English text into sentences, by rule. MLPerf uses NLTK's trained punkt model."""

import re

_GAP = re.compile(
    r"""(?<!\S)(?=\S++(?<=[.!?"')\]]))"""  # Passes quickly over most words.
    r"""(?P<word>\S*[.!?])(?P<closers>["')\]]*)\s+(?=(?P<next>\S))"""
)
_ABBREVIATION = re.compile(
    r"mrs?|ms|dr|prof|st|jr|sr|vs|inc|corp|co|ltd|gen|sen|rep|u\.s|u\.k|u\.n|[ap]\.m", re.IGNORECASE
)


def one_sentence_a_line(text: str) -> str:
    return _GAP.sub(_break_or_keep, text.strip())


def _break_or_keep(gap: re.Match[str]) -> str:
    word, closers, following = gap["word"], gap["closers"], gap["next"]
    return f"{word}{closers}\n" if _ends_sentence(word, following) else gap[0]


def _ends_sentence(word: str, following: str) -> bool:
    stem = word[:-1].lstrip("([\"'")
    if not word.endswith("."):
        return True
    if _ABBREVIATION.fullmatch(stem) or stem.endswith("."):
        return False
    if len(stem) == 1 and stem.isalpha():
        return not following.isalpha()
    return not (stem.replace(".", "").replace(",", "").isdigit() and following.islower())
