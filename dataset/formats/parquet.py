"""Parquet, read a few rows at a time."""

from pathlib import Path
from typing import IO

from dataset import limits
from dataset.formats.records import Records, check_nesting, check_unique
from dataset.types import DatasetError

_BATCH_ROWS = 64


def read_parquet(file: IO[bytes], path: Path) -> Records:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        # By default it keeps all that it has read, which with images is gigabytes.
        table = ParquetFile(file, pre_buffer=False, buffer_size=2**20)
        check_unique(table.schema_arrow.names)
        if table.metadata.num_rows > limits.ROWS:
            raise limits.too_many_rows(path)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        if sum(group.total_byte_size for group in groups) > limits.FILE_BYTES:
            raise limits.too_large(path)
        batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
        for number, record in enumerate((row for b in batches for row in b.to_pylist()), start=1):
            check_nesting(record, f"{path}:{number}")
            yield number, record
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DatasetError(
            f"{path}: cannot be read as Parquet: {cause}. Save or download it again"
        ) from error
