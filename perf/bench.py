"""Check `bench` against the paced server's own log, and see how a replay grows with its trace.

python -m perf.bench [--only timing|scale] [--rows 10000 100000 1000000]

For `scale` this file is also the backend, which answers at once, so all the cost is the harness's.
"""

import argparse
import asyncio
import json
import random
import resource
import tempfile
from collections import defaultdict
from collections.abc import AsyncGenerator
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NoReturn

import loadgen_harness as lh
from backends import BackendInfo, BackendOptions, Chunk, Request
from loadgen_harness.flags import whole
from perf.paced import TOKENIZER, paced_server

_TPOT_MS, _STALL_MS, _THINK_S = 10, 300, 0.25


class Instant:
    async def start(self) -> BackendInfo:
        return BackendInfo(name="instant", model=TOKENIZER, context_length=8192)

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        yield Chunk(token_ids=[260])
        yield Chunk(token_ids=[260] * (request.max_new_tokens - 1), finish_reason="length")

    async def watch(self) -> NoReturn:
        await asyncio.Event().wait()
        raise AssertionError("nothing sets the event")

    async def close(self) -> None:
        pass


def make_backend(options: BackendOptions) -> Instant:
    return Instant()


def write_trace(path: Path, rows: int, mean_gap_ms: float) -> list[float]:
    """Write a Mooncake trace of 1,024-token prompts that share their first halves."""
    luck, times_ms = random.Random(0), [0]
    with path.open("w") as file:
        for row in range(rows):
            blocks = [luck.randrange(1000), 1000 + row]
            fields = {"input_length": 1024, "output_length": 8, "hash_ids": blocks}
            print(json.dumps({"timestamp": times_ms[-1], **fields}), file=file)
            times_ms.append(times_ms[-1] + round(luck.expovariate(1 / mean_gap_ms)))
    return [ms / 1000 for ms in times_ms[:-1]]


def on_paced(folder: Path, pace: dict[str, Any], **flags: Any) -> tuple[lh.Result, list[Any]]:
    """Return the result, and the server's log of the run's requests in their order of arrival."""
    log = folder.with_suffix(".log")
    options: dict[str, Any] = {"ttft_ms": 50, "tpot_ms": _TPOT_MS, "times": log, **pace}
    with paced_server(**options) as server:
        result = lh.bench(
            url=server.url, tokenizer=TOKENIZER, output_dir=folder, quiet=True, **flags
        )
    rows = [row for row in map(json.loads, log.read_text().splitlines()) if row["session"]]
    return result, sorted(rows, key=lambda row: row["arrived_at"])


def timing(folder: Path) -> None:
    chats = {"isl": 64, "osl": 40, "turns": 3, "concurrency": 8, "requests": 24}
    result, log = on_paced(folder / "chats", {"stall_ms": _STALL_MS}, think_time=_THINK_S, **chats)
    assert result.itl_ms
    print(f"ITL p50 {result.itl_ms.p50:.2f} ms (the pace is {_TPOT_MS})")
    print(f"ITL p99 {result.itl_ms.p99:.2f} ms (one gap in 39 is {_STALL_MS + _TPOT_MS})")
    sessions = defaultdict(list)
    for row in log:
        sessions[row["session"]].append(row)
    pairs = (pair for turns in sessions.values() for pair in pairwise(turns))
    thought_s = median(later["arrived_at"] - earlier["chunks"][-1][0] for earlier, later in pairs)
    print(
        f"Think time, as the server saw it: {1000 * (thought_s - _THINK_S):+.2f} ms at the median"
    )

    due_s = write_trace(folder / "trace.jsonl", 300, 20)
    _, log = on_paced(folder / "trace", {"tokens": 8}, dataset=folder / "trace.jsonl", replay=True)
    late_s = [row["arrived_at"] - due for row, due in zip(log, due_s, strict=True)]
    errors_ms = sorted(1000 * (each - min(late_s)) for each in late_s)
    print(
        f"A trace's arrivals, after the most punctual: {median(errors_ms):.2f} ms at the median, "
        f"{errors_ms[int(0.99 * len(errors_ms))]:.2f} ms at p99"
    )


def scale(folder: Path, sizes: list[int]) -> None:
    print("| Requests | CPU, s | CPU µs a request | Peak MiB |\n|---:|---:|---:|---:|")
    for rows in sorted(sizes):
        write_trace(trace := folder / f"{rows}.jsonl", rows, 20)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        flags: dict[str, Any] = {"dataset": trace, "replay": True, "speedup": 1e6}
        result = lh.bench(backend=__file__, output_dir=folder / str(rows), quiet=True, **flags)
        assert result.request_counts.completed == rows
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        mib = after.ru_maxrss / 1024
        print(f"| {rows:,} | {cpu_s:,.1f} | {1e6 * cpu_s / rows:,.0f} | {mib:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("timing", "scale"))
    parser.add_argument("--rows", type=whole(1), nargs="+", default=[10**4, 10**5, 10**6])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "scale":
            timing(Path(folder))
        if args.only != "timing":
            scale(Path(folder), args.rows)


if __name__ == "__main__":
    main()
