"""An optional capability of a backend: the logprobs that tell a near tie from a wrong token."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

TOP_LOGPROBS = 20
"""The most that vLLM gives by default."""


@runtime_checkable
class GivesLogprobs(Protocol):
    async def top_logprobs(self, input_ids: Sequence[int]) -> Mapping[int, float]:
        """Return the logprobs of the likeliest next tokens, by id, or raise `RequestError`.

        They come from the prefill, in which nothing is drafted. No timed run asks for them.
        """
