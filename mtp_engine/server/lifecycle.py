"""The server's lifecycle: listen, load, serve, drain."""

import asyncio
import gc
import ipaddress
import logging
import resource
import signal
import socket
import sys
from contextlib import AsyncExitStack, suppress
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from loadgen_harness.errors import SetupError
from loadgen_harness.spec import ServeSpec
from mtp_engine.server.engine_link import EngineLink, EngineProcess
from mtp_engine.server.routes import Gateway, Routes
from mtp_engine.server.vocabulary import Vocabulary
from mtp_engine.types import EngineConfig

_BACKLOG = 4096
_UNREAD_TIMEOUT_MS = 300_000
_SHUTDOWN_TIMEOUT_S = 1.0


async def serve(spec: ServeSpec) -> int:
    """Serve until a signal comes, and return the exit status."""
    try:
        config = EngineConfig(**spec.engine_options(), prefix_cache=spec.prefix_cache)
    except ValueError as error:
        raise SetupError(error) from error
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(spec.host, spec.port))
        _say(f"Loading {spec.model}")
        process = EngineProcess(spec.model, config)
        stack.callback(process.close)
        vocabulary = await _load_vocabulary(spec, process)
        gate = Gateway(spec.api_key)
        await _open_site(gate, listener, stack)
        signals = _stop_signals()
        stop = asyncio.create_task(signals.get())
        loading = asyncio.create_task(process.ready(vocabulary.tokenizer))
        await _first(stop, loading)
        if not stop.done():
            gate.routes = routes = Routes(spec, vocabulary, process, loading.result())
            gc.freeze()  # A full collection of what transformers imports would stall every stream.
            for warning in loading.result().warnings:
                _say(f"warning: {warning}")
            _announce(spec, listener)
            listening = asyncio.create_task(routes.engine.listen())
            stack.callback(listening.cancel)
            await _first(stop, listening)
            if not routes.engine.failure:
                await _drain(gate, routes.engine, signals, spec.drain_timeout)
            if routes.engine.failure:
                _say(f"error: {routes.engine.failure}. Restart the server")
                await stop
                return 1
        loading.cancel()
        return 130 if stop.result() == signal.SIGINT else 0


def _stop_signals() -> asyncio.Queue[int]:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, signals.put_nowait, signum)
    return signals


async def _load_vocabulary(spec: ServeSpec, process: EngineProcess) -> Vocabulary:
    try:
        return Vocabulary(spec.model, spec.revision)
    except SetupError:
        await process.ready(None)  # The engine can better say what is wrong with a model.
        raise


async def _drain(
    gate: Gateway, engine: EngineLink, signals: asyncio.Queue[int], seconds: int
) -> None:
    _say(f"Draining for up to {seconds} s. Another signal ends that.")
    waits = asyncio.create_task(gate.drain()), asyncio.create_task(signals.get())
    await _first(*waits, timeout_s=seconds)
    engine.abort(503, "the server shut down before the reply was complete")


async def _first(*tasks: asyncio.Task[Any], timeout_s: float | None = None) -> None:
    await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)


def _listen(host: str, port: int) -> socket.socket:
    with suppress(ValueError, OSError):  # Each open request takes a file.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        reason = f"cannot listen on {host}:{port}: {error}. Change --host or --port"
        raise SetupError(reason) from error
    with suppress(AttributeError, OSError):  # Drop a client that has stopped reading for good.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_TIMEOUT_MS)
    return listener


async def _open_site(gate: Gateway, listener: socket.socket, stack: AsyncExitStack) -> None:
    logging.getLogger("aiohttp.server").addFilter(_is_server_error)
    runner = web.AppRunner(
        gate.application(),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=_SHUTDOWN_TIMEOUT_S,
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()


def _is_server_error(record: logging.LogRecord) -> bool:
    """Filter out malformed HTTP, which gets a 400 and needs no traceback."""
    theirs = HttpProcessingError, web.RequestPayloadError
    return not (record.exc_info and isinstance(record.exc_info[1], theirs))


def _announce(spec: ServeSpec, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    if not (spec.api_key or ipaddress.ip_address(host).is_loopback):
        _say("warning: anyone who can reach this port can use the server. Give --api-key")
    _say(f"Serving {spec.model} at http://{f'[{host}]' if ':' in host else host}:{port}")


def _say(line: str) -> None:
    with suppress(OSError):  # Whoever read the log may have gone.
        print(line, file=sys.stderr, flush=True)
