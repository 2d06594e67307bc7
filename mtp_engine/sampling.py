"""Choose a token from a row of logits."""

import hashlib
import math
import secrets
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mtp_engine.types import Floats, Logprobs, ModelError, SamplingParams

_FIRST_CANDIDATES = 256


class Sampler:
    """The random number for a token depends only on the seed and the token's index in the reply.

    So a seeded reply is the same in any batch, after preemption, and with or without speculation.
    """

    def __init__(self, params: SamplingParams, stop_token_ids: frozenset[int]) -> None:
        self.params = params
        self.stops = list(stop_token_ids)
        self._seed = secrets.randbits(64) if params.seed is None else params.seed
        self.is_greedy = params.temperature == 0 or params.top_k == 1
        self.penalties = (
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
        )
        self.has_penalties = self.penalties != (1, 0, 0)

    def choose(self, logits: Floats, index: int, text: Iterable[int] = ()) -> int:
        """Choose token `index` of the reply. The penalties need `text`: all tokens before it."""
        params = self.params
        if self.has_penalties:
            logits = self._penalized(logits, np.fromiter(text, np.intp), index)
        if index < params.min_new_tokens:
            logits = logits.copy()
            logits[self.stops] = -np.inf
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ModelError(f"the model gave a logit of {logits[best]}: its weights are damaged")
        if self.is_greedy:
            return best
        tokens, weights = _candidates(logits, logits[best], params)
        cumulative = np.cumsum(weights, dtype=np.float64)
        chosen = int(cumulative.searchsorted(self.uniform(index) * cumulative[-1], "right"))
        return chosen if tokens is None else int(tokens[chosen])

    def _penalized(self, logits: Floats, text: NDArray[np.intp], reply_length: int) -> Floats:
        repetition, presence, frequency = map(np.float32, self.penalties)
        logits, seen = logits.copy(), logits[text]
        logits[text] = np.where(seen > 0, seen / repetition, seen * repetition)
        said, counts = np.unique(text[len(text) - reply_length :], return_counts=True)
        logits[said] -= presence + frequency * counts.astype(np.float32)
        return logits

    def logprobs(self, logits: Floats, tokens: list[int], rows: list[int]) -> list[Logprobs]:
        """Return the logprobs of the tokens chosen from these rows, if they were asked for."""
        if (count := self.params.logprobs) is None:
            return []
        return [
            _logprobs(logits[row], token, count) for row, token in zip(rows, tokens, strict=False)
        ]

    def uniform(self, index: int) -> float:
        digest = hashlib.blake2b(f"{self._seed}:{index}".encode(), digest_size=6).digest()
        return int.from_bytes(digest) / 2**48


def inverse_temperature(params: SamplingParams) -> float:
    """Return 1 / temperature, clamped: 0 or infinity would make some weights NaN."""
    return min(max(1 / params.temperature, 1e-30), 1e30)


def _logprobs(logits: Floats, token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    total = math.log(np.exp(shifted).sum(dtype=np.float64))
    likeliest = _largest(logits, count)[:count].tolist() if count else []
    top = {other: float(shifted[other]) - total for other in likeliest}
    return Logprobs(float(shifted[token]) - total, top)


def _candidates(
    logits: Floats, top: float, params: SamplingParams
) -> tuple[NDArray[np.intp] | None, Floats]:
    """Return the tokens left by top-k, then top-p (None for all), and their raw weights."""
    scale = np.float32(inverse_temperature(params))

    def weigh(values: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return np.exp((values - top) * scale)

    if 0 < params.top_k < len(logits):
        tokens = _largest(logits, params.top_k)
        weights = weigh(logits[tokens])
        wanted = params.top_p * weights.sum(dtype=np.float64)
    elif params.top_p == 1:
        return None, weigh(logits)
    else:
        # The nucleus is nearly always small, and sorting the vocabulary costs more than all else.
        every = weigh(logits)
        wanted = params.top_p * every.sum(dtype=np.float64)
        count = _FIRST_CANDIDATES
        while True:
            tokens = _largest(logits, count)
            weights = every[tokens]
            if count >= len(logits) or weights.sum(dtype=np.float64) >= wanted:
                break
            count *= 8
    kept = int(np.cumsum(weights, dtype=np.float64).searchsorted(wanted)) + 1
    return tokens[:kept], weights[:kept]


def _largest(logits: Floats, count: int) -> NDArray[np.intp]:
    """Return the `count` likeliest tokens and any that tie with the last, best first."""
    rank = max(len(logits) - count, 0)
    tokens = np.flatnonzero(logits >= np.partition(logits, rank)[rank])
    return tokens[np.argsort(-logits[tokens], kind="stable")]
