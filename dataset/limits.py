"""Size limits for a data file. Each is well above MLPerf's files and the public data sets."""

from dataset.types import DatasetError

FILE_BYTES = 16 * 2**30
"""The largest file, whether compressed or unpacked."""
ROW_CHARACTERS = 2**28
ROWS = 10_000_000
"""The most rows, or in CSV and plain text the most lines."""
WORKBOOK_BYTES = 128 * 2**20
"""The largest workbook when unpacked. It is loaded whole."""
WORKBOOK_CELLS = 50_000_000
MEDIA_BYTES = 64 * 2**20
"""The largest image or audio file."""
NESTING = 64
STATED_TOKENS = 2**24
"""The largest token count that a row may give, as in `input_length`."""


def too_large(place: object) -> DatasetError:
    return DatasetError(f"{place}: holds over {FILE_BYTES >> 30} GiB, the limit; split the file")


def too_large_workbook(place: object) -> DatasetError:
    return DatasetError(
        f"{place}: is over the limit for a workbook, {WORKBOOK_BYTES >> 20} MiB unpacked or "
        f"{WORKBOOK_CELLS:,} cells; save it as CSV"
    )


def too_many_rows(place: object) -> DatasetError:
    return DatasetError(f"{place}: has over {ROWS:,} rows, the limit; split the file")


def too_long(place: object) -> DatasetError:
    return DatasetError(
        f"{place}: the row is over {ROW_CHARACTERS:,} characters, the limit; "
        "look for a quote or bracket that is never closed"
    )


def too_deep(place: object) -> DatasetError:
    return DatasetError(f"{place}: is nested too deeply; flatten it to {NESTING} levels or fewer")
