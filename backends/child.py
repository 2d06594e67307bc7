"""A child process that streams chunks for a backend.

It receives a set-up and answers once. Then it receives (key, job), or (key, None) to cancel, and
sends lists of (key, `Chunk`, answer or exception). A `BackendError` outside a list is its last
message.
"""

import asyncio
import contextlib
import itertools
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator, Iterator
from typing import Any, NoReturn

from loadgen_harness import processes as wire
from loadgen_harness.backend import BackendError, Chunk
from loadgen_harness.processes import child_environment

STALL = -1
"""The key under which a child reports, in seconds, that its event loop stood still."""


class Child:
    def __init__(self, module: str, name: str, to_save_memory: str) -> None:
        self._module, self._name, self._to_save_memory = module, name, to_save_memory
        self._process: subprocess.Popen[bytes] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None
        self.longest_stall_s = 0.0
        self._keys = itertools.count()
        self._streams: dict[int, asyncio.Queue[Any]] = {}
        self._dead = asyncio.Event()
        self._cause = f"{name} has not been started"

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    async def spawn(self, setup: object) -> Any:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = _spawn(self._module, theirs.fileno())
        reader, self._writer = await asyncio.open_connection(sock=ours)
        self._send(setup)
        answer = await self._receive(reader)
        self._listener = asyncio.create_task(self._listen(reader))
        return answer

    async def stream(self, job: object) -> AsyncGenerator[Chunk, None]:
        with self._sent(job) as (key, stream):
            finished = False
            try:
                while not finished:
                    chunk = await _next(stream)
                    finished = chunk.finish_reason is not None
                    yield chunk
            finally:
                if not finished and not self._dead.is_set():
                    self._send((key, None))

    async def ask(self, question: object) -> Any:
        """Send a job that has one answer."""
        with self._sent(question) as (_, stream):
            return await _next(stream)

    @contextlib.contextmanager
    def _sent(self, job: object) -> Iterator[tuple[int, asyncio.Queue[Any]]]:
        if self._listener is None or self._dead.is_set():
            raise BackendError(self._cause)
        key = next(self._keys)
        self._streams[key] = asyncio.Queue()
        self._send((key, job))
        try:
            yield key, self._streams[key]
        finally:
            del self._streams[key]

    async def watch(self) -> NoReturn:
        await self._dead.wait()
        raise BackendError(self._cause)

    async def close(self) -> None:
        self._die(f"{self._name} was closed")
        if self._listener:
            self._listener.cancel()
        if self._writer:
            self._writer.transport.abort()
        if self._process:
            self._process.kill()
            await asyncio.to_thread(self._process.wait)

    def _send(self, message: object) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(wire.encode(message))

    async def _receive(self, reader: asyncio.StreamReader) -> Any:
        try:
            message = await wire.receive(reader)
        except (EOFError, OSError):
            assert self._process is not None
            message = BackendError(self._exit_message(await asyncio.to_thread(self._process.wait)))
        if isinstance(message, BackendError):
            self._die(str(message))
            raise message
        return message

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(BackendError):
            while True:
                for key, item in await self._receive(reader):
                    if key == STALL:
                        self.longest_stall_s = max(self.longest_stall_s, item)
                    elif key in self._streams:
                        self._streams[key].put_nowait(item)

    def _exit_message(self, status: int) -> str:
        if status >= 0:
            return f"{self._name} process exited with status {status}"
        hint = f". If memory ran out, {self._to_save_memory}" if status == -signal.SIGKILL else ""
        return f"{self._name} process died of signal {-status} ({signal.strsignal(-status)}){hint}"

    def _die(self, cause: str) -> None:
        if not self._dead.is_set():
            self._cause = cause
            self._dead.set()
            for stream in self._streams.values():
                stream.put_nowait(BackendError(cause))


async def _next(stream: asyncio.Queue[Any]) -> Any:
    if isinstance(item := await stream.get(), Exception):
        raise item
    return item


def _spawn(module: str, descriptor: int) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(descriptor)],
        pass_fds=[descriptor],
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the harness, which then stops its children
        env=child_environment(),
    )
