"""vLLM."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from backends.http.counters import (
    Counters,
    by_position,
    counted_speculation,
    find_metric,
    keep_lines,
    parse_metrics,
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


class Vllm(OpenAi):
    owner = "vllm"
    context_flag = "--max-model-len"
    metrics_prefix: ClassVar[str] = "vllm:"
    metrics_remedy = "Start it without --disable-log-stats"
    takes_cache_salt = True

    async def inspect(self, endpoint: Endpoint, card: Json) -> EndpointInfo:
        page = (await endpoint.fetch("/metrics")).text
        configs = find_metric(page, "vllm:cache_config_info")
        is_uncached = any('enable_prefix_caching="False"' in labels for labels, _ in configs)
        own = [name for name in parse_metrics(page) if name.startswith(self.metrics_prefix)]
        steps = sum("accepted_tokens_per_pos_total/" in name for name in own) if own else None
        return EndpointInfo(
            context_length=whole(card.get("max_model_len")),
            speculative_steps=steps,
            draft_setup=None if steps == 0 else await self._draft_setup(endpoint),
            cache_remedy="Start it with --enable-prefix-caching" if is_uncached else None,
            version=(await endpoint.fetch("/version")).json().get("version"),
            model_source=card.get("root"),
        )

    def sampling(self, request: Request) -> Json:
        return engine_sampling(request, no_top_k=-1) | {"return_token_ids": True}

    def transcription_fields(self, request: Request) -> Json:
        sampled = {"top_p": request.top_p, "top_k": request.top_k or -1, "seed": request.seed}
        return (
            super().transcription_fields(request)
            | {"stream_include_usage": True, "max_completion_tokens": request.max_new_tokens}
            | (sampled if request.temperature else {})
        )

    def sample(self, page: str) -> Mapping[ServerMetric, float | None]:
        own = self.metrics_prefix
        page = keep_lines(page, own, "num_", "kv_cache", "gpu_cache", "prefix_cache", "spec_")
        usage = f"{own}kv_cache_usage_perc", f"{own}gpu_cache_usage_perc"  # And its older name.
        return {
            "running": read_gauge(page, f"{own}num_requests_running"),
            "waiting": read_gauge(page, f"{own}num_requests_waiting"),
            "kv_usage": read_gauge(page, *usage, mean=True),
            "preemptions": read_counter(page, f"{own}num_preemptions_total"),
            "cached_tokens": read_counter(page, own + self.cache_hit_counter),
            "queried_tokens": read_counter(page, f"{own}prefix_cache_queries_total"),
            "drafted_tokens": read_counter(page, f"{own}spec_decode_num_draft_tokens_total"),
            "accepted_tokens": read_counter(page, f"{own}spec_decode_num_accepted_tokens_total"),
        }

    def speculation(
        self, deltas: Counters, latest: Mapping[str, Sequence[float]]
    ) -> ServerSpeculation | None:
        def counted(name: str) -> float:
            return deltas.get(f"vllm:{name}", 0)

        accepted = by_position(deltas, "vllm:spec_decode_num_accepted_tokens_per_pos_total")
        drafts = round(counted("spec_decode_num_drafts_total"))
        if not (drafts or accepted):
            return None
        tokens = counted("generation_tokens_total") - counted("time_to_first_token_seconds_count")
        # `drafts` omits the steps that drafted nothing, but every step is one inter-token latency.
        steps = counted("inter_token_latency_seconds_count")
        steps = steps or counted("time_per_output_token_seconds_count")  # Its older name.
        steps = steps or max(tokens - counted("spec_decode_num_accepted_tokens_total"), drafts)
        return counted_speculation(tokens, steps, [drafts] * len(accepted), accepted)

    async def _draft_setup(self, endpoint: Endpoint) -> DraftSetup | None:
        """Read the speculative config, which vLLM shows only with VLLM_SERVER_DEV_MODE=1."""
        page = await endpoint.fetch("/server_info?config_format=json")
        config = page.json().get("vllm_config")
        if not isinstance(config, dict) or not (spec := config.get("speculative_config")):
            return None
        target = config.get("model_config") or {}
        is_own_head = spec.get("model") in (target.get("model"), target.get("model_weights"))
        branches = re.findall(r"\d+", str(spec.get("speculative_token_tree")))
        return DraftSetup(
            method=str(spec.get("method")),
            head=None if is_own_head else spec.get("model"),
            top_k=1 + max(map(int, branches), default=0),
            adaptive=settings_other_than(
                spec,
                num_speculative_tokens_per_batch_size=(),
                disable_by_batch_size=(),
                enable_adaptive_verification=[False],
            ),
            head_changes=settings_other_than(
                spec, quantization=[target.get("quantization")], draft_lm_head_quantization=()
            ),
            inexact=settings_other_than(
                spec, rejection_sample_method=["standard", "block", "strict", "probabilistic"]
            ),
        )


DIALECT = Vllm
