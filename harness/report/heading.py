"""The top of every page: what was measured, and the findings."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from harness.report.page import Notes, Tone, clipped, notes
from harness.results.engines import servers_in
from harness.results.stored_run import Column, StoredRun
from harness.results.system import is_this_machine
from loadgen_harness.result import RunResult
from loadgen_harness.series import SeriesRecord

STATUS_TONES: dict[str, Tone] = {
    "valid": "good",
    "invalid": "bad",
    "failed": "bad",
    "interrupted": "caution",
}
_LONGEST_FACT = 300
_NUMBERS = re.compile(r"\d[\d,.]*( m?s\b)?")


def run_facts(run: StoredRun, *, is_level: bool = False) -> dict[str, str]:
    """Say what a run measured. For the level of a series, leave out the load, which varies."""
    result, good = run.result, run.completed
    facts = {"Model": f"{result.model} ({result.backend})" if result.model else ""}
    facts |= _hardware(result)
    facts["Data"] = Path(str(result.settings.get("dataset") or "")).name
    if len(good):
        counted_in = f"{_lengths(good.input_tokens)} in, " if good.input_tokens.any() else ""
        facts["Tokens"] = f"{counted_in}{_lengths(good.output_tokens)} out"
    facts["Load"] = "" if is_level else run.load_text
    facts["Date"] = run.date
    return {label: clipped(text, _LONGEST_FACT) for label, text in facts.items() if text}


def shared_facts(runs: Mapping[str, StoredRun], is_level: bool) -> dict[str, str]:
    """Say what some runs measured, and name them where they differ."""
    each = {name: run_facts(run, is_level=is_level) for name, run in runs.items()}
    facts = {}
    for label in {label: None for own in each.values() for label in own}:
        texts = {name: own.get(label, "-") for name, own in each.items()}
        named = "; ".join(f"{name}: {text}" for name, text in texts.items())
        facts[label] = named if len(set(texts.values())) > 1 else texts.popitem()[1]
    return facts


def _hardware(result: RunResult) -> dict[str, str]:
    """Describe the machine. That of a remote server is unknown, so its address stands for it."""
    system, backend = result.system, result.settings.get("backend")
    backend = backend if isinstance(backend, dict) else {}
    parts = [backend.get("gpu"), system.get("cpu")]
    if cpus := system.get("logical_cpus"):
        parts += f"{cpus} CPUs", f"{system.get('memory_gib')} GiB"
    machine = ", ".join(map(str, filter(None, parts)))
    urls = [str(server.get("url")) for server in servers_in(backend)]
    if all(map(is_this_machine, urls)):
        return {"Hardware": machine}
    return {"Server": urls[0] + f" and {len(urls) - 1} more" * (len(urls) > 1), "Client": machine}


def _lengths(tokens: Column) -> str:
    if (low := tokens.min()) == (high := tokens.max()):
        return f"{low:,.0f}"
    return f"{tokens.mean():,.0f} ({low:,.0f} to {high:,.0f})"


def finding_notes(result: RunResult | SeriesRecord) -> list[Notes]:
    return [
        *notes(
            "Why it is not valid", _without_repeats(result.reasons), STATUS_TONES[result.status]
        ),
        *warning_notes(result.warnings),
        *notes(
            f"Deviations from the benchmark's rules ({len(result.deviations)})",
            result.deviations,
            folded=True,
        ),
    ]


def warning_notes(warnings: Iterable[str]) -> list[Notes]:
    return notes("Warnings", _without_repeats(warnings), "caution")


def _without_repeats(texts: Iterable[str]) -> list[str]:
    """Keep the first of the texts that differ only in their numbers, as a sweep's levels give."""
    alike: dict[str, list[str]] = {}
    for text in texts:
        alike.setdefault(_NUMBERS.sub("", text), []).append(text)
    return [
        f"{first} (and {len(rest):,} more like it)" if rest else first
        for first, *rest in alike.values()
    ]
