"""Compare a run with the baseline: the ratios, and which answers changed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from accuracy.errors import ScoringError
from accuracy.log import read_log
from accuracy.scripts import AUTO, script_of
from harness.compare.ratios import MetricRatio, accuracy_ratios, speed_ratios
from harness.compare.sides import Side, same_samples
from harness.results.answers import ScoreRow, read_answers, read_scores
from harness.results.stored_run import Column, StoredRun
from loadgen_harness.mlperf_files import ACCURACY_LOG


@dataclass(frozen=True)
class Change:
    sample: int
    """Its index in the baseline."""
    before: str
    after: str
    states: tuple[str, str]
    """Whether it was right, before and after."""
    same_tokens: int | None
    """None unless both runs logged the model's own token ids, and used the same tokenizer."""

    @cached_property
    def same_characters(self) -> int:
        return common_prefix_length(self.before, self.after)

    @property
    def place(self) -> str:
        """Where the answers first differ, counted from 1."""
        token = [] if self.same_tokens is None else [f"token {self.same_tokens + 1:,}"]
        text = (
            "same text" if self.before == self.after else f"character {self.same_characters + 1:,}"
        )
        return ", ".join([*token, text])

    @property
    def gain(self) -> int:
        """1 if the answer became right, -1 if it became wrong, else 0."""
        return (self.states == ("wrong", "right")) - (self.states == ("right", "wrong"))

    @property
    def verdict(self) -> str:
        before, after = self.states
        return before if before == after else f"{before} to {after}"


@dataclass(frozen=True, slots=True)
class Changes:
    compared: int
    by_tokens: bool
    changed: list[Change]
    """The changed answers. Those whose score changed too come first."""


def _find_changes(side: Side, base: Side) -> Changes:
    runs = side.runs["accuracy"], base.runs["accuracy"]
    answers, base_answers = map(read_answers, runs)
    scores, base_scores = map(read_scores, runs)
    ids, base_ids = map(_token_ids, runs) if _share_tokens(*runs) else ({}, {})
    pairs = [(i, j) for i, j in same_samples(side, base) if i in answers and j in base_answers]
    by_tokens = all(i in ids and j in base_ids for i, j in pairs)
    changed = []
    for i, j in pairs:
        before, after = base_answers[j].full_text, answers[i].full_text
        same_tokens = None
        if by_tokens and not np.array_equal(ids[i], base_ids[j]):
            same_tokens = common_prefix_length(ids[i].tolist(), base_ids[j].tolist())
        if before != after or same_tokens is not None:
            states = base_scores.get(j, ScoreRow(j)).state, scores.get(i, ScoreRow(i)).state
            if "not scored" in states:
                states = "not scored", "not scored"
            changed.append(Change(j, before, after, states, same_tokens))
    changed.sort(key=lambda one: (one.states[0] == one.states[1], one.gain, one.sample))
    return Changes(len(pairs), by_tokens, changed)


def _share_tokens(*runs: StoredRun) -> bool:
    names = {run.result.settings.get("tokenizer") for run in runs}
    scripts = (script_of(run.result.settings.get("scorer", AUTO)) for run in runs)
    is_inexact = any(run.result.retokenized for run in runs)
    logs_ids = all(script.log_holds == "ids" for script in scripts)
    return len(names) == 1 and all(names) and logs_ids and not is_inexact


def _token_ids(run: StoredRun) -> dict[int, Column]:
    with suppress(ScoringError):  # The text is still there to compare.
        entries = read_log(run.folder / ACCURACY_LOG)
        return {e.qsl_idx: np.array(e.token_ids, np.int32) for e in entries if e.token_ids}
    return {}


def common_prefix_length(one: Sequence[object], other: Sequence[object]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


@dataclass(frozen=True, slots=True)
class Comparison:
    side: Side
    base: Side
    speed: list[MetricRatio]
    accuracy: list[MetricRatio]
    changes: Changes | None
    repeats: int = 1
    """How many pairs of runs `speed` comes from. The sides are those of one of them."""

    @property
    def name(self) -> str:
        level = self.side.level
        return self.side.name if level is None else f"{self.side.name} at concurrency {level:,}"


def compare(side: Side, base: Side) -> Comparison:
    speed = list(speed_ratios(side.timed, base.timed))
    if "accuracy" not in base.runs:
        return Comparison(side, base, speed, [], None)
    accuracy = list(accuracy_ratios(side, base))
    return Comparison(side, base, speed, accuracy, _find_changes(side, base))
