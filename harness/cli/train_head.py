"""`train-head`: make a draft head for a model."""

import shlex
from importlib.util import find_spec

from dataset import LengthBudget, build_samples, load_tokenizer, read_rows, resolve_dataset
from dataset.preparation import require_text
from harness.results.speculation import DraftTally
from loadgen_harness.benchmarks import DEFAULT_BENCHMARK, load_benchmark
from loadgen_harness.console import say, show, warn
from loadgen_harness.errors import SetupError
from loadgen_harness.spec import TrainSpec

_MAX_INPUT_TOKENS = 1024


def train_head(spec: TrainSpec) -> None:
    if spec.output_dir is None:
        raise SetupError("train-head needs --output-dir, the folder for the head.")
    if find_spec("torch") is None:
        raise SetupError("train-head needs torch. Install it with `pip install torch`.")
    model = spec.model or load_benchmark(DEFAULT_BENCHMARK).model
    rows = spec.dataset and read_rows(
        resolve_dataset(spec.dataset), prompt_column=spec.prompt_column
    )
    tokenizer, prompts = load_tokenizer(model), None
    if rows:
        require_text(rows, "train-head")
        prepared = build_samples(rows, tokenizer, LengthBudget(_MAX_INPUT_TOKENS, 0), "truncate")
        if prepared.truncated:
            warn(f"shortened {len(prepared.truncated):,} prompts to {_MAX_INPUT_TOKENS:,} tokens")
        prompts = [sample.input_ids for sample in prepared.samples]

    from mtp_engine import ModelError
    from mtp_engine.speculation import DEFAULT_STEPS
    from mtp_engine.training.train import train_head

    try:
        replies = train_head(
            model,
            spec.output_dir,
            spec.minutes,
            tokenizer,
            prompts,
            start_from=spec.draft_head,
            threads=spec.threads,
            seed=spec.seed,
        )
    except (ModelError, ValueError) as error:
        raise SetupError(str(error)) from error
    except KeyboardInterrupt:
        say("Stopped. The same command continues from the last checkpoint.")
        raise
    tally = DraftTally()
    for end in replies:
        tally.add(end, len(end.token_ids))
    show(f"On {len(replies)} held-out prompts: {tally.summary(DEFAULT_STEPS) or 'no decoding'}")
    flags = ["--model", model, "--draft-head", str(spec.output_dir)]
    show(f"Use it with: loadgen-harness run {shlex.join(flags)}")
