"""`prepare`: what a run would send, without running it."""

from dataset import length_statistics, load_tokenizer, write_samples
from dataset.preparation import require_text
from harness.config.data import resolve_data
from loadgen_harness.benchmarks import load_benchmark
from loadgen_harness.console import counted, say, show, warn
from loadgen_harness.errors import SetupError
from loadgen_harness.spec import PrepareSpec


def prepare(spec: PrepareSpec) -> None:
    benchmark = load_benchmark(spec.benchmark)
    data = resolve_data(spec, benchmark.for_accuracy() if spec.accuracy else benchmark)
    for text in data.source.notes:
        say(text)
    for text in data.source.warnings:
        warn(text)
    if spec.output:
        require_text(data.rows, "--output")
    if data.source.has_media:
        files = counted(sum(len(row.media) for row in data.rows), "image or audio file")
        show(f"{counted(len(data.rows), 'sample')}, with {files}. Only a server can count them.")
        return
    file = data.source.file
    if file and spec.output and spec.output.exists() and spec.output.samefile(file.path):
        raise SetupError(f"--output {spec.output} is the data set itself. Name another file.")
    tokenizer = load_tokenizer(data.tokenizer or benchmark.model)
    prepared = data.build(tokenizer, data.budget(spec.context_length))
    limits = {sample.max_new_tokens or data.max_new_tokens for sample in prepared.samples}
    new_tokens = f"{min(limits):,}" + (f" to {max(limits):,}" if len(limits) > 1 else "")
    show(str(length_statistics(prepared.samples)))
    show(
        f"With {new_tokens} new tokens, the longest needs a context length of "
        f"{prepared.context_needed}."
    )
    if spec.output:
        write_samples(prepared.samples, spec.output)
        show(f"Wrote {spec.output}")
