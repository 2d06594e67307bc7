"""Read a trace's rows, which give lengths in place of text."""

from collections.abc import Collection, Sequence

from dataset import names
from dataset.columns.prompts import named_column, output_limit
from dataset.columns.record import RecordColumns
from dataset.types import MOONCAKE_BLOCK, Row, SyntheticPrompt

_USUAL_BLOCKS = (MOONCAKE_BLOCK, *(2**power for power in range(25)))


def trace_row(columns: RecordColumns) -> Row | None:
    if (column := named_column(columns, names.INPUT_LENGTHS)) is None:
        return None
    tokens = columns.length(column, least=1) or columns.fail(f"`{column}` is empty; fill it in")
    blocks = columns.nested("hash_ids") or []
    if not isinstance(blocks, list) or not set(map(type, blocks)) <= {int}:
        columns.fail(f"`hash_ids` must be a list of whole numbers, not {blocks!r:.60}")
    columns.use("input length", column)
    columns.use("shared blocks", "hash_ids", "block_size")
    stated = columns.filled(names.OUTPUT_LENGTHS)[:1]
    columns.use("output length", *stated)
    new_tokens = columns.length(stated[0]) if stated else output_limit(columns)
    columns.use("ignore_eos", "ignore_eos")
    return Row(
        prompt=SyntheticPrompt(tokens, "trace", tuple(blocks), columns.length("block_size", 1)),
        max_new_tokens=new_tokens,
        ignore_eos=columns.switch("ignore_eos") if columns.filled(["ignore_eos"]) else bool(stated),
        path=columns.path,
        line=columns.line,
    )


def block_size(prompts: Sequence[SyntheticPrompt]) -> int | None:
    return fitting_block_size({(prompt.tokens, len(prompt.blocks)) for prompt in prompts})


def fitting_block_size(counts: Collection[tuple[int, int]]) -> int | None:
    """Find the tokens for each hash id that suit every prompt's (tokens, number of ids).

    Mooncake gives a last, partial block an id too. WEKA's traces do not.
    """
    with_partial = range(
        max(-(-tokens // ids) for tokens, ids in counts),
        min(((tokens - 1) // (ids - 1) for tokens, ids in counts if ids > 1), default=2**24) + 1,
    )
    whole_only = range(
        max(tokens // (ids + 1) for tokens, ids in counts) + 1,
        min(tokens // ids for tokens, ids in counts) + 1,
    )
    if MOONCAKE_BLOCK in whole_only:
        return MOONCAKE_BLOCK
    usual = [
        size for sizes in (with_partial, whole_only) for size in _USUAL_BLOCKS if size in sizes
    ]
    return next(iter(usual or with_partial or whole_only[::-1]), None)
