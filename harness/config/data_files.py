"""Find a benchmark's data file, and read it by the benchmark's columns where it has them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from dataset import DatasetError, Row, Tokenizer, read_records, read_rows, resolve_dataset
from dataset.columns.bfcl import is_bfcl_folder
from dataset.columns.record import RecordColumns as Record
from dataset.tokenize.tokenizer import check_ids_spell
from loadgen_harness.benchmarks import Benchmark, Columns
from loadgen_harness.errors import SetupError
from loadgen_harness.findings import Finding

_USUAL_FOLDER = Path("data")


def find_data_file(given: str | None, benchmark: Benchmark) -> Path:
    """Find the file. `given` is --dataset: a file, or the folder of the benchmark's download."""
    if benchmark.dataset_source is None:
        return resolve_dataset(given or benchmark.dataset)
    if given and not Path(given).is_dir():
        try:
            return resolve_dataset(given)
        except DatasetError as error:
            raise SetupError(f"{error}\n{_how_to_get(benchmark)}") from error
    if found := next(filter(Path.is_file, _places(given, Path(benchmark.dataset))), None):
        return found
    if given and is_bfcl_folder(Path(given)):
        return Path(given)
    where = given or f"the working folder or {_USUAL_FOLDER}/"
    raise SetupError(f"{benchmark.dataset} is not in {where}.\n{_how_to_get(benchmark)}")


def is_named_as_defined(path: Path, benchmark: Benchmark) -> bool:
    if benchmark.dataset_source:
        return path.name.removesuffix(".gz") == Path(benchmark.dataset).name
    try:
        return path.samefile(resolve_dataset(benchmark.dataset))
    except DatasetError:
        return False


def _places(folder: str | None, file: Path) -> Iterator[Path]:
    names = (file.name, f"{file.name}.gz")  # Llama 2's comes gzipped.
    if folder is None:
        yield from (file.with_name(name) for name in names)
    for depth in range(4):
        for name in names:
            yield from sorted(Path(folder or _USUAL_FOLDER).glob("*/" * depth + name))


def _how_to_get(benchmark: Benchmark) -> str:
    return (
        f"To get the data of {benchmark.name}:\n  {benchmark.dataset_source}\n"
        "Then name the file, or its folder, with --dataset."
    )


@dataclass(frozen=True, slots=True)
class Reading:
    rows: list[Row]
    warnings: list[Finding]
    columns: str
    """A line that says which column became what."""
    has_columns: bool = False
    """Whether the prompts are in the benchmark's columns."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DataFile:
    path: Path
    benchmark: Benchmark
    prompt_column: str | None
    reference_column: str | None

    def read(self, limit: int | None, *, as_text: bool = False) -> Reading:
        columns = self.benchmark.columns
        if as_text:
            columns = replace(columns, input_ids=())
        try:
            reading = self._read(limit, columns)
        except DatasetError:
            # Only now is it worth a look at the columns: a large pickle is slow to open.
            if columns == Columns() or not self.path.is_file():
                raise
            if (present := self._present(columns)) == columns:
                raise
            reading = self._read(limit, present)
            if replace(present, reference=columns.reference) != columns:
                return reading
        has_columns = not columns.input_ids or isinstance(reading.rows[0].prompt, tuple)
        return replace(reading, has_columns=has_columns)

    def has_ids_of_another(self, tokenizer: Tokenizer) -> bool:
        """Whether the first row has a text that `tokenizer` does not read in its ids."""
        columns = self.benchmark.columns
        if self.prompt_column or not (columns.input_ids and columns.prompt and self.path.is_file()):
            return False
        record = self._first_record()
        with_ids, text = record.filled(columns.input_ids), record.first_text(columns.prompt)
        if not with_ids or text is None:
            return False
        try:
            check_ids_spell(tuple(record.nested(with_ids[0])), "", text, tokenizer)
        except DatasetError:
            return True
        return False

    def _read(self, limit: int | None, columns: Columns) -> Reading:
        prompt_format = self.benchmark.prompt_format
        if prompt_format and self.prompt_column:
            for name in self.benchmark.columns.prompt:
                prompt_format = prompt_format.replace(f"{{{name}}}", f"{{{self.prompt_column}}}")
        warnings: list[Finding] = []
        described: list[str] = []
        rows = read_rows(
            self.path,
            limit=limit,
            prompt_column=self.prompt_column or columns.input_ids + columns.prompt,
            reference_column=self.reference_column or columns.reference,
            prompt_format=prompt_format,
            chat_template=self.benchmark.chat_template,
            warn=warnings.append,
            describe=described.append,
        )
        return Reading(rows, warnings, described[0])

    def _present(self, columns: Columns) -> Columns:
        record = self._first_record()
        if not record.present(columns.input_ids + columns.prompt):
            columns = replace(columns, input_ids=(), prompt=())
        return columns if record.present(columns.reference) else replace(columns, reference=())

    def _first_record(self) -> Record:
        line, record = next(read_records(self.path, self.benchmark.columns.prompt), (1, {}))
        return Record(record, self.path, line)
