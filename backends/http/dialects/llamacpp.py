"""llama.cpp's llama-server. Its own /completion is the one route that streams token ids."""

from collections.abc import Mapping

from backends.http.counters import read_gauge
from backends.http.dialects.openai import EndpointInfo, Json, OpenAi, Route, whole
from backends.http.endpoint import Endpoint
from backends.http.events import read_llamacpp
from loadgen_harness.backend import Request
from loadgen_harness.telemetry import ServerMetric


class LlamaCpp(OpenAi):
    owner = "llamacpp"
    context_flag = "context per slot (-c / -np)"
    metrics_remedy = "Start it with --metrics"

    @classmethod
    def matches_model(cls, name: str, card: Json) -> bool:
        return name == card["id"] or name in (card.get("aliases") or ())

    async def inspect(self, endpoint: Endpoint, card: Json) -> EndpointInfo:
        props = (await endpoint.fetch("/props")).json()
        slot = props.get("default_generation_settings") or {}
        return EndpointInfo(
            context_length=whole((card.get("meta") or {}).get("n_ctx") or slot.get("n_ctx")),
            version=props.get("build_info"),
            model_source=props.get("model_path"),
            settings={"slots": props.get("total_slots")},
        )

    def route(self, request: Request) -> Route:
        if request.messages is not None:
            return super().route(request)
        body = {
            "model": self.model,
            "prompt": request.input_ids,
            "n_predict": request.max_new_tokens,
            "stream": True,
            "return_tokens": True,
        }
        return Route("/completion", body | self.sampling(request), read_llamacpp)

    def sampling(self, request: Request) -> Json:
        return plain_sampling(request) | {
            "cache_prompt": request.cache_salt is not None,
            "ignore_eos": request.ignore_eos,
            "dry_multiplier": 0.0,
        }

    def sample(self, page: str) -> Mapping[ServerMetric, float | None]:
        return {
            "running": read_gauge(page, "llamacpp:requests_processing"),
            "waiting": read_gauge(page, "llamacpp:requests_deferred"),
        }


def plain_sampling(request: Request) -> Json:
    """Switch off the samplers and penalties that llama.cpp and Ollama apply by default."""
    return {
        "temperature": request.temperature,
        "top_k": request.top_k if request.temperature else 1,
        "top_p": request.top_p,
        "min_p": 0.0,
        "repeat_penalty": 1.0,
        "presence_penalty": request.presence_penalty,
        "frequency_penalty": 0.0,
    } | ({} if request.seed is None else {"seed": request.seed})


DIALECT = LlamaCpp
