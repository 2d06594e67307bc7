"""The model's own replies with the state behind each token: on disk, and as padded batches.

Row i of a batch pairs state i with token i + 1.
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from torch import Tensor

_SHARD_SECONDS = 60
_FEWEST_EXAMPLES = 16
_SORTED_TOGETHER = 512
_MOST_ROWS_RATIO = 6
"""The limit on all rows per reply row. It bounds memory with long prompts and short replies."""


class Example(NamedTuple):
    tokens: NDArray[np.int32]
    """Prompt, then reply."""
    states: NDArray[np.uint16]
    """The bits of bfloat16: the final state after each token but the last."""
    prompt_length: int


class Corpus:
    """A folder of shards, each of which records how long it took to make."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.examples: list[Example] = []
        self.seconds = 0.0
        self._shards = 0
        for path in sorted(folder.glob("shard-*.safetensors")):
            self._read(path)

    def extend(
        self, source: Iterator[Example | None], seconds: float, report: Callable[[float, int], None]
    ) -> None:
        """Take examples until the corpus has cost `seconds` in all, or the source runs out."""
        started, fresh = time.monotonic(), []
        for example in source if self.seconds < seconds else ():
            fresh += [example] if example else []
            spent = time.monotonic() - started
            count = len(self.examples) + len(fresh)
            report(self.seconds + spent, count)
            if self.seconds + spent >= seconds and count >= _FEWEST_EXAMPLES:
                break
            if fresh and spent >= _SHARD_SECONDS:
                self._write(fresh, spent)
                started, fresh = time.monotonic(), []
        if fresh:
            self._write(fresh, time.monotonic() - started)

    def _write(self, examples: list[Example], seconds: float) -> None:
        path = self._folder / f"shard-{self._shards:05}.safetensors"
        content = {
            "tokens": np.concatenate([example.tokens for example in examples]),
            "states": np.concatenate([example.states for example in examples]),
            "lengths": np.array([(e.prompt_length, len(e.tokens)) for e in examples]),
            "seconds": np.array([seconds]),
        }
        save_file(content, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
        self._read(path)

    def _read(self, path: Path) -> None:
        content = load_file(path)
        prompts, lengths = content["lengths"].T
        tokens = np.split(content["tokens"], np.cumsum(lengths)[:-1])
        states = np.split(content["states"], np.cumsum(lengths - 1)[:-1])
        self.examples += map(Example, tokens, states, prompts.tolist())
        self.seconds += float(content["seconds"][0])
        self._shards += 1


class TrainingBatch(NamedTuple):
    """Prompts are padded on the left and replies on the right, so all replies start at `start`."""

    states: Tensor
    """[sequence, row, hidden]. Row i + 1 is also what row i has to predict."""
    tokens: Tensor
    """[sequence, row]: the token that the row's state produced."""
    present: Tensor
    """[sequence, row]: False in the padding."""
    start: int


def collate(examples: Sequence[Example]) -> TrainingBatch:
    start = max(example.prompt_length for example in examples) - 1
    shape = len(examples), start + max(map(reply_length, examples))
    states = torch.zeros(*shape, examples[0].states.shape[1])
    tokens, present = torch.zeros(shape, dtype=torch.long), torch.zeros(shape, dtype=torch.bool)
    for index, example in enumerate(examples):
        rows = slice(start + 1 - example.prompt_length, start + reply_length(example))
        states[index, rows] = torch.from_numpy(example.states).view(torch.bfloat16)
        tokens[index, rows] = torch.from_numpy(example.tokens[1:])
        present[index, rows] = True
    return TrainingBatch(states, tokens, present, start)


def reply_length(example: Example) -> int:
    return len(example.tokens) - example.prompt_length


def reply_only(example: Example) -> Example:
    cut = example.prompt_length - 1
    return Example(example.tokens[cut:], example.states[cut:], 1)


def one_pass(examples: Sequence[Example], rows: int, rng: random.Random) -> Iterator[TrainingBatch]:
    """Yield every example once, in batches of about `rows` reply rows of similar length."""
    shuffled = rng.sample(examples, len(examples))
    groups: list[list[Example]] = []
    for first in range(0, len(shuffled), _SORTED_TOGETHER):
        groups.append([])
        some = shuffled[first : first + _SORTED_TOGETHER]
        for example in sorted(some, key=lambda each: (reply_length(each), each.prompt_length)):
            count = len(groups[-1])
            width = max(len(member.tokens) for member in [example, *groups[-1]])
            if count * reply_length(example) >= rows or count * width >= rows * _MOST_ROWS_RATIO:
                groups.append([])
            groups[-1].append(example)
    rng.shuffle(groups)
    return map(collate, groups)
