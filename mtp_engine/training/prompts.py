"""Have a model invent prompts: open the user's turn with a few words and let it go on."""

import random
import re
from pathlib import Path
from typing import Any

from mtp_engine.types import Completion, ModelError, SamplingParams

_OPENINGS = Path(__file__).with_name("openings.txt")
_CHOICE = re.compile(r"\{([^{}]*)\}")
_MARK = "\0"
_LAST_SENTENCE_END = re.compile(r".*\?|.*[.!](?=\s)", re.DOTALL)
_LONGEST = 80


class PromptInventor:
    def __init__(self, tokenizer: Any, rng: random.Random) -> None:
        if not tokenizer.chat_template:
            raise ModelError("this model has no chat template to invent prompts in: give --dataset")
        self._tokenizer, self._rng = tokenizer, rng
        turn = [{"role": "user", "content": _MARK}]
        template = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        self._before, self._after = template.split(_MARK)
        self._openings = [line for line in _OPENINGS.read_text().splitlines() if line[:1] != "#"]

    def begin(self) -> tuple[str, list[int], SamplingParams]:
        """An opening, and the request that continues it."""
        opening = self._rng.choice(self._openings)
        while _CHOICE.search(opening):
            opening = _CHOICE.sub(self._choose, opening)
        params = SamplingParams(
            max_new_tokens=_LONGEST,
            min_new_tokens=4,
            temperature=0.9,
            top_k=100,
            seed=self._rng.getrandbits(63),
        )
        return opening, self._encode(self._before + opening), params

    def finish(self, opening: str, rest: Completion) -> list[int]:
        """The templated prompt. One that rambles on is cut after a question, or a sentence."""
        text = opening + self._tokenizer.decode(rest.token_ids, skip_special_tokens=True)
        if rest.finish_reason == "length" and (whole := _LAST_SENTENCE_END.match(text)):
            text = whole[0]
        return self._encode(self._before + text.strip() + self._after)

    def _choose(self, match: re.Match[str]) -> str:
        if match[1] == "#":
            return str(self._rng.randint(2, 12) * self._rng.choice([1, 1, 2, 3, 5, 10, 25]))
        return self._rng.choice(match[1].split("|"))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
