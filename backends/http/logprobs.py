"""Ask a server for the logprobs of the next token, by token id."""

from collections.abc import Sequence
from contextlib import suppress

from backends.http.dialects.openai import Json, OpenAi
from backends.http.dialects.sglang import Sglang
from backends.http.endpoint import Endpoint, Unreachable
from backends.logprobs import TOP_LOGPROBS
from loadgen_harness.backend import RequestError

_TIMEOUT_S = 300.0


async def fetch_logprobs(
    endpoint: Endpoint, dialect: OpenAi, input_ids: Sequence[int]
) -> dict[int, float]:
    ask = _ask_sglang if isinstance(dialect, Sglang) else _ask_vllm
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        if found := await ask(endpoint, dialect.model, list(input_ids)):
            return found
    raise RequestError("the server gives no logprobs by token id")


async def _ask_vllm(endpoint: Endpoint, model: str, ids: list[int]) -> dict[int, float]:
    body = {"model": model, "prompt": ids, "max_tokens": 1, "temperature": 0}
    body |= {"logprobs": TOP_LOGPROBS, "return_tokens_as_token_ids": True}
    answer = await _post(endpoint, "/v1/completions", body)
    top = answer["choices"][0]["logprobs"]["top_logprobs"][0]
    return {int(name.split("token_id:")[1]): float(value) for name, value in top.items()}


async def _ask_sglang(endpoint: Endpoint, model: str, ids: list[int]) -> dict[int, float]:
    """Use its own route, since its OpenAI routes name tokens only by their text."""
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
    wanted = {"return_logprob": True, "top_logprobs_num": TOP_LOGPROBS}
    answer = await _post(endpoint, "/generate", body | wanted)
    top = answer["meta_info"]["output_top_logprobs"][0]
    return {int(token): float(value) for value, token, _ in top}


async def _post(endpoint: Endpoint, path: str, body: object) -> Json:
    try:
        page = await endpoint.fetch(path, body, timeout_s=_TIMEOUT_S)
    except Unreachable as error:
        raise RequestError(str(error)) from error
    if page.status != 200:
        raise RequestError(f"the server refused logprobs (HTTP {page.status}: {page.text:.200})")
    return page.json()
