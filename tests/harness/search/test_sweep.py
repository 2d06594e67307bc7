"""`sweep`, on a scripted backend."""

import os
import signal
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from backends import Chunk
from tests.harness.scripted import EOS, ScriptedBackend, pause, ready_s


def test_each_user_asks_again_when_answered(tune):
    backend = ScriptedBackend(ttft_s=0.01, tpot_s=0.002, slots=2)
    outcome, sweep = tune("sweep --concurrency 4,1,4", backend)

    assert (outcome.status, sweep["format"], sweep["status"]) == (0, 1, "valid")
    assert (backend.starts, backend.most_in_flight) == (1, 4)
    assert [(p["concurrency"], p["requests"]) for p in sweep["points"]] == [(1, 12), (4, 36)]
    for point in sweep["points"]:
        run, users = outcome / point["folder"], point["concurrency"]
        rows, result = run.rows, run.result
        due = sorted(map(ready_s, rows))
        assert due == [0] * users + sorted(row["done_s"] for row in rows[:-users])
        assert len(set(Counter(row["sample"] for row in rows).values())) == 1

        waits = [row["done_s"] - row["scheduled_s"] for row in rows]
        tokens = sum(row["output_tokens"] for row in rows)
        assert result["latency_ms"]["max"] == pytest.approx(1000 * max(waits))
        assert point["tokens_per_s_per_user"] == pytest.approx(tokens / sum(waits))
        assert point["tokens_per_s"] == result["tokens_per_s"]
        assert result["window"]["end_s"] == rows[-users]["done_s"]
        assert point["decode_tokens_per_s_per_user"] <= 500
        assert 0 < point["mean_in_flight"] <= users + 1e-9
        assert result["settings"]["concurrency"] == users
        assert result["deviations"] == []
    # With four users for two slots, a request waits for a whole reply.
    assert sweep["points"][1]["ttft_ms"]["p50"] >= 14


def test_a_sweep_resumes_and_takes_more_levels(tune):
    def interrupt(request):
        if Path("out/concurrency-2").exists():
            os.kill(os.getpid(), signal.SIGTERM)

    outcome, stopped = tune("sweep --concurrency 1,2", ScriptedBackend(script=interrupt))
    assert (outcome.status, stopped["status"]) == (130, "interrupted")
    assert [point["status"] for point in stopped["points"]] == ["valid", "interrupted"]
    assert stopped["points"][1]["tokens_per_s_per_user"] is None

    outcome, sweep = tune("sweep --concurrency 1,2,3 --resume")
    assert (outcome.status, sweep["points"][0]) == (0, stopped["points"][0])
    folders = [point["folder"] for point in sweep["points"][1:]]
    assert folders == ["concurrency-2-attempt-2", "concurrency-3"]


def test_free_memory_may_change_between_sittings_and_an_engine_setting_may_not(tune):
    def engine(**settings):
        async def start():
            return replace(await ScriptedBackend.start(backend), settings=settings)

        backend = ScriptedBackend()
        backend.start = start
        return backend

    statuses = [
        tune("sweep --concurrency 1 --resume", engine(threads=threads, cache_tokens=size))[0].status
        for threads, size in ((2, 1000), (2, 900), (4, 1000))
    ]
    assert statuses == [0, 0, 2]


def test_a_sweep_ends_with_its_backend(tune):
    def script(request):
        if Path("out/concurrency-2").exists():
            backend.dead.set()

    backend = ScriptedBackend(script=script, ttft_s=0.001)
    outcome, sweep = tune("sweep --concurrency 1,2,4", backend)

    assert (outcome.status, sweep["status"]) == (1, "failed")
    assert [point["status"] for point in sweep["points"]] == ["valid", "failed"]
    assert "unplugged" in outcome.out


def test_idle_users_are_pointed_out(tune):
    async def slow_once():
        await pause(0.5)
        yield Chunk(token_ids=[11, EOS], finish_reason="stop")

    backend = ScriptedBackend(script=lambda _: slow_once() if len(backend.requests) == 7 else None)
    outcome, _ = tune("sweep --concurrency 6 --min-queries 6", backend)

    assert "requests were in flight" in outcome.out
