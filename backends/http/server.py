"""The backend for one server, or for a fleet of them that serve the same model."""

import asyncio
import math
import resource
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from typing import NoReturn

from backends.http import discovery
from backends.http.address import parse_address
from backends.http.counters import parse_metrics
from backends.http.dialects import dialect_named
from backends.http.dialects.openai import EndpointInfo, Json, Route
from backends.http.endpoint import Endpoint, Unreachable
from backends.http.logprobs import fetch_logprobs
from backends.http.streamer import StreamRequest, reconnect
from backends.http.upload import Upload, encode_body
from backends.http.worker_pool import WorkerPool
from backends.metering import BackendStats, ServerSample
from backends.refusals import FieldFilter, RefusedField
from loadgen_harness.backend import (
    BackendError,
    BackendInfo,
    BackendOptions,
    Chunk,
    PromptForm,
    Request,
    RequestError,
)
from loadgen_harness.findings import Finding
from loadgen_harness.media import media_in, transcription_of
from loadgen_harness.secrets import secrets_in, without_secrets

_OTHER_FILES = 128
_MOST_PORTS = 20_000
"""The most connections to one address. Linux has about 28,000 ephemeral ports."""
_WATCH_PERIOD_S = 1.0
_IDLE_CHECK_S = 5.0
_SILENT_CHECK_S = 8.0
"""A server that has closed its port may finish its open requests, with no pause this long."""
_COOLDOWN_S = 5.0
_MOST_SESSIONS = 100_000
"""How many conversations keep their endpoint. The one that has been silent longest loses it."""
_LATE_COUNTER_WAITS_S = (0.05, 0.2, 0.75, 2.0, 3.0)
_SAMPLE_TIMEOUT_S = 5.0

_Metrics = Mapping[str, Sequence[float]]


