"""The hierarchical F1 of a product's category, by which MLPerf scores Qwen3-VL."""

from itertools import takewhile
from typing import Any

import msgspec

from accuracy.scorer import Question, Scorer, Verdict

_TRUTH_WORDS = ("true", "t", "yes", "y", "on", "1", "false", "f", "no", "n", "off", "0")
"""The texts that the official script, through pydantic, takes for a boolean."""


class _Product(msgspec.Struct, forbid_unknown_fields=True):
    category: str
    brand: str
    is_secondhand: Any


def _category(reply: str) -> str | None:
    try:
        product = msgspec.json.decode(reply, type=_Product)
    except (ValueError, RecursionError):
        return None
    used = product.is_secondhand
    is_boolean = used.lower() in _TRUTH_WORDS if isinstance(used, str) else used in (0, 1)
    return product.category if is_boolean else None


def _levels(path: str) -> list[str]:
    return [level.strip() for level in path.split(" > ")]


def _judge(reply: str, question: Question) -> Verdict:
    expected, category = _levels(question.reference or ""), _category(reply)
    detail = fault = None
    if category is None:
        shared, levels = 0, 2 * len(expected)  # It counts as a wrong path of the right depth.
        detail = "is not a JSON object of only `category`, `brand` and `is_secondhand`"
        if _category(reply.strip().strip("`").removeprefix("json")) is not None:
            fault = "JSON in a code fence scores nothing"
    else:
        given = _levels(category)
        pairs = zip(given, expected, strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        levels = len(given) + len(expected)
    # The harmonic mean of shared / given and shared / expected.
    return Verdict(
        extracted=category,
        scores={"category_f1": 200 * shared / levels},
        fractions={"category_f1": (2 * shared, levels)},
        fault=fault,
        detail=detail,
    )


SCORERS = (
    Scorer("category_f1", _judge, metric=None, grades=("category_f1",), sums_fractions=True),
)
