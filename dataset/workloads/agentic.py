"""Read MLPerf's agentic data, and make each turn's prompt as its reference client does.

A turn is tokenized only for a backend that needs ids: the official data repeats long histories,
so that a pass has far too many tokens to template while timing a server.
"""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from dataset.columns.prompts import output_limit
from dataset.columns.record import RecordColumns
from dataset.columns.tools import read_tools
from dataset.columns.usage import ColumnUsage
from dataset.formats.reader import read_records
from dataset.preparation import RowEncoder, errors_located_at, for_template
from dataset.tokenize.budget import LengthBudget
from dataset.tokenize.tokenizer import Tokenizer, template_uses
from dataset.types import DatasetError, Message, Row
from dataset.workloads.options import overlong_finding, size_summary
from dataset.workloads.times import read_pause
from dataset.workloads.tokens import reply_budget, text_blocks
from dataset.workloads.types import LiveReply, Turn, TurnPrompt
from loadgen_harness.benchmarks import Agentic
from loadgen_harness.findings import Finding
from loadgen_harness.flags import LARGEST
from loadgen_harness.spec import WorkloadSpec

_ROLES = ("user", "assistant", "tool")
_TEXTS = ("content", "name", "reasoning_content")


@dataclass(slots=True, kw_only=True)
class RecordedTurn:
    """A user's or a tool's row, which is one request."""

    row: Row
    """Its own messages, tools and output limit."""
    history: int
    """How many of the conversation's messages it sends."""
    delay_s: float
    reference: dict[str, Any] | None = None
    """The `tool_calls` and `intent_codes` of the assistant's row that follows it."""


@dataclass(slots=True)
class RecordedConversation:
    id: str
    system: str | None = None
    messages: list[Message] = field(default_factory=list)
    turns: list[RecordedTurn] = field(default_factory=list)


def read_recordings(path: Path, usage: ColumnUsage) -> list[RecordedConversation]:
    """Read a file of one message a row. `usage` is told which columns were used."""
    rows: dict[str, dict[int, RecordColumns]] = {}
    for line, record in read_records(path):
        columns = RecordColumns(record, path, line)
        if record.get("_type") == "dataset_metadata":
            continue
        name, turn = columns.text("conversation_id"), columns.length("turn")
        if name is None or turn is None:
            columns.fail(
                "MLPerf's agentic data has a message in each row, with its `conversation_id` and "
                f"`turn`; {columns.listing}. For other data, leave out --benchmark"
            )
        if rows.setdefault(name, {}).setdefault(turn, columns) is not columns:
            columns.fail(f"{name} has turn {turn} twice; remove one")
    if not rows:
        raise DatasetError(f"{path}: has no rows; copy the file again")
    return [_conversation(name, turns, usage) for name, turns in rows.items()]


def _conversation(
    name: str, rows: dict[int, RecordColumns], usage: ColumnUsage
) -> RecordedConversation:
    made = RecordedConversation(name)
    for expected, (turn, columns) in enumerate(sorted(rows.items()), start=1):
        role = columns.text("role")
        if turn != expected:
            columns.fail(f"{name} has no turn {expected}; number its turns from 1, with no gap")
        if role not in (_ROLES if made.turns else _ROLES[:1]):
            columns.fail(f"`role` must be user, or after that assistant or tool, not {role!r:.40}")
        columns.use("conversation", "conversation_id", "turn")
        made.system = made.system or columns.first_text(["system"], "system message")
        made.messages += (messages := _messages(columns, str(role)))
        if role == "assistant":
            codes = columns.nested("intent_codes") or []
            if not isinstance(codes, list):
                columns.fail('`intent_codes` must be a list, such as ["I042"]')
            columns.use("reference", "intent_codes")
            calls = messages[0].get("tool_calls", [])
            last = made.turns[-1]
            last.reference = last.reference or {"tool_calls": calls, "intent_codes": codes}
        else:
            first = made.turns[0].row if made.turns else None
            row = Row(
                prompt=messages,
                tools=read_tools(columns) or (first.tools if first else None),
                max_new_tokens=output_limit(columns) or (first.max_new_tokens if first else None),
                path=columns.path,
                line=columns.line,
            )
            delay_s = read_pause(columns)
            made.turns.append(RecordedTurn(row=row, history=len(made.messages), delay_s=delay_s))
        usage.add(columns, "", has_reference=True)
    return made


def _messages(columns: RecordColumns, role: str) -> list[Message]:
    """Return a row's messages with their texts as they are, even the blank ones."""
    columns.use("messages", "role", "tool_calls", "tool_results", *_TEXTS)
    if role == "tool":
        messages = [
            {"role": role, "tool_call_id": each.get("tool_call_id"), "content": each.get("content")}
            for each in _objects(columns, "tool_results")
        ]
        if not messages or not all(isinstance(v, str) for each in messages for v in each.values()):
            columns.fail("`tool_results` must list objects with a `tool_call_id` and a `content`")
    else:
        texts = {name: text for name in _TEXTS if (text := columns.get(name)) is not None}
        calls = _objects(columns, "tool_calls")
        if not (texts or calls) or not all(isinstance(text, str) for text in texts.values()):
            columns.fail("needs `tool_calls` or a `content`, and its texts must be in quotes")
        messages = [{"role": role, "content": None, **texts}]
        messages[0] |= {"tool_calls": calls} if calls else {}
    # Through JSON, so that numbers lose the spelling that the reader keeps with them.
    columns.check_encodable(
        text := json.dumps(messages, ensure_ascii=False, default=str), "content"
    )
    return list(json.loads(text))


