"""Read prompts and conversations that are given as text, in each tool's layout."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataset import names
from dataset.columns.conversations import (
    LOGS,
    NoQuestion,
    is_conversation,
    is_question,
    read_messages,
)
from dataset.columns.prompts import output_limit
from dataset.columns.record import RecordColumns
from dataset.columns.rows import RowReader
from dataset.columns.tools import read_tools
from dataset.columns.usage import ColumnUsage
from dataset.formats.records import Record, fold
from dataset.types import Message, Row, SyntheticPrompt
from dataset.workloads.scripts import (
    Branch,
    NamedScript,
    Script,
    ScriptTurn,
    append_turn,
    split_log,
    with_branches,
)
from dataset.workloads.spans import read_spans
from dataset.workloads.times import TIMESTAMPS, as_seconds, read_pause
from dataset.workloads.trace_files import EXTRA_DROPPED
from loadgen_harness.findings import Finding
from loadgen_harness.spec import WorkloadSpec

_SESSIONS = ("session_id", "conversation_id")
_TURN_PROMPTS = ("text", "messages", "text_input", *names.INPUT_LENGTHS)
_CONTEXT_MODES = (
    "deltas_without_responses",
    "deltas_with_responses",
    "message_array_with_responses",
)
"""aiperf's: turns with live history, with the replies among their messages, or each one whole."""


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, dict) for one in value)


def has_spans(columns: RecordColumns) -> bool:
    spans = columns.get("spans")
    return _is_objects(spans) and any("attributes" in span for span in spans)


