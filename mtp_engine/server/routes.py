"""The routes, and the middleware before them, which checks the API key and formats errors."""

import asyncio
import hmac
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger
from aiohttp.typedefs import Handler
from msgspec.json import encode
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from loadgen_harness.spec import ServeSpec
from mtp_engine.server.engine_link import EngineLink, EngineProcess
from mtp_engine.server.errors import ApiError
from mtp_engine.server.jobs import JobMaker
from mtp_engine.server.messages import Piece, Ready
from mtp_engine.server.metrics import PrometheusMetrics
from mtp_engine.server.replies import DONE, Json, ResponseBuilder, event
from mtp_engine.server.schema import MAX_CHOICES, ChatBody, CompletionBody, parse
from mtp_engine.server.vocabulary import Vocabulary

MAX_BODY_BYTES = 4 * 2**20
_BODY_TIMEOUT_S = 30
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def json_response(data: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(data), status=status, content_type="application/json")


class Routes:
    def __init__(
        self, spec: ServeSpec, vocabulary: Vocabulary, process: EngineProcess, ready: Ready
    ) -> None:
        self._ready, self._created = ready, int(time.time())
        self._root = str(path.resolve()) if (path := Path(spec.model)).is_dir() else spec.model
        self._metrics = PrometheusMetrics(ready.speculative_steps)
        capacity = ready.config.max_batch_size + spec.max_queue_length
        self.engine = EngineLink(process, self._metrics, capacity)
        self._jobs = JobMaker(
            model=spec.model,
            vocabulary=vocabulary,
            context_length=ready.context_length,
            max_choices=min(MAX_CHOICES, capacity),
            gives_hidden_states=spec.enable_return_hidden_states,
            has_prefix_cache=ready.config.prefix_cache,
        )

    async def health(self, request: web.Request) -> web.StreamResponse:
        self.engine.check_room(0)
        return json_response({"status": "ok"})

    async def metrics(self, request: web.Request) -> web.StreamResponse:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=self._metrics.page(), headers=headers)

    async def models(self, request: web.Request) -> web.StreamResponse:
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: web.Request) -> web.StreamResponse:
        self._jobs.check_model(request.match_info["name"])
        return json_response(self._card())

    async def server_info(self, request: web.Request) -> web.StreamResponse:
        info: Json = {"version": None, "engine": asdict(self._ready.config)}
        with suppress(metadata.PackageNotFoundError):
            info["version"] = metadata.version("loadgen-harness")
        return json_response(info | {"deviations": self._ready.deviations})

    def _card(self) -> Json:
        return {
            "id": self._jobs.model,
            "object": "model",
            "created": self._created,
            "owned_by": "loadgen-harness",
            "root": self._root,
            "max_model_len": self._ready.context_length,
        }

    async def generate(
        self, request: web.Request, kind: type[ChatBody | CompletionBody]
    ) -> web.StreamResponse:
        arrived_at = time.monotonic()
        body = parse(await _read(request), kind)
        self.engine.check_room(1)  # Do not tokenize a request that will be refused.
        job = await self._jobs.make(body)
        reply = ResponseBuilder(body, job, self._jobs)
        async with aclosing(self.engine.run(job, arrived_at)) as batches:
            if body.stream:
                return await _stream(request, reply, batches)
            return json_response(reply.whole([piece async for some in batches for piece in some]))


async def _read(request: web.Request) -> bytes:
    with suppress(web.HTTPRequestEntityTooLarge):
        if (request.content_length or 0) <= MAX_BODY_BYTES:
            try:
                async with asyncio.timeout(_BODY_TIMEOUT_S):
                    return await request.read()
            except TimeoutError:
                raise ApiError(408, f"the body did not arrive in {_BODY_TIMEOUT_S} s") from None
            except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
                raise ApiError(400, "the body is not encoded as its headers say") from None
    raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")


async def _stream(
    request: web.Request, reply: ResponseBuilder, batches: AsyncGenerator[list[Piece], None]
) -> web.StreamResponse:
    """Stream a reply. The status waits for the first token, so an earlier error can set it."""
    first = await anext(batches)
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(reply.events(first))
        try:
            async for pieces in batches:
                await response.write(reply.events(pieces))
        except ApiError as error:
            await response.write_eof(event(error.body()) + DONE)
        else:
            await response.write_eof(reply.last_events())
    return response


_Route = Callable[[Routes, web.Request], Awaitable[web.StreamResponse]]
_TABLE: tuple[tuple[str, str, _Route], ...] = (
    ("POST", "/v1/completions", partial(Routes.generate, kind=CompletionBody)),
    ("POST", "/v1/chat/completions", partial(Routes.generate, kind=ChatBody)),
    ("GET", "/v1/models", Routes.models),
    ("GET", "/v1/models/{name:.+}", Routes.model),
    ("GET", "/health", Routes.health),
    ("GET", "/metrics", Routes.metrics),
    ("GET", "/server_info", Routes.server_info),
)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Gateway:
    def __init__(self, api_key: str | None) -> None:
        self._key = api_key and os.fsencode(api_key.strip())
        self.routes: Routes | None = None
        """None while the model loads."""
        self.is_draining = False
        self._tasks: set[asyncio.Task[None]] = set()

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        app.add_routes(
            web.route(method, path, partial(self._enter, route)) for method, path, route in _TABLE
        )
        return app

    async def drain(self) -> None:
        """Refuse new requests, and wait until the open ones have been answered in full."""
        self.is_draining = True
        if self._tasks:
            await asyncio.wait(self._tasks)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path != "/health":
                self._check_key(request.headers.get("Authorization", ""))
            return await handler(request)
        except ApiError as error:
            response = json_response(error.body(), error.status)
            response.headers.update(_HEADERS.get(error.status, {}))
        except web.HTTPClientError as error:
            message = f"{error.reason}: {request.method} {request.path!a}"
            response = json_response(ApiError(error.status, message).body(), error.status)
            if allowed := error.headers.get("Allow"):
                response.headers["Allow"] = allowed
        except Exception:
            if request.writer.output_size:  # Too late for a status.
                raise
            server_logger.exception("%s %a failed", request.method, request.path)
            response = json_response(ApiError(500, "the server failed; see its log").body(), 500)
        return response

    def _check_key(self, header: str) -> None:
        scheme, _, given = header.partition(" ")
        if self._key and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(given.strip().encode(errors="surrogateescape"), self._key)
        ):
            message = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key")

    async def _enter(self, route: _Route, request: web.Request) -> web.StreamResponse:
        if self.routes is None:
            raise ApiError(503, "the model is loading")
        if self.is_draining and route is not Routes.metrics:
            raise ApiError(503, "the server is shutting down")
        if task := asyncio.current_task():  # It ends once the response has been written.
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return await route(self.routes, request)
