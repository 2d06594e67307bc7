"""Recognise a workload from its flags or its file, and refuse the flags that do not suit it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dataset import names
from dataset.columns.prompts import usual_prompt_column
from dataset.columns.record import RecordColumns
from dataset.columns.usage import ColumnUsage
from dataset.files import file_sha256
from dataset.formats.reader import read_records
from dataset.formats.records import Record
from dataset.preparation import with_models_context
from dataset.tokenize.budget import LengthBudget
from dataset.tokenize.tokenizer import Tokenizer, template_uses, with_template_kwargs
from dataset.types import DatasetError, Row
from dataset.workloads.agentic import AgenticConversations, read_recordings
from dataset.workloads.images import synthetic_images
from dataset.workloads.options import chosen, output_lengths, refuse_flags, refuse_turn_flags
from dataset.workloads.scripts import Script
from dataset.workloads.synthetic import SyntheticConversations, check_synthetic
from dataset.workloads.text_files import ScriptReader, has_spans
from dataset.workloads.texts import TextConversations, in_time_order
from dataset.workloads.times import duration_note
from dataset.workloads.trace_files import HasText, is_weka, read_trace
from dataset.workloads.traces import TraceConversations, choose_rows
from dataset.workloads.types import Conversations, WorkloadSource
from loadgen_harness.benchmarks import Agentic
from loadgen_harness.findings import Finding
from loadgen_harness.spec import WorkloadSpec

_Records = Iterable[tuple[Path, int, Record]]
_Opened = AgenticConversations | SyntheticConversations | TextConversations | TraceConversations
_NOT_OF_A_REPLAY = (
    *("prompt_column", "reference_column", "input_len", "output_len", "shared_prefix_len"),
    *("prefix_groups", "system_prompt", "block_size", "shrink"),
)
_SETTINGS = (
    *("prompt_column", "samples", "skip_samples", "input_len", "output_len", "shared_prefix_len"),
    *("prefix_groups", "turns", "system_prompt", "think_time", "history", "block_size", "shrink"),
    *("max_input_tokens", "max_new_tokens", "overlong", "seed"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Source:
    spec: WorkloadSpec
    make: Callable[[WorkloadSpec, "Tokenizer | None", LengthBudget, bool], _Opened]
    kind: str
    name: str = "synthetic"
    sha256: str | None = None
    is_timed: bool = False
    reads_media: bool = False
    notes: Sequence[str] = ()
    findings: Sequence[Finding] = ()

    @property
    def has_media(self) -> bool:
        return self.reads_media or bool(self.spec.images or self.spec.image_size)

    @property
    def settings(self) -> dict[str, Any]:
        flags = {name: getattr(self.spec, name) for name in _SETTINGS}
        if images := synthetic_images(self.spec):
            flags |= {"images": images.count, "image_size": f"{images.width}x{images.height}"}
        return {"dataset": self.name, "kind": self.kind, "dataset_sha256": self.sha256, **flags}

    def open(
        self, tokenizer: "Tokenizer | None", budget: LengthBudget, *, with_messages: bool
    ) -> Conversations:
        if self.spec.chat_template_kwargs and tokenizer is not None:
            tokenizer = with_template_kwargs(tokenizer, self.spec.chat_template_kwargs)
        budget = with_models_context(budget, tokenizer)
        opened = self.make(self.spec, tokenizer, budget, with_messages)
        for name in self.spec.chat_template_kwargs or ():
            if tokenizer is not None and not template_uses(tokenizer, name):
                text = f"the chat template has no variable `{name}` for --chat-template-kwargs"
                opened.findings.append(Finding("no_effect", text))
        return opened


def read_workload(spec: WorkloadSpec, path: Path | None) -> WorkloadSource:
    """Read and validate a file or a folder of traces. With no path, the prompts are synthetic."""
    refuse_flags(spec, ["reference_column"], "is for scoring, which a workload does not have")
    synthetic_images(spec)
    if output_lengths(spec):
        refuse_flags(spec, ["max_new_tokens"], "conflicts with --output-len")
    if path is None:
        check_synthetic(spec)
        return _Source(spec=spec, make=SyntheticConversations, kind="synthetic")
    synthetic = ("input_len", "shared_prefix_len", "prefix_groups")
    refuse_flags(spec, synthetic, "is for synthetic prompts, and not for a --dataset")
    files = sorted(path.glob("[!.]*.json*")) if path.is_dir() else [path]
    source = _read_files(spec, path, files)
    # A pipe cannot be read again.
    hashes = [file_sha256(file) for file in files if file.is_file()]
    sha256 = hashlib.sha256("".join(hashes).encode()).hexdigest() if hashes[1:] else "".join(hashes)
    return replace(source, name=path.name or str(path), sha256=sha256 or None)


def read_agentic(
    spec: WorkloadSpec, path: Path, rules: Agentic
) -> tuple[WorkloadSource, list[Row]]:
    """Read the data of an agentic benchmark. Also return each conversation's first row."""
    refuse_flags(spec, _NOT_OF_A_REPLAY, "is not for a benchmark's recorded conversations")
    if spec.history == "live" or spec.overlong == "truncate":
        flag = "--history live" if spec.history == "live" else "--overlong truncate"
        raise DatasetError(f"{flag} would change the recorded history; leave out it or --benchmark")
    usage = ColumnUsage(is_prompt_chosen=False)
    recordings = read_recordings(path, usage)
    recordings = recordings[chosen(spec, len(recordings), path)]
    for each in recordings:
        each.turns = each.turns[: spec.turns]
        if rules.salt and not each.system:
            raise DatasetError(
                f"{each.turns[0].row.place}: {each.id} has no `system`, which the benchmark's "
                "salts go around; add one"
            )
    unused = usage.warning()
    source = _Source(
        spec=spec,
        make=partial(AgenticConversations, recordings, rules),
        kind="agentic replay" + ", salted" * rules.salt + ", delayed" * rules.delays,
        name=path.name,
        sha256=file_sha256(path) if path.is_file() else None,
        notes=[usage.description()],
        findings=[Finding("unused_column", f"{path}: {unused}")] if unused else [],
    )
    return source, [each.turns[0].row for each in recordings]


