"""Make the request for each turn of a workload's conversations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from backends import Request
from dataset import Tokenizer
from dataset.workloads.images import SyntheticImages
from dataset.workloads.tokens import text_blocks
from dataset.workloads.types import Conversations, LiveReply, Turn, TurnPrompt
from harness.load.workload import Workload, as_text, request_seed
from loadgen_harness.backend import PromptForm
from loadgen_harness.benchmarks import Sampling


@dataclass(frozen=True, slots=True)
class TurnRequest:
    """A request, with the fields of its `TurnPrompt` that give the ideal cache hits."""

    request: Request
    blocks: Sequence[tuple[int, int]]
    reused_tokens: int = 0


class Traffic(Protocol):
    prompt_form: PromptForm
    count: int | None
    """The number of conversations. None if there is no end to them."""
    is_live: bool

    def turns(self, row: int) -> Sequence[Turn]: ...

    def request(
        self, row: int, turn: int, replies: Mapping[int, LiveReply], lap: int = -1
    ) -> TurnRequest:
        """Make a turn's request. `lap` numbers its pass from 0; the warm-up is in none."""


class SampleTraffic(Traffic):
    """A benchmark's samples, as `run` sends them. Each is a conversation of one turn."""

    def __init__(self, workload: Workload, count: int | None = None) -> None:
        """Use the first `count` samples, or all."""
        self.workload, self.count = workload, count or len(workload.samples)
        self.prompt_form, self.is_live = workload.prompt_form, False

    def turns(self, row: int) -> Sequence[Turn]:
        return (Turn(),)

    def request(
        self, row: int, turn: int, replies: Mapping[int, LiveReply], lap: int = -1
    ) -> TurnRequest:
        request = self.workload.request(row)
        return TurnRequest(request, text_blocks(np.array(request.input_ids)))


class ConversationTraffic(Traffic):
    def __init__(
        self,
        conversations: Conversations,
        tokenizer: "Tokenizer | None",
        prompt_form: PromptForm,
        *,
        sampling: Sampling,
        seed: int,
        ignore_eos: bool,
        images: SyntheticImages | None = None,
    ) -> None:
        self.conversations, self._tokenizer = conversations, tokenizer
        self._sampling, self._seed, self._ignore_eos = sampling, seed, ignore_eos
        self.prompt_form, self._images = prompt_form, images
        self.count, self.is_live = conversations.count, conversations.is_live

    def turns(self, row: int) -> Sequence[Turn]:
        return self.conversations.turns(row)

    def prompt(self, row: int, turn: int, replies: Mapping[int, LiveReply], lap: int) -> TurnPrompt:
        return self.conversations.prompt(row, turn, replies)

    def request(
        self, row: int, turn: int, replies: Mapping[int, LiveReply], lap: int = -1
    ) -> TurnRequest:
        replies = {at: self._with_text(reply) for at, reply in replies.items()}
        prompt, sampling = self.prompt(row, turn, replies, lap), self._sampling
        if self._images and prompt.messages:  # Our ids would lack the images' tokens.
            prompt = replace(prompt, input_ids=(), messages=self._images.added_to(prompt.messages))
        request = Request(
            input_ids=prompt.input_ids,
            max_new_tokens=prompt.max_new_tokens,
            min_new_tokens=min(sampling.min_new_tokens, prompt.max_new_tokens),
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            presence_penalty=sampling.presence_penalty,
            seed=request_seed(self._seed, f"{row}/{turn}" if turn else row),
            ignore_eos=self._ignore_eos or prompt.ignore_eos,
        )
        if self.prompt_form == "messages":
            request = replace(request, messages=prompt.messages, tools=prompt.tools)
        elif self.prompt_form == "text" and self._tokenizer is not None:
            request = replace(request, text=as_text(prompt.input_ids, self._tokenizer))
        return TurnRequest(request, prompt.blocks, prompt.reused_tokens)

    def _with_text(self, reply: LiveReply) -> LiveReply:
        """Decode the reply of a backend that gives only ids."""
        if reply.text or self._tokenizer is None:
            return reply
        text = self._tokenizer.decode(list(reply.token_ids), skip_special_tokens=True)
        return replace(reply, text=str(text))
