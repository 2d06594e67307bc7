"""Make samples of rows, and hold them to the length budget before anything is sent."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

from tqdm import tqdm

from dataset.budget import LengthBudget
from dataset.errors import DatasetError
from dataset.row import Row
from dataset.samples import Sample, sample_of
from dataset.template import encode_prompt
from dataset.tokenizer import Tokenizer
from dataset.truncation import truncate

Overlong = Literal["refuse", "truncate", "skip"]
OVERLONG_POLICIES: tuple[Overlong, ...] = get_args(Overlong)

_ROWS_NAMED = 5


@dataclass(frozen=True, slots=True)
class Prepared:
    samples: list[Sample]
    skipped: list[str]
    """The `file:line` of each row that was left out; `truncated`, of each that was shortened."""
    truncated: list[str]


def build_samples(
    rows: Sequence[Row], tokenizer: Tokenizer, budget: LengthBudget, overlong: Overlong = "refuse"
) -> Prepared:
    if overlong not in OVERLONG_POLICIES:
        raise ValueError(f"overlong must be one of {OVERLONG_POLICIES}, not {overlong!r}")
    limit = budget.prompt_limit
    samples, too_long = [], []
    for row in tqdm(rows, "Tokenizing", unit="row", delay=2, leave=False, disable=None):
        with _naming(row):
            ids = encode_prompt(row.prompt, tokenizer)
            if len(ids) > limit:
                too_long.append((row.place, len(ids)))
                if overlong != "truncate" or limit == 0:
                    continue
                ids = truncate(row.prompt, tokenizer, limit)
        samples.append(sample_of(row, ids))
    if too_long and (overlong == "refuse" or not samples):
        raise DatasetError(_refusal(too_long, len(rows), budget))
    places = [place for place, _ in too_long]
    if overlong == "skip":
        return Prepared(samples, skipped=places, truncated=[])
    return Prepared(samples, skipped=[], truncated=places)


@contextmanager
def _naming(row: Row) -> Iterator[None]:
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"{row.place}: {error}") from error


def _refusal(too_long: list[tuple[str, int]], total: int, budget: LengthBudget) -> str:
    longest = max(tokens for _, tokens in too_long)
    lines = [
        f"{len(too_long):,} of {total:,} prompts {'is' if len(too_long) == 1 else 'are'} over "
        f"the limit of {budget.prompt_limit:,} tokens, chat template included:",
        *(f"  {place}: {tokens:,} tokens" for place, tokens in too_long[:_ROWS_NAMED]),
    ]
    if len(too_long) > _ROWS_NAMED:
        lines.append(f"  and {len(too_long) - _ROWS_NAMED:,} more")
    lines.append(_arithmetic(longest, budget))
    lines.append(f"To send every prompt whole, use {_flags_that_fit(longest, budget)}.")
    if len(too_long) < total:
        lines.append("Or use --overlong truncate to shorten them, or --overlong skip to drop them.")
    elif budget.prompt_limit > 0:
        lines.append("Or use --overlong truncate to shorten them; --overlong skip leaves none.")
    return "\n".join(lines)


def _arithmetic(longest: int, budget: LengthBudget) -> str:
    reserved = f" + {budget.reserved_slots} reserved" if budget.reserved_slots else ""
    have = f"; it is {budget.context_length}" if budget.context_length else ""
    return (
        f"The longest needs a context length of {budget.context_needed(longest)} "
        f"({longest} prompt + {budget.max_new_tokens} new{reserved}){have}."
    )


def _flags_that_fit(longest: int, budget: LengthBudget) -> str:
    flags = [f"--max-input-tokens {longest}"] if longest > budget.max_input_tokens else []
    needed = budget.context_needed(longest)
    if budget.context_length is not None and needed > budget.context_length:
        fewer = budget.max_new_tokens - (needed - budget.context_length)
        otherwise = f" (or --max-new-tokens {fewer})" if fewer > 1 else ""
        flags.append(f"--context-length {needed}{otherwise}")
    return " and ".join(flags)
