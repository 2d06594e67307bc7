"""The `local` backend: our engine, in a process of its own so that it never delays a timestamp."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any, NoReturn

from backends import local_wire
from backends.base import BackendError, BackendInfo, Chunk, Request


class LocalBackend:
    def __init__(
        self,
        model: str,
        *,
        max_batch_size: int | None = None,
        context_length: int | None = None,
        threads: int | None = None,
        speculative_steps: int | None = None,
        draft_head: str | None = None,
        delayed_sampling: bool | None = None,
    ) -> None:
        """The options are those of `mtp_engine.EngineConfig`. None leaves one at its default."""
        options = {
            "max_batch_size": max_batch_size,
            "context_length": context_length,
            "threads": threads,
            "speculative_steps": speculative_steps,
            "draft_head": draft_head,
            "delayed_sampling": delayed_sampling,
        }
        self._setup = model, {name: value for name, value in options.items() if value is not None}
        self._process: subprocess.Popen[bytes] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None
        self._keys = itertools.count()
        self._streams: dict[int, asyncio.Queue[Chunk | Exception]] = {}
        self._dead = asyncio.Event()
        self._cause = "the engine has not been started"

    async def start(self) -> BackendInfo:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = _spawn(theirs.fileno())
        reader, self._writer = await asyncio.open_connection(sock=ours)
        self._send(self._setup)
        info: BackendInfo = await self._receive(reader)
        self._listener = asyncio.create_task(self._listen(reader))
        return info

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        if self._listener is None or self._dead.is_set():
            raise BackendError(self._cause)
        key = next(self._keys)
        stream = self._streams[key] = asyncio.Queue()
        self._send((key, request))
        finished = False
        try:
            while not finished:
                item = await stream.get()
                if isinstance(item, Exception):
                    raise item
                finished = item.finish_reason is not None
                yield item
        finally:
            del self._streams[key]
            if not finished and not self._dead.is_set():
                self._send((key, None))

    async def watch(self) -> NoReturn:
        await self._dead.wait()
        raise BackendError(self._cause)

    async def close(self) -> None:
        self._die("the engine was closed")
        if self._listener:
            self._listener.cancel()
        if self._writer:
            self._writer.transport.abort()
        if self._process:
            self._process.kill()
            await asyncio.to_thread(self._process.wait)

    def _send(self, message: object) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(local_wire.encode(message))

    async def _receive(self, reader: asyncio.StreamReader) -> Any:
        try:
            message = await local_wire.receive(reader)
        except (EOFError, OSError):
            assert self._process is not None
            message = BackendError(_obituary(await asyncio.to_thread(self._process.wait)))
        if isinstance(message, BackendError):
            self._die(str(message))
            raise message
        return message

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(BackendError):
            while True:
                for key, item in await self._receive(reader):
                    if key in self._streams:
                        self._streams[key].put_nowait(item)

    def _die(self, cause: str) -> None:
        if not self._dead.is_set():
            self._cause = cause
            self._dead.set()
            for stream in self._streams.values():
                stream.put_nowait(BackendError(cause))


def _spawn(descriptor: int) -> "subprocess.Popen[bytes]":
    search_path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return subprocess.Popen(
        # -P: a user's own dataset.py or backends/ in the working directory must not shadow ours.
        [sys.executable, "-P", "-m", "backends.local_process", str(descriptor)],
        pass_fds=[descriptor],
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the harness, which then stops the engine
        env=os.environ
        | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(filter(None, search_path))},
    )


def _obituary(status: int) -> str:
    if status >= 0:
        return f"the engine process exited with status {status}"
    hint = ". If memory ran out, lower --max-batch-size" if status == -signal.SIGKILL else ""
    return f"the engine process died of signal {-status} ({signal.strsignal(-status)}){hint}"
