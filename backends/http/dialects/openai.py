"""Any OpenAI-compatible API, using only the standard fields. The other dialects extend it."""

import itertools
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from backends.http.counters import Counters
from backends.http.endpoint import Endpoint, Unreachable
from backends.http.events import EventReader, read_openai
from backends.http.transcripts import read_transcript
from backends.metering import ServerSpeculation
from backends.refusals import UNSALTED
from loadgen_harness.backend import BackendOptions, DraftSetup, PromptForm, Request
from loadgen_harness.telemetry import ServerMetric

Json = dict[str, Any]


class Route(NamedTuple):
    path: str
    body: Json
    read: EventReader = read_openai


@dataclass(frozen=True, slots=True, kw_only=True)
class EndpointInfo:
    """What one endpoint reports about itself."""

    context_length: int | None = None
    context_flag: str | None = None
    """The setting that limits the context, if it is not the dialect's usual one."""
    reserved_slots: int = 0
    min_free_slots: int = 0
    speculative_steps: int | None = None
    """None if it does not say whether it speculates."""
    draft_setup: DraftSetup | None = None
    cache_remedy: str | None = None
    """How to switch its prefix cache on, if it says that the cache is off."""
    version: str | None = None
    model_source: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    deviations: Sequence[str] = ()
    warnings: Sequence[str] = ()


class OpenAi:
    owner: ClassVar[str]
    """The `owned_by` in /v1/models that identifies the server. A subclass does not inherit it."""
    context_flag: ClassVar[str] = "context length"
    metrics_prefix: ClassVar[str | None] = None
    """What the names in /metrics begin with, if they count a run's tokens as vLLM's do."""
    metrics_remedy: ClassVar[str | None] = None
    """How to make the server publish /metrics. None if `sample` can read none."""
    cache_hit_counter: ClassVar[str] = "prefix_cache_hits_total"
    """The metric, after the prefix, that counts prompt tokens served from the prefix cache."""
    takes_cache_salt: ClassVar[bool] = False
    refuses_mid_stream: ClassVar[bool] = False
    """Whether it may refuse a field by breaking a stream, and say why only without streaming."""
    prompt_forms: Sequence[PromptForm] = ("ids", "messages")

    def __init__(self, model: str, options: BackendOptions) -> None:
        self.model, self._options = model, options
        self._unique_salts = map(f"{uuid.uuid4().hex}{{:x}}".format, itertools.count())

    @classmethod
    async def recognizes(cls, endpoint: Endpoint, cards: Sequence[Json]) -> bool:
        return "owner" in vars(cls) and any(card.get("owned_by") == cls.owner for card in cards)

    @classmethod
    def matches_model(cls, name: str, card: Json) -> bool:
        return bool(name == card["id"])

    async def inspect(self, endpoint: Endpoint, card: Json) -> EndpointInfo:
        """Query an endpoint's settings. Called once for each endpoint, before any request."""
        if self._options.api == "completions" and not await self._accepts_ids(endpoint):
            self.prompt_forms = ("text",)
        elif self._options.api is None and not await self._counts_ids(endpoint):
            self.prompt_forms = ("messages", "ids")
        return EndpointInfo(
            context_length=whole(card.get("max_model_len") or card.get("context_length"))
        )

    def route(self, request: Request) -> Route:
        body = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        body |= self.sampling(request)
        if self.takes_cache_salt:
            body["cache_salt"] = request.cache_salt or next(self._unique_salts)
        if request.messages is not None:
            chat = {"messages": request.messages, "max_tokens": request.max_new_tokens}
            if request.tools:  # Servers refuse an empty list.
                # Some servers stall if the choice is left to their default.
                chat |= {"tools": request.tools, "tool_choice": "auto"}
            if variables := self._options.chat_template_kwargs:
                chat["chat_template_kwargs"] = dict(variables)
            return Route("/v1/chat/completions", body | chat)
        prompt = request.input_ids if request.text is None else request.text
        completion = {"prompt": prompt, "max_tokens": request.max_new_tokens}
        return Route("/v1/completions", body | completion)

    def transcription_route(self, request: Request, audio: Mapping[str, Any]) -> Route:
        body = {"model": self.model, "file": audio["file"], "language": audio.get("language")}
        body |= {"stream": True} | self.transcription_fields(request)
        return Route("/v1/audio/transcriptions", body, read_transcript)

    def transcription_fields(self, request: Request) -> Json:
        """Return the sampling fields. OpenAI's API has no limit on a transcript's length."""
        return {"temperature": request.temperature}

    def sampling(self, request: Request) -> Json:
        """Return the sampling fields. Non-standard ones are sent only if needed."""
        fields: Json = {"temperature": request.temperature}
        if request.temperature:
            fields |= {"top_p": request.top_p, "seed": request.seed}
            fields |= {"top_k": request.top_k} if request.top_k else {}
        if request.presence_penalty:
            fields["presence_penalty"] = request.presence_penalty
        return fields | ({"ignore_eos": True} if request.ignore_eos else {})

    async def flush(self, endpoint: Endpoint) -> None:
        """Flush the prefix cache, if requests cannot be relied on to bypass it."""

    def speculation(
        self, deltas: Counters, latest: Mapping[str, Sequence[float]]
    ) -> ServerSpeculation | None:
        """Derive statistics from each metric's change over a run, and its final values."""
        return None

    def sample(self, page: str) -> Mapping[ServerMetric, float | None]:
        """Pick the figures to record over time from a page of /metrics. None is one it lacks."""
        return {}

    def cache_warnings(self, facts: EndpointInfo) -> list[str]:
        """Say what stands in the way of measuring an endpoint's prefix cache."""
        if facts.cache_remedy:
            return [
                f"the server's prefix cache is off, so nothing can hit it. {facts.cache_remedy}"
            ]
        return [] if self.takes_cache_salt else [f"the server is sent no cache_salt, so {UNSALTED}"]

    async def _accepts_ids(self, endpoint: Endpoint) -> bool:
        page = await endpoint.fetch("/v1/completions", self._trial(), timeout_s=300)
        return page.status not in (400, 422)

    async def _counts_ids(self, endpoint: Endpoint) -> bool:
        """Check that the server takes token ids as they are: not as text, and not templated."""
        trial = self._trial()
        try:
            usage = (await endpoint.fetch("/v1/completions", trial)).json().get("usage")
        except Unreachable:
            return False
        return isinstance(usage, dict) and usage.get("prompt_tokens") == len(trial["prompt"])

    def _trial(self) -> Json:
        return {"model": self.model, "prompt": [100], "max_tokens": 1}


def engine_sampling(request: Request, *, no_top_k: int) -> Json:
    """Return vLLM-style sampling fields. Any left out would take the model's defaults."""
    fields = {
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k or no_top_k,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": request.presence_penalty,
        "frequency_penalty": 0.0,
        "min_tokens": request.min_new_tokens,
        "ignore_eos": request.ignore_eos,
    }
    if request.temperature and request.seed is not None:
        fields["seed"] = request.seed
    optional: Json = {"stop_token_ids": request.stop_token_ids} if request.stop_token_ids else {}
    if request.messages is None:
        optional["skip_special_tokens"] = False
    return fields | optional


def whole(value: object) -> int | None:
    """Return a server's value if it is a positive integer, else None."""
    return value if type(value) is int and value > 0 else None


def settings_other_than(values: Json, **harmless: Sequence[object]) -> list[str]:
    """List as `name value` the named settings that are set, and not to a harmless value."""
    return [
        f"{name} {values[name]}"
        for name, usual in harmless.items()
        if values.get(name) not in (None, *usual)
    ]


DIALECT = OpenAi
