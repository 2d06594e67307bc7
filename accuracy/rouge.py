"""ROUGE F1 (Lin, 2004), with the tokens and tie-breaks of MLPerf's scorers."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

from accuracy.sentences import one_sentence_a_line
from accuracy.stemmer import stem

ROUGE_NAMES = ("rouge1", "rouge2", "rougeL", "rougeLsum")

Tokens = Sequence[str]

_TOKEN = re.compile("[a-z0-9]+")


def rouge(reply: str, reference: str) -> dict[str, float]:
    """Each of `ROUGE_NAMES`, from 0 to 1."""
    reply_lines, reference_lines = _tokens_by_sentence(reply), _tokens_by_sentence(reference)
    ours, theirs = list(chain(*reply_lines)), list(chain(*reference_lines))
    total = len(ours) + len(theirs)
    in_order = chain.from_iterable(_union_lcs(line, reply_lines) for line in reference_lines)
    return {
        "rouge1": _f1(_overlap(ours, theirs), total),
        "rouge2": _f1(_overlap(pairwise(ours), pairwise(theirs)), total - 2),
        "rougeL": _f1(lcs_length(theirs, ours), total),
        "rougeLsum": _f1(_overlap(ours, in_order), total),
    }


def lcs_length(reference: Tokens, reply: Tokens) -> int:
    columns = _lcs_columns(_positions(reference), len(reference), reply)
    return max(map(int.bit_count, columns), default=0)


def _tokens_by_sentence(text: str) -> list[list[str]]:
    return [
        [stem(word) if len(word) > 3 else word for word in _TOKEN.findall(line)]
        for line in one_sentence_a_line(text).lower().split("\n")
    ]


def _f1(hits: int, total: int) -> float:
    return 2 * hits / total if hits else 0.0


def _overlap(ours: Iterable[object], theirs: Iterable[object]) -> int:
    return (Counter(ours) & Counter(theirs)).total()


def _positions(tokens: Tokens) -> dict[str, int]:
    """For each token, a bit set at each place where it stands."""
    positions: dict[str, int] = {}
    for index, token in enumerate(tokens):
        positions[token] = positions.get(token, 0) | 1 << index
    return positions


def _lcs_columns(positions: dict[str, int], length: int, reply: Tokens) -> Iterator[int]:
    """The LCS table, one integer for each token of the reply (Crochemore and others, 2001).

    Bit i is set where taking in token i of the reference makes the LCS one longer.
    """
    flat = everywhere = (1 << length) - 1
    for token in reply:
        matches = flat & positions.get(token, 0)
        flat = ((flat + matches) | (flat - matches)) & everywhere
        yield flat ^ everywhere


def _union_lcs(reference: Tokens, reply_lines: Iterable[Tokens]) -> list[str]:
    """The tokens of one reference sentence that are in its LCS with any sentence of the reply."""
    positions = _positions(reference)
    used = {index for line in reply_lines for index in _trace(positions, reference, line)}
    return [reference[index] for index in used]


def _trace(positions: dict[str, int], reference: Tokens, reply: Tokens) -> Iterator[int]:
    """Walk one LCS back from its end, stepping back in the reference whenever that is free."""
    columns = list(_lcs_columns(positions, len(reference), reply))
    left = len(reference)
    for token, column in zip(reversed(reply), reversed(columns), strict=True):
        matches = positions.get(token, 0)
        left = ((matches | column) & ((1 << left) - 1)).bit_length()
        if left == 0:
            return
        if matches >> (left - 1) & 1:
            left -= 1
            yield left