class ScriptReader:
    """Gathers a file's records into conversations. A prompt is read as `run` reads it."""

    def __init__(self, spec: WorkloadSpec) -> None:
        self._spec = spec
        chosen = [spec.prompt_column] if spec.prompt_column else []
        self._rows = RowReader(chosen, [], None, True, ColumnUsage(is_prompt_chosen=bool(chosen)))
        self._sessions: dict[object, NamedScript] = {}
        self._logs: dict[object, tuple[ScriptTurn, list[Message], dict[int, float]]] = {}
        self._needs_whole_file = False
        self._count = 0
        self.kind: str | None = None
        self.notes: list[str] = []
        self.findings: list[Finding] = []

    def read(self, records: Iterable[tuple[Path, int, Record]], place: Path) -> list[Script]:
        spec, previous = self._spec, None
        for number, (path, line, record) in enumerate(records, start=1):
            row = number if (path, line) == previous else None
            previous = path, line
            try:
                self._add(RecordColumns(record, path, line, row))
            except NoQuestion:
                note = "skipped, because the conversation has no user message"
                self._rows.note(line, note, "skipped_rows")
            is_enough = spec.samples and len(self._sessions) >= spec.skip_samples + spec.samples
            if is_enough and not self._needs_whole_file:
                break
        for name, log in self._logs.items():
            self._sessions[name].script += split_log(*log)
        if self.kind is None or self._count:
            self._rows.finish(place, self.findings.append)
            self.notes.append(self._rows.usage.description())
        return with_branches(self._sessions)

    def _session(self, columns: RecordColumns) -> NamedScript:
        name: object = columns.first_text(_SESSIONS, "conversation")
        self._needs_whole_file |= name is not None
        return self._sessions.setdefault(name or len(self._sessions), NamedScript(columns))

    def _add(self, columns: RecordColumns) -> None:
        if not self._spec.prompt_column:
            if has_spans(columns):
                self.kind, self._needs_whole_file = "OpenTelemetry trace", True
                self._sessions[len(self._sessions)] = NamedScript(columns, read_spans(columns))
                return
            if columns.filled(["conversation_id"]) and self._is_message(columns):
                return self._add_message(columns)
        if columns.get("orchestrator") is True:
            columns.fail("an `orchestrator` is not supported; put its `spawns` on a first turn")
        column = self._rows.prompt_column(columns) or ""
        is_turns = fold(column) in ("turns", "conversations") and not self._spec.prompt_column
        value: Any = columns.nested(column) if is_turns else None
        if self._is_turns(columns, value):
            self._add_turns(columns, column, value)
        elif isinstance(value, list) and any(self._is_turns(columns, one) for one in value):
            for turns in filter(None, value):  # SGLang's file is one object.
                if not _is_objects(turns):
                    columns.fail(f'each of `{column}` must be a list of {{"messages": ...}}')
                if sent := [turn for turn in turns if turn.get("messages")]:
                    self._add_turns(columns, column, sent)
        else:
            self._add_row(columns, column)

    @staticmethod
    def _is_message(columns: RecordColumns) -> bool:
        return columns.has("role") and bool(
            columns.present(("content", "tool_calls", "tool_results", "reasoning_content"))
        )

    @staticmethod
    def _is_turns(columns: RecordColumns, value: Any) -> bool:
        """Recognise aiperf's and SGLang's turns, each of which is laid out as a whole row."""
        if not isinstance(value, list) or not _is_objects(value[:1]):
            return False
        if not columns.inner(value[0]).filled(_TURN_PROMPTS):
            return False
        if not _is_objects(value):
            columns.fail("each turn must be an object, as the first is")
        return not is_conversation(value) or all(turn.get("role") == "user" for turn in value)

    def _turn(self, columns: RecordColumns, row: Row) -> ScriptTurn:
        """Read what a record says beside its prompt."""
        self._count += 1
        if isinstance(row.prompt, SyntheticPrompt):
            row = replace(row, prompt=replace(row.prompt, seed=f"{self._spec.seed} {self._count}"))
        at_s = None
        for column in columns.filled(TIMESTAMPS)[:1]:
            columns.use("arrival time", column)
            at_s, self._needs_whole_file = as_seconds(columns.get(column), TIMESTAMPS[column]), True
            if at_s is None:
                self._rows.note(columns.line, f"`{column}` is no number or ISO 8601 time")
        if columns.get("extra"):
            self._rows.note(columns.line, EXTRA_DROPPED)
            columns.unwrap("extra", {})
        turn = ScriptTurn(
            row=row, tools=row.tools or read_tools(columns), think_s=read_pause(columns), at_s=at_s
        )
        columns.use("conversation", *_SESSIONS)
        columns.has_later_turns = False
        self._rows.accept(columns, row)
        return turn

    def _add_row(self, columns: RecordColumns, column: str) -> None:
        """Add one prompt, or a whole conversation that is in one column."""
        row = self._rows.row(columns)
        has_later_turns, session = columns.has_later_turns, self._session(columns).script
        if column and not columns.has(column):
            columns.fail(f"the turns in `{column}` are read without --prompt-column; leave it out")
        value: Any = columns.nested(column) if column else None
        is_messages = isinstance(row.prompt, list) and (
            fold(column) in names.CONVERSATIONS
            or (columns.is_all_text and is_conversation(value))
            or (isinstance(columns.get(column), list) and isinstance(value[0], dict | list))
        )
        is_whole = is_messages or not column or isinstance(row.prompt, tuple)
        if session and not is_whole and isinstance(row.prompt, list):
            row = replace(row, prompt=row.prompt[-1:])  # The session has its system message.
        first = self._turn(columns, row)
        script = [first]
        if has_later_turns and fold(column) == "turns" and not is_messages:  # MT-Bench
            for text in value[1:]:
                prompt = columns.as_text(text, column) or columns.fail("a turn is empty; remove it")
                script.append(ScriptTurn(row=replace(row, prompt=prompt)))
        elif has_later_turns and is_messages and all(map(is_conversation, value)):  # BFCL
            for messages in value[1:]:
                new = read_messages(columns.inner({column: messages}), column)
                script.append(ScriptTurn(row=replace(row, prompt=new)))
        elif is_messages and isinstance(row.prompt, list):
            messages = read_messages(columns, column)
            if fold(column) in LOGS:
                asked = next(at for at, message in enumerate(messages) if is_question(message))
                script = split_log(first, row.prompt + messages[asked + 1 :], {})
            elif messages[-1]["role"] == "assistant":
                script = split_log(first, row.prompt + messages[-1:], {})
            elif self._spec.history or self._spec.turns:
                script = split_log(first, row.prompt, {})
        for at, turn in enumerate(script):
            append_turn(session, turn, continues=at > 0 or not is_whole)

    def _add_turns(self, columns: RecordColumns, column: str, turns: list[Record]) -> None:
        session = self._session(columns)
        mode = columns.first_text(["context_mode"]) or _CONTEXT_MODES[0]
        if mode not in _CONTEXT_MODES:
            columns.fail(f"`context_mode` must be one of {', '.join(_CONTEXT_MODES)}")
        for name in _branch_list(columns, "pre_session_spawns"):
            session.branches.append(Branch(str(name), None))
        known = (column, "context_mode", "pre_session_spawns", "metadata")
        shared = {key: value for key, value in columns.record.items() if key not in known}
        for at, fields in enumerate(turns):
            turn = columns.inner(dict(shared))
            if at:  # The conversation's start and system message are its first turn's.
                for name in (*TIMESTAMPS, *names.SYSTEM):
                    turn.unwrap(name, {})
            turn.unwrap(column, fields)
            session.branches += _branches(turn, len(session.script))
            if at and turn.filled(["messages"]):  # These may be only a tool's result.
                turn.use("prompt", "messages")
                row = Row(
                    prompt=read_messages(turn, "messages"),
                    max_new_tokens=output_limit(turn),
                    ignore_eos=turn.switch("ignore_eos"),
                    path=turn.path,
                    line=turn.line,
                )
            else:
                row = self._rows.row(turn)
            read = self._turn(turn, row)
            reply: list[Message] | None = [] if mode == _CONTEXT_MODES[1] else None
            append_turn(
                session.script, replace(read, reply=reply), continues=mode != _CONTEXT_MODES[2]
            )

    def _add_message(self, columns: RecordColumns) -> None:
        """Add a row of MLPerf's agentic data, which is one message or several tool results."""
        self._session(columns)
        fields = ("role", "content", "tool_calls", "tool_call_id", "reasoning_content")
        message = {name: columns.get(name) for name in columns.filled(fields)}
        if "tool_calls" in message:
            message["tool_calls"] = columns.nested("tool_calls")
        given = [{"content": "", **message}]
        if columns.filled(["tool_results"]):
            if not _is_objects(results := columns.nested("tool_results")):
                columns.fail("`tool_results` must be a list of objects, each with a `content`")
            given = [{**result, "role": "tool"} for result in results]
        new = read_messages(columns.inner({"messages": given}), "messages")
        columns.use("messages", *fields, "tool_results")
        name = columns.text("conversation_id")
        if name not in self._logs and (
            system := columns.first_text(names.SYSTEM, "system message")
        ):
            new.insert(0, {"role": "system", "content": system})
        row = Row(prompt=new, path=columns.path, line=columns.line)
        turn = self._turn(columns, row)
        first, messages, pauses = self._logs.setdefault(name, (turn, [], {}))
        if turn.tools and not first.tools:
            self._logs[name] = replace(first, tools=turn.tools), messages, pauses
        pauses[len(messages)] = turn.think_s
        messages += new


def _branch_list(columns: RecordColumns, column: str) -> list[Any]:
    value = columns.nested(column) or []
    if not isinstance(value, list):
        columns.fail(f"`{column}` must be a list of session ids, not {value!r:.60}")
    columns.use("branches", column)
    return value


def _branches(turn: RecordColumns, at: int) -> list[Branch]:
    branches = [
        Branch(str(fork.get("child") if isinstance(fork, dict) else fork), at, is_fork=True)
        for fork in _branch_list(turn, "forks")
    ]
    for spawn in _branch_list(turn, "spawns"):
        fields = turn.inner(spawn if isinstance(spawn, dict) else {"children": [spawn]})
        join_at = fields.length("join_at", at + 1) or at + 1
        branches += [
            Branch(str(name), at, join_at=join_at) for name in _branch_list(fields, "children")
        ]
    return branches
