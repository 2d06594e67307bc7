"""The generation loop: plan a step, run it, commit its tokens."""

import itertools
import operator
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from mtp_engine import speculation, tree
from mtp_engine.kv_cache import PagePool
from mtp_engine.loading import load
from mtp_engine.scheduler import Scheduler
from mtp_engine.sequence import Sequence
from mtp_engine.types import Completion, EngineConfig, SamplingParams, Stats, Update
from mtp_engine.work import Launched, Work

_WARM_TOKENS = 192


class Engine:
    """A model, loaded and compiled. Use it from one thread."""

    def __init__(self, model: str, config: EngineConfig | None = None) -> None:
        loaded = load(model, config or EngineConfig())
        self.config = config = loaded.config
        self.gpu = loaded.gpu
        """The name of the CUDA device in use, if any."""
        self.warnings = loaded.warnings
        """What the user should know of the set-up, such as an option that could not be met."""
        self.faster = loaded.faster
        """Advice on a faster arithmetic, while the exact one is in use."""
        self._runner, self._model, self._head = loaded.runner, loaded.model, loaded.head
        capacity = self._runner.capacity
        self._pool = PagePool(capacity.pages, capacity.page_size)
        assert config.prefill_chunk is not None
        self._scheduler = Scheduler(
            self._pool,
            config.max_batch_size,
            config.prefill_chunk,
            self._draft_count,
            prefix_cache=config.prefix_cache,
            has_head=self._head is not None,
        )
        self._worker = loaded.worker
        self._request_ids = itertools.count()
        self._ended: list[Update] = []
        self._device = ThreadPoolExecutor(1, "engine-worker")  # starts its thread on first use
        self._launched: tuple[list[Work], Future[Launched]] | None = None

    @property
    def context_length(self) -> int:
        return self._runner.capacity.context_length

    @property
    def speculative_steps(self) -> int:
        """The most positions ahead that a step drafts: a chain's length, or a tree's depth."""
        steps, nodes = self.config.speculative_steps, self.config.draft_tree
        if nodes:
            return min(steps or nodes, nodes)
        return speculation.DEFAULT_STEPS if steps is None else steps

    def _draft_count(self, decoding: int, has_prefill: bool) -> int:
        config, runner = self.config, self._runner
        if config.draft_tree and runner.costs:
            return tree.draft_count(config.draft_tree, runner.costs, decoding, has_prefill)
        steps = config.speculative_steps
        return speculation.draft_count(steps, runner.cheap_rows, decoding, has_prefill)

    @property
    def head_is_self_trained(self) -> bool:
        """Whether the draft head in use came from `train-head`."""
        return self._head is not None and self._head.self_trained

    @property
    def deviations(self) -> list[str]:
        """Each way in which the drafts are not those that MLPerf's rules allow."""
        found = []
        if self.head_is_self_trained:
            found.append("speculative decoding with a self-trained draft head")
        if self.config.prompt_lookup:
            found.append("some drafts are copied from earlier text (prompt lookup)")
        if nodes := self.config.draft_tree:
            found.append(f"the drafts form a tree of up to {nodes} tokens (--draft-tree)")
        if size := self.config.draft_vocab_size:
            tokens = f"{size:,} of {self._model.vocab_size:,} tokens"
            found.append(f"the head drafts among {tokens} (--draft-vocab-size)")
        return found

    @property
    def busy(self) -> bool:
        """Whether `step` has more to return."""
        return bool(self._scheduler or self._ended)

    @property
    def stats(self) -> Stats:
        return self._scheduler.stats

    def warm_up(self) -> None:
        """Touch the KV cache that a batch of short requests needs, so that none waits for it.

        On a virtual machine the first touch of that much memory can take seconds. This empties the
        prefix cache.
        """
        if self.busy:
            raise RuntimeError("warm_up() would erase the cache of the requests in progress")
        self._pool.evict_all()
        tokens = self.config.max_batch_size * _WARM_TOKENS
        self._runner.make_resident(-(-tokens // self._runner.capacity.page_size))

    def submit(
        self,
        prompt: Iterable[int],
        params: SamplingParams | None = None,
        *,
        stop_when: Callable[[int], bool] | None = None,
    ) -> int:
        """Queue a request and return its id. One that can never run is a ValueError.

        `stop_when` sees each token of the reply once, in order, but for a stop token. The token
        for which it returns True is the last.
        """
        return self._enqueue(self._validated(prompt, params or SamplingParams(), stop_when))

    def cancel(self, request_id: int) -> None:
        """End a request, unless it has ended. The next step returns what it had generated."""
        if sequence := self._scheduler.remove(request_id):
            sequence.finish_reason = "cancelled"
            self._ended.append(Update(request_id, [], sequence.completion()))

    def step(self) -> list[Update]:
        """Advance every running request. The step that ends a prompt returns its first token."""
        if self._ended:
            ended, self._ended = self._ended, []
            return ended
        if self.config.delayed_sampling:
            return self._delayed_step()
        plan = self._scheduler.plan()
        return self._scheduler.commit(plan, self._worker(plan)())

    def _delayed_step(self) -> list[Update]:
        """Launch the next step before reading this one, so that all host work overlaps it."""
        plan, launched = self._launched or self._launch()
        self._launched = self._launch()
        return self._scheduler.commit(plan, launched.result()())

    def _launch(self) -> tuple[list[Work], Future[Launched]]:
        plan = self._scheduler.plan()
        return plan, self._device.submit(self._worker, plan)

    def generate(
        self, prompts: Iterable[Iterable[int]], params: SamplingParams | None = None
    ) -> list[Completion]:
        """Run prompts to their end, and return the results in order."""
        if self.busy:
            raise RuntimeError("generate() would discard the updates of the requests in progress")
        sequences = [self._validated(prompt, params or SamplingParams()) for prompt in prompts]
        request_ids = [self._enqueue(sequence) for sequence in sequences]
        results: dict[int, Completion] = {}
        while self.busy:
            results |= {u.request_id: u.completion for u in self.step() if u.completion}
        return [results[request_id] for request_id in request_ids]

    def close(self) -> None:
        self._device.shutdown(cancel_futures=True)
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _validated(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        stop_when: Callable[[int], bool] | None = None,
    ) -> Sequence:
        tokens = self._token_ids(prompt, "the prompt")
        stops = self._token_ids(params.stop_token_ids, "stop_token_ids")
        if not tokens:
            raise ValueError("the prompt is empty")
        if len(tokens) > self.context_length:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, and the context holds {self.context_length}"
            )
        if not params.ignore_eos:
            stops += (eos for eos in self._model.eos_token_ids if 0 <= eos < self._model.vocab_size)
        stop_set = frozenset(stops)
        if params.min_new_tokens and len(stop_set) == self._model.vocab_size:
            raise ValueError("every token is a stop token, so no reply can reach its least length")
        request_id = next(self._request_ids)
        return Sequence(request_id, tokens, params, stop_set, self.context_length, stop_when)

    def _token_ids(self, values: Iterable[int], name: str) -> list[int]:
        try:
            tokens = list(map(operator.index, values))
        except TypeError:
            raise ValueError(f"{name} must be a list of token ids") from None
        size = self._model.vocab_size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise ValueError(
                    f"{name} has token {token}, and the model's ids run from 0 to {size - 1}"
                )
        return tokens

    def _enqueue(self, sequence: Sequence) -> int:
        if sequence.finish_reason:
            self._ended.append(Update(sequence.request_id, [], sequence.completion()))
        else:
            self._scheduler.add(sequence)
        return sequence.request_id
