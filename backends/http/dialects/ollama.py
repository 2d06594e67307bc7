"""Ollama, by its own API: only there can truncation and the default penalty be switched off."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy

from backends.http.dialects.llamacpp import plain_sampling
from backends.http.dialects.openai import EndpointInfo, Json, OpenAi, Route, whole
from backends.http.endpoint import Endpoint
from backends.http.events import error_text, read_ollama, shorten
from loadgen_harness.backend import BackendError, PromptForm, Request
from loadgen_harness.findings import Finding
from loadgen_harness.media import media_in

_LOAD_TIMEOUT_S = 3600.0
_CACHE = "Ollama serves a query from the cached prefix of another, and has no switch for that"


class Ollama(OpenAi):
    context_flag = "OLLAMA_CONTEXT_LENGTH"
    prompt_forms: Sequence[PromptForm] = ("messages", "text")

    @classmethod
    async def recognizes(cls, endpoint: Endpoint, cards: Sequence[Json]) -> bool:
        return "version" in (await endpoint.fetch("/api/version")).json()

    @classmethod
    def matches_model(cls, name: str, card: Json) -> bool:
        return card["id"] in (name, f"{name}:latest")

    async def inspect(self, endpoint: Endpoint, card: Json) -> EndpointInfo:
        if self._options.chat_template_kwargs:  # Ollama's own templates take none.
            if self._options.api == "chat":
                raise BackendError("Ollama takes no --chat-template-kwargs. Leave out --api chat")
            self.prompt_forms = ("text",)
        # A request with no prompt loads the model, and only a loaded model has a context length.
        load = {"model": self.model, "options": self._options.extra_body.get("options")}
        page = await endpoint.fetch("/api/generate", load, timeout_s=_LOAD_TIMEOUT_S)
        if page.status != 200:
            cause = f"{shorten(error_text(page.text))} (POST {page.path})"
            raise BackendError(f"Ollama cannot load {self.model}: {cause}")
        loaded = (await endpoint.fetch("/api/ps")).json().get("models") or ()
        ours: Json = next((each for each in loaded if each.get("name") == card["id"]), {})
        return EndpointInfo(
            context_length=whole(ours.get("context_length")),
            version=(await endpoint.fetch("/api/version")).json().get("version"),
            deviations=[] if self._options.prefix_cache else [Finding("prefix_cache", _CACHE)],
        )

    def route(self, request: Request) -> Route:
        options = plain_sampling(request) | {"num_predict": request.max_new_tokens}
        body: Json = {"model": self.model, "options": options, "truncate": False, "shift": False}
        if request.messages is not None:
            body["messages"] = [_with_images(_with_parsed_arguments(m)) for m in request.messages]
            tools = {"tools": request.tools} if request.tools else {}
            return Route("/api/chat", body | tools, read_ollama)
        return Route("/api/generate", body | {"prompt": request.text, "raw": True}, read_ollama)


def _with_images(message: Mapping[str, object]) -> Mapping[str, object]:
    """Move a message's images out of its content, which Ollama takes only as text."""
    if not isinstance(parts := message.get("content"), list):
        return message
    text = "\n".join(part["text"] for part in parts if part["type"] == "text")
    images = [image.bare_base64() for image in media_in([message])]
    return {**message, "content": text, "images": images}


def _with_parsed_arguments(message: Mapping[str, object]) -> Mapping[str, object]:
    """Give a message's tool calls their arguments as an object. OpenAI's API has JSON text."""
    if not isinstance(calls := deepcopy(message.get("tool_calls")), list):
        return message
    for call in calls:
        with suppress(LookupError, TypeError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return {**message, "tool_calls": calls}


DIALECT = Ollama
