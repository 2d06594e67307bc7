"""Turn a run folder of the reference client into our records and result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from harness.results.bench_metrics import agentic_window, choose_window, steady_window
from harness.results.findings import failure_reasons
from harness.results.metrics import latency_stats, measure, per_user
from loadgen_harness.benchmarks.endpoints import ENDPOINTS
from loadgen_harness.client_events import (
    ACCURACY_RESULTS,
    AGENTIC,
    CLIENT_CONFIG,
    EVENTS,
    SUMMARY,
    TOKEN_COUNTS,
    ClientRequest,
    nested,
    read_client_requests,
    read_json_object,
    read_sample_indices,
    read_scores,
    read_yaml_object,
)
from loadgen_harness.errors import FileError
from loadgen_harness.findings import Finding
from loadgen_harness.result import BENCH, ClientCost, RequestRecord, RunResult
from loadgen_harness.steady import block_size, find_steady_state

CLIENT = "reference client"


def open_client_run(folder: Path) -> tuple[RunResult, list[RequestRecord]]:
    """Measure the run by Endpoints' rules, as its curve does, unless it is too short for them."""
    duration_s = _number(read_json_object(folder / SUMMARY), "duration_ns") / 1e9
    return read_client_run(folder, ENDPOINTS.window_s if duration_s >= ENDPOINTS.window_s else None)


def read_client_run(
    folder: Path, min_window_s: float | None = None
) -> tuple[RunResult, list[RequestRecord]]:
    """Measure the run as `bench --steady-state` does.

    With `min_window_s`, Endpoints' rules hold: a block is whole passes, and without a steady
    window the whole run counts.
    """
    summary, config = read_json_object(folder / SUMMARY), read_yaml_object(folder / CLIENT_CONFIG)
    requests, indices = read_client_requests(folder), read_sample_indices(folder)
    for each in requests:
        each.length *= not each.error
    if not (good := [each for each in requests if not each.error]):
        raise FileError(f"{folder / EVENTS}: has no completed request of a performance phase.")
    warnings = list(_scale_to_the_total(folder, good, summary))
    # The events give a prompt's length only if it was sent as token ids.
    mean_input = round(_number(summary, "input_sequence_lengths", "avg"))
    totals = [0, *map(round, accumulate(each.length for each in requests))]  # So that they add up.
    records = [
        RequestRecord(
            sample=indices.get(each.uuid, 0),
            scheduled_s=each.scheduled_s,
            sent_s=each.scheduled_s,
            first_token_s=each.done_s if each.first_token_s is None else each.first_token_s,
            done_s=each.done_s,
            input_tokens=each.input_tokens or mean_input,
            output_tokens=after - before,
            finish_reason=None,
            error=each.error,
        )
        for each, (before, after) in zip(requests, pairwise(totals), strict=True)
    ]
    load = nested(config, "settings", "load_pattern")
    users, rate = nested(load, "target_concurrency"), nested(load, "target_qps")
    last_issue_s = records[-1].scheduled_s
    window, steady = choose_window(records, 0, last_issue_s, is_timed_out=False), None
    if nested(load, "type") == AGENTIC:
        window = agentic_window(records, 0, last_issue_s)
    elif users or rate:
        size = block_size(len(good), len(set(indices.values())), whole_passes=bool(min_window_s))
        least_s = min_window_s or min(ENDPOINTS.window_s, last_issue_s / 3)
        steady = find_steady_state(good, size, least_s)
        window = steady_window(records, steady, or_whole_run=bool(min_window_s)) or window
        warnings += [Finding("not_steady", steady.problem)] if steady.problem else []
    reasons = list(failure_reasons(records))
    if summary.get("complete") is False:
        reasons.append(Finding("aborted", "the client reports that the run is not complete"))
    issued = summary.get("n_samples_issued")
    if issued != len(records):
        text = f"{EVENTS} holds {len(records):,} of the {issued} requests that the client counts"
        reasons.append(Finding("lost_requests", text))
    shape = f"concurrency {users}" if users else f"{rate} a second" if rate else "all at once"
    # The client's TPOT divides by the tokens after the first chunk, which may hold several.
    tpot_ms = latency_stats(each.tpot_ms for each in good if window.holds(each.scheduled_s))
    rates = per_user(records, window)
    result = RunResult(
        benchmark="",
        scenario=BENCH,
        mode="performance",
        backend=CLIENT,
        model=str(nested(config, "model_params", "name")),
        status="failed" if reasons else "valid",
        reasons=reasons,
        deviations=[],
        warnings=warnings,
        **vars(replace(measure(records, whole=True, window=window), tpot_ms=tpot_ms)),
        **vars(rates),
        e2e_avg_interactivity=None if reasons else rates.tokens_per_s_per_user,
        accuracy=read_scores(scores) if (scores := folder / ACCURACY_RESULTS).is_file() else None,
        steady_state=steady,
        speculation=None,
        client=ClientCost(cpu_s=0, peak_rss_mib=0, send_lag_ms=None),
        settings={
            "title": "A run of the reference client, recomputed from its events",
            "load": shape,
            "concurrency": users,
            "request_rate": None if users else rate or "inf",
            "prefix_cache": True,
            "model_params": config.get("model_params"),
            "runtime": nested(config, "settings", "runtime"),
        },
        system={},
    )
    return result, records


def _number(summary: dict[str, Any], *keys: str) -> float:
    """Look up a positive figure, and return 0 if there is none."""
    value = nested(summary, *keys)
    return value if isinstance(value, int | float) and 0 < value < 2**63 else 0


def _scale_to_the_total(
    folder: Path, completed: Sequence[ClientRequest], summary: dict[str, Any]
) -> Iterator[Finding]:
    """Make the replies' lengths add up to the client's own count of tokens."""
    if not (total := _number(summary, "output_sequence_lengths", "total")):
        raise FileError(
            f"{folder / SUMMARY}: counts no output tokens. Give the client a "
            "model_params.tokenizer_name that it can load, and run again."
        )
    scale = total / max(sum(each.length for each in completed), 1)
    for each in completed:
        each.length, each.later_length = scale * each.length, scale * each.later_length
    is_counted = (folder / TOKEN_COUNTS).is_file()
    if abs(scale - 1) > 0.01 or not is_counted:
        text = (
            f"{EVENTS} has no token counts, so the client's total is shared among the replies by "
            f"{'the tokens' if is_counted else 'the characters'} of their text. Each reply's "
            "length and TPOT are estimates"
        )
        yield Finding("token_count", text)
