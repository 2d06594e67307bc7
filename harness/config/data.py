"""Choose the rows that a command works on, and turn them into samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accuracy.scorer import ScoringOptions
from dataset import (
    LengthBudget,
    Overlong,
    Prepared,
    Row,
    Tokenizer,
    build_samples,
    file_sha256,
    synthetic_rows,
)
from dataset.tokenize.budget import CONTEXT_FLAG
from harness.config.data_files import DataFile, find_data_file, is_named_as_defined
from harness.load.loadgen_settings import MIN_REPLY_TOKENS, WHY_TWO_TOKENS
from loadgen_harness.benchmarks import Benchmark
from loadgen_harness.console import warn
from loadgen_harness.errors import SetupError
from loadgen_harness.findings import Finding
from loadgen_harness.flags import LARGEST
from loadgen_harness.spec import DataSpec

IGNORES_TOOLS = (
    "the tokenizer's chat template ignores `tools`, so the model is not told of them unless a "
    "server applies another template; use a model that can call tools"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    """Rows, and where they come from."""

    name: str
    rows: list[Row]
    file: DataFile | None = None
    sha256: str | None = None
    skipped_rows: int = 0
    is_benchmarks_own: bool = False
    has_media: bool = False
    warnings: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    """The warnings that also go into result.json."""
    notes: Sequence[str] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Data:
    benchmark: Benchmark
    """The benchmark, with the data set and limits of this mode."""
    source: Source
    tokenizer: str | None
    max_input_tokens: int
    max_new_tokens: int
    overlong: Overlong
    template_kwargs: Mapping[str, Any]
    caps_inputs: bool = True
    caps_rows: bool = False
    output_flag: str = "--max-new-tokens"
    """The flag that sets `max_new_tokens`."""
    scorer: str
    scoring: ScoringOptions = field(default_factory=ScoringOptions)

    @property
    def rows(self) -> list[Row]:
        return self.source.rows

    def budget(
        self,
        context_length: int | None,
        reserved_slots: int = 0,
        context_flag: str = CONTEXT_FLAG,
        min_free_slots: int = 0,
    ) -> LengthBudget:
        return LengthBudget(
            self.max_input_tokens if self.caps_inputs else LARGEST,
            self.max_new_tokens,
            context_length,
            reserved_slots,
            min_free_slots=min_free_slots,
            caps_rows=self.caps_rows,
            context_flag=context_flag,
            output_flag=self.output_flag,
            is_synthetic=self.source.file is None,
        )

    def build(self, tokenizer: "Tokenizer | None", budget: LengthBudget) -> Prepared:
        prepared = build_samples(
            self._rows_for(tokenizer), tokenizer, budget, self.overlong, self.template_kwargs
        )
        if prepared.unused_template_kwargs:
            warn(unused_kwargs_warning(prepared.unused_template_kwargs))
        if prepared.ignores_tools:
            warn(IGNORES_TOOLS)
        for done, places in (("skipped", prepared.skipped), ("truncated", prepared.truncated)):
            if places:
                warn(
                    f"{done} {len(places):,} of {len(self.rows):,} prompts for being over "
                    f"{budget.prompt_limit:,} tokens, first at {places[0]}"
                )
        return prepared

    def as_settings(self) -> dict[str, Any]:
        """Describe the data for a run's result.json."""
        file, tests = self.source.file, self.scoring.livecodebench_tests
        return {
            "dataset": self.source.name,
            "dataset_sha256": self.source.sha256,
            "prompt_column": file and file.prompt_column,
            "reference_column": file and file.reference_column,
            "samples": len(self.rows),
            "skip_samples": self.source.skipped_rows,
            "tokenizer": self.tokenizer,
            "max_input_tokens": self.max_input_tokens,
            "max_new_tokens": self.max_new_tokens,
            "overlong": self.overlong,
            "scorer": self.scorer,
            "livecodebench_tests": tests and str(tests.absolute()),
        }

    def _rows_for(self, tokenizer: "Tokenizer | None") -> list[Row]:
        """Use the rows' text if their token ids belong to another model's tokenizer."""
        file, skipped, first = self.source.file, self.source.skipped_rows, self.rows[0]
        if file is None or tokenizer is None or not isinstance(first.prompt, tuple):
            return self.rows
        if self.benchmark.is_model(self.tokenizer or "") or not file.has_ids_of_another(tokenizer):
            return self.rows
        warn(f"the token ids in {file.path} are not those of {self.tokenizer}; sending the text")
        return file.read(skipped + len(self.rows), as_text=True).rows[skipped:]


