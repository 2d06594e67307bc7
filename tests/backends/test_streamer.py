"""Requests and their streams over real sockets, in this process and in a worker."""

import pytest
import uvloop

from backends.http.address import parse_address
from backends.http.events import read_openai
from backends.http.streamer import StreamRequest
from backends.http.worker_pool import WorkerPool
from tests.backends.fake_server import completion, serving

PATH = "/v1/completions"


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
