"""/metrics. The names are vLLM's under another prefix, so that its dashboards carry over."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from mtp_engine.server.messages import Piece
from mtp_engine.types import Stats

_PREFIX = "mtp_engine:"
_SECONDS = [step * 10.0**power for power in range(-2, 3) for step in (1, 2.5, 5)]


class PrometheusMetrics:
    def __init__(self, speculative_steps: int) -> None:
        self._registry = registry = CollectorRegistry()

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(_PREFIX + name, meaning, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        def by_position(name: str, meaning: str) -> list[Counter]:
            return list(map(counter(name, meaning, "position").labels, range(speculative_steps)))

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(_PREFIX + name, meaning, registry=registry, buckets=_SECONDS)

        self._stats = Stats()
        self._running = gauge("num_requests_running", "Choices in the batch.")
        self._waiting = gauge("num_requests_waiting", "Choices in the queue.")
        self._cache = gauge("kv_cache_usage_perc", "The share of the KV cache in use, 0 to 1.")
        self._preemptions = counter("num_preemptions", "Times that a choice gave up its pages.")
        self._queried = counter("prefix_cache_queries", "Tokens looked up in the prefix cache.")
        self._cached = counter("prefix_cache_hits", "Tokens found in the prefix cache.")
        self._prompt = counter("prompt_tokens", "Prompt tokens read, for each choice.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._ended = counter("request_success", "Choices that ended.", "finished_reason")
        self._ttft = seconds("time_to_first_token_seconds", "From arrival to the first token.")
        self._latency = seconds("e2e_request_latency_seconds", "From arrival to the last token.")
        self._steps = counter("spec_decode_num_drafts", "Decode steps, however few they drafted.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Tokens drafted.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Drafts that saved a pass.")
        self._drafted_at = by_position("spec_decode_num_draft_tokens_per_pos", "Tokens drafted.")
        self._accepted_at = by_position("spec_decode_num_accepted_tokens_per_pos", "Drafts kept.")

    def page(self) -> bytes:
        self._running.set(self._stats.running)
        self._waiting.set(self._stats.waiting)
        self._cache.set(self._stats.cache_usage)
        return generate_latest(self._registry)

    def show(self, stats: Stats) -> None:
        self._preemptions.inc(stats.preemptions - self._stats.preemptions)
        self._queried.inc(stats.queried_tokens - self._stats.queried_tokens)
        self._cached.inc(stats.cached_tokens - self._stats.cached_tokens)
        self._stats = stats

    def clear_load(self) -> None:
        self._stats = self._stats._replace(running=0, waiting=0, cache_usage=0.0)

    def began(self, prompt_tokens: int, age_s: float) -> None:
        self._prompt.inc(prompt_tokens)
        self._ttft.observe(age_s)

    def advanced(self, piece: Piece, age_s: float) -> None:
        self._generated.inc(len(piece.token_ids))
        if (end := piece.end) is None:
            return
        if end.finish_reason == "cancelled":
            self._ended.labels("abort").inc()
        else:
            self._ended.labels(end.finish_reason).inc()
            self._latency.observe(age_s)
        if self._drafted_at:
            self._steps.inc(end.decode_steps)
            self._drafted.inc(end.drafted_tokens)
            self._accepted.inc(sum(end.accepted))
            for position, drafted in enumerate(end.drafted):
                self._drafted_at[position].inc(drafted)
                self._accepted_at[position].inc(end.accepted[position])
