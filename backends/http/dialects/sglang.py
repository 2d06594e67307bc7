"""SGLang, by its OpenAI routes: its own /generate repeats the whole reply in every event."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from backends.http.counters import (
    Counters,
    counted_speculation,
    keep_lines,
    read_counter,
    read_gauge,
)
from backends.http.dialects.openai import (
    EndpointInfo,
    Json,
    OpenAi,
    engine_sampling,
    settings_other_than,
    whole,
)
from backends.http.endpoint import Endpoint
from backends.metering import ServerSpeculation
from loadgen_harness.backend import DraftSetup, Request
from loadgen_harness.telemetry import ServerMetric

_RECORDED = (
    "tp_size",
    "dp_size",
    "ep_size",
    "nnodes",
    "quantization",
    "kv_cache_dtype",
    "disable_radix_cache",
    "speculative_algorithm",
    "speculative_num_steps",
    "speculative_eagle_topk",
    "speculative_num_draft_tokens",
)
_MIN_FREE_SLOTS = 7
"""It refuses a prompt of the context length - 6 tokens or more."""
_NO_INFO = (
    "SGLang did not give its settings at /server_info, so its speculation and the size of its "
    "KV cache are not checked"
)


class Sglang(OpenAi):
    owner = "sglang"
    context_flag = "--context-length"
    metrics_prefix = "sglang:"
    metrics_remedy = "Start it with --enable-metrics"
    cache_hit_counter = "cached_tokens_total"
    takes_cache_salt = True
    _is_adaptive = False
    """Whether any endpoint varies the tokens that it drafts in a step."""

    async def inspect(self, endpoint: Endpoint, card: Json) -> EndpointInfo:
        info = (await endpoint.fetch("/server_info")).json()
        info = info or (await endpoint.fetch("/get_server_info")).json()
        speculates, drafts = bool(info.get("speculative_algorithm")), 0
        self._is_adaptive |= bool(info.get("speculative_adaptive"))
        is_uncached = info.get("disable_radix_cache")
        if speculates:
            tree = (whole(info.get("speculative_num_steps")) or 0) * _top_k(info)
            drafts = max(tree, whole(info.get("speculative_num_draft_tokens")) or 0)
        # A KV pool that is smaller than the context length is the real limit.
        context = whole(card.get("max_model_len") or info.get("context_length"))
        pool = whole(info.get("max_total_num_tokens"))
        limit = min(filter(None, (context, pool)), default=None)
        return EndpointInfo(
            context_length=limit,
            context_flag=None if limit == context else "KV cache size (max_total_num_tokens)",
            # It counts the drafts as part of the prompt, and cuts a reply 2 short of the context.
            reserved_slots=max(drafts + 1, 2),
            min_free_slots=_MIN_FREE_SLOTS,
            speculative_steps=_steps(info) if info else None,
            draft_setup=_draft_setup(info) if speculates else None,
            cache_remedy="Start it without --disable-radix-cache" if is_uncached else None,
            warnings=[] if info else [_NO_INFO],
            version=info.get("version"),
            model_source=info.get("tokenizer_path") or info.get("model_path"),
            settings={name: info[name] for name in _RECORDED if name in info},
        )

    def sampling(self, request: Request) -> Json:
        own: Json = {"return_spec_tokens_details": True}
        if request.messages is None:  # A streamed chat refuses it.
            own["return_token_ids"] = True
        return engine_sampling(request, no_top_k=-1) | own

    def sample(self, page: str) -> Mapping[ServerMetric, float | None]:
        def counted(name: str) -> float:
            """Read a counter that is left out until it first grows."""
            return read_counter(page, f"sglang:{name}_total") or 0

        starts = "num_", "token_usage", "spec_", "(?:cached|prompt|generation)_tokens_total"
        page = keep_lines(page, "sglang:", *starts)
        if (running := read_gauge(page, "sglang:num_running_reqs")) is None:
            return {}
        sample: dict[ServerMetric, float | None] = {
            "running": running,
            "waiting": read_gauge(page, "sglang:num_queue_reqs"),
            "kv_usage": read_gauge(page, "sglang:token_usage", mean=True),
            "preemptions": counted("num_retracted_requests"),
            "cached_tokens": counted("cached_tokens"),
            "queried_tokens": counted("prompt_tokens"),
        }
        # A step verifies its drafts and one token more, and yields those accepted and one more.
        verified = read_gauge(page, "sglang:spec_num_draft_tokens", mean=True)
        steps = counted("spec_verify_calls")
        if verified or steps:
            decoded = counted("generation_tokens") - counted("num_requests")
            sample["accepted_tokens"] = decoded - steps
        if verified and not self._is_adaptive:
            sample["drafted_tokens"] = steps * (verified - 1)
        return sample

    async def flush(self, endpoint: Endpoint) -> None:
        await endpoint.fetch("/flush_cache", {})  # Older versions ignore cache_salt.

    def speculation(
        self, deltas: Counters, latest: Mapping[str, Sequence[float]]
    ) -> ServerSpeculation | None:
        if "sglang:spec_verify_calls_total" in deltas:
            tokens = deltas.get("sglang:generation_tokens_total", 0)
            first_tokens = deltas.get("sglang:num_requests_total", 0)
            steps = deltas["sglang:spec_verify_calls_total"]
            return counted_speculation(tokens - first_tokens, steps)
        lengths = [length for length in latest.get("sglang:spec_accept_length", ()) if length]
        return ServerSpeculation(tokens_per_step=fmean(lengths)) if lengths else None


def _steps(info: Json) -> int:
    """Return the most drafts that one step can accept."""
    if not info.get("speculative_algorithm"):
        return 0
    steps = whole(info.get("speculative_num_steps")) or 0
    verified = whole(info.get("speculative_num_draft_tokens"))  # The drafts, and one token more.
    if verified is None:
        return steps
    # Only for a tree that a head drafts is num_steps the depth. For NGRAM it is a quotient, and
    # for DFLASH and DSPARK it is 1, the head's passes.
    is_tree = _top_k(info) > 1 and info["speculative_algorithm"] != "NGRAM"
    return min(steps, verified - 1) if is_tree else verified - 1


def _top_k(info: Json) -> int:
    return whole(info.get("speculative_eagle_topk")) or 1


def _draft_setup(info: Json) -> DraftSetup:
    head = info.get("speculative_draft_model_path")
    return DraftSetup(
        method=str(info["speculative_algorithm"]),
        head=None if head == info.get("model_path") else head,
        top_k=_top_k(info),
        adaptive=settings_other_than(info, speculative_adaptive=[False]),
        head_changes=settings_other_than(
            info,
            speculative_draft_model_quantization=[info.get("quantization")],
            speculative_token_map=(),
        ),
        inexact=settings_other_than(
            info, speculative_accept_threshold_single=[1], speculative_accept_threshold_acc=[1]
        ),
    )


DIALECT = Sglang
