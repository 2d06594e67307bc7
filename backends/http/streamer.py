"""Send requests and read their streams, in the main process or in a worker."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from string import punctuation
from typing import NamedTuple
from urllib.parse import quote

from backends.http.address import Address
from backends.http.connection import Connection
from backends.http.endpoint import Endpoint, Unreachable
from backends.http.events import EventReader
from backends.http.exchange import Exchange, Unsent
from backends.http.poller import HAS_KERNEL_TIMES, Poller
from backends.http.upload import Upload
from loadgen_harness.backend import BackendError, Chunk

_RECONNECT_WAITS_S = (0.1, 0.4, 1.5)


class StreamRequest(NamedTuple):
    endpoint: int
    path: str
    body: bytes | Upload
    read: EventReader
    hold_s: float
    headers: Mapping[str, str] | None = None
    """More headers, for this request alone. One that the user gave with --header stays as it is."""


class Streamer:
    def __init__(self, addresses: Sequence[Address], most_connections: int) -> None:
        self._endpoints = [Endpoint(address) for address in addresses]
        self._most_connections = most_connections
        self._poller: Poller | None = None

    async def stream(self, call: StreamRequest) -> AsyncGenerator[Chunk, None]:
        sent_at, endpoint = time.monotonic(), self._endpoints[call.endpoint]
        address = endpoint.address
        body, path = call.body, address.path(call.path)
        if isinstance(body, Upload):
            request = body.head(address, call.path)
        else:
            request = address.request(call.path, body)
        if call.headers:
            request = request.replace(b"\r\n", b"\r\n" + _header_lines(call.headers, address), 1)
        finished = False
        while not finished:
            connection = endpoint.idle_connection() or await self._connect(endpoint)
            exchange = Exchange(call.read, call.hold_s, address.secrets, path, connection.read_at)
            exchange.sent_at = sent_at
            connection.send(request, exchange, exchange.take_token)
            if isinstance(body, Upload):
                connection.send_body(body.pieces())
            try:
                if self._poller:
                    self._poller.catch_up()
                while not finished:
                    chunk = await exchange.next()
                    if self._poller:
                        self._poller.catch_up()
                    finished = chunk.finish_reason is not None
                    yield chunk
            except Unsent:
                continue
            finally:
                connection.release(exchange, drain=finished)

    async def close(self) -> None:
        for endpoint in self._endpoints:
            endpoint.close()
        if self._poller:
            self._poller.close()
            self._poller = None
        await asyncio.sleep(0)

    async def _connect(self, endpoint: Endpoint) -> Connection:
        if sum(len(each.connections) for each in self._endpoints) >= self._most_connections:
            for each in self._endpoints:
                each.close_idle()
            await asyncio.sleep(0)
        connection = await reconnect(endpoint)
        if HAS_KERNEL_TIMES and not endpoint.address.tls:
            self._poller = self._poller or Poller()
            connection.read_with(self._poller)
        return connection


def _header_lines(headers: Mapping[str, str], address: Address) -> bytes:
    """Percent-encode all but visible ASCII, since a value may come from a data file."""
    given = b"\n" + address.headers
    return "".join(
        f"{quote(name)}: {quote(value, punctuation, errors='backslashreplace')}\r\n"
        for name, value in headers.items()
        if f"\n{name.lower()}:".encode() not in given
    ).encode()


async def reconnect(endpoint: Endpoint) -> Connection:
    """Connect to a server that has answered before. If it no longer does, it has died."""
    waits_s = iter(_RECONNECT_WAITS_S)
    while True:
        try:
            return await endpoint.connect()
        except Unreachable as error:
            if (wait_s := next(waits_s, None)) is None:
                raise BackendError(f"the server has gone: {error}") from error
        await asyncio.sleep(wait_s)
