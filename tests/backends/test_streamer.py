"""Requests and their streams over real sockets, in this process and in a worker."""

import asyncio
import select
import socket
import time
from types import SimpleNamespace

import pytest
import uvloop

from backends.http import poller
from backends.http.address import parse_address
from backends.http.events import read_openai
from backends.http.streamer import StreamRequest
from backends.http.worker_pool import WorkerPool
from tests.backends.fake_server import completion, serving

PATH = "/v1/completions"
needs_linux = pytest.mark.skipif(not poller.HAS_KERNEL_TIMES, reason="needs Linux")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_requests_own_headers_add_no_other_line_and_stay_with_it(workers):
    async def ask(url):
        pool = WorkerPool([parse_address(url, {"X-Team": "given"})], 8, workers)
        await pool.start()
        for headers in ({"X-Session-ID": "a/1\r\nb: é", "X-Team": "ours"}, None):
            call = StreamRequest(0, PATH, b"{}", read_openai, 0.5, headers)
            assert [chunk async for chunk in pool.choose().reader.stream(call)][-1].finish_reason
        await pool.close()

    with serving({PATH: completion([1, 2])}) as server:
        uvloop.run(ask(server.url))
    first, second = (seen.headers for seen in server.seen)
    assert first == second | {"X-Session-ID": "a/1%0D%0Ab:%20%C3%A9"}
    assert second["x-team"] == "given" and "X-Session-ID" not in second


def polled(test, streams=1):
    """Run `test(poller, send, times)`. `send` returns once its byte can be read."""

    async def main():
        reader, times = poller.Poller(), []
        receiver = SimpleNamespace(receive=lambda data, at: times.append(at))
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = server.getsockname()
            pairs = [
                (socket.create_connection(address), server.accept()[0]) for _ in range(streams)
            ]
        for ours, _ in pairs:
            reader.add(ours.fileno(), receiver)
        time.sleep(0.1)  # The kernel starts its timestamps in the background.

        def send(stream=0):
            pairs[stream][1].send(b"a")
            select.select([pairs[stream][0]], [], [])

        await test(reader, send, times)
        reader.close()
        for pair in pairs:
            for sock in pair:
                sock.close()

    uvloop.run(main())


@needs_linux
@pytest.mark.parametrize("clock_step_s", [0, 100, -100])
def test_a_late_read_has_the_time_of_its_arrival_unless_the_clock_was_set(
    monkeypatch, clock_step_s
):
    async def test(reader, send, times):
        monkeypatch.setattr(poller, "_CLOCK_JITTER_S", 0.02)
        before = time.monotonic()
        send()
        arrived = time.monotonic()
        monkeypatch.setattr(poller, "time", lambda: time.time() + clock_step_s)
        time.sleep(0.1)
        reader.catch_up()
        least, most = (
            (arrived + 0.1, time.monotonic()) if clock_step_s else (before, arrived + 0.02)
        )
        assert least <= times[0] <= most

    polled(test)


@needs_linux
@pytest.mark.parametrize(
    ("streams", "reads", "has_stamps", "pauses"),
    [(50, 5, True, True), (50, 5, False, False), (5, 50, True, False), (5, 5, True, False)],
)
def test_reads_pause_only_when_they_are_many_and_stamped_and_no_stream_is_fast(
    monkeypatch, streams, reads, has_stamps, pauses
):
    now = [0.0]
    monkeypatch.setattr(poller, "monotonic", lambda: now[0])
    monkeypatch.setattr(poller, "_CLOCK_JITTER_S", float("inf") if has_stamps else 0)

    async def test(reader, send, times):
        for number in range(1, reads + 1):
            now[0] = 0.051 * number / reads - 0.0009
            for stream in range(streams):
                send(stream)
            while len(times) < number * streams:
                await asyncio.sleep(0.001)
        assert (reader._timer is not None) == pauses
        now[0] += 1
        send()
        while len(times) == reads * streams:
            await asyncio.sleep(0.001)
        assert reader._timer is None

    polled(test, streams)
