"""Make the request for each sample index. LoadGen calls this the query sample library."""

import hashlib
from collections.abc import Sequence

from backends import BackendInfo, Request
from dataset import Prepared, Sample, Tokenizer
from loadgen_harness.backend import PromptForm
from loadgen_harness.benchmarks import Sampling
from loadgen_harness.errors import SetupError
from loadgen_harness.media import media_in

TEXT_ONLY = (
    "these prompts have images or audio, and the local engine takes only text. Give the --url of "
    "a server such as vLLM or, to send only the text, rename the column that holds them."
)


class Workload:
    def __init__(
        self,
        prepared: Prepared,
        tokenizer: "Tokenizer | None",
        info: BackendInfo,
        *,
        sampling: Sampling,
        max_new_tokens: int,
        min_reply_tokens: int,
        seed: int,
        ignore_eos: bool,
    ) -> None:
        self.prepared = prepared
        self.samples = prepared.samples
        self._sampling, self._seed, self._ignore_eos = sampling, seed, ignore_eos
        self._usual_max_new_tokens = max_new_tokens
        # The stop token is one of the reply's.
        self._min_new_tokens = max(min_reply_tokens - 1, sampling.min_new_tokens)
        self.longest_reply = max(map(self._max_new_tokens, self.samples))
        self.has_media = any(media_in(sample.messages) for sample in self.samples)
        self.prompt_form = choose_form(
            info,
            has_media=self.has_media,
            ids=all(sample.input_ids for sample in self.samples),
            messages=all(sample.messages for sample in self.samples),
            text=tokenizer is not None,
            has_tools=any(sample.tools for sample in self.samples),
        )
        self._texts: Sequence[str] = ()
        if tokenizer is not None and self.prompt_form == "text":
            self._texts = [as_text(sample.input_ids, tokenizer) for sample in self.samples]

    def request(self, index: int) -> Request:
        """Make a sample's request. Its seed is the same in every mode and scenario."""
        sample, sampling = self.samples[index], self._sampling
        return Request(
            input_ids=sample.input_ids,
            messages=sample.messages if self.prompt_form == "messages" else None,
            tools=sample.tools if self.prompt_form == "messages" else None,
            text=self._texts[index] if self._texts else None,
            max_new_tokens=self._max_new_tokens(sample),
            min_new_tokens=self._min_new_tokens,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            presence_penalty=sampling.presence_penalty,
            seed=request_seed(self._seed, index),
            ignore_eos=self._ignore_eos or sample.ignore_eos,
            stop_sequence=sampling.stop_sequences.get(sample.subset or "", ()),
        )

    def _max_new_tokens(self, sample: Sample) -> int:
        return sample.max_new_tokens or self._usual_max_new_tokens


def request_seed(seed: int, key: int | str) -> int:
    digest = hashlib.blake2b(f"{seed}/{key}".encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


def choose_form(
    info: BackendInfo, *, has_tools: bool = False, has_media: bool = False, **at_hand: bool
) -> PromptForm:
    """Return the backend's best prompt form among those that the prompts have."""
    if has_media:
        if info.name in ("local", "mtp_engine"):
            raise SetupError(TEXT_ONLY)
        if "messages" not in info.prompt_forms or not at_hand["messages"]:
            raise SetupError(
                "images and audio cannot be sent with token ids or untemplated text. Leave out "
                "--api completions, and give every row's prompt as text."
            )
        return "messages"
    if has_tools and at_hand["messages"] and "messages" in info.prompt_forms:
        return "messages"  # Only the chat API parses tool calls.
    for form in info.prompt_forms:
        if at_hand[form]:
            return form
    if list(info.prompt_forms) == ["messages"]:
        raise SetupError(
            "the chat API takes conversations, and these prompts are token ids or text that "
            "takes no chat template. Leave out --api chat, or choose a --prompt-column of text."
        )
    raise SetupError(
        f"these prompts cannot be sent without the tokenizer of {info.model}. Give --tokenizer."
    )


def as_text(input_ids: Sequence[int], tokenizer: Tokenizer) -> str:
    """Decode a prompt, without the special token that a server puts before any text."""
    ids, added = list(input_ids), tokenizer.encode("", add_special_tokens=True)[:1]
    ids = ids[1:] if ids[:1] == added else ids
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