def resolve_data(spec: DataSpec, benchmark: Benchmark, *, for_loadgen: bool = True) -> Data:
    if benchmark.agentic and not spec.input_len:
        scored = " --mode accuracy scores its other data." if benchmark.accuracy.dataset else ""
        raise SetupError(
            f"{benchmark.name} replays conversations, which LoadGen cannot send. "
            f"Use `loadgen-harness bench --benchmark {spec.benchmark}`.{scored}"
        )
    if spec.output_len and spec.max_new_tokens:
        raise SetupError("--output-len is not allowed with --max-new-tokens. Keep one.")
    max_new_tokens = spec.output_len or spec.max_new_tokens or benchmark.max_new_tokens
    given = "--output-len" if spec.output_len else "--max-new-tokens"
    if for_loadgen and max_new_tokens < MIN_REPLY_TOKENS:
        where = (
            given if spec.output_len or spec.max_new_tokens else f"{spec.benchmark}: max_new_tokens"
        )
        raise SetupError(f"{where} needs {MIN_REPLY_TOKENS} or more: {WHY_TWO_TOKENS}.")
    source = _synthetic(spec, benchmark) if spec.input_len else _from_file(spec, benchmark)
    return with_source(spec, benchmark, source)


def with_source(spec: DataSpec, benchmark: Benchmark, source: Source) -> Data:
    """Put the spec's tokenizer and lengths together with rows that have been read."""
    # MLPerf's files hold prompts over the length that its rules state, and these are sent whole.
    is_sent_whole = benchmark.official and source.is_benchmarks_own and spec.overlong == "refuse"
    return Data(
        benchmark=benchmark,
        source=source,
        tokenizer=name_or_folder(spec.tokenizer or spec.model or benchmark.model),
        max_input_tokens=spec.max_input_tokens or spec.input_len or benchmark.max_input_tokens,
        max_new_tokens=spec.output_len or spec.max_new_tokens or benchmark.max_new_tokens,
        overlong=spec.overlong,
        template_kwargs=spec.chat_template_kwargs or {},
        caps_inputs=bool(spec.max_input_tokens) or not is_sent_whole,
        caps_rows=bool(spec.max_new_tokens),
        output_flag="--output-len" if spec.output_len else "--max-new-tokens",
        scorer=benchmark.accuracy.scorer,
    )


def unused_kwargs_warning(names: Sequence[str]) -> str:
    return (
        f"{', '.join(names)} in --chat-template-kwargs has no effect: the model's chat template "
        "has no such variable, or these prompts are sent without it"
    )


def name_or_folder(source: str) -> str:
    """Make a folder absolute, so that the run can be scored from anywhere."""
    return str(Path(source).resolve()) if Path(source).is_dir() else source


def _synthetic(spec: DataSpec, benchmark: Benchmark) -> Source:
    for flag in ("dataset", "prompt_column", "reference_column", "skip_samples"):
        if getattr(spec, flag):
            raise SetupError(
                f"--input-len makes its own prompts, so it is not allowed with "
                f"--{flag.replace('_', '-')}. Keep one."
            )
    assert spec.input_len
    count = spec.samples or benchmark.samples
    rows = synthetic_rows(count, spec.input_len, output_tokens=spec.output_len, seed=spec.seed)
    replies = f", with replies of {spec.output_len}" if spec.output_len else ""
    return Source(name=f"synthetic prompts of {spec.input_len} tokens{replies}", rows=rows)


def _from_file(spec: DataSpec, benchmark: Benchmark) -> Source:
    if spec.output_len:
        raise SetupError(
            "--output-len needs --input-len. For a file, give --max-new-tokens and --ignore-eos."
        )
    path, skip = find_data_file(spec.dataset, benchmark), spec.skip_samples
    file = DataFile(
        path=path,
        benchmark=benchmark,
        prompt_column=spec.prompt_column,
        reference_column=spec.reference_column,
    )
    is_own = is_named_as_defined(path, benchmark)
    count = spec.samples or (benchmark.samples if is_own else None)
    # People rename MLPerf's files, so one is known by its columns and its number of rows.
    is_counted = benchmark.official and count in (None, benchmark.samples)
    reading = file.read(None if is_counted or count is None else skip + count)
    rows, findings = reading.rows, reading.warnings
    if benchmark.official:
        is_whole = is_counted and len(rows) == benchmark.samples
        is_own = reading.has_columns and (is_whole or (is_own and len(rows) < benchmark.samples))
        if is_own:  # Its other columns record how it was made, and MLPerf does not send them.
            findings = [each for each in findings if each.code != "unused_column"]
    if len(rows) <= skip:
        raise SetupError(f"--skip-samples {skip} leaves none of the {len(rows):,} rows of {path}")
    rows = rows[skip:][:count]
    warnings: list[str] = [*findings]
    if count and len(rows) < count:
        warnings.append(
            f"{path} has only {len(rows):,} rows, not the {count:,} asked for; using them all"
        )
    return Source(
        name=str(path.absolute()),
        rows=rows,
        file=file,
        sha256=file_sha256(path) if path.is_file() else None,  # A pipe can be read only once.
        skipped_rows=skip,
        is_benchmarks_own=is_own,
        has_media=any(row.media for row in rows),
        warnings=warnings,
        findings=findings,
        notes=[reading.columns],
    )