def _objects(columns: RecordColumns, column: str) -> list[dict[str, Any]]:
    value = columns.nested(column) if columns.filled([column]) else []
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        columns.fail(f"`{column}` must be a list of objects, not {value!r:.60}")
    return value


def _salt(text: object) -> str:
    return f"[salt: {hashlib.blake2b(str(text).encode(), digest_size=2).hexdigest()}]"


class AgenticConversations:
    is_live = False

    def __init__(
        self,
        recordings: Sequence[RecordedConversation],
        rules: Agentic,
        spec: WorkloadSpec,
        tokenizer: "Tokenizer | None",
        budget: LengthBudget,
        with_messages: bool,
    ) -> None:
        from tqdm import tqdm

        self._rules, self._spec, self._budget = rules, spec, budget
        self._encoder, self._with_messages = RowEncoder(tokenizer), with_messages
        self.findings: list[Finding] = []
        self.recordings: list[RecordedConversation] = []
        total, cut_at = sum(len(each.turns) for each in recordings), None
        for each in tqdm(recordings, "Checking lengths", delay=2, leave=False, disable=None):
            if (fitting := self._fitting_turns(each)) < len(each.turns):
                cut_at = cut_at or self._too_long(each, fitting)
            if fitting:
                self.recordings.append(replace(each, turns=each.turns[:fitting]))
            if cut_at and spec.overlong != "skip":
                raise DatasetError(
                    f"{cut_at}. Raise {budget.context_flag}, lower --max-new-tokens, or end each "
                    "conversation at its last turn that fits with --overlong skip"
                )
        if not self.recordings:
            raise DatasetError(
                f"{cut_at}, and no other turn fits. Raise {budget.context_flag}, or lower "
                "--max-new-tokens"
            )
        self.count = len(self.recordings)
        kept = sum(len(each.turns) for each in self.recordings)
        self.summary = size_summary(self.count, kept)
        self.is_cut = kept < total
        if cut_at:
            place = cut_at.rpartition(": request ")[0]
            self.findings.append(overlong_finding(spec, total - kept, total, place))
        has_tools = any(each.turns[0].row.tools for each in self.recordings)
        if has_tools and tokenizer is not None and not template_uses(tokenizer, "tools"):
            text = (
                f"the chat template of `{tokenizer.name_or_path}` ignores `tools`, so the prompts "
                "are shorter than the file's; use a model that can call tools"
            )
            self.findings.append(Finding("unused_column", text))

    def _budget_of(self, turn: RecordedTurn) -> LengthBudget:
        return reply_budget(self._budget, turn.row.max_new_tokens)

    def _fitting_turns(self, recording: RecordedConversation) -> int:
        """Count the turns before the first that is too long. Each is longer than the last."""

        def is_over(at: int) -> bool:
            turn = recording.turns[at]
            limit = self._budget_of(turn).prompt_limit
            return self._encode(turn, self._history(recording, turn, 0), limit) is None

        last = len(recording.turns) - 1
        return bisect_left(range(last), True, key=is_over) if is_over(last) else last + 1

    def _too_long(self, recording: RecordedConversation, at: int) -> str:
        turn = recording.turns[at]
        budget = self._budget_of(turn)
        return (
            f"{turn.row.place}: request {at + 1} of {recording.id} is over the "
            f"{budget.prompt_limit:,} tokens that a prompt may have beside "
            f"{budget.max_new_tokens:,} new ones"
        )

    def _history(
        self, recording: RecordedConversation, turn: RecordedTurn, lap: int
    ) -> list[Message]:
        system = recording.system
        if self._rules.salt:
            system = f"{_salt(lap + 1)}\n\n{system}\n\n{_salt(recording.id)}"
        opening = [{"role": "system", "content": system}] if system else []
        return opening + recording.messages[: turn.history]

    def _encode(
        self, turn: RecordedTurn, messages: list[Message], limit: int
    ) -> tuple[int, ...] | None:
        filled = [{**each, "content": each["content"] or ""} for each in for_template(messages)]
        with errors_located_at(turn.row):
            found = self._encoder.encode(replace(turn.row, prompt=filled), limit)
        return found[0] if found else None

    def turns(self, conversation: int) -> Sequence[Turn]:
        turns, given_s = [], self._spec.think_time
        for at, turn in enumerate(self.recordings[conversation].turns):
            delay_s = turn.delay_s if self._rules.delays else 0.0
            think_s = delay_s if given_s is None else given_s if at else 0.0
            turns.append(Turn(after=(at - 1,) if at else (), think_s=think_s))
        return turns

    def prompt(
        self, conversation: int, turn: int, replies: Mapping[int, LiveReply], lap: int = 0
    ) -> TurnPrompt:
        """Make a turn's prompt for a pass over the data. The first pass is 0."""
        recording = self.recordings[conversation]
        messages = self._history(recording, own := recording.turns[turn], lap)
        ids = () if self._with_messages else self._encode(own, messages, LARGEST) or ()
        return TurnPrompt(
            input_ids=ids,
            messages=messages if self._with_messages else None,
            max_new_tokens=self._budget_of(own).max_new_tokens,
            tools=own.row.tools,
            blocks=text_blocks(np.array(ids, np.int32)) if ids else (),
        )
