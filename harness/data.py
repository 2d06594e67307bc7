"""Which rows a command works on, and how they become samples."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from benchmarks import Benchmark
from dataset import (
    DatasetError,
    LengthBudget,
    Overlong,
    Prepared,
    Row,
    Tokenizer,
    build_samples,
    file_sha256,
    read_rows,
    resolve_dataset,
)
from harness.console import warn
from harness.errors import SetupError


@dataclass(frozen=True, slots=True, kw_only=True)
class Data:
    path: Path
    sha256: str | None
    is_benchmarks_own: bool
    rows: list[Row]
    prompt_column: str | None
    reference_column: str | None
    tokenizer: str
    max_input_tokens: int
    max_new_tokens: int
    overlong: Overlong

    def build(
        self, tokenizer: Tokenizer, context_length: int | None, reserved_slots: int = 0
    ) -> Prepared:
        budget = LengthBudget(
            self.max_input_tokens, self.max_new_tokens, context_length, reserved_slots
        )
        prepared = build_samples(self.rows, tokenizer, budget, self.overlong)
        for done, places in (("skipped", prepared.skipped), ("truncated", prepared.truncated)):
            if places:
                warn(
                    f"{done} {len(places):,} of {len(self.rows):,} prompts for being over "
                    f"{budget.prompt_limit:,} tokens, first at {places[0]}"
                )
        return prepared


def resolve_data(args: argparse.Namespace, benchmark: Benchmark) -> Data:
    max_new_tokens = args.max_new_tokens or benchmark.max_new_tokens
    if max_new_tokens < 2:
        raise SetupError(
            f"{args.benchmark}: max_new_tokens needs to be 2 or more, since LoadGen times the "
            "tokens after the first. Change it, or give --max-new-tokens."
        )
    path = resolve_dataset(args.dataset or benchmark.dataset)
    own = _is_dataset_of(benchmark, path)
    limit = args.samples or (benchmark.samples if own else None)
    rows = read_rows(
        path, limit=limit, prompt_column=args.prompt_column, reference_column=args.reference_column
    )
    if limit and len(rows) < limit:
        warn(f"{path} has only {len(rows):,} rows, not the {limit:,} asked for; using them all")
    return Data(
        path=path.absolute(),
        sha256=file_sha256(path) if path.is_file() else None,  # A pipe can be read only once.
        is_benchmarks_own=own,
        rows=rows,
        prompt_column=args.prompt_column,
        reference_column=args.reference_column,
        tokenizer=name_or_folder(args.tokenizer or args.model or benchmark.model),
        max_input_tokens=args.max_input_tokens or benchmark.max_input_tokens,
        max_new_tokens=max_new_tokens,
        overlong=args.overlong,
    )


def name_or_folder(source: str) -> str:
    """A folder is made absolute, so that the run can be scored from anywhere."""
    return str(Path(source).resolve()) if Path(source).is_dir() else source


def _is_dataset_of(benchmark: Benchmark, path: Path) -> bool:
    try:
        return path.samefile(resolve_dataset(benchmark.dataset))
    except DatasetError:
        return False
