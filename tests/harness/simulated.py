"""Runs of a simulated server, whose true speed is known. Only its noise differs between seeds."""

import heapq
import json
from dataclasses import asdict, fields

import numpy as np
from msgspec import structs

from harness.results.gaps import read_gap_stats
from harness.results.metrics import measure
from harness.results.stored_run import open_run
from loadgen_harness.result import RequestRecord
from loadgen_harness.series import Point, Sweep
from loadgen_harness.stored import write_json


def simulate(seed, count=400, *, qps=None, slots=8, slowdown=1.0, noise=0.2, memory=0.0):
    """Simulate Offline, or Server at `qps`. `memory` is the autocorrelation of the noise."""
    work, luck = np.random.default_rng(0), np.random.default_rng([1, seed])
    arrivals = np.cumsum(work.exponential(1 / qps, count)) if qps else np.zeros(count)
    lengths = work.integers(10, 60, count).tolist()
    shocks = luck.normal(0, noise, count + 1)
    free, drift, rows = [0.0] * slots, shocks[-1], []
    for index, arrival in enumerate(arrivals.tolist()):
        drift = memory * drift + (1 - memory**2) ** 0.5 * shocks[index]
        pace = slowdown * float(np.exp(drift))
        first = max(arrival, heapq.heappop(free)) + 0.05 * pace
        done = first + 0.01 * pace * (lengths[index] - 1)
        heapq.heappush(free, done)
        rows.append(
            RequestRecord(
                sample=index,
                scheduled_s=arrival,
                sent_s=arrival,
                first_token_s=first,
                done_s=done,
                input_tokens=20 + index % 50,
                output_tokens=lengths[index],
                finish_reason="stop",
                error=None,
            )
        )
    return rows


def write_run(folder, rows, scenario="Offline", chunks=None, **fields):
    """Write a finished, valid run of these rows, unless `fields` say otherwise.

    `chunks` gives the chunk gaps of a row.
    """
    folder.mkdir(parents=True)
    lines = (asdict(row) | ({"chunk_gaps_ms": chunks(row)} if chunks else {}) for row in rows)
    (folder / "requests.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    whole = vars(measure(rows, whole=True, window=fields.get("window")))
    whole |= {"status": "valid", "reasons": []}
    if chunks:
        whole["itl_ms"], whole["chunk_gap_ms"] = read_gap_stats(folder)
    named = {"scenario": scenario, "model": "simulated", "backend": "none", "benchmark": "none"}
    result = structs.replace(open_run(folder).result, **whole | named | fields)
    write_json(result, folder / "result.json")
    return folder


def write_sweep(folder, levels, status="valid", **changes):
    """Write a sweep from the rows of each concurrency."""
    points = []
    for level, rows in levels.items():
        run = write_run(folder / f"concurrency-{level}", rows, settings={"concurrency": level})
        result = open_run(run).result
        shared = {field.name: getattr(result, field.name, None) for field in fields(Point)}
        own = {"folder": run.name, "concurrency": level, "requests": len(rows)}
        own["tokens_per_s_per_user"] = result.tokens_per_s / level
        own["decode_tokens_per_s_per_user"] = 1000 / result.tpot_ms.mean
        points.append(Point(**shared | own))
    named = {"scenario": "Offline", "model": "simulated", "backend": "none", "benchmark": "none"}
    write_json(
        Sweep(**named, status=status, work={}, points=points, **changes), folder / Sweep.FILE
    )
    return folder
