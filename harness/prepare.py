"""`prepare`: what a run would send, without running it."""

import argparse

from benchmarks import load_benchmark
from dataset import length_statistics, load_tokenizer, write_samples
from harness.data import resolve_data
from harness.errors import SetupError


def prepare(args: argparse.Namespace) -> None:
    data = resolve_data(args, load_benchmark(args.benchmark))
    if args.output and args.output.exists() and args.output.samefile(data.path):
        raise SetupError(f"--output {args.output} is the data set itself. Name another file.")
    samples = data.build(load_tokenizer(data.tokenizer), args.context_length).samples
    lengths = length_statistics(samples)
    print(lengths)
    print(
        f"With {data.max_new_tokens:,} new tokens, the longest needs a context length of "
        f"{lengths.max + data.max_new_tokens}."
    )
    if args.output:
        write_samples(samples, args.output)
        print(f"Wrote {args.output}")
