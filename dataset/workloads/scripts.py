"""A conversation as a file gives it, and the ways to link its turns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dataset.columns.record import RecordColumns
from dataset.types import Message, Row


@dataclass(frozen=True, slots=True, kw_only=True)
class ScriptTurn:
    row: Row
    """The whole prompt, or only the new messages if it `follows` a turn."""
    follows: int | None = None
    """The turn whose history and reply come before these messages."""
    reply: list[Message] | None = None
    """The recorded reply, if the file has one."""
    tools: list[dict[str, Any]] | None = None
    after: tuple[int, ...] = ()
    think_s: float = 0.0
    at_s: float | None = None


Script = list[ScriptTurn]


def append_turn(script: Script, turn: ScriptTurn, *, continues: bool) -> None:
    """Add a turn that waits for the last one, and that may continue its history and tools."""
    last = len(script) - 1
    if script and continues:
        turn = replace(turn, follows=last, tools=turn.tools or script[last].tools)
    script.append(replace(turn, after=(last,)) if script else turn)


def split_log(first: ScriptTurn, messages: list[Message], pauses: Mapping[int, float]) -> Script:
    """Make a turn of what precedes each reply. `pauses` are by the index of a message."""
    runs: list[tuple[list[Message], list[Message], float]] = []
    for at, message in enumerate(messages):
        is_reply = message["role"] == "assistant" and bool(runs)
        if not runs or (not is_reply and runs[-1][1]):
            runs.append(([], [], pauses.get(at, 0.0)))
        (runs[-1][1] if is_reply else runs[-1][0]).append(message)
    script: Script = []
    for new, reply, pause in runs:
        turn = replace(first, row=replace(first.row, prompt=new), reply=reply or None)
        append_turn(
            script, replace(turn, think_s=pause, at_s=None) if script else turn, continues=True
        )
    return script


def without(script: Script, dropped: Collection[int]) -> Script:
    """Remove turns that no other follows. What waited for one now waits for what it did."""
    kept: Script = []
    standing_for: list[tuple[int, ...]] = []
    for at, turn in enumerate(script):
        after = tuple(sorted({new for old in turn.after for new in standing_for[old]}))
        standing_for.append(after if at in dropped else (len(kept),))
        if at not in dropped:
            follows = None if turn.follows is None else standing_for[turn.follows][0]
            kept.append(replace(turn, after=after, follows=follows))
    return kept


@dataclass(slots=True)
class Branch:
    """A session that another starts, in aiperf's `dag_jsonl`."""

    session: str
    after: int | None
    """The parent's turn that starts it, or None to start with the parent."""
    is_fork: bool = False
    """Whether it continues the parent's history."""
    join_at: int | None = None
    """The parent's turn that waits for it."""


@dataclass(slots=True)
class NamedScript:
    columns: RecordColumns
    """Its first record, for errors."""
    script: Script = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)


_MOST_TURNS, _MOST_DEPTH = 100_000, 64


def with_branches(sessions: Mapping[object, NamedScript]) -> list[Script]:
    """Put each branch into the conversation that starts it, and return those of the roots."""
    reached: set[object] = set()

    def add(script: Script, path: Sequence[object], start: tuple[int, ...], is_fork: bool) -> int:
        session, numbers = sessions[path[-1]], list[int]()
        if path[-1] in path[:-1] or len(path) > _MOST_DEPTH or len(script) > _MOST_TURNS:
            session.columns.fail("its `forks` and `spawns` form a loop or too large a tree; cut it")
        reached.add(path[-1])
        joins: dict[int | None, list[int]] = {}

        def add_branches(at: int | None, after: tuple[int, ...]) -> None:
            for branch in session.branches:
                if branch.session not in sessions:
                    session.columns.fail(f"no row has the `session_id` {branch.session!r:.60}")
                if branch.after == at:
                    last = add(script, [*path, branch.session], after, branch.is_fork)
                    joins.setdefault(branch.join_at, []).append(last)

        add_branches(None, start)
        for at, turn in enumerate(session.script):
            after = tuple(numbers[own] for own in turn.after) or start
            inherited = start[0] if is_fork and not at else None
            follows = inherited if turn.follows is None else numbers[turn.follows]
            numbers.append(len(script))
            script.append(replace(turn, after=(*after, *joins.get(at, ())), follows=follows))
            add_branches(at, (numbers[-1],))
        return numbers[-1]

    children = {branch.session for session in sessions.values() for branch in session.branches}
    if not children:
        return [session.script for session in sessions.values()]
    scripts: list[Script] = []
    for name in sessions:
        if name not in children:
            scripts.append([])
            add(scripts[-1], [name], (), False)
    for name in sessions:
        if name not in reached:  # Only a loop, which this reports, has no root.
            add([], [name], (), False)
    return scripts
