"""Read a trace of lengths into arrays: Mooncake, Bailian, Azure, BurstGPT or WEKA."""

import math
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from dataset import limits, names
from dataset.columns.record import RecordColumns, is_empty
from dataset.columns.traces import fitting_block_size
from dataset.formats.records import Record, fold
from dataset.types import MOONCAKE_BLOCK, DatasetError
from dataset.workloads.times import MILLISECOND, PAUSES, TIMESTAMPS, as_seconds, read_seconds
from dataset.workloads.tokens import Array, stable_hash
from loadgen_harness.findings import Code, Finding

_ID_MASK = 2**64 - 1
_COLUMNS = {
    "input": names.INPUT_LENGTHS,
    "output": (*names.OUTPUT_LENGTHS, *names.OUTPUT_LIMITS),
    "time": tuple(TIMESTAMPS),
    "pause": tuple(PAUSES),
    "text": ("prompt", "messages", "text_input", "text", "payload"),
    "session": ("session_id", "conversation_id"),
    **{name: (name,) for name in ("hash_ids", "block_size", "ignore_eos", "extra")},
    **{name: (name,) for name in ("chat_id", "parent_chat_id")},
}
_KINDS = {
    "parent_chat_id": "Bailian trace",
    "context_tokens": "Azure trace",
    "request_tokens": "BurstGPT trace",
    "input_length": "Mooncake trace",
}


class HasText(Exception):
    """A row gives its prompt as text, so the file is not only lengths."""


def is_weka(columns: RecordColumns) -> bool:
    requests = columns.get("requests")
    return isinstance(requests, list) and (
        columns.has("block_size") or any(isinstance(one, dict) and "in" in one for one in requests)
    )


