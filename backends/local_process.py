"""The engine's side of the local backend.

It talks to a `Child`: its set-up is (model, options), it answers with a `BackendInfo`, and its
jobs are `Request`s, "sample" for a `ServerSample`, or a list of ids for the next token's logprobs.
"""

import contextlib
import os
import socket
import sys
import threading
import time
from dataclasses import asdict, dataclass, field
from queue import SimpleQueue
from typing import Any, Literal

from backends.logprobs import TOP_LOGPROBS
from backends.metering import ServerSample
from loadgen_harness import processes as wire
from loadgen_harness.backend import (
    BackendError,
    BackendInfo,
    Chunk,
    DraftCounts,
    Request,
    RequestError,
    Usage,
)
from loadgen_harness.findings import Finding
from loadgen_harness.telemetry import ServerMetric
from mtp_engine import Completion, Engine, EngineConfig, ModelError, SamplingParams

_HOLD_S = 0.25
"""Tokens between a reply's first and last wait up to this long, since waking the harness at every
step would take a core from the kernels. Every token is timed here, at the end of its step."""
_FOR_LOGPROBS = SamplingParams(max_new_tokens=1, logprobs=TOP_LOGPROBS, cache_salt=None)


@dataclass(slots=True)
class _Reply:
    key: int
    eager: bool
    begun: bool = False
    held: list[int] = field(default_factory=list)
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    """For each step that added to `held`: when it ended, and how many tokens it added."""


class _Service:
    def __init__(self, engine: Engine, connection: socket.socket) -> None:
        self._engine, self._connection = engine, connection
        self._replies: dict[int, _Reply] = {}
        self._request_ids: dict[int, int] = {}
        self._flushed_at = 0.0

    def serve(self, inbox: SimpleQueue[Any]) -> None:
        while True:
            while not (self._engine.busy and inbox.empty()):
                self._handle(*inbox.get())
            self._step()

    def _handle(self, key: int, request: Request | Literal["sample"] | list[int] | None) -> None:
        if isinstance(request, str):
            return self._connection.sendall(wire.encode([(key, _sample(self._engine))]))
        if request is None:
            if key in self._request_ids:
                self._engine.cancel(self._request_ids[key])
            return
        try:
            if isinstance(request, list):
                request, params = Request(input_ids=request, max_new_tokens=1), _FOR_LOGPROBS
            else:
                params = _sampling_params(request)
            request_id = self._engine.submit(request.input_ids, params)
        except ValueError as error:
            self._connection.sendall(wire.encode([(key, RequestError(str(error)))]))
        else:
            self._request_ids[key] = request_id
            self._replies[request_id] = _Reply(key, eager=bool(request.stop_sequence))

    def _step(self) -> None:
        outgoing = []
        updates, now = self._engine.step(), time.monotonic()
        for update in updates:
            reply = self._replies[update.request_id]
            if update.token_ids:
                reply.held += update.token_ids
                reply.arrivals.append((now, len(update.token_ids)))
            if update.completion or reply.eager or not reply.begun:
                outgoing.append(self._release(reply, update.completion))
            if update.completion:
                del self._replies[update.request_id], self._request_ids[reply.key]
        if now - self._flushed_at > _HOLD_S:
            self._flushed_at = now
            outgoing += [self._release(reply) for reply in self._replies.values() if reply.held]
        if outgoing:
            self._connection.sendall(wire.encode(outgoing))

    def _release(self, reply: _Reply, end: Completion | None = None) -> tuple[int, object]:
        if end and end.logprobs:
            return reply.key, end.logprobs[0].top
        drafts = None
        if end and self._engine.speculative_steps:
            drafts = DraftCounts(
                decode_steps=end.decode_steps, drafted=end.drafted, accepted=end.accepted
            )
        chunk = Chunk(
            token_ids=reply.held,
            arrivals=reply.arrivals,
            received_at=reply.arrivals[-1][0] if reply.arrivals else None,
            finish_reason=end.finish_reason if end else None,
            usage=Usage(cached_tokens=end.cached_tokens) if end else None,
            drafts=drafts,
        )
        reply.held, reply.arrivals, reply.begun = [], [], True
        return reply.key, chunk


def _sampling_params(request: Request) -> SamplingParams:
    return SamplingParams(
        max_new_tokens=request.max_new_tokens,
        min_new_tokens=request.min_new_tokens,
        temperature=request.temperature,
        top_k=request.top_k,
        top_p=request.top_p,
        presence_penalty=request.presence_penalty,
        seed=request.seed,
        stop_token_ids=request.stop_token_ids,
        ignore_eos=request.ignore_eos,
        cache_salt=request.cache_salt,
    )


def _sample(engine: Engine) -> ServerSample:
    stats = engine.stats
    sample: dict[ServerMetric, float] = {
        "running": stats.running,
        "waiting": stats.waiting,
        "kv_usage": stats.cache_usage,
        "preemptions": stats.preemptions,
    }
    if engine.config.prefix_cache:
        sample |= {"cached_tokens": stats.cached_tokens, "queried_tokens": stats.queried_tokens}
    if engine.speculative_steps:
        sample |= {"drafted_tokens": stats.drafted_tokens, "accepted_tokens": stats.accepted_tokens}
    return sample


def _describe(model: str, engine: Engine) -> BackendInfo:
    return BackendInfo(
        name="local",
        model=model,
        context_length=engine.context_length,
        speculative_steps=engine.speculative_steps,
        settings=asdict(engine.config) | {"gpu": engine.gpu},
        deviations=[Finding("speculation", text) for text in engine.deviations],
        warnings=engine.warnings,
        faster=engine.faster,
    )


def _listen(connection: socket.socket, inbox: SimpleQueue[Any]) -> None:
    """Fill the inbox. End the process at once when the harness exits, for whatever reason."""
    stream = connection.makefile("rb")
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(wire.read(stream))
    os._exit(0)


def main(descriptor: int) -> None:
    connection = socket.socket(fileno=descriptor)
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    model, options = inbox.get()
    with contextlib.suppress(ConnectionError):
        try:
            engine = Engine(model, EngineConfig(**options))
            engine.warm_up()
            connection.sendall(wire.encode(_describe(model, engine)))
            _Service(engine, connection).serve(inbox)
        except (ModelError, ValueError) as error:
            connection.sendall(wire.encode(BackendError(str(error))))


if __name__ == "__main__":
    main(int(sys.argv[1]))
