"""TensorRT-LLM's trtllm-serve, which refuses any field that it does not know."""

from backends.http.dialects.openai import EndpointInfo, Json, OpenAi, engine_sampling
from backends.http.endpoint import Endpoint
from loadgen_harness.backend import Request


class TrtLlm(OpenAi):
    owner = "tensorrt_llm"
    context_flag = "--max_seq_len"
    refuses_mid_stream = True
    takes_cache_salt = True

    async def inspect(self, endpoint: Endpoint, card: Json) -> EndpointInfo:
        return EndpointInfo(version=(await endpoint.fetch("/version")).json().get("version"))

    def sampling(self, request: Request) -> Json:
        own: Json = {}
        if request.messages is None:
            own["detokenize"] = False  # It then streams token ids.
        else:  # A chat has no ids, and its count must come with its last token.
            own["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        return engine_sampling(request, no_top_k=0) | own


DIALECT = TrtLlm
