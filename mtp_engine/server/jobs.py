"""Turn a request's body into a job for the engine, or refuse it."""

import asyncio
from dataclasses import dataclass
from typing import Any

from mtp_engine.server.errors import ApiError
from mtp_engine.server.messages import GenerationJob, TextOptions
from mtp_engine.server.schema import ChatBody, CompletionBody
from mtp_engine.server.vocabulary import Vocabulary
from mtp_engine.types import SamplingParams

_COMPLETION_TOKENS = 16
"""OpenAI's default max_tokens. A chat's is the rest of the context."""


@dataclass(frozen=True, slots=True, kw_only=True)
class JobMaker:
    model: str
    vocabulary: Vocabulary
    context_length: int
    max_choices: int
    gives_hidden_states: bool
    has_prefix_cache: bool = False

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model):
            message = f"the model `{name!s:.200}` is not served here, but `{self.model}` is"
            raise ApiError(404, message, param="model", code="model_not_found")

    async def make(self, body: ChatBody | CompletionBody) -> GenerationJob:
        self.check_model(body.model)
        if body.return_hidden_states and not self.gives_hidden_states:
            message = "return_hidden_states needs the server flag --enable-return-hidden-states"
            raise ApiError(400, message, param="return_hidden_states")
        opening, skips_special = "", body.skip_special_tokens
        if isinstance(body, ChatBody):
            if body.top_logprobs and not body.logprobs:
                raise ApiError(400, "top_logprobs needs logprobs: true", param="top_logprobs")
            self._check_choices(1, body.n)
            encode = self.vocabulary.encode_chat
            prompt, opening = await asyncio.to_thread(encode, body, self.context_length)
            prompts, logprobs = [prompt], body.top_logprobs if body.logprobs else None
            if body.may_call_tools and self.vocabulary.is_call_tag_special:
                skips_special = False
        else:
            prompts, logprobs = await self._prompts(body), body.logprobs
        new_tokens = self._new_tokens(body, max(map(len, prompts)))
        try:
            params = SamplingParams(
                max_new_tokens=new_tokens,
                min_new_tokens=body.min_tokens,
                temperature=body.temperature,
                top_k=max(body.top_k, 0),
                top_p=body.top_p,
                repetition_penalty=body.repetition_penalty,
                presence_penalty=body.presence_penalty,
                frequency_penalty=body.frequency_penalty,
                seed=body.seed,
                stop_token_ids=body.stop_token_ids,
                ignore_eos=body.ignore_eos,
                return_hidden_states="last" if body.return_hidden_states else False,
                logprobs=logprobs,
                cache_salt=body.cache_salt,
            )
        except ValueError as error:
            raise ApiError(400, str(error), param=str(error).split()[0]) from None
        text = TextOptions(
            stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop),
            skip_special_tokens=skips_special,
            continues_prompt=isinstance(body, CompletionBody) or bool(opening),
        )
        interval = body.stream_interval if body.stream else new_tokens
        return GenerationJob(prompts, body.n, params, text, interval, opening)

    async def _prompts(self, body: CompletionBody) -> list[list[int]]:
        given: Any = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        kinds = set(map(type, given))
        if len(kinds) != 1:
            message = "prompt must be a text, a list of token ids, or a list of either"
            raise ApiError(400, message, param="prompt")
        prompts = [given] if kinds == {int} else given
        self._check_choices(len(prompts), body.n)
        if kinds == {str}:
            encode, special = self.vocabulary.encode_prompt, body.add_special_tokens
            return await asyncio.to_thread(
                lambda: [
                    encode(text, self.context_length, "prompt", special=special) for text in prompts
                ]
            )
        if not all(min(ids, default=0) >= 0 and max(ids, default=0) < 2**31 for ids in prompts):
            raise ApiError(400, "prompt has a number that is no token id", param="prompt")
        return list(prompts)

    def _check_choices(self, prompts: int, n: int) -> None:
        if prompts * n > self.max_choices:
            message = (
                f"{prompts} prompts with n = {n} make {prompts * n} choices, "
                f"and the limit is {self.max_choices}"
            )
            raise ApiError(400, message, param="n")

    def _new_tokens(self, body: ChatBody | CompletionBody, prompt_tokens: int) -> int:
        is_chat, room = isinstance(body, ChatBody), self.context_length - prompt_tokens
        default = room if is_chat else min(room, _COMPLETION_TOKENS)
        new_tokens = body.max_completion_tokens or body.max_tokens
        new_tokens = new_tokens or max(default, body.min_tokens, 1)
        if new_tokens > room:
            message = (
                f"{prompt_tokens} prompt tokens and {new_tokens} new tokens exceed the maximum "
                f"context length of {self.context_length}. Shorten the prompt or lower max_tokens"
            )
            param = "messages" if is_chat else "prompt"
            raise ApiError(400, message, param=param, code="context_length_exceeded")
        if body.min_tokens > new_tokens:
            message = f"min_tokens is {body.min_tokens}, above max_tokens, which is {new_tokens}"
            raise ApiError(400, message, param="min_tokens")
        return new_tokens