class ServerBackend:
    def __init__(
        self,
        options: BackendOptions,
        *,
        dialect: str | None = None,
        workers: int | None = None,
        ready_timeout_s: float | None = None,
        declared_steps: int | None = None,
        hold_s: float = 0.5,
        say: Callable[[str], None] = lambda message: None,
    ) -> None:
        """Set up the backend. With no `dialect`, `start` detects it.

        `declared_steps` is the user's word for the speculative steps of a server that is silent.
        """
        self._declared_steps = declared_steps
        self._fields = FieldFilter(options.extra_body, prefix_cache=options.prefix_cache)
        self._options, self._name = options, dialect
        self._workers, self._ready_timeout_s = workers, ready_timeout_s
        self._hold_s, self._say = hold_s, say
        secrets = list(secrets_in(dict(options.extra_body)))
        addresses = (parse_address(url, options.headers, secrets) for url in options.urls)
        self._endpoints = list(map(Endpoint, addresses))
        self._url_api = self._endpoints[0].address.api if options.urls else None
        self._urls = [endpoint.address.url for endpoint in self._endpoints]
        if len(set(self._urls)) < len(self._urls):
            raise BackendError(f"--url has {max(self._urls, key=self._urls.count)} twice")
        self._in_flight = [0] * len(self._endpoints)
        self._active_at = [0.0] * len(self._endpoints)
        """When each endpoint last got a request, sent a chunk or was seen to be listening."""
        self._cooldown_until: dict[int, float] = {}
        self._turn = 0
        self._pool: WorkerPool | None = None
        self._endpoint_of_session: OrderedDict[str, int] = OrderedDict()
        self._metrics_at_start: _Metrics | None = None
        self._prompt_tokens_due = -math.inf
        """The least that the servers' count of prompt tokens is, once it includes every reply."""

    async def start(self) -> BackendInfo:
        name, cards = await self._discover()
        options = replace(self._options, api=self._options.api or self._url_api)
        self._dialect = dialect = dialect_named(name)(cards[0]["id"], options)
        facts = await asyncio.gather(
            *map(dialect.inspect, map(self._patient, self._endpoints), cards)
        )
        most_streams = min(_raise_file_limit() - _OTHER_FILES, _MOST_PORTS * len(self._urls))
        most_streams = max(most_streams, 1)
        self._pool = WorkerPool(
            [each.address for each in self._endpoints], most_streams, self._workers
        )
        await self._pool.start()
        if options.prefix_cache:  # So that `begin_run` can tell when the warm-up has been counted.
            await self._take_baseline()
        return self._describe(name, facts, most_streams)

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        assert self._pool is not None
        path, body, read = self._route(request)
        payload = encode_body(_merged(body, self._options.extra_body))
        index = self._endpoint_for(request.session)
        member = self._pool.choose(is_upload=isinstance(payload, Upload))
        hold_s = 0.0 if request.stop_sequence else self._hold_s
        headers = {"x-session-id": request.session} if request.session else None
        call = StreamRequest(index, path, payload, read, hold_s, headers)
        self._in_flight[index] += 1
        member.in_flight += 1
        self._active_at[index] = time.monotonic()
        try:
            yield Chunk(endpoint=self._urls[index])
            async with aclosing(member.reader.stream(call)) as chunks:
                async for chunk in chunks:
                    self._active_at[index] = time.monotonic()
                    if chunk.finish_reason:
                        self._cooldown_until.pop(index, None)
                        self._prompt_tokens_due += (chunk.usage and chunk.usage.input_tokens) or 0
                    yield chunk
        except RequestError as error:
            if error.retry_after_s is not None:  # The fault is not the request's own.
                self._cooldown_until[index] = time.monotonic() + _COOLDOWN_S
            raise
        finally:
            self._in_flight[index] -= 1
            member.in_flight -= 1

    async def adapt(self, request: Request, error: RequestError) -> RefusedField | None:
        path, body, _ = self._route(request)
        refusal = error.refusal
        if refusal is None and self._dialect.refuses_mid_stream and not media_in(request.messages):
            whole = _merged(deepcopy(body), self._options.extra_body)
            whole = _merged(whole, {"stream": False, "stream_options": None})
            with suppress(Unreachable):
                page = await self._endpoints[0].fetch(path, whole)
                refusal = page.text if page.status in (400, 422) else None
        return self._fields.learn(path, body, refusal) if refusal else None

    async def top_logprobs(self, input_ids: Sequence[int]) -> Mapping[int, float]:
        return await fetch_logprobs(self._endpoints[0], self._dialect, input_ids)

    async def watch(self) -> NoReturn:
        assert self._pool is not None
        balancing = asyncio.create_task(self._pool.balance())
        self._active_at = [time.monotonic()] * len(self._endpoints)
        try:
            while not (await asyncio.wait([balancing], timeout=_WATCH_PERIOD_S))[0]:
                for index in range(len(self._endpoints)):
                    await self._check_if_silent(index)
            await balancing
        finally:
            balancing.cancel()

    async def _check_if_silent(self, index: int) -> None:
        """Raise `BackendError` if an endpoint has been silent for a while and does not listen."""
        endpoint, active_at = self._endpoints[index], self._active_at[index]
        silent_s, in_flight = time.monotonic() - active_at, self._in_flight[index]
        if silent_s < (_SILENT_CHECK_S if in_flight else _IDLE_CHECK_S):
            return
        if not in_flight:
            (await reconnect(endpoint)).close()
        elif await endpoint.refuses_connections() and self._active_at[index] == active_at:
            raise BackendError(
                f"the server has gone: {endpoint.address.route} has closed its port, and has sent "
                f"nothing on its open requests for {silent_s:.0f} s"
            )
        self._active_at[index] = time.monotonic()

    async def begin_run(self) -> None:
        assert self._pool is not None
        await asyncio.gather(*map(self._dialect.flush, map(self._patient, self._endpoints)))
        await self._take_baseline()
        self._pool.begin_run()

    async def end_run(self) -> BackendStats:
        assert self._pool is not None
        stats = self._pool.stats()
        before, (after, is_complete) = self._metrics_at_start, await self._settled_metrics()
        if before is None or after is None:
            return stats
        deltas = {name: sum(values) - sum(before.get(name, ())) for name, values in after.items()}

        def counted(name: str) -> int:
            return max(round(deltas.get(f"{self._dialect.metrics_prefix}{name}", 0)), 0)

        # SGLang looks up every prompt token, and vLLM none while its cache is off.
        queried = counted("prefix_cache_queries_total") or counted("prompt_tokens_total")
        return replace(
            stats,
            speculation=self._dialect.speculation(deltas, after),
            cached_tokens=counted(self._dialect.cache_hit_counter),
            queried_tokens=queried if queried and is_complete else None,
        )

    def samplers(self) -> Mapping[str, Callable[[], Awaitable[ServerSample]]]:
        endpoints = self._endpoints if self._dialect.metrics_remedy else ()
        return {each.address.url: partial(self._sample, each) for each in endpoints}

    async def _sample(self, endpoint: Endpoint) -> ServerSample:
        page = await endpoint.fetch("/metrics", timeout_s=_SAMPLE_TIMEOUT_S)
        found = self._dialect.sample(page.text) if page.status == 200 else {}
        if sample := {name: value for name, value in found.items() if value is not None}:
            return sample
        raise BackendError(
            f"{endpoint.address.url} gives no metrics at {page.path} (HTTP {page.status}). "
            f"{self._dialect.metrics_remedy}"
        )

    async def close(self) -> None:
        for endpoint in self._endpoints:
            endpoint.close()
        if self._pool:
            await self._pool.close()

    def _route(self, request: Request) -> Route:
        if audio := transcription_of(request.messages):
            route = self._dialect.transcription_route(request, audio)
        else:
            route = self._dialect.route(request)
        self._fields.apply(route.path, route.body)
        return route

    def _patient(self, endpoint: Endpoint) -> Endpoint:
        return discovery.PatientEndpoint(endpoint.address, self._ready_timeout_s, self._say)

    async def _discover(self) -> tuple[str, list[Json]]:
        names, cards = [], []
        for endpoint in self._endpoints:
            listed = await discovery.wait_until_ready(
                endpoint, self._ready_timeout_s, self._say, needs_cards=not self._options.model
            )
            names.append(
                self._name or await discovery.detect_dialect(self._patient(endpoint), listed)
            )
            dialect, url = dialect_named(names[-1]), endpoint.address.url
            cards.append(discovery.choose_card(url, listed, self._options.model, dialect))
        self._require_same(
            names, "kinds of server", "Name a dialect that all speak, with --backend"
        )
        self._require_same([card["id"] for card in cards], "models", "A run measures one model")
        return names[0], cards

    def _require_same(self, values: Sequence[str], what: str, remedy: str) -> None:
        if len(set(values)) > 1:
            each = ", ".join(map("{} at {}".format, values, self._urls))
            raise BackendError(f"the endpoints have different {what}: {each}. {remedy}")

    def _describe(self, name: str, facts: Sequence[EndpointInfo], most_streams: int) -> BackendInfo:
        options, dialect = self._options, self._dialect
        shortest = min(facts, key=lambda each: each.context_length or math.inf)
        forms: Sequence[PromptForm] = dialect.prompt_forms
        if options.api:
            forms = [form for form in forms if (form == "messages") == (options.api == "chat")]
        elif self._url_api:  # The other API is left for prompts that this one cannot take.
            forms = sorted(
                forms, key=lambda form: (form == "messages") != (self._url_api == "chat")
            )
        deviations = [text for each in facts for text in each.deviations]
        if options.extra_body:
            deviations.append(f"--extra-body sets {', '.join(options.extra_body)}")
        warnings = [text for each in facts for text in each.warnings]
        if options.prefix_cache:
            warnings += [text for each in facts for text in dialect.cache_warnings(each)]
        declared = self._declared_steps
        told = sorted(
            {each.speculative_steps for each in facts if each.speculative_steps is not None}
        )
        listed = " and ".join(map(str, told))
        if len(told) > 1:
            text = f"the endpoints differ in their speculative steps: {listed}"
            deviations.append(Finding("speculation", text))
        if told and declared is not None and told != [declared]:
            warnings.append(
                f"--speculative-steps {declared} is ignored: the server reports {listed}"
            )
        setups = {repr(each.draft_setup): each.draft_setup for each in facts if each.draft_setup}
        speculation: Json = {"draft_setups": list(map(asdict, setups.values()))} if setups else {}
        if declared is not None and not told:
            speculation["declared_speculative_steps"] = declared
        source = facts[0].model_source
        return BackendInfo(
            name=name,
            model=dialect.model,
            model_source=source if isinstance(source, str) else None,
            context_length=shortest.context_length,
            context_flag=f"the server's {shortest.context_flag or dialect.context_flag}",
            reserved_slots=max(each.reserved_slots for each in facts),
            min_free_slots=max(each.min_free_slots for each in facts),
            speculative_steps=max(told, default=declared or 0),
            draft_setups=list(setups.values()),
            prompt_forms=forms,
            max_concurrency=most_streams,
            deviations=list(dict.fromkeys(deviations)),
            warnings=list(dict.fromkeys(warnings)),
            settings={
                "endpoints": [
                    {"url": url, "version": each.version, **each.settings}
                    for url, each in zip(self._urls, facts, strict=True)
                ],
                "proxied": any(each.address.proxy for each in self._endpoints),
                "headers": list(options.headers),
                "extra_body": without_secrets(dict(options.extra_body)),
                "workers": self._workers,
                **speculation,
            },
        )

    def _endpoint_for(self, session: str | None) -> int:
        """Pick an endpoint for a conversation's first turn, and the same one for its others."""
        if session is None or len(self._endpoints) == 1:
            return self._least_loaded()
        pinned = self._endpoint_of_session
        index = pinned[session] = pinned.pop(session) if session in pinned else self._least_loaded()
        if len(pinned) > _MOST_SESSIONS:
            pinned.popitem(last=False)
        return index

    def _least_loaded(self) -> int:
        """Pick the endpoint with the fewest requests in flight.

        Ties go round-robin, so that a light load reaches every endpoint. One that has just failed
        is skipped for a while: failing fast, it would always have the fewest, and get every retry.
        """
        counts: Sequence[float] = self._in_flight
        if self._cooldown_until:
            now = time.monotonic()
            cooling = {index for index, until in self._cooldown_until.items() if until > now}
            if len(cooling) < len(counts):
                counts = [math.inf if i in cooling else count for i, count in enumerate(counts)]
        fewest = min(counts)
        start = self._turn if fewest in counts[self._turn :] else 0
        index = counts.index(fewest, start)
        self._turn = index + 1
        return index

    async def _take_baseline(self) -> None:
        self._metrics_at_start, _ = await self._settled_metrics()
        if self._metrics_at_start is not None:
            self._prompt_tokens_due = sum(self._prompt_token_counts(self._metrics_at_start))

    def _prompt_token_counts(self, metrics: _Metrics) -> Sequence[float]:
        return metrics.get(f"{self._dialect.metrics_prefix}prompt_tokens_total", ())

    async def _settled_metrics(self) -> tuple[_Metrics | None, bool]:
        """Scrape, and tell whether the counters include every reply that has ended.

        A server may count a request after it has replied, so a run that measures the prefix cache
        waits for that. Behind a load balancer, the counters may be those of one server of many.
        """
        waits_s = iter(_LATE_COUNTER_WAITS_S if self._options.prefix_cache else ())
        while (metrics := await self._metrics()) is not None:
            counts = self._prompt_token_counts(metrics)
            is_complete = sum(counts) >= self._prompt_tokens_due
            if is_complete or not counts or (wait_s := next(waits_s, None)) is None:
                return metrics, is_complete
            await asyncio.sleep(wait_s)
        return None, False

    async def _metrics(self) -> _Metrics | None:
        """Scrape all endpoints. None if one fails, since a delta would then be a lifetime total."""
        if not self._dialect.metrics_prefix:
            return None
        fetches = (each.fetch("/metrics") for each in self._endpoints)
        values: dict[str, list[float]] = defaultdict(list)
        for page in await asyncio.gather(*fetches, return_exceptions=True):
            if isinstance(page, BaseException) or page.status != 200:
                return None
            for name, found in parse_metrics(page.text).items():
                values[name] += found
        return values


def _merged(body: Json, extra: Mapping[str, object]) -> Json:
    """Merge `extra` into the body, recursively. A null removes a field."""
    for name, value in extra.items():
        if value is None:
            body.pop(name, None)
        elif isinstance(value, dict) and isinstance(body.get(name), dict):
            body[name] = _merged(body[name], value)
        else:
            body[name] = value
    return body


def _raise_file_limit() -> int:
    """Raise the open-file limit. macOS reports an infinite hard limit, but refuses it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 2**20, 10_240):
        if wanted > soft > 0:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft if soft > 0 else 2**20
