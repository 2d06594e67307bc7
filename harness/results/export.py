"""Write a run for other tools: its requests as a table, or its result as vLLM's benchmark does."""

import csv
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np
from msgspec import structs

from harness.results.metrics import Limits
from harness.results.stored_run import StoredRun, open_run
from loadgen_harness.api import Result
from loadgen_harness.console import warn
from loadgen_harness.errors import SetupError
from loadgen_harness.files import csv_cell, replacing, write_lines
from loadgen_harness.folder import (
    REQUESTS,
    RESULT,
    find_runs,
    is_curve,
    is_run,
    is_series,
    name_a_run,
    read_chunks,
    read_replies,
)
from loadgen_harness.result import RequestRecord, RunResult, SpeculationStats

_DTYPES = {int: "Int64", float: "float64", bool: "boolean", str: "string"}
_PERCENTILES = (50, 90, 95, 99)


def export(path: Path, kind: str, output: Path) -> None:
    """Write the run in `path` as `csv`, `parquet` or `vllm`."""
    folder, *others = find_runs(path)
    if others or is_series(folder) or is_curve(folder):
        runs = [folder] if others else sorted(each.parent for each in folder.glob(f"*/{REQUESTS}"))
        advice = f"Name one, such as {runs[0]}." if runs else name_a_run(folder)
        raise SetupError(f"{path}: holds several runs, and export takes one. {advice}")
    is_beside_run = is_run(output.parent) or is_series(output.parent)
    if is_beside_run and _is_runs_own(output):
        raise SetupError(
            f"{output} is in a run's folder, and is no export. Choose another --output."
        )
    if not (run := open_run(folder)).records:
        raise SetupError(f"{folder}: has no requests in {REQUESTS}, so there is nothing to export.")
    for finding in run.result.warnings:
        if finding.code == "lost_requests":
            warn(finding)
    if kind == "vllm":
        if run.result.status != "valid":
            warn(f"the run's status is {run.result.status}, which vLLM's format cannot say")
        write_lines([json.dumps(_as_vllm(run), allow_nan=False)], output)
    else:
        _write_table(run, kind, output)


def _is_runs_own(file: Path) -> bool:
    """Tell a run's file from an earlier export, which may be replaced."""
    if not file.is_file():
        return file.name == RESULT
    with file.open("rb") as opened:
        return not opened.read(8).startswith((b'{"date"', b'"sample"', b"PAR1"))


def _write_table(run: StoredRun, kind: str, output: Path) -> None:
    table = Result(**structs.asdict(run.result), folder=run.folder).requests
    # pandas would choose each type by the values, and make floats of counts that may be missing.
    for name, hint in (get_type_hints(RequestRecord) | {"text": str, "reasoning": str}).items():
        if name in table:
            table[name] = table[name].astype(_DTYPES[(get_args(hint) or [hint])[0]])
    if kind == "csv":
        for name in table.select_dtypes("string"):
            table[name] = table[name].map(csv_cell, na_action="ignore")
    else:
        chunks = list(islice(read_chunks(run.folder), len(table)))
        for name in ("chunk_gaps_ms", "chunk_tokens"):
            values = [getattr(each, name) or None for each in chunks]
            if any(values):
                table[name] = values
    with replacing(output) as partial, partial.open("wb") as file:
        if kind == "csv":
            table.to_csv(file, index=False, quoting=csv.QUOTE_NONNUMERIC)
        else:
            table.to_parquet(file, index=False)


