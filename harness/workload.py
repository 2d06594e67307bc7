"""The query sample library, as LoadGen calls it: the request for each sample index."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from backends import Request
from dataset import Prepared, Tokenizer
from harness.client import MIN_REPLY_TOKENS
from harness.settings import Settings


class Workload:
    def __init__(self, prepared: Prepared, tokenizer: Tokenizer, settings: Settings) -> None:
        self.prepared = prepared
        self.samples = prepared.samples
        self._tokenizer = tokenizer
        self._seed = settings.seed
        sampling = settings.benchmark.sampling
        self.template = Request(
            input_ids=(),
            max_new_tokens=settings.data.max_new_tokens,
            min_new_tokens=MIN_REPLY_TOKENS - 1,  # The stop token is one of the reply's.
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            ignore_eos=settings.ignore_eos,
        )

    def request(self, index: int) -> Request:
        """A sample has the same seed in every mode and scenario, whenever it is issued."""
        digest = hashlib.blake2b(f"{self._seed}/{index}".encode(), digest_size=4).digest()
        seed = int.from_bytes(digest) >> 1
        return replace(self.template, input_ids=self.samples[index].input_ids, seed=seed)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens=True))
