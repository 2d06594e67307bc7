"""Turn a file's records into rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from dataset import limits, names
from dataset.columns import bfcl
from dataset.columns.conversations import NoQuestion
from dataset.columns.media import has_audio, read_audio, with_row_images
from dataset.columns.prompts import (
    batch_row,
    fill,
    named_column,
    output_limit,
    read_prompt,
    unwrap_first_turn,
    usual_prompt_column,
    why_no_prompt,
    with_context,
    with_earlier_turns,
)
from dataset.columns.record import RecordColumns
from dataset.columns.tasks import (
    OPTIONS,
    Task,
    find_task,
    read_key_phrases,
    read_references,
    scoring_columns,
    usual_reference_columns,
)
from dataset.columns.tools import read_tools
from dataset.columns.traces import block_size, trace_row
from dataset.columns.usage import ColumnUsage
from dataset.formats.reader import read_records
from dataset.formats.records import fold
from dataset.types import MOONCAKE_BLOCK, DatasetError, Row, SyntheticPrompt
from loadgen_harness.findings import Code, Finding
from loadgen_harness.media import content_text

Names = str | Sequence[str] | None
"""A column, or several of which each row uses the first that it has filled."""


def read_rows(path: Path, **options: Any) -> list[Row]:
    """Read all rows at once, with the options of `iter_rows`."""
    return list(iter_rows(path, **options))


def iter_rows(
    path: Path,
    *,
    limit: int | None = None,
    prompt_column: Names = None,
    reference_column: Names = None,
    prompt_format: str | None = None,
    chat_template: bool = True,
    media: bool = True,
    warn: Callable[[Finding], None] | None = None,
    describe: Callable[[str], None] | None = None,
) -> Iterator[Row]:
    """Yield up to `limit` rows. A file without rows is an error.

    A `prompt_format` takes the place of a text prompt, with each `{column}` in it replaced.
    Without `media`, images and audio are named but not opened.
    After the last row, `describe` is told which column became what.
    """
    if limit is not None and limit < 1:
        raise DatasetError(f"the number of samples must be 1 or more, not {limit}")
    if bfcl.is_bfcl_folder(path):
        if prompt_column or reference_column or prompt_format or not chat_template:
            raise DatasetError(
                f"{path}: BFCL has its own columns and needs the chat template; leave out "
                "--prompt-column and --reference-column, and use --benchmark qwen3.6-27b"
            )
        yield from islice(bfcl.read_mlperf_selection(path), limit)
        if describe:
            describe("MLPerf's selection from BFCL's single-turn sets")
        return
    usage = ColumnUsage(is_prompt_chosen=bool(prompt_column))
    reader = RowReader(
        _listed(prompt_column), _listed(reference_column), prompt_format, chat_template, usage
    )
    rows = islice(reader.rows(path, whole=limit is None or limit > limits.ROWS, media=media), limit)
    for row in rows:
        yield from reader.with_block_size([row, *rows]) if _unsized(row) else [row]
    reader.finish(path, warn or (lambda _: None))
    if describe:
        describe(usage.description() + reader.block_note)


def _unsized(row: Row) -> SyntheticPrompt | None:
    """Return a trace row's prompt if it has hash ids, and does not state their block size."""
    prompt = row.prompt
    if isinstance(prompt, SyntheticPrompt) and prompt.blocks and not prompt.block_tokens:
        return prompt
    return None


def _sent_text(row: Row, columns: RecordColumns) -> str | None:
    """Return a row's text, or None where the prompt was prepared from the columns beside it."""
    if isinstance(row.prompt, tuple):
        return None if columns.filled((*names.OWN_PROMPTS[1:], "text_input", *names.TEXTS)) else ""
    if columns.has("text_input") and columns.present(names.TOKEN_IDS):
        return None
    if isinstance(row.prompt, list):
        return "\n".join(content_text(turn["content"]) for turn in row.prompt)
    return row.prompt if isinstance(row.prompt, str) else ""


def _listed(columns: Names) -> Sequence[str]:
    return [columns] if columns and isinstance(columns, str) else columns or []


