"""Measure a benchmark's reference scores: what transformers generates in fp32, greedily."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from accuracy.arguments import whole
from accuracy.cli import add_scoring_flags, scoring_options
from accuracy.errors import ScoringError
from accuracy.evaluation import evaluate
from accuracy.log import Entry
from accuracy.questions import questions_of
from accuracy.replies import decode_replies
from accuracy.score import Bounds
from accuracy.scripts import script_of
from benchmarks import DEFAULT_BENCHMARK, Benchmark, BenchmarkError, load_benchmark
from dataset import (
    DatasetError,
    LengthBudget,
    Sample,
    Tokenizer,
    build_samples,
    load_tokenizer,
    read_rows,
    resolve_dataset,
    write_lines,
)

GATED_METRICS = ("exact_match", "gsm8k", "mbxp", "rouge1", "rouge2", "rougeL")
_EXAMPLES = """\
examples:
  python -m accuracy.reference --benchmark mine.toml
  python -m accuracy.reference --samples 8 --output replies.jsonl"""


def generate(
    model: Any, prompts: Sequence[Sequence[int]], max_new_tokens: int, batch_size: int
) -> list[list[int]]:
    """The reply to each prompt, up to and including its stop token."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    replies: dict[int, list[int]] = {}
    with tqdm(total=len(prompts), desc="Generating", unit="sample", disable=None) as bar:
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            generated = _generate_batch(model, [prompts[index] for index in batch], max_new_tokens)
            replies.update(zip(batch, generated, strict=True))
            bar.update(len(batch))
    return [replies[index] for index in range(len(prompts))]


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
    # A model's own defaults, such as a repetition penalty, are no part of greedy decoding.
    model.generation_config = GenerationConfig(  # type: ignore[no-untyped-call]
        do_sample=False, eos_token_id=stop_ids or None, pad_token_id=0
    )
    return model


def _generate_batch(
    model: Any, prompts: Sequence[Sequence[int]], max_new_tokens: int
) -> list[list[int]]:
    import torch

    width = max(map(len, prompts))
    output = model.generate(
        input_ids=torch.tensor([[0] * (width - len(ids)) + list(ids) for ids in prompts]),
        attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]),
        min_new_tokens=1,
        max_new_tokens=max_new_tokens,
    )
    stop_ids = model.generation_config.eos_token_id or ()
    return [_until_stop(row, stop_ids) for row in output[:, width:].tolist()]


def _until_stop(ids: list[int], stop_ids: Sequence[int]) -> list[int]:
    return next((ids[: end + 1] for end, token in enumerate(ids) if token in stop_ids), ids)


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
    budget = LengthBudget(benchmark.max_input_tokens, benchmark.max_new_tokens)
    return build_samples(rows, tokenizer, budget).samples


def _toml(metrics: dict[str, float], benchmark: Benchmark) -> str:
    count = int(metrics["gen_num"])
    lines = [
        f"# transformers {version('transformers')}, fp32, greedy: {count} samples, "
        f"{metrics['tokens_per_sample']} tokens a reply.",
        "[accuracy.reference]",
        *(f"{name} = {round(metrics[name], 4)}" for name in GATED_METRICS if name in metrics),
    ]
    if count != benchmark.samples:
        lines.insert(
            0, f"# NOT the benchmark's reference, which is on {benchmark.samples} samples."
        )
    return "\n".join(lines)


def _run(args: argparse.Namespace) -> None:
    if find_spec("torch") is None:
        raise ScoringError("this needs torch; install it with `pip install '.[torch]'`")
    benchmark = load_benchmark(args.benchmark).for_accuracy()
    if benchmark.sampling.temperature > 0:
        raise ScoringError(f"{benchmark.name} samples its replies; this measures greedy ones only")
    tokenizer = load_tokenizer(benchmark.model)
    samples = _samples(benchmark, tokenizer, args.samples)
    questions = questions_of(samples, benchmark.accuracy.scorer, scoring_options(args))
    model = load_model(benchmark.model, tokenizer)
    prompts = [sample.input_ids for sample in samples]
    generated = generate(model, prompts, benchmark.max_new_tokens, args.batch_size)
    script = script_of(benchmark.accuracy.scorer)
    entries = (Entry(index, tuple(ids)) for index, ids in enumerate(generated))
    replies = decode_replies(entries, tokenizer, keep_special_tokens=script.keeps_special_tokens)
    print(_toml(evaluate(replies, questions, script, Bounds()).metrics, benchmark))
    if args.output:
        rows = ({"sample": index, "token_ids": ids} for index, ids in enumerate(generated))
        write_lines(map(json.dumps, rows), args.output)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m accuracy.reference",
        description=__doc__,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--benchmark", default=DEFAULT_BENCHMARK, metavar="NAME", help="a name or a TOML file")
    add("--samples", type=whole(1), metavar="N", help="only the first N, for a trial")
    add("--batch-size", type=whole(1), default=16, metavar="N", help="default: %(default)s")
    add("--output", type=Path, metavar="FILE", help="save each reply's token ids, as JSONL")
    add_scoring_flags(parser)
    try:
        _run(parser.parse_args(argv))
    except (BenchmarkError, DatasetError, ScoringError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
