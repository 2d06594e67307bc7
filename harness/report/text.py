"""Format a page's tables and notes for the terminal, or as Markdown."""

import re
import textwrap
from collections.abc import Iterator

from harness.report.page import Block, Cell, Chart, Notes, ReportPage, Table
from submission_checker.findings import printable

_WIDTH = 98
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|(?<=:)/|(?<=www)\.")


def as_terminal(page: ReportPage) -> str:
    lines = [printable(f"{page.title}: {page.subtitle}")]
    for title, blocks in (("", page.opening), *((one.title, one.blocks) for one in page.sections)):
        if blocks := [block for block in blocks if not isinstance(block, Chart)]:
            lines += ["", printable(title)] if title else []
            for block in blocks:
                lines += [""] * (not title or block is not blocks[0])
                lines += (f"  {line}".rstrip() for line in _plain(block))
    return "\n".join(lines + (["", page.verdict.text] if page.verdict else []))


def as_markdown(page: ReportPage) -> str:
    verdict = f" **{page.verdict.text}**" if page.verdict else ""
    parts = [f"## {markdown_text(page.title)}", f"{markdown_text(page.subtitle)}.{verdict}"]
    parts.append("\n".join(f"- {name}: {markdown_text(text)}" for name, text in page.facts.items()))
    parts += ("\n".join(_marked_up(block)) for block in page.opening)
    for section in page.sections:
        if section.blocks:
            parts.append(f"### {markdown_text(section.title)}")
            parts += ("\n".join(_marked_up(block)) for block in section.blocks)
    return "\n\n".join(filter(None, parts))


def _plain(block: Block) -> Iterator[str]:
    match block:
        case str(text):
            yield from textwrap.wrap(printable(text), _WIDTH)
        case Notes(title, items):
            yield f"{title}:"
            yield from (f"- {printable(item)}" for item in items)
        case Table():
            yield from _aligned(block)


def _aligned(table: Table) -> Iterator[str]:
    """Align a table: numbers to the right, and their details in a column of their own."""
    columns = []
    for index, cells in enumerate(zip(map(Cell, table.header), *table.cells, strict=True)):
        texts = [printable(cell.text if table.numeric else _with_detail(cell)) for cell in cells]
        width = max(map(len, texts))
        columns.append(
            [t.rjust(width) if table.numeric and index else t.ljust(width) for t in texts]
        )
        if table.numeric and (width := max(len(cell.detail) for cell in cells)):
            columns.append([cell.detail.ljust(width) for cell in cells])
    return ("   ".join(row) for row in zip(*columns, strict=True))


def _marked_up(block: Block) -> Iterator[str]:
    match block:
        case str(text):
            yield markdown_text(text)
        case Notes(title, items):
            yield f"**{title}**\n"
            yield from (f"- {markdown_text(item)}" for item in items)
        case Table(header):
            rule = ["---", *["---:" if block.numeric else "---"] * (len(header) - 1)]
            rows = ([markdown_text(_with_detail(cell)) for cell in row] for row in block.cells)
            yield from (
                f"| {' | '.join(row)} |" for row in (map(markdown_text, header), rule, *rows)
            )


def _with_detail(cell: Cell) -> str:
    return f"{cell.text} ({cell.detail})" if cell.detail else cell.text


def markdown_text(text: str) -> str:
    """Escape text so that Markdown shows it as it is, on one line."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))
