"""The local backend, with its real engine process."""

import asyncio
import contextlib
import os
import signal
import time

import psutil
import pytest

from backends import BackendError, Request, RequestError
from backends.local import LocalBackend
from mtp_engine import Engine, SamplingParams
from tests.mtp_engine import tiny

PROMPT = tiny.prompt(10)
ENDLESS = Request(input_ids=PROMPT, max_new_tokens=10**6, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.save_model(folder, max_position_embeddings=10**6)
    return str(folder)


def with_backend(model, scenario, **options):
    async def main():
        backend = LocalBackend(model, **options)
        try:
            async with asyncio.timeout(120):
                return await scenario(backend, await backend.start())
        finally:
            await backend.close()
            await backend.close()
            assert not psutil.pid_exists(backend.pid)

    return asyncio.run(main())


async def chunks(backend, **settings):
    return [chunk async for chunk in backend.generate(Request(**{"input_ids": PROMPT} | settings))]


def test_the_first_token_comes_alone_and_the_rest_follow(model):
    settings = {"max_new_tokens": 20, "temperature": 0.9, "top_k": 9, "top_p": 0.9, "seed": 4}

    async def scenario(backend, info):
        assert (info.name, info.context_length, info.reserved_slots) == ("local", 64, 0)
        stream = await chunks(backend, ignore_eos=True, **settings)
        assert stream[-1].usage.cached_tokens == 0
        return stream

    stream = with_backend(model, scenario, context_length=64)
    with Engine(model) as engine:
        [expected] = engine.generate([PROMPT], SamplingParams(ignore_eos=True, **settings))
    assert len(stream[0].token_ids) == 1
    assert [token for chunk in stream for token in chunk.token_ids] == expected.token_ids
    assert [chunk.finish_reason for chunk in stream] == [None] * (len(stream) - 1) + ["length"]


def test_each_step_is_timed_and_only_a_salt_shares_the_prefix_cache(model):
    async def scenario(backend, info):
        start = time.monotonic()
        stream = await chunks(backend, max_new_tokens=30, ignore_eos=True)
        times, counts = zip(*(each for chunk in stream for each in chunk.arrivals), strict=True)
        assert counts == (1,) * 30
        assert start < times[0] and list(times) == sorted(set(times))
        assert (stream[0].received_at, stream[-1].received_at) == (times[0], times[-1])
        hits = []
        for salt in (None, None, "a", "b", "a"):
            [only] = await chunks(
                backend, input_ids=tiny.prompt(70), max_new_tokens=1, cache_salt=salt
            )
            assert only.arrivals == [(only.received_at, 1)]
            hits.append(only.usage.cached_tokens)
        return hits

    assert with_backend(model, scenario, prefix_cache=True) == [0, 0, 0, 0, 64]


def test_samples_show_the_load_and_the_totals(model):
    async def scenario(backend, info):
        [sample] = backend.samplers().values()
        for _ in range(2):
            prompt = tiny.prompt(7) * 10
            *_, end = await chunks(backend, input_ids=prompt, max_new_tokens=60, cache_salt="a")
        assert sum(end.drafts.drafted) > 0
        assert await sample() == {
            **dict.fromkeys(["running", "waiting", "kv_usage", "preemptions"], 0),
            "cached_tokens": 64,
            "queried_tokens": 140,
            "drafted_tokens": 2 * sum(end.drafts.drafted),
            "accepted_tokens": 2 * sum(end.drafts.accepted),
        }
        async with contextlib.aclosing(backend.generate(ENDLESS)) as stream:
            await anext(stream)
            busy = await sample()
        assert (busy["running"], busy["waiting"]) == (1, 0)
        assert 0 < busy["kv_usage"] < 1

    with_backend(model, scenario, prefix_cache=True, prompt_lookup=True)


def test_a_bad_or_abandoned_request_leaves_the_engine_serving(model):
    async def scenario(backend, info):
        with pytest.raises(RequestError, match="has token 5000"):
            await chunks(backend, input_ids=[5000], max_new_tokens=4)
        async with contextlib.aclosing(backend.generate(ENDLESS)) as stream:
            await anext(stream)
        return await chunks(backend, max_new_tokens=1)  # the batch has room only if that ended

    assert with_backend(model, scenario, max_batch_size=1)[-1].finish_reason == "length"


def test_a_killed_engine_fails_streams_watchers_and_later_requests(model):
    async def scenario(backend, info):
        stream = backend.generate(ENDLESS)
        await anext(stream)
        os.kill(backend.pid, signal.SIGKILL)
        with pytest.raises(BackendError, match="died of signal 9"):
            async for _ in stream:
                pass
        for later in (backend.watch(), chunks(backend, max_new_tokens=2), backend._sample()):
            with pytest.raises(BackendError, match="died of signal 9"):
                await later

    with_backend(model, scenario)


def test_a_model_that_cannot_load_is_a_backend_error(tmp_path):
    with pytest.raises(BackendError, match=r"cannot read .*config\.json"):
        with_backend(str(tmp_path), None)
