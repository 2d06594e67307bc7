"""`loadgen-harness serve`, which has vLLM's API."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from backends.http.counters import Counters, by_position, counted_speculation
from backends.http.dialects.openai import EndpointInfo, Json
from backends.http.dialects.vllm import Vllm
from backends.http.endpoint import Endpoint
from backends.metering import ServerSpeculation
from loadgen_harness.backend import DraftSetup
from loadgen_harness.findings import Finding


class MtpEngine(Vllm):
    owner = "loadgen-harness"
    context_flag = "--context-length"
    metrics_prefix = "mtp_engine:"
    metrics_remedy = "Check that nothing in front of it blocks that route"

    async def inspect(self, endpoint: Endpoint, card: Json) -> EndpointInfo:
        info = (await endpoint.fetch("/server_info")).json()
        engine = info.get("engine", {})
        return replace(
            await super().inspect(endpoint, card),
            version=info.get("version"),
            settings=engine,
            cache_remedy=None if engine.get("prefix_cache") else "Start it with --prefix-cache",
            deviations=[Finding("speculation", text) for text in info.get("deviations", ())],
        )

    def speculation(
        self, deltas: Counters, latest: Mapping[str, Sequence[float]]
    ) -> ServerSpeculation | None:
        name = "mtp_engine:spec_decode_num"
        steps = deltas.get(f"{name}_drafts_total", 0)  # Unlike vLLM's, it counts every step.
        return counted_speculation(
            steps + deltas.get(f"{name}_accepted_tokens_total", 0),
            steps,
            drafted=by_position(deltas, f"{name}_draft_tokens_per_pos_total"),
            accepted=by_position(deltas, f"{name}_accepted_tokens_per_pos_total"),
        )

    async def _draft_setup(self, endpoint: Endpoint) -> DraftSetup | None:
        return None  # Its settings and deviations cover that.


DIALECT = MtpEngine
