"""Find where two runs did different work, so that their ratio says nothing about the system."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from harness.compare.sides import Side, have_same_samples
from harness.results.stored_run import Column, StoredRun
from loadgen_harness.errors import SetupError
from loadgen_harness.flags import spelled
from loadgen_harness.series import Sweep

_OF_THE_WORKLOAD = ("prefix_cache", "shared_prefix_len", "prefix_groups", "turns", "think_time")
_OF_TWO_WORKLOADS = ("input_len", "output_len", "shrink", "block_size", "history", "system_prompt")
"""A run of a benchmark's samples does not store these."""
_SYNTHETIC_DEFAULTS = {"prefix_groups": 1, "turns": 1, "history": "live"}
_LENGTH_RATIO = 1.2
_STANDARD_ERRORS = 3
"""Sampled replies vary in length, so the means of two short runs differ by chance."""


def check_same_work(groups: Sequence[Sequence[Side]], sweeps: Mapping[str, Sweep]) -> None:
    problems = list(missing_levels(sweeps))
    for base, *others in groups:
        for side in others:
            if found := "; ".join(work_differences(side, base)):
                problems.append(f"{side.name} did other work than {base.name}: {found}")
    if problems:
        raise SetupError(
            f"{problems[0]}. Repeat the baseline's command, or add --allow-different-work."
        )


def missing_levels(sweeps: Mapping[str, Sweep]) -> Iterator[str]:
    """Describe each finished sweep that lacks levels of the baseline, which comes first."""
    base = [point.concurrency for sweep in list(sweeps.values())[:1] for point in sweep.points]
    for name, sweep in sweeps.items():
        lacking = sorted(set(base) - {point.concurrency for point in sweep.points})
        if lacking and sweep.status in ("valid", "invalid"):
            yield f"{name} lacks the baseline's concurrency {', '.join(map(str, lacking))}"


def work_differences(side: Side, base: Side) -> Iterator[str]:
    run, other = side.timed, base.timed
    if not run.scenario:
        return  # A killed run stored no settings.
    if run.load_text != other.load_text:
        yield f"its load is {run.load_text}, not {other.load_text}"
    if "accuracy" in base.runs and not have_same_samples(side, base):
        yield "its scores are means over different questions, so their ratios have no interval"
    if "performance" not in base.runs:
        return  # The replies' lengths are then a result, which the scores judge.
    yield from _other_data(run, other)
    yield from _other_flags(run, other)
    if run.result.is_finished and other.result.is_finished:
        for noun, key in (("prompts", "input_tokens"), ("replies", "output_tokens")):
            now, before = (getattr(each.completed, key) for each in (run, other))
            if len(now) and len(before) and _differ(now, before):
                yield f"its {noun} average {now.mean():,.0f} tokens, not {before.mean():,.0f}"


def _other_flags(run: StoredRun, base: StoredRun) -> Iterator[str]:
    keys = [*_OF_THE_WORKLOAD]
    if all("kind" in each.result.settings for each in (run, base)):
        keys += _OF_TWO_WORKLOADS
    if all("load" in each.result.settings and not each.is_closed_loop for each in (run, base)):
        keys.append("max_concurrency")
    for key in keys:
        if (own := _flag_value(run, key)) != (usual := _flag_value(base, key)):
            yield f"its {spelled(key)} is {own}, not {usual}"


def _flag_value(run: StoredRun, key: str) -> object:
    settings = run.result.settings
    defaults = _SYNTHETIC_DEFAULTS if settings.get("kind") == "synthetic" else {}
    if not (value := settings.get(key)) or value == defaults.get(key):
        return "off" if key == "prefix_cache" else "unset"
    return "on" if value is True else value


def _other_data(run: StoredRun, base: StoredRun) -> Iterator[str]:
    """Compare files by content, since they may move. The first release stored no hash."""
    own, other = run.result.settings, base.result.settings
    key = "dataset_sha256" if "dataset_sha256" in own.keys() & other.keys() else None
    if key and (own[key] or own.get("dataset")) != (other[key] or other.get("dataset")):
        name, usual = (Path(str(each.get("dataset"))).name for each in (own, other))
        yield f"its data is {name}, not {usual}" if name != usual else f"its {name} has other rows"


def _differ(own: Column, base: Column) -> bool:
    low, high = sorted((own.mean(), base.mean()))
    error = math.sqrt(own.var() / len(own) + base.var() / len(base))
    return bool(high > _LENGTH_RATIO * low and high - low > _STANDARD_ERRORS * error)