def _as_vllm(run: StoredRun) -> dict[str, Any]:
    """Compute vLLM's figures by its definitions, which differ from those of result.json.

    Its times count from the sending, its percentiles interpolate, and it has no window: it
    measures all the requests after the warm-up, until the last reply.
    """
    result, settings = run.result, run.result.settings
    start_s = result.window.start_s if result.window else -np.inf
    pairs = zip(run.records, islice(read_chunks(run.folder), result.resumed, None), strict=False)
    kept = sorted((p for p in pairs if p[0].scheduled_s >= start_s), key=lambda p: p[0].sent_s)
    if not kept:
        raise SetupError(f"{run.folder}: has no requests after its warm-up to export.")
    records = [record for record, _ in kept]
    good = [record for record in records if record.completed]
    itls = [[ms / 1000 for ms in chunks.chunk_gaps_ms] for _, chunks in kept]
    has_itls = any(itls)  # Release 6bc14c2 did not time chunks.
    replies = read_replies(run.folder) if result.mode == "accuracy" else ()
    texts = {reply.sample: reply.full_text for reply in replies}
    duration_s = max(record.done_s for record in records) - records[0].sent_s

    def rate(count: int) -> float | None:
        return count / duration_s if duration_s > 0 else None

    inputs, outputs = sum(r.input_tokens for r in good), sum(r.output_tokens for r in good)
    # Earlier releases stored no date. A file's time is second best, since a copy changes it.
    ended_at = datetime.fromtimestamp((run.folder / REQUESTS).stat().st_mtime, UTC)
    with suppress(ValueError):
        ended_at = datetime.fromisoformat(result.date or "")
    most = 1 if result.scenario == "SingleStream" else settings.get("max_concurrency")
    return {
        "date": f"{ended_at.astimezone():%Y%m%d-%H%M%S}",
        "endpoint_type": result.backend,
        "backend": result.backend,
        "label": settings.get("title"),
        "model_id": result.model,
        "tokenizer_id": settings.get("tokenizer"),
        "num_prompts": len(records),
        "request_rate": run.arrival_rate or "inf",
        "burstiness": settings.get("burstiness") or 1.0,
        "max_concurrency": settings.get("concurrency") or most,
        "duration": duration_s,
        "completed": len(good),
        "failed": len(records) - len(good),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": rate(len(good)),
        "request_goodput": rate(_within_limits(good, result)) if result.limits_ms else None,
        "output_throughput": rate(outputs),
        "total_token_throughput": rate(inputs + outputs),
        "input_lens": [r.input_tokens for r in records],
        "output_lens": [r.output_tokens if r.completed else 0 for r in records],
        "ttfts": [_ttft_s(r) for r in records],
        **({"itls": itls} if has_itls else {}),
        "latencies": [r.done_s - r.sent_s for r in records],
        "start_times": [r.sent_s for r in records],
        "queue_times": [r.send_lag_ms / 1000 for r in records],
        "generated_texts": [texts.get(r.sample, "") for r in records],
        "errors": [r.error or "" for r in records],
        **_peaks(records, itls if has_itls else None),
        "rtfx": 0.0,
        **_speculation(result.speculation),
        **_statistics("ttft", [1000 * _ttft_s(r) for r in good]),
        **_statistics("tpot", [r.tpot_ms for r in good if r.tpot_ms is not None]),
        **_statistics("itl", [1000 * gap for gaps in itls for gap in gaps]),
        **_statistics("e2el", [1000 * (r.done_s - r.sent_s) for r in good]),
        **_statistics("client_queue_time", [r.send_lag_ms for r in good]),
    }


def _ttft_s(record: RequestRecord) -> float:
    return 0.0 if record.first_token_s is None else record.first_token_s - record.sent_s


def _within_limits(good: Sequence[RequestRecord], result: RunResult) -> int:
    limits = Limits(*map(result.limits_ms.get, ("ttft", "tpot", "latency")))
    return sum(not any(limits.missed_by(replace(r, scheduled_s=r.sent_s))) for r in good)


def _statistics(name: str, ms: Sequence[float]) -> dict[str, float]:
    """Return no keys for a time that was not measured, where vLLM would write zeros."""
    if not ms:
        return {}
    values = np.array(ms)
    found = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
    found |= {f"p{rank}": np.percentile(values, rank) for rank in _PERCENTILES}
    return {f"{key}_{name}_ms": float(value) for key, value in found.items()}


def _peaks(records: Sequence[RequestRecord], itls: list[list[float]] | None) -> dict[str, float]:
    """Count as vLLM does: in whole seconds, each chunk as a token, and any request open in one."""
    if not (good := [record for record in records if record.completed]):
        return {}
    start_s = good[0].sent_s
    firsts, lasts = np.array([(r.sent_s - start_s, r.done_s - start_s) for r in good], int).T
    size = lasts.max() + 2
    changes = np.bincount(firsts, minlength=size) - np.bincount(lasts + 1, minlength=size)
    peaks: dict[str, float] = {"max_concurrent_requests": int(changes.cumsum().max())}
    if itls is not None:
        times = [
            np.cumsum([record.sent_s - start_s + _ttft_s(record), *gaps])
            for record, gaps in zip(records, itls, strict=True)
            if record.completed
        ]
        chunks = np.bincount(np.concatenate(times).astype(int))
        peaks["max_output_tokens_per_s"] = float(chunks.max())
    return peaks


def _speculation(stats: SpeculationStats | None) -> dict[str, object]:
    """Give vLLM's figures, which count only the steps that drafted."""
    if not (stats and stats.drafts_by_position):
        return {}
    drafted = stats.drafts_by_position
    accepted = [
        round(count * share)
        for count, share in zip(drafted, stats.acceptance_by_position, strict=False)
    ]
    return {
        "spec_decode_acceptance_rate": 100 * sum(accepted) / sum(drafted),
        "spec_decode_acceptance_length": 1 + sum(accepted) / drafted[0],
        "spec_decode_num_drafts": drafted[0],
        "spec_decode_draft_tokens": sum(drafted),
        "spec_decode_accepted_tokens": sum(accepted),
        "spec_decode_per_position_acceptance_rates": [count / drafted[0] for count in accepted],
    }