def _read_files(spec: WorkloadSpec, path: Path, files: list[Path]) -> _Source:
    def read() -> Iterator[tuple[Path, int, Record]]:
        wanted = [spec.prompt_column] if spec.prompt_column else []
        for file in files:
            for line, record in read_records(file, wanted, whole=spec.samples is None):
                yield file, line, record

    rest = read()
    first = next(rest, None)
    columns = RecordColumns(first[2], *first[:2]) if first else RecordColumns({}, path, 1)
    if path.is_dir() and not is_weka(columns) and not has_spans(columns):
        raise DatasetError(
            f"{path}: is a folder, but not of WEKA or OpenTelemetry traces; name a file in it"
        )
    records: _Records = chain([first] if first else [], rest)
    if not spec.prompt_column and (is_weka(columns) or _is_only_lengths(columns)):
        try:
            return _trace(spec, path, records)
        except HasText as error:
            if not path.is_file():
                raise DatasetError(f"{error}; give a file, and not a pipe or folder") from error
            records = read()
    return _texts(spec, path, records)


def _is_only_lengths(columns: RecordColumns) -> bool:
    column = usual_prompt_column(columns)
    has_text = columns.filled([*names.REQUESTS, "role", *([column] if column else [])])
    return bool(columns.filled(names.INPUT_LENGTHS)) and not has_text


def _trace(spec: WorkloadSpec, path: Path, records: _Records) -> _Source:
    trace = read_trace(records)
    refuse_flags(spec, ("history", "system_prompt"), "is not for a trace, which has no text")
    trace.finish(path, spec.block_size)
    if max(trace.parents) < 0:
        refuse_turn_flags(spec)
    rows = choose_rows(trace, spec, path)
    times = np.asarray(trace.times)[rows]
    is_timed = not np.isnan(times[0])
    return _Source(
        spec=spec,
        make=partial(TraceConversations, trace, rows),
        kind=trace.kind,
        is_timed=is_timed,
        notes=trace.notes + ([duration_note(times)] if is_timed else []),
        findings=trace.findings,
    )


def _texts(spec: WorkloadSpec, path: Path, records: _Records) -> _Source:
    reader = ScriptReader(spec)
    scripts = reader.read(records, path)
    refuse_flags(
        spec, ("shrink", "block_size"), "is for a trace of lengths, and this file has text"
    )
    media = [each for script in scripts for turn in script for each in turn.row.media]
    if any(each.seconds for each in media):
        unsent = ("system_prompt", "output_len", "images", "image_size")
        refuse_flags(spec, unsent, "is not for audio, which is only transcribed")
    untimed = [script[0].row.place for script in scripts if script[0].at_s is None]
    if 0 < len(untimed) < len(scripts):
        text = f"{untimed[0]}: has no timestamp, so those of the other rows are not used; add one"
        reader.findings.append(Finding("unused_column", text))
    if all(len(script) == 1 for script in scripts):
        refuse_turn_flags(spec)
    if all(turn.follows is None for script in scripts for turn in script):
        refuse_flags(spec, ["history"], "has no effect, as each turn has its whole history")
    scripts = in_time_order(scripts)[chosen(spec, len(scripts), path)]
    scripts = [_with_flags(script[: spec.turns], spec) for script in scripts]
    times = [turn.at_s for script in scripts for turn in script if turn.at_s is not None]
    has_turns = any(len(script) > 1 for script in scripts)
    return _Source(
        spec=spec,
        make=partial(TextConversations, scripts),
        kind=reader.kind or ("conversations" if has_turns else "prompts"),
        is_timed=not untimed,
        reads_media=bool(media),
        notes=reader.notes + ([duration_note(times)] if times else []),
        findings=reader.findings,
    )


def _with_flags(script: Script, spec: WorkloadSpec) -> Script:
    """Apply --history and --think-time."""
    for at, turn in enumerate(script):
        has_no_reply = turn.follows is not None and script[turn.follows].reply is None
        if has_no_reply and spec.history == "recorded":
            raise DatasetError(
                f"{turn.row.place}: has no replies for --history recorded; use --history live"
            )
        if turn.after and spec.think_time is not None:
            script[at] = replace(turn, think_s=spec.think_time)
    return [replace(turn, reply=None) for turn in script] if spec.history == "live" else script
