"""The model's own replies with the state behind each token, kept on disk."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

_SHARD_SECONDS = 60
_FEWEST_EXAMPLES = 16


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