@dataclass(slots=True)
class RowReader:
    prompt_columns: Sequence[str]
    reference_columns: Sequence[str]
    prompt_format: str | None
    chat_template: bool
    usage: ColumnUsage
    block_note: str = ""
    _first: RecordColumns | None = None
    _has_reference_column: bool = False
    _is_ambiguous: bool = False
    _first_by_audio: dict[bool, RecordColumns] = field(default_factory=dict)
    _answers: dict[Path, dict[str, Any] | None] = field(default_factory=dict)
    _notes: dict[tuple[Code, str], list[int]] = field(default_factory=dict)

    def rows(self, path: Path, *, whole: bool, media: bool) -> Iterator[Row]:
        records, previous = read_records(path, self.prompt_columns, whole=whole), None
        for number, (line, record) in enumerate(records, start=1):
            row_number = number if line == previous else None
            columns = RecordColumns(record, path, line, row_number, media=media)
            previous = line
            try:
                row = self.row(columns)
            except NoQuestion:
                note = "skipped, because the conversation has no user message"
                self.note(line, note, "skipped_rows")
                continue
            if isinstance(row.prompt, SyntheticPrompt):
                row = replace(row, prompt=replace(row.prompt, seed=f"trace {number}"))
            self.accept(columns, row)
            yield row

    def accept(self, columns: RecordColumns, row: Row) -> None:
        """Record which columns a row has used, for the warnings of `finish`."""
        self._first = self._first or columns
        if columns.is_all_text:
            self._note_spreadsheet_leftovers(columns)
        is_scored = row.reference is not None or self._is_ambiguous
        self.usage.add(columns, _sent_text(row, columns), has_reference=is_scored)

    def with_block_size(self, rows: list[Row]) -> Iterator[Row]:
        size = block_size(list(filter(None, map(_unsized, rows))))
        if size is None:
            self.note(rows[0].line, _NO_BLOCK_SIZE, "block_size")
        self.block_note = f". A hash id stands for {size or MOONCAKE_BLOCK:,} tokens"
        for row in rows:
            prompt = _unsized(row)
            yield replace(row, prompt=replace(prompt, block_tokens=size)) if prompt else row

    def finish(self, path: Path, warn: Callable[[Finding], None]) -> None:
        if self._first is None:
            raise DatasetError(
                f'{path}: has no rows; write one per line, such as {{"prompt": "..."}}'
            )
        if self.reference_columns and not self._has_reference_column:
            wanted = "` or `".join(self.reference_columns)
            self._first.fail(f"has no --reference-column `{wanted}`; {self._first.listing}")
        for (code, note), lines in self._notes.items():
            more = f" and {len(lines) - 1:,} more" if len(lines) > 1 else ""
            warn(Finding(code, f"{path}:{lines[0]}{more}: {note}"))
        if unused := self.usage.warning():
            warn(Finding("unused_column", f"{path}: {unused}"))

    def note(self, line: int, note: str, code: Code = "unused_column") -> None:
        self._notes.setdefault((code, note), []).append(line)

    def _note_spreadsheet_leftovers(self, columns: RecordColumns) -> None:
        for column, role in columns.roles.items():
            typed = str(columns.record.get(column)).strip()
            if typed in _CELL_ERRORS:
                note = f"`{column}` is a spreadsheet's error, and is used as text; fix the cell"
                self.note(columns.line, note, "suspect_row")
            elif role == "prompt" and fold(typed).rstrip(":") in ("total", "totals", "grandtotal"):
                note = f"{typed!r} is sent as a prompt; if this is a row of totals, remove it"
                self.note(columns.line, note, "suspect_row")

    def row(self, columns: RecordColumns) -> Row:
        if row := self._bfcl_row(columns):
            return row
        column = self.prompt_column(columns)
        if column and unwrap_first_turn(columns, column):
            column = usual_prompt_column(columns)
        if self._is_audio(columns, column):
            row = self._audio_row(columns)
        elif column:
            row = with_row_images(self._row_of(columns, column), columns)
            row = with_earlier_turns(row, columns, names.SYSTEM)
        else:
            found = batch_row(columns) or trace_row(columns) or columns.fail(why_no_prompt(columns))
            row = self._with_references(found, columns, self._reference_column(columns, ""), "")
        columns.use("subset", "subset")
        subset = columns.text("subset") or columns.first_text(names.SUBSETS, "subset")
        phrases = read_key_phrases(columns)
        several = {"key_phrases": phrases} if len(phrases) > 1 else {}
        is_templated = row.chat_template or not isinstance(row.prompt, str)
        takes_tools = is_templated and not isinstance(row.prompt, SyntheticPrompt)
        return replace(
            row,
            tools=read_tools(columns) if takes_tools else None,
            key_phrase=next(iter(phrases), None),
            subset=subset and subset.strip(),
            task=row.task or columns.first_text(["task"], "task"),
            extra=scoring_columns(columns) | dict(row.extra) | several,
        )

    def _bfcl_row(self, columns: RecordColumns) -> Row | None:
        """Read a question of BFCL's single-turn sets, unless the user has chosen the columns."""
        if self.prompt_columns or self.reference_columns or not bfcl.is_bfcl(columns):
            return None
        if "function" not in columns.record or not bfcl.subset_of(columns.record["id"]):
            return None
        if columns.path not in self._answers:
            self._answers[columns.path] = bfcl.read_answers(columns.path)
        row = bfcl.bfcl_row(columns, self._answers[columns.path])
        if row.reference is None:
            missing = bfcl.answers_path(columns.path)
            self.note(columns.line, f"cannot be scored without BFCL's answers in {missing}")
        return row

    def _is_audio(self, columns: RecordColumns, prompt_column: str | None) -> bool:
        """Tell whether a row is audio to transcribe. Its `text` is then the transcript."""
        is_free = prompt_column in (None, *names.AUDIO, *(() if self.prompt_columns else ["text"]))
        is_audio = is_free and has_audio(columns)
        if is_free:
            self._first_by_audio.setdefault(is_audio, columns)
        if len(self._first_by_audio) > 1:
            self._first_by_audio[False].fail("has no audio, as others do; add it or remove the row")
        return is_audio

    def _audio_row(self, columns: RecordColumns) -> Row:
        prompt = read_audio(columns, self.note)
        row = Row(prompt=prompt, task="wer", path=columns.path, line=columns.line)
        usual = None if self.reference_columns else named_column(columns, names.TRANSCRIPTS)
        return self._with_references(row, columns, usual or self._reference_column(columns, ""), "")

    def _with_references(
        self, row: Row, columns: RecordColumns, column: str | None, prompt_column: str
    ) -> Row:
        if column is None or not (references := read_references(columns, column, prompt_column)):
            return row
        if columns.is_all_text and references[0].lstrip().startswith(("['", '["')):
            self.note(columns.line, _LIST_AS_TEXT.format(column=column))
        several = {"references": references} if len(references) > 1 else {}
        return replace(row, reference=references[0], extra=several)

    def _row_of(self, columns: RecordColumns, column: str) -> Row:
        prompt, reply = read_prompt(columns, column)
        reference_column = self._reference_column(columns, column)
        columns.use("ignore_eos", "ignore_eos")
        row = Row(
            prompt=prompt,
            chat_template=self.chat_template and fold(column) != fold(names.TEMPLATED),
            reference=reply,
            max_new_tokens=output_limit(columns),
            ignore_eos=columns.switch("ignore_eos"),
            path=columns.path,
            line=columns.line,
        )
        row = self._with_references(row, columns, reference_column, column)
        if isinstance(prompt, tuple) and not self.prompt_columns and column != "input_ids":
            beside = ((name, columns.first_text([name])) for name in names.TEXTS)
            return replace(row, text_of_ids=next(((n, text) for n, text in beside if text), None))
        if not isinstance(prompt, str):
            return row
        return self._with_task(row, prompt, columns, column, reference_column)

    def _with_task(
        self, row: Row, text: str, columns: RecordColumns, column: str, reference_column: str | None
    ) -> Row:
        is_as_typed = bool(self.prompt_columns) or column == "prompt"
        roles = dict(columns.roles)
        try:
            task = find_task(columns, column, reference_column, row.reference)
        except DatasetError:
            if not is_as_typed:
                raise
            # Its options are not sent, so errors in them do no harm.
            task, columns.roles = Task(None, row.reference), roles
        row = replace(
            row, task=task.name, reference=task.reference, extra={**row.extra, **task.extra}
        )
        if self.prompt_format is not None:
            columns.roles = roles
            text, closing = fill(self.prompt_format, columns)
            return replace(row, prompt=text, closing=closing)
        if is_as_typed:
            options = [name for name, role in columns.roles.items() if role == OPTIONS]
            columns.roles |= dict.fromkeys(options, "scoring data")
            if task.instruction:
                missing = ", ".join(f"`{name}`" for name in options) or "an instruction"
                note = _SENT_AS_TYPED.format(column=column, missing=missing, task=task.name)
                self.note(columns.line, note)
            return row
        closing = task.instruction and f"\n\n{task.instruction}"
        return replace(row, prompt=with_context(columns, column, text) + closing, closing=closing)

    def prompt_column(self, columns: RecordColumns) -> str | None:
        if not self.prompt_columns:
            return usual_prompt_column(columns)
        wanted = "` or `".join(self.prompt_columns)
        return named_column(columns, self.prompt_columns) or columns.fail(
            f"has no --prompt-column `{wanted}`; {columns.listing}"
        )

    def _reference_column(self, columns: RecordColumns, prompt_column: str) -> str | None:
        if self.reference_columns:
            column = named_column(columns, self.reference_columns)
            self._has_reference_column |= column is not None
            return column
        found = usual_reference_columns(columns, prompt_column)
        if len(found) < 2:
            return found[0] if found else None
        ambiguity = f"has both `{found[0]}` and `{found[1]}`; choose one with --reference-column"
        # With our own prompt columns, only `reference` is required to be unambiguous.
        if not self.prompt_columns and fold(prompt_column) not in map(fold, names.OWN_PROMPTS):
            columns.fail(ambiguity)
        self._is_ambiguous = True  # The note names the columns, so no other warning should.
        self.note(columns.line, f"is not scored, as it {ambiguity}")
        return None


_CELL_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!")
_SENT_AS_TYPED = (
    "`{column}` is sent as typed, without {missing}, but is scored as {task}. To add what is "
    "missing, name the column `question` (`problem` for math500) and leave out --prompt-column"
)
_LIST_AS_TEXT = (
    "`{column}` looks like a list, but is compared as one text. "
    "To accept any of its items, name the column `references`"
)
_NO_BLOCK_SIZE = (
    f"no one block size gives every row its number of `hash_ids`, so each stands for "
    f"{MOONCAKE_BLOCK} tokens. State the size in a `block_size` column"
)
