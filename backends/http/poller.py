"""Read many streams in one loop, and time each read by the kernel's receive timestamp (Linux).

A kernel timestamp stays true when the read is late, so the reads of a millisecond can share one
wake-up. They cannot wait longer: TCP merges unread segments, and keeps only the last one's time.
"""

import asyncio
import select
import socket
import struct
import sys
from collections import Counter
from contextlib import suppress
from time import monotonic, time
from typing import Protocol

HAS_KERNEL_TIMES = sys.platform == "linux"
_SO_TIMESTAMPNS = 35  # Python has no name for it.
_TIMESPEC = struct.Struct("ll")
_READ_SIZE = 2**16
_PAUSE_S = 0.001
_WINDOW_S = 0.05
_BUSY_READS_PER_S = 4000
"""With fewer reads, a pause would save few wake-ups."""
_SHORTEST_GAP_S = 0.004
"""A pause could merge the chunks of a stream that is faster than this."""
_CLOCK_JITTER_S = 50e-6


class Receiver(Protocol):
    def receive(self, data: bytes, at: float) -> None:
        """Take bytes that arrived at `at`, by `time.monotonic`."""

    def hang_up(self, error: OSError | None) -> None:
        """Handle the end of the stream, or its reset."""


class BorrowedSocket(socket.socket):
    """A transport's socket, which only the transport may close."""

    def __del__(self) -> None:
        self.detach()


class Poller:
    def __init__(self) -> None:
        self._loop, self._epoll = asyncio.get_running_loop(), select.epoll()
        self._streams: dict[int, tuple[BorrowedSocket, Receiver]] = {}
        self._timer: asyncio.TimerHandle | None = None
        """The next poll, while there are pauses. Otherwise any byte wakes the event loop."""
        self._reads: Counter[tuple[int, int]] = Counter()
        self._polled_at = self._window_at = monotonic()
        self._clock_offset = -time() + monotonic()
        self._loop.add_reader(self._epoll.fileno(), self._wake)

    def add(self, descriptor: int, receiver: Receiver) -> BorrowedSocket:
        sock = BorrowedSocket(fileno=descriptor)
        sock.setblocking(False)
        with suppress(OSError):  # Some sandboxes lack it. A read is then timed when it is made.
            sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._epoll.register(descriptor, select.EPOLLIN)
        self._streams[descriptor] = sock, receiver
        return sock

    def remove(self, sock: BorrowedSocket) -> None:
        if self._streams.pop(descriptor := sock.detach(), None):
            with suppress(OSError):  # It has been closed, which removed it.
                self._epoll.unregister(descriptor)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._streams.clear()
        self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()

    def catch_up(self) -> None:
        """Read now if it is time to. The event loop would first run every task that is ready."""
        if monotonic() - self._polled_at > _PAUSE_S and self._streams:
            self._poll()

    def _wake(self) -> None:
        self._poll()
        pauses = self._timer is not None
        if (window_s := self._polled_at - self._window_at) > _WINDOW_S:
            reads, self._reads, self._window_at = self._reads, Counter(), self._polled_at
            is_busy = reads.total() > _BUSY_READS_PER_S * window_s
            pauses = is_busy and max(reads.values()) < window_s / _SHORTEST_GAP_S
        if pauses and not self._timer:
            self._loop.remove_reader(self._epoll.fileno())
        elif self._timer and not pauses:
            self._loop.add_reader(self._epoll.fileno(), self._wake)
        self._timer = self._loop.call_later(_PAUSE_S, self._wake) if pauses else None

    def _poll(self) -> None:
        # The kernel's times are by the wall clock, so they are of no use just after it was set.
        offset = -time() + monotonic()
        is_steady = abs(offset - self._clock_offset) < _CLOCK_JITTER_S
        space = socket.CMSG_SPACE(_TIMESPEC.size) if is_steady else 0
        self._clock_offset, streams, unpack = offset, self._streams, _TIMESPEC.unpack
        ready = self._epoll.poll(0, len(streams) + 1)
        self._reads.update(ready)
        for descriptor, _ in ready:
            sock, receiver = streams[descriptor]
            try:
                data, stamps, _, _ = sock.recvmsg(_READ_SIZE, space)
            except BlockingIOError:
                continue
            except OSError as error:
                receiver.hang_up(error)
                continue
            if not data:
                receiver.hang_up(None)
            elif stamps:
                seconds, nanoseconds = unpack(stamps[0][2])
                receiver.receive(data, seconds + offset + nanoseconds * 1e-9)
            else:
                self._reads.clear()  # A pause would add to this time, so the window has none.
                receiver.receive(data, monotonic())
        self._polled_at = monotonic()
