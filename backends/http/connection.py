"""One HTTP/1.1 connection. It passes bytes on as they arrive, with no task in between."""

import asyncio
import fcntl
import select
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Protocol, cast

import httptools

from backends.http.poller import BorrowedSocket, Poller

_DRAIN_S = 1.0
_MOST_HEADER_BYTES = 2**17
"""The most bytes in a row that are not body: headers, trailers and interim responses."""


class Listener(Protocol):
    """Receives one response: `head`, any number of `body`, then `end`; or `broken` at any point."""

    def head(self, status: int, headers: dict[str, str]) -> None: ...

    def body(self, data: bytes) -> None: ...

    def end(self) -> None: ...

    def broken(self, cause: str, *, unsent: bool) -> None:
        """Handle a failure. `unsent` means that the server certainly never saw the request."""


Shortcut = Callable[[bytes, float], bool]
"""Gets a read that starts an HTTP chunk, and its time. Returns whether it took the whole chunk."""


class Connection(asyncio.Protocol):
    def __init__(
        self, on_idle: Callable[["Connection"], None], on_lost: Callable[["Connection"], None]
    ) -> None:
        self._on_idle, self._on_lost = on_idle, on_lost
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        self._listener: Listener | None = None
        self._headers: dict[str, str] = {}
        self._status = self._header_bytes = 0
        self._drain_timer: asyncio.TimerHandle | None = None
        self.idle_since: float | None = None
        """When its last response ended."""
        self._read_at = 0.0
        self._shortcut: Shortcut | None = None
        self._between_chunks = False
        self._polled: tuple[Poller, BorrowedSocket] | None = None
        self._unwritten: Iterator[bytes] = iter(())
        self._is_full = False

    def read_with(self, poller: Poller) -> None:
        """Have `poller` read the socket in place of the event loop. It cannot read TLS."""
        if not self.transport.is_closing():
            self.transport.pause_reading()
            self._polled = poller, poller.add(self._descriptor(), self)

    def read_at(self) -> float:
        """Return when the bytes that it is passing on arrived."""
        return self._read_at

    def send(self, request: bytes, listener: Listener, shortcut: Shortcut | None = None) -> None:
        self._listener, self._headers = listener, {}
        self._shortcut, self._between_chunks = shortcut, False
        self._status = self._header_bytes = 0
        if self.transport.is_closing():
            self._break("the server closed the connection", unsent=self.idle_since is not None)
            return
        if self._polled:
            # The transport would write only after every task that is ready has run.
            with suppress(OSError):  # It then meets the same error, and reports it.
                request = request[self._polled[1].send(request) :]
        self.transport.write(request)

    def send_body(self, pieces: Iterator[bytes]) -> None:
        """Follow `send` with a large body, taking each piece only when the socket has room."""
        self._unwritten = pieces
        while not (self._is_full or self.transport.is_closing()) and (piece := next(pieces, None)):
            self.transport.write(piece)

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self.send_body(self._unwritten)

    def is_stale(self) -> bool:
        """Check for a close that the event loop has not seen yet: nothing else is readable."""
        if self.transport.is_closing():
            return True
        poller = select.poll()
        poller.register(self._descriptor(), select.POLLIN)
        return bool(poller.poll(0))

    def release(self, listener: Listener, *, drain: bool) -> None:
        """Stop listening. Close the connection to cancel the response, unless draining it."""
        if self._listener is listener:
            self._listener = None
            if drain:
                self._drain_timer = asyncio.get_running_loop().call_later(_DRAIN_S, self.close)
            else:
                self.close()

    def close(self) -> None:
        if self._polled:
            (poller, sock), self._polled = self._polled, None
            poller.remove(sock)
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.receive(data, time.monotonic())

    def receive(self, data: bytes, at: float) -> None:
        if self._between_chunks and self._shortcut and self._shortcut(data, at):
            return
        self._read_at = at
        self._header_bytes += len(data)
        try:
            try:
                self._parser.feed_data(data)
            finally:
                self._pass_body_on()
        except httptools.HttpParserCallbackError as error:
            self._break(f"the response cannot be read: {error.__context__!r}")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._break(f"the response is not valid HTTP ({error})")
        self._between_chunks &= data.endswith(b"\r\n")
        if self._header_bytes > _MOST_HEADER_BYTES:
            self._break("the response's headers do not end")

    def hang_up(self, error: OSError | None) -> None:
        if not error:
            self.eof_received()
        self._break_off(error)

    def eof_received(self) -> None:
        self._read_at = time.monotonic()
        framed = "content-length" in self._headers or "transfer-encoding" in self._headers
        if self._listener and self._status and not framed:
            listener, self._listener = self._listener, None
            listener.end()
        elif self._listener and not self._status and self.idle_since and self._unacknowledged():
            self._break("the server closed the connection", unsent=True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._break_off(exc)
        self._on_lost(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._status = status
            if self._listener:
                self._listener.head(status, self._headers)

    def on_chunk_header(self) -> None:
        self._between_chunks = False

    def on_chunk_complete(self) -> None:
        self._between_chunks = True

    def on_message_complete(self) -> None:
        if not self._status:  # An interim response.
            return
        self._pass_body_on()
        listener, self._listener, self._shortcut = self._listener, None, None
        if self._drain_timer:
            self._drain_timer.cancel()
        # A server may refuse a large body before it has all been sent.
        if self._parser.should_keep_alive() and not self._is_full:
            self.idle_since = time.monotonic()
            self._on_idle(self)
        else:
            self.close()
        if listener:
            listener.end()

    def _pass_body_on(self) -> None:
        """Pass on all that one read brought at once, so that it gets one timestamp."""
        if self._parts:
            data, self._header_bytes = b"".join(self._parts), 0
            self._parts.clear()
            try:
                if self._listener:
                    self._listener.body(data)
            except Exception as error:
                self._break(f"the response cannot be read: {error!r}")

    def _break_off(self, error: Exception | None) -> None:
        when = "in the middle of the reply" if self._status else "before any reply"
        self._break(f"the connection was {'reset' if error else 'closed'} {when}")

    def _break(self, cause: str, *, unsent: bool = False) -> None:
        listener, self._listener = self._listener, None
        self.close()
        if listener:
            listener.broken(cause, unsent=unsent)

    def _descriptor(self) -> int:
        return int(self.transport.get_extra_info("socket").fileno())

    def _unacknowledged(self) -> bool:
        """Check if the server closed before its kernel had the whole request (Linux only)."""
        with suppress(OSError, ValueError, AttributeError):
            return any(fcntl.ioctl(self._descriptor(), termios.TIOCOUTQ, bytes(4)))
        return False
