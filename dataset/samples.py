"""Tokenized samples, their JSONL file and their length statistics."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from dataset.columns.rows import iter_rows
from dataset.types import DatasetError, Message, Row
from loadgen_harness.console import counted
from loadgen_harness.files import write_lines
from loadgen_harness.media import content_text


@dataclass(frozen=True, slots=True)
class Sample:
    """A templated prompt, and what its reply is scored against."""

    input_ids: tuple[int, ...]
    reference: str | None = None
    key_phrase: str | None = None
    subset: str | None = None
    line: int = 0
    """Its line in the file that it was read from."""
    _: KW_ONLY
    task: str | None = None
    """The scoring task, if the row names one or its columns imply one."""
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Whatever else scoring needs, as JSON values."""
    messages: list[Message] | None = field(default=None, compare=False)
    """The conversation that the ids were made of. With no tokenizer there are no ids."""
    tools: list[dict[str, Any]] | None = field(default=None, hash=False)
    """The tools that the conversation offers. The ids include them."""
    max_new_tokens: int | None = None
    """The row's own output limit. None means the run's."""
    ignore_eos: bool = False


def sample_of(
    row: Row, input_ids: tuple[int, ...], messages: list[Message] | None, max_new_tokens: int | None
) -> Sample:
    return Sample(
        input_ids,
        row.reference,
        row.key_phrase,
        row.subset,
        row.line,
        task=row.task,
        extra=row.extra,
        messages=messages,
        tools=row.tools,
        max_new_tokens=max_new_tokens,
        ignore_eos=row.ignore_eos,
    )


def write_samples(samples: Iterable[Sample], path: Path, *, with_messages: bool = False) -> None:
    """Write JSONL. Messages are included for a sample without ids, or for all `with_messages`."""
    write_lines((_as_json(sample, with_messages) for sample in samples), path)


def read_samples(path: Path) -> list[Sample]:
    samples = []
    for row in iter_rows(path):
        if isinstance(row.prompt, tuple):
            samples.append(sample_of(row, row.prompt, None, row.max_new_tokens))
        elif isinstance(row.prompt, list):
            samples.append(sample_of(row, (), row.prompt, row.max_new_tokens))
        else:
            raise DatasetError(f"{row.place}: has no `input_ids`; `prepare` writes them")
    return samples


def _as_json(sample: Sample, with_messages: bool) -> str:
    messages = [
        {**each, "content": content_text(each["content"])} for each in sample.messages or ()
    ]
    prompt = {"input_ids": sample.input_ids} if sample.input_ids else {"messages": messages}
    optional = {
        "messages": with_messages and messages,
        "tools": sample.tools,
        "key_phrase": sample.key_phrase,
        "subset": sample.subset,
        "task": sample.task,
        "extra": dict(sample.extra),
        "max_new_tokens": sample.max_new_tokens,
        "ignore_eos": sample.ignore_eos,
    }
    filled = {key: value for key, value in optional.items() if value}
    return json.dumps({**prompt, "reference": sample.reference, **filled}, default=str)


@dataclass(frozen=True, slots=True, kw_only=True)
class LengthStatistics:
    """Prompt lengths in tokens, chat template included. `str()` gives a line for the terminal."""

    count: int
    total: int
    min: int
    p50: int
    p90: int
    p99: int
    max: int

    @property
    def mean(self) -> float:
        return self.total / self.count

    def __str__(self) -> str:
        return (
            f"{counted(self.count, 'sample')}, {self.total:,} prompt tokens: "
            f"mean {self.mean:,.1f}, min {self.min:,}, p50 {self.p50:,}, p90 {self.p90:,}, "
            f"p99 {self.p99:,}, max {self.max:,}"
        )


def length_statistics(samples: Sequence[Sample]) -> LengthStatistics:
    if not samples:
        raise ValueError("there are no samples to measure")
    lengths = sorted(len(sample.input_ids) for sample in samples)
    p50, p90, p99 = (lengths[len(lengths) * percent // 100] for percent in (50, 90, 99))
    return LengthStatistics(
        count=len(lengths),
        total=sum(lengths),
        min=lengths[0],
        p50=p50,
        p90=p90,
        p99=p99,
        max=lengths[-1],
    )
