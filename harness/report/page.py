"""The blocks that a page is made of. Every string in them is plain text, never markup."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Tone = Literal["plain", "good", "caution", "bad"]
_LONGEST_SETTING = 600


@dataclass(frozen=True, slots=True)
class Notes:
    title: str
    items: Sequence[str]
    tone: Tone = "plain"
    folded: bool = False
    """Whether HTML shows one line, which opens on a click."""


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    detail: str = ""
    tone: Tone = "plain"
    link: str = ""
    """In a table: the path of another page, relative to this one."""


@dataclass(frozen=True, slots=True)
class Tiles:
    """Headline numbers, by label."""

    cells: dict[str, Cell]


@dataclass(frozen=True, slots=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    numeric: bool = True
    """Whether the columns after the first hold numbers."""

    @property
    def cells(self) -> list[list[Cell]]:
        return [[Cell(c) if isinstance(c, str) else c for c in row] for row in self.rows]


@dataclass(frozen=True, slots=True)
class Chart:
    """A plotly.js figure, made by `charts.chart`."""

    title: str
    figure: dict[str, Any]
    caption: str = ""
    wide: bool = False
    low: bool = False
    """Whether it is one of a stack of wide charts that share a time axis."""


@dataclass(frozen=True, slots=True)
class Passage:
    label: str
    text: str
    marked: str = ""
    """Highlighted text that follows `text`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Card:
    title: str
    state: str
    tone: Tone
    subset: str
    summary: str
    passages: Sequence[Passage]


@dataclass(frozen=True, slots=True)
class Cards:
    """Samples to browse by state, subset and search."""

    cards: Sequence[Card]


Block = str | Notes | Tiles | Table | Chart | Cards
"""A `str` is a paragraph."""


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReportPage:
    title: str
    kind: str = ""
    """The default title, where the user's has replaced it."""
    subtitle: str
    facts: Mapping[str, str] = field(default_factory=dict)
    """What was measured, by label."""
    verdict: Cell | None = None
    opening: Sequence[Block] = ()
    sections: Sequence[Section] = ()
    """A section with no blocks is not shown."""

    def titled(self, title: str | None) -> "ReportPage":
        """Put the user's title first, and the kind of page under it."""
        return replace(self, title=title, kind=self.kind or self.title) if title else self


def notes(
    title: str, items: Iterable[str], tone: Tone = "plain", *, folded: bool = False
) -> list[Notes]:
    """Make a block of notes, or none if there are no items."""
    return [Notes(title, listed, tone, folded)] if (listed := list(items)) else []


def clipped(text: str, most: int) -> str:
    """Shorten text to its start and end, where a question and an answer usually are."""
    if (over := len(text) - most) <= 0:
        return text
    return f"{text[: most // 2]}\n[… {over:,} characters left out …]\n{text[-(most // 2) :]}"


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Flatten nested settings to text by dotted name, leaving out those that are not set."""
    flat: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        elif value and isinstance(value, list) and all(isinstance(item, dict) for item in value):
            flat |= flattened({str(i): item for i, item in enumerate(value)}, f"{prefix}{key}.")
        elif value is not None:
            flat[f"{prefix}{key}"] = _as_text(value)
    return flat


def settings_table(heading: str, values: Mapping[str, Any]) -> list[Table]:
    rows = [(key, clipped(text, _LONGEST_SETTING)) for key, text in flattened(values).items()]
    return [Table((heading, "Value"), rows, numeric=False)] if rows else []


def _as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
