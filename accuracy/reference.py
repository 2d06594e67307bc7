"""Measure a benchmark's reference scores: what transformers generates in fp32, greedily."""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from accuracy.aggregate import Score, ScoreBounds
from accuracy.cli import add_scoring_flags
from accuracy.errors import ScoringError
from accuracy.evaluate import evaluate
from accuracy.log import Entry
from accuracy.questions import questions_of
from accuracy.replies import decode_replies
from accuracy.scorer import ScoringOptions
from accuracy.scripts import script_of
from dataset import (
    LengthBudget,
    Sample,
    Tokenizer,
    build_samples,
    load_tokenizer,
    read_rows,
    resolve_dataset,
)
from dataset.preparation import require_text
from loadgen_harness.arguments import Parser, run_parser
from loadgen_harness.benchmarks import DEFAULT_BENCHMARK, Benchmark, load_benchmark
from loadgen_harness.files import write_lines
from loadgen_harness.flags import whole


def load_model(name: str, tokenizer: Tokenizer) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig

    try:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise ScoringError(f"cannot load the model `{name}`: {error}") from error
    stop = model.generation_config.eos_token_id
    stop = tokenizer.eos_token_id if stop is None else stop
    stop_ids = [stop] if isinstance(stop, int) else list(stop or ())
    # A model's own defaults, such as a repetition penalty, are not part of greedy decoding.
    model.generation_config = GenerationConfig(  # type: ignore[no-untyped-call]
        do_sample=False, eos_token_id=stop_ids or None, pad_token_id=0
    )
    return model


def generate(
    model: Any, samples: Sequence[Sample], benchmark: Benchmark, batch_size: int
) -> list[list[int]]:
    """Generate each sample's reply, including its stop token or stop sequence."""
    replies: dict[int, list[int]] = {}
    with tqdm(total=len(samples), desc="Generating", unit="sample", disable=None) as bar:
        for batch in _batches(samples, batch_size):
            generated = _generate_batch(model, [samples[index] for index in batch], benchmark)
            replies.update(zip(batch, generated, strict=True))
            bar.update(len(batch))
    return [replies[index] for index in range(len(samples))]


def _batches(samples: Sequence[Sample], size: int) -> Iterator[list[int]]:
    """Yield batches of sample indices with similar prompt lengths and the same `ignore_eos`."""
    groups: defaultdict[bool, list[int]] = defaultdict(list)
    for index in sorted(range(len(samples)), key=lambda index: -len(samples[index].input_ids)):
        groups[samples[index].ignore_eos].append(index)
    for group in groups.values():
        yield from (group[start : start + size] for start in range(0, len(group), size))


def _generate_batch(
    model: Any, batch: Sequence[Sample], benchmark: Benchmark
) -> Iterator[list[int]]:
    import torch

    prompts, sampling = [sample.input_ids for sample in batch], benchmark.sampling
    limits = [sample.max_new_tokens or benchmark.max_new_tokens for sample in batch]
    stop_ids = None if batch[0].ignore_eos else model.generation_config.eos_token_id
    width = max(map(len, prompts))
    output = model.generate(
        input_ids=torch.tensor([[0] * (width - len(ids)) + list(ids) for ids in prompts]),
        attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]),
        min_new_tokens=min(max(sampling.min_new_tokens, 1), max(limits)),
        max_new_tokens=max(limits),
        eos_token_id=stop_ids,
    )
    for sample, limit, ids in zip(batch, limits, output[:, width:].tolist(), strict=True):
        ending = sampling.stop_sequences.get(sample.subset or "", ())
        yield _until_stop(ids[:limit], set(stop_ids or ()), list(ending))


def _until_stop(ids: list[int], stop_ids: set[int], ending: list[int]) -> list[int]:
    for length, token in enumerate(ids, start=1):
        if token in stop_ids or (ending and ids[max(length - len(ending), 0) : length] == ending):
            return ids[:length]
    return ids


_WITHOUT_TARGET = "rougeLsum"
"""This metric gets no target: it depends on sentence splitting, where we differ from MLPerf."""
_EXAMPLES = """\
examples:
  python -m accuracy.reference --benchmark mine.toml
  python -m accuracy.reference --samples 8 --output replies.jsonl"""


def _samples(benchmark: Benchmark, tokenizer: Tokenizer, count: int | None) -> list[Sample]:
    columns = benchmark.columns
    rows = read_rows(
        resolve_dataset(benchmark.dataset),
        limit=count or benchmark.samples,
        prompt_column=columns.input_ids + columns.prompt or None,
        reference_column=columns.reference or None,
        prompt_format=benchmark.prompt_format,
        chat_template=benchmark.chat_template,
    )
    require_text(rows, "the reference")
    budget = LengthBudget(benchmark.max_input_tokens, benchmark.max_new_tokens)
    return build_samples(rows, tokenizer, budget).samples


def _toml(score: Score, benchmark: Benchmark) -> str:
    metrics = score.metrics
    count = int(metrics["gen_num"])
    lines = [
        f"# transformers {version('transformers')}, fp32, greedy: {count} samples, "
        f"{metrics['tokens_per_sample']} tokens a reply.",
        "[accuracy.reference]",
        *(
            f"{name} = {round(metrics[name], 4)}"
            for name in score.totals
            if name != _WITHOUT_TARGET
        ),
    ]
    if count != benchmark.samples:
        lines.insert(
            0, f"# NOT the benchmark's reference, which is on {benchmark.samples} samples."
        )
    return "\n".join(lines)


def _run(args: argparse.Namespace) -> int:
    if find_spec("torch") is None:
        raise ScoringError("this needs torch; install it with `pip install torch`")
    benchmark = load_benchmark(args.benchmark).for_accuracy()
    if benchmark.sampling.temperature > 0:
        raise ScoringError(f"{benchmark.name} samples its replies; this measures greedy ones only")
    tokenizer = load_tokenizer(benchmark.model)
    samples = _samples(benchmark, tokenizer, args.samples)
    questions = questions_of(samples, benchmark.accuracy.scorer, ScoringOptions.of(args))
    model = load_model(benchmark.model, tokenizer)
    generated = generate(model, samples, benchmark, args.batch_size)
    script = script_of(benchmark.accuracy.scorer)
    entries = (Entry(index, tuple(ids)) for index, ids in enumerate(generated))
    replies = decode_replies(entries, tokenizer, script)
    print(_toml(evaluate(replies, questions, script, ScoreBounds()), benchmark))
    if args.output:
        rows = ({"sample": index, "token_ids": ids} for index, ids in enumerate(generated))
        write_lines(map(json.dumps, rows), args.output)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="python -m accuracy.reference",
        description=__doc__,
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("--benchmark", default=DEFAULT_BENCHMARK, metavar="NAME", help="a name or a TOML file")
    add("--samples", type=whole(1), metavar="N", help="only the first N, for a trial")
    add("--batch-size", type=whole(1), default=16, metavar="N", help="default: %(default)s")
    add("--output", type=Path, metavar="FILE", help="save each reply's token ids, as JSONL")
    add_scoring_flags(parser)
    return run_parser(parser, _run, argv)


if __name__ == "__main__":
    sys.exit(main())
