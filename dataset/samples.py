"""Samples, and the file that holds them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dataset.errors import DatasetError
from dataset.files import write_lines
from dataset.rows import Row, read_rows


@dataclass(frozen=True, slots=True)
class Sample:
    """A templated prompt, and what its reply is scored against."""

    input_ids: tuple[int, ...]
    reference: str | None = None
    key_phrase: str | None = None
    subset: str | None = None
    line: int = 0
    """Its line in the file that it was read from."""


def sample_of(row: Row, input_ids: tuple[int, ...]) -> Sample:
    return Sample(input_ids, row.reference, row.key_phrase, row.subset, row.line)


def write_samples(samples: Iterable[Sample], path: Path) -> None:
    write_lines(map(_as_json, samples), path)


def read_samples(path: Path) -> list[Sample]:
    samples = []
    for row in read_rows(path):
        if not isinstance(row.prompt, tuple):
            raise DatasetError(f"{row.place}: has no `input_ids`; `prepare` writes them")
        samples.append(sample_of(row, row.prompt))
    return samples


def _as_json(sample: Sample) -> str:
    record = {"input_ids": sample.input_ids, "reference": sample.reference}
    optional = {"key_phrase": sample.key_phrase, "subset": sample.subset}
    return json.dumps(record | {key: text for key, text in optional.items() if text is not None})
