"""What goes into the engine and what comes out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadgen_harness.spec import DEVICES, DTYPES, MOST_DRAFT_NODES, QUANTIZATIONS, RUNNERS

Floats = NDArray[np.float32]
FinishReason = Literal["stop", "length", "cancelled"]
_PENALTY_RANGES = {
    "repetition_penalty": (0.01, 100),  # an extreme one would make logits infinite
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


class ModelError(Exception):
    """A model or draft head cannot be loaded or run. The message says why."""


def _require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}")


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    """The engine's options. None leaves the choice to the engine."""

    revision: str | None = None
    """A branch, tag or commit of a model on the hub. `Engine.config` has the commit."""
    context_length: int | None = None
    """The limit on prompt plus reply. By default the model's, or the cache size if smaller."""
    max_batch_size: int = 64
    prefill_chunk: int | None = None
    """The most prompt tokens that one step reads."""
    cache_tokens: int | None = None
    """KV cache size, rounded up to whole pages. By default a share of the free memory."""
    threads: int | None = None
    speculative_steps: int | None = None
    """The length of a chain of drafts, or with `draft_tree` the tree's greatest depth. 0 is off."""
    draft_tree: int | None = None
    """The most drafts in a tree. With 0 they form a chain, by default of up to 3.

    By default 16 on the cpu runner, unless `speculative_steps` is given."""
    draft_head: str | None = None
    draft_layers: tuple[int, ...] | None = None
    """The layers whose inputs an EAGLE-3 head reads. By default those that its config names."""
    draft_vocab_size: int | None = None
    """How many tokens the head chooses among. By default all, but 65,536 for Qwen3.5 on a CPU."""
    prompt_lookup: bool | None = None
    """Draft by copying where the text repeats. By default only beside a head from `train-head`."""
    delayed_sampling: bool | None = None
    runner: str | None = None
    """By default "torch" if there is a GPU or "cpu" lacks the architecture."""
    device: str | None = None
    dtype: str | None = None
    """Of the matrix products and torch's KV cache. By default float32, but on a GPU the
    checkpoint's. The cpu runner's KV cache is float16 with bfloat16 or w8a8, else float32."""
    quantization: str = "none"
    """With "int8" the cpu runner rounds the weights to 8 bits, and with "w8a8" their inputs too."""
    prefix_cache: bool = False
    """Reuse the KV pages of earlier requests that began alike, and had the same `cache_salt`."""

    def __post_init__(self) -> None:
        _require_count("max_batch_size", self.max_batch_size, 1)
        for name in (
            "context_length",
            "prefill_chunk",
            "cache_tokens",
            "threads",
            "draft_vocab_size",
        ):
            if getattr(self, name) is not None:
                _require_count(name, getattr(self, name), 1)
        if self.speculative_steps is not None:
            _require_count("speculative_steps", self.speculative_steps, 0)
        if self.draft_tree is not None:
            _require_count("draft_tree", self.draft_tree, 0)
            if self.draft_tree > MOST_DRAFT_NODES:
                raise ValueError(f"draft_tree must be {MOST_DRAFT_NODES} or less")
        if self.draft_tree and self.speculative_steps == 0:
            raise ValueError("--speculative-steps 0 turns drafting off. Leave out --draft-tree.")
        for layer in self.draft_layers or ():
            _require_count("each of draft_layers", layer, 0)
        choices = {
            "runner": RUNNERS,
            "device": DEVICES,
            "dtype": DTYPES,
            "quantization": QUANTIZATIONS,
        }
        for name, known in choices.items():
            if (value := getattr(self, name)) not in (None, *known):
                raise ValueError(f"{name} must be one of {', '.join(known)}, not {value!r}")


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    max_new_tokens: int = 128
    min_new_tokens: int = 0
    """No stop token can be chosen before this many tokens exist."""
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    """For tokens of the prompt or the reply: divides a positive logit, and multiplies another."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that the reply has."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit for each time that the reply has it."""
    seed: int | None = None
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    return_hidden_states: bool | Literal["last"] = False
    """With "last", the engine keeps only the state that produced the last token."""
    logprobs: int | None = None
    """Report each token's log probability, and those of this many of the likeliest tokens."""
    cache_salt: str | None = ""
    """Requests with the same salt share the prefix cache. With None, it shares with no other."""

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "min_new_tokens", "top_k"):
            _require_count(name, getattr(self, name), 0)
        if self.logprobs is not None:
            _require_count("logprobs", self.logprobs, 0)
        if self.return_hidden_states not in (False, True, "last"):
            raise ValueError('return_hidden_states must be False, True or "last"')
        if not isinstance(self.cache_salt, str | None):
            raise ValueError(f"cache_salt must be a string or None, not {self.cache_salt!r}")
        if self.seed is not None and not isinstance(self.seed, Integral):
            raise ValueError(f"seed must be a whole number, not {self.seed!r}")
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {self.temperature!r}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        for name, (least, most) in _PENALTY_RANGES.items():
            if not least <= (value := getattr(self, name)) <= most:
                raise ValueError(f"{name} must be from {least} to {most}, not {value!r}")


class Logprobs(NamedTuple):
    """One token's log probabilities, before temperature or any other sampling setting."""

    chosen: float
    top: dict[int, float]
    """By token id, likeliest first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    token_ids: list[int]
    """A stop token, if one ended the reply, is the last of them."""
    finish_reason: FinishReason
    decode_steps: int
    """Passes of the model after the one that gave the first token."""
    drafted: list[int]
    """By draft position: in how many steps a draft was proposed there."""
    accepted: list[int]
    """By draft position: in how many steps the draft saved a pass. Drafts past a stop do not."""
    hidden_states: Floats | None = None
    """On request: row i is the final state after token i of prompt plus reply, less the last."""
    logprobs: list[Logprobs] | None = None
    """On request: one for each of `token_ids`."""
    cached_tokens: int = 0
    """The prompt tokens that came from the prefix cache."""
    drafted_tokens: int = 0
    """All drafts that were verified. A tree can have several at one position."""


@dataclass(frozen=True, slots=True)
class Update:
    """What one step added to one request."""

    request_id: int
    token_ids: list[int]
    completion: Completion | None = None
    """The whole result, in a request's last update."""
    logprobs: list[Logprobs] | None = None
    """On request: one for each of `token_ids`."""


class Stats(NamedTuple):
    """What the engine holds between two steps."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    """The share of the KV cache's pages that requests hold, from 0 to 1."""
    preemptions: int = 0
    """This and the fields below are totals since the engine started."""
    queried_tokens: int = 0
    """Prompt tokens of the requests admitted with the prefix cache on."""
    cached_tokens: int = 0
    """Those of `queried_tokens` that came from the cache."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
