"""Score an accuracy log that has no run folder: another harness's, or a compliance run's."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from accuracy.aggregate import Score, ScoreBounds
from accuracy.errors import ScoringError
from accuracy.evaluate import evaluate
from accuracy.log import detect_dtype, read_log, read_logged_texts
from accuracy.output import format_official, format_score, save_score
from accuracy.questions import check_targets, questions_of
from accuracy.replies import DecodedReply, decode_replies
from accuracy.scorer import Question, ScoringOptions
from accuracy.scripts import script_of
from dataset import DatasetError, iter_rows, load_tokenizer, read_records, resolve_dataset
from dataset.columns.record import RecordColumns
from loadgen_harness.benchmarks import (
    DEFAULT_BENCHMARK,
    Benchmark,
    bundled_benchmarks,
    load_benchmark,
)
from loadgen_harness.console import show


def score_log(
    log: Path,
    questions: Sequence[Question],
    *,
    tokenizer: str,
    scorer: str,
    bounds: ScoreBounds | None = None,
    dtype: str | None = None,
    max_new_tokens: int | None = None,
    sampled: bool = False,
) -> Score:
    """Score a log, and write nothing. An empty entry is an empty reply, as in MLPerf."""
    script, bounds = script_of(scorer), bounds or ScoreBounds()
    if script.log_holds != "ids":
        texts = (DecodedReply(*entry, tokens=0) for entry in read_logged_texts(log, script))
        score = evaluate(texts, questions, script, bounds, sampled=sampled)
        return replace(score, knows_cut_offs=False)
    detected = detect_dtype(log)
    if dtype not in (None, detected) and any(len(entry.token_ids) > 8 for entry in read_log(log)):
        raise ScoringError(f"{log}: holds {detected} ids, not {dtype}; leave --dtype out")
    replies = decode_replies(
        read_log(log, dtype or detected),
        load_tokenizer(tokenizer),
        script,
        max_new_tokens=max_new_tokens,
    )
    replies = _check_vocabulary(replies, log, tokenizer)
    score = evaluate(replies, questions, script, bounds, sampled=sampled)
    return replace(score, knows_cut_offs=max_new_tokens is not None)


def _check_vocabulary(
    replies: Iterable[DecodedReply], log: Path, tokenizer: str
) -> Iterator[DecodedReply]:
    """Raise if most replies have unknown ids. A few are normal with a padded vocabulary."""
    count = unknown = 0
    for reply in replies:
        count, unknown = count + 1, unknown + reply.has_unknown_ids
        yield reply
    if 2 * unknown > count:
        raise ScoringError(
            f"{log}: {unknown:,} of {count:,} replies have ids that the tokenizer of {tokenizer} "
            "does not; name the run's own with --benchmark or --tokenizer"
        )


def run_command(args: argparse.Namespace, options: ScoringOptions) -> int:
    """Run `score --mlperf-accuracy-file`."""
    data = resolve_dataset(args.dataset_file)
    name = args.benchmark or _benchmark_by_file_name(data)
    benchmark = load_benchmark(name or DEFAULT_BENCHMARK, args.round).for_accuracy()
    check_targets(benchmark)
    scorer = args.scorer or benchmark.accuracy.scorer
    tokenizer = args.tokenizer or benchmark.model
    questions = _questions(args, data, benchmark, scorer, options)
    has_targets = name and (len(questions), scorer) == (
        benchmark.samples,
        benchmark.accuracy.scorer,
    )
    bounds = ScoreBounds(benchmark.accuracy_targets, benchmark.accuracy_ceilings)
    score = score_log(
        args.mlperf_accuracy_file,
        questions,
        tokenizer=tokenizer,
        scorer=scorer,
        bounds=bounds if has_targets else None,
        dtype=args.dtype,
        max_new_tokens=args.max_new_tokens or (benchmark.max_new_tokens if name else None),
    )
    show(format_score(score))
    has_ids = score.script.log_holds == "ids"
    decoded = f"with the tokenizer of {tokenizer}" if has_ids else f"as {score.script.log_holds}"
    show(f"  Decoded {decoded}, and scored by `{scorer}`")
    if not name:
        show("  Add --benchmark for its tokenizer, rules and targets")
    elif not has_targets:
        show(f"  The targets are for {benchmark.name}'s own {benchmark.samples:,} samples")
    elif not args.benchmark:
        show(f"  The targets are those of {benchmark.name}, inferred from the data file's name")
    if not args.output_dir:
        show("  Add --output-dir for accuracy.txt and each sample's verdict")
    show(format_official(score).removesuffix("\n"))
    if args.output_dir:
        save_score(score, args.output_dir, official=score.answered == score.samples)
    return 1 if score.problems else 0


def _benchmark_by_file_name(data: Path) -> str | None:
    """Infer the benchmark, which the command lines of MLPerf's scripts do not name."""
    # Of those that share a file the last counts: the default, or the stricter of Llama 2's two.
    ranked = sorted(
        bundled_benchmarks(), key=lambda each: (each.official, each.name == DEFAULT_BENCHMARK)
    )
    by_file = {Path(each.for_accuracy().dataset).stem: each.name for each in ranked}
    return by_file.get(Path(data.name.removesuffix(".gz")).stem)


def _questions(
    args: argparse.Namespace, data: Path, benchmark: Benchmark, scorer: str, options: ScoringOptions
) -> list[Question]:
    # A run of one's own benchmark uses only the first rows of its file.
    is_own = Path(benchmark.dataset).resolve() == data.resolve()
    limit = args.samples or (benchmark.samples if is_own else None)

    def read(prompt: Sequence[str], reference: Sequence[str]) -> list[Question]:
        rows = iter_rows(
            data,
            limit=limit,
            media=False,
            prompt_column=args.prompt_column or prompt,
            reference_column=args.reference_column or reference,
        )
        return questions_of(rows, scorer, options)

    wanted = benchmark.columns.prompt + benchmark.columns.input_ids, benchmark.columns.reference
    try:
        return read(*wanted)
    except DatasetError:
        # As in a run, a file that lacks the benchmark's columns is read by the usual names.
        if not (any(wanted) and data.is_file()):
            raise
        line, record = next(read_records(data, wanted[0]), (1, {}))
        first = RecordColumns(record, data, line)
        if (present := tuple(names if first.present(names) else () for names in wanted)) == wanted:
            raise
        return read(*present)