class Trace:
    """The requests of a trace, in the file's order. Each array has an entry for each request."""

    def __init__(self) -> None:
        self.kind = "trace"
        self.times, self.pauses = array("d"), array("d")
        """In seconds. A missing time is NaN."""
        self.inputs, self.outputs = array("q"), array("q")
        """A missing output length is -1."""
        self.ignores_eos = array("b")
        self.hash_ids, self.id_starts = array("Q"), array("q", [0])
        self.block_sizes = array("q")
        """0 where the row does not state one."""
        self.conversations, self.parents = array("q"), array("q")
        """A row of the same conversation that stands for it; the row that it waits for, or -1."""
        self.joins: dict[int, list[int]] = {}
        """The last rows of the sub-agents that a row also waits for."""
        self.continues = array("b")
        """Whether the prompt is its parent's prompt and reply, and then more."""
        self.notes: list[str] = []
        self._lines, self._files = array("q"), list[tuple[int, Path]]()
        self._warnings: dict[tuple[Code, str], tuple[str, int]] = {}
        self._layouts: dict[tuple[str, ...], dict[str, str]] = {}
        self._unused: dict[str, None] = {}
        self._time_unit = 1.0
        self._sessions: dict[str, int] = {}
        self._chats: dict[str, int] = {}
        self._parent_chats: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.inputs)

    def place(self, row: int) -> str:
        path = next(path for first, path in reversed(self._files) if first <= row)
        return f"{path}:{self._lines[row]}"

    def ids_of(self, row: int) -> Array:
        return np.asarray(self.hash_ids)[self.id_starts[row] : self.id_starts[row + 1]]

    @property
    def findings(self) -> list[Finding]:
        return [
            Finding(code, f"{place}{f' and {count - 1:,} more' if count > 1 else ''}: {text}")
            for (code, text), (place, count) in self._warnings.items()
        ]

    def _warn(self, code: Code, text: str, path: Path, line: int) -> None:
        place, count = self._warnings.get((code, text), (f"{path}:{line}", 0))
        self._warnings[code, text] = place, count + 1

    def _add(
        self, path: Path, line: int, time: float, tokens: int, output: int | None, ids: list[int]
    ) -> int:
        """Add a request that stands alone, and return its row."""
        row = len(self)
        if row == limits.ROWS:
            raise limits.too_many_rows(path)
        if not self._files or self._files[-1][1] is not path:
            self._files.append((row, path))
        if output == 0:
            self._warn("suspect_row", "has no output tokens, so 1 is asked for", path, line)
        self._lines.append(line)
        self.times.append(time)
        self.pauses.append(0.0)
        self.inputs.append(tokens)
        self.outputs.append(-1 if output is None else output)
        self.ignores_eos.append(output is not None)
        self.hash_ids.extend(ids)
        self.id_starts.append(len(self.hash_ids))
        self.block_sizes.append(0)
        self.conversations.append(row)
        self.parents.append(-1)
        self.continues.append(False)
        return row

    def _layout(self, columns: RecordColumns) -> dict[str, str]:
        """Find which key holds what, once for all the rows with these keys."""
        if not self._layouts:
            self.kind = next((_KINDS[name] for name in columns.present(_KINDS)), "trace")
            self._time_unit = MILLISECOND if self.kind == "Mooncake trace" else 1.0
        keys = {fold(key): key for key in columns.record}
        layout = {}
        for role, wanted in _COLUMNS.items():
            for name in columns.present(wanted)[:1]:
                columns.get(name)  # Fails if two keys could be it.
                layout[role] = keys[fold(name)]
        self._unused |= dict.fromkeys(key for key in columns.record if key not in layout.values())
        self._layouts[tuple(columns.record)] = layout
        return layout

    def add_row(self, record: Record, path: Path, line: int) -> None:
        """Add one request. `RecordColumns` is slow, so only unusual values go through it."""

        def columns() -> RecordColumns:
            return RecordColumns(record, path, line)

        def length(role: str) -> int | None:
            value = values.get(role)
            if type(value) is str and value.isdecimal() and len(value) < 10:
                value = int(value)
            if value is None or (type(value) is int and 0 <= value <= limits.STATED_TOKENS):
                return value
            return columns().length(layout[role])

        def seconds(role: str, unit: float) -> float:
            found = as_seconds(values[role], unit)
            return read_seconds(columns(), layout[role], unit) if found is None else found

        layout = self._layouts.get(tuple(record)) or self._layout(columns())
        values = {role: record[key] for role, key in layout.items() if not is_empty(record[key])}
        if "input" not in values or "text" in values:
            raise HasText(f"{path}:{line}: is not an input length alone, as the first row is")
        if not (tokens := length("input")):
            self._warn("skipped_rows", "skipped, because it has no input tokens", path, line)
            return
        time = math.nan
        if "time" in values:
            time = seconds("time", self._time_unit if fold(layout["time"]) == "timestamp" else 1.0)
        ids = values.get("hash_ids", [])
        if type(ids) is not list or not set(map(type, ids)) <= {int}:
            ids = _hash_ids(columns())
        row = self._add(path, line, time, tokens, length("output"), [i & _ID_MASK for i in ids])
        self.block_sizes[row] = length("block_size") or 0
        if "ignore_eos" in values:
            self.ignores_eos[row] = columns().switch("ignore_eos")
        elif "output" in values and fold(layout["output"]).startswith("max"):
            self.ignores_eos[row] = False
        if "pause" in values:
            self.pauses[row] = seconds("pause", PAUSES[columns().present(PAUSES)[0]])
        if values.get("extra"):
            self._warn("unused_column", EXTRA_DROPPED, path, line)
        if "chat_id" in values and "parent_chat_id" in values:
            if self._chats.setdefault(str(values["chat_id"]), row) != row:
                columns().fail(f"an earlier row has `chat_id` {values['chat_id']!r:.40}; change it")
            if (parent := str(values["parent_chat_id"])) != "-1":
                self._parent_chats[row] = parent
        elif "session" in values:
            self.conversations[row] = self._sessions.setdefault(str(values["session"]), row)

    def add_weka(self, columns: RecordColumns) -> None:
        """Add one recorded conversation, with its sub-agents."""
        self.kind, first = "WEKA trace", len(self)
        is_global = columns.text("hash_id_scope") == "global"
        self._add_agent(columns, 0.0, -1, 0 if is_global else stable_hash(first), {})
        block_size = columns.length("block_size", 1) or 0
        for row in range(first, len(self)):
            self.conversations[row], self.block_sizes[row] = first, block_size

    def _add_agent(
        self, agent: RecordColumns, start: float, last: int, id_offset: int, ends: dict[int, float]
    ) -> int:
        """Chain an agent's requests after the row `last`, and return its own last row."""
        requests = agent.get("requests")
        if not isinstance(requests, list) or not all(isinstance(one, dict) for one in requests):
            agent.fail("`requests` must be a list of objects, each with `t`, `in` and `out`")
        entries = [agent.inner(request) for request in requests]
        times = [read_seconds(entry, "t") for entry in entries]
        if any(map(math.isnan, times)):
            agent.fail("one of its `requests` has no `t`; add the time in seconds")
        # Some recordings count a sub-agent's times from its own start.
        shift = start if min(times, default=start) < start - 0.001 else 0.0
        running, spawner = list[int](), last
        for recorded, entry in sorted(zip(times, entries, strict=True), key=lambda pair: pair[0]):
            time = max(recorded + shift, start)
            if entry.has("requests"):
                if (end := self._add_agent(entry, time, last, id_offset, ends)) != last:
                    running.append(end)
                continue
            tokens = entry.length("in")
            if tokens is None:
                agent.fail(f"its request at `t` {recorded:g} has no `in`; add the input length")
            if not tokens:
                text = "a request is skipped, because it has no input tokens"
                self._warn("skipped_rows", text, agent.path, agent.line)
                continue
            ids = [(one + id_offset) & _ID_MASK for one in _hash_ids(entry)]
            row = self._add(agent.path, agent.line, time, tokens, entry.length("out"), ids)
            ends[row] = time + float(np.nan_to_num(read_seconds(entry, "api_time")))
            joined = [other for other in running if ends[other] <= time]
            running = [other for other in running if other not in joined]
            pause = read_seconds(entry, "think_time")
            if joined or last == spawner or math.isnan(pause):
                pause = time - max(ends.get(other, time) for other in (last, *joined))
            if joined:
                self.joins[row] = joined
            self.parents[row], self.pauses[row], last = last, max(pause, 0.0), row
        return last

    def finish(self, place: Path, block_size: int | None) -> None:
        """Link the turns, which the file may hold in any order, and settle the block size."""
        if not self:
            raise DatasetError(f"{place}: has no request with input tokens; add some")
        self._settle_block_size(block_size)
        self._link_chats()
        self._link_sessions()
        if self._unused:
            self.notes.append(f"Columns not used: {', '.join(self._unused):.300}")
        if self._time_unit == MILLISECOND and not math.isnan(self.times[0]):
            self.notes.append("A `timestamp` that is a number is read as milliseconds")

    def _settle_block_size(self, given: int | None) -> None:
        sizes, counts = np.asarray(self.block_sizes), np.diff(self.id_starts)
        if given and not counts.any():
            raise DatasetError("--block-size needs a trace with `hash_ids`; leave it out")
        tokens, unsized = np.asarray(self.inputs), (counts > 0) & (sizes == 0)
        if given:
            sizes[:] = given
        elif unsized.any():
            pairs = zip(tokens[unsized].tolist(), counts[unsized].tolist(), strict=True)
            usual = 16 if self.kind == "Bailian trace" else MOONCAKE_BLOCK
            fits_usual = (counts == -(-tokens // usual))[unsized].all()
            sizes[unsized] = usual if fits_usual else fitting_block_size(set(pairs)) or usual
        for row in np.flatnonzero((counts > 0) & (abs(tokens - counts * sizes) >= sizes))[:1]:
            text = (
                f"its {counts[row]:,} `hash_ids` of {sizes[row]:,} tokens do not match its "
                f"{tokens[row]:,} tokens. If that size is wrong, give --block-size"
            )
            self._warnings["block_size", text] = self.place(int(row)), 1
        if counts.any():
            self.notes.append(f"A hash id stands for {sizes[counts.argmax()]:,} tokens")

    def _link_chats(self) -> None:
        """Follow Bailian's `parent_chat_id`. An excerpt may lack the parent."""
        for row, parent in self._parent_chats.items():
            self.parents[row] = self._chats.get(parent, -1)
        if self._parent_chats:
            parents = np.asarray(self.parents)
            roots = np.where(parents < 0, np.arange(len(self)), parents)
            for _ in range(len(self).bit_length()):
                roots = roots[roots]
            for row in np.flatnonzero(parents[roots] >= 0)[:1].tolist():
                raise DatasetError(
                    f"{self.place(row)}: its chain of `parent_chat_id` is a loop; start it with -1"
                )
            np.asarray(self.conversations)[:] = roots
        self._chats, self._parent_chats = {}, {}

    def _link_sessions(self) -> None:
        if not self._sessions:
            return
        self._sessions, last = {}, dict[int, int]()
        for row in np.argsort(self.sort_times(), kind="stable").tolist():
            parent = self.parents[row] = last.get(self.conversations[row], -1)
            last[self.conversations[row]] = row
            if parent < 0 or self.kind != "Mooncake trace":
                continue
            # aiperf takes the length as new tokens. Repeated hash ids show that it is all of them.
            own, earlier = self.ids_of(row)[:1], self.ids_of(parent)[:1]
            if not len(own) or not np.array_equal(own, earlier):
                self.continues[row] = True
                self.inputs[row] += self.inputs[parent] + max(self.outputs[parent], 0)
        if any(self.continues):
            self.notes.append("A session's later `input_length` is added to its history")

    def sort_times(self) -> Array:
        """Return the times, with a missing one replaced by its conversation's last."""
        times, conversations = np.array(self.times), np.asarray(self.conversations)
        if np.isnan(times).any():
            rows = np.argsort(conversations, kind="stable")
            is_known = ~np.isnan(times[rows]) | (conversations[rows] == rows)
            known = np.maximum.accumulate(np.where(is_known, np.arange(len(rows)), 0))
            times[rows] = np.nan_to_num(times[rows][known])
        return times


EXTRA_DROPPED = "`extra` is not sent; set its fields for all requests with --extra-body"


def _hash_ids(columns: RecordColumns) -> list[int]:
    ids: Any = columns.nested("hash_ids") or []
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
        columns.fail(f"`hash_ids` must be a list of whole numbers, not {ids!r:.60}")
    return ids


def read_trace(records: Iterable[tuple[Path, int, Record]]) -> Trace:
    trace = Trace()
    for path, line, record in records:
        if "requests" in record and is_weka(columns := RecordColumns(record, path, line)):
            trace.add_weka(columns)
        else:
            trace.add_row(record, path, line)
    return trace
