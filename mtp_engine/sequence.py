"""One request, from submission to its result."""

from collections.abc import Callable

import numpy as np

from mtp_engine.kv_cache import PageKeys
from mtp_engine.sampling import Sampler
from mtp_engine.types import Completion, FinishReason, Floats, Logprobs, SamplingParams, Update
from mtp_engine.work import StepOutput, Track


class Sequence:
    def __init__(
        self,
        request_id: int,
        prompt: list[int],
        params: SamplingParams,
        stops: frozenset[int],
        context_length: int,
        stop_when: Callable[[int], bool] | None = None,
    ) -> None:
        self.request_id = request_id
        self.tokens = list(prompt)
        self.limit = min(len(prompt) + params.max_new_tokens, context_length)
        self.finish_reason: FinishReason | None = "length" if self.limit == len(prompt) else None
        self.pages: list[int] = []
        self.cache_salt = params.cache_salt
        self.keys: PageKeys | None = None
        """None if it takes no part in the prefix cache."""
        self.published = 0
        """The number of its pages that came from the prefix cache, or have been put there."""
        self.cached_tokens: int | None = None
        """The prefix cache's hit at its first admission. One after preemption does not count."""
        self.track: Track | None = None
        self.unread = 0
        """The number of tokens not yet scheduled for prefill."""
        self.in_flight: list[int] = []
        """For each launched step that samples, the most tokens that it can add."""
        self._prompt_length = len(prompt)
        self._stops, self._stop_when = stops, stop_when
        self._sampler = Sampler(params, self._stops)
        self._wants_hidden = params.return_hidden_states
        self._hidden: list[Floats] = []
        self._logprobs: list[Logprobs] | None = None if params.logprobs is None else []
        self._decode_steps = self._nodes = 0
        self._drafted: list[int] = []
        self._accepted: list[int] = []

    @property
    def needs_every_state(self) -> bool:
        """Whether it returns the prompt's hidden states, which the prefix cache does not keep."""
        return bool(self._wants_hidden) and self._wants_hidden != "last"

    def start(self, seq_slot: int, cached: int) -> None:
        """Begin after `cached` positions of the prompt, and after preemption the reply so far."""
        self.unread = len(self.tokens) - cached
        self.in_flight = []
        if self._wants_hidden != "last":
            self._hidden = []
        self.track = Track(
            seq_slot=seq_slot,
            tokens=list(self.tokens),
            prompt_length=self._prompt_length,
            limit=self.limit,
            sampler=self._sampler,
            wants_hidden=self._wants_hidden,
            shares_pages=self.keys is not None,
            cached=cached,
            head_cached=cached,
        )

    def commit(self, outcome: StepOutput) -> Update:
        """Take tokens one at a time until a stop, and return those taken. All tokens pass here."""
        before = len(self.tokens)
        for token in outcome.tokens:
            self.tokens.append(token)
            stops = token in self._stops or (self._stop_when and self._stop_when(token))
            if stops or len(self.tokens) == self.limit:
                self.finish_reason = "stop" if stops else "length"
                break
        taken = self.tokens[before:]
        if taken and before > self._prompt_length:
            self._count_step(outcome.drafted, len(taken) - 1)
            self._nodes += outcome.nodes
        if outcome.hidden is not None:
            self._keep_hidden(outcome.hidden, len(taken))
        logprobs = None
        if self._logprobs is not None:
            logprobs = list(outcome.logprobs[: len(taken)])
            self._logprobs += logprobs
        completion = self.completion() if self.finish_reason else None
        return Update(self.request_id, taken, completion, logprobs)

    def _keep_hidden(self, rows: Floats, taken: int) -> None:
        if self._wants_hidden != "last":
            self._hidden.append(rows)
        elif taken:
            self._hidden = [rows[taken - 1 : taken]]

    def _count_step(self, drafted: int, accepted: int) -> None:
        self._decode_steps += 1
        for position in range(drafted):
            if position == len(self._drafted):
                self._drafted.append(0)
                self._accepted.append(0)
            self._drafted[position] += 1
            self._accepted[position] += position < accepted

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        hidden = None
        if self._wants_hidden:
            rows = self._hidden or [np.empty((0, 0), np.float32)]
            hidden = np.concatenate(rows)[: len(self.tokens) - 1]
        return Completion(
            token_ids=self.tokens[self._prompt_length :],
            finish_reason=self.finish_reason,
            decode_steps=self._decode_steps,
            drafted=self._drafted,
            accepted=self._accepted,
            drafted_tokens=self._nodes,
            hidden_states=hidden,
            logprobs=self._logprobs,
            cached_tokens=self.cached_tokens or 0,
        )
