"""The steps of `train-head`: generate, distil, export, and evaluate on held-out prompts."""

import hashlib
import itertools
import json
import math
import random
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from mtp_engine import host
from mtp_engine.checkpoint import Tensors, locate, read_json
from mtp_engine.cpu.kernels.simd import FEATURES
from mtp_engine.cpu.runner import suits_w8a8
from mtp_engine.engine import Engine
from mtp_engine.heads import HEAD_FORMAT, fingerprint, read_head
from mtp_engine.model_config import read_model_config
from mtp_engine.speculation import DEFAULT_STEPS
from mtp_engine.training.corpus import Corpus, Example, one_pass, reply_length
from mtp_engine.training.distill import BATCH_ROWS, Distiller, tokens_by_frequency
from mtp_engine.training.network import export
from mtp_engine.training.replies import PromptGenerator, Prompts, replies
from mtp_engine.types import Completion, EngineConfig, ModelError, SamplingParams

_GENERATING_SHARE = 0.55
_MOST_PASSES = 12
"""The most epochs. With few prompts, more would only overfit."""
_LARGE_CORPUS = 2_000_000
"""From this many tokens the batch size doubles, which halves the time spent in the optimizer."""
_DRAFT_VOCABULARY = 8192
_HELD_OUT_EVERY, _MOST_HELD_OUT = 16, 48
_CHECKPOINT_SECONDS = 60


def train_head(
    model: str,
    folder: Path,
    minutes: float,
    tokenizer: Any,
    prompts: Sequence[Sequence[int]] | None = None,
    *,
    start_from: str | None = None,
    threads: int | None = None,
    seed: int = 0,
) -> list[Completion]:
    """Write a head to `folder`, and return its replies to prompts that it was not trained on.

    Without `prompts` they are model-written. Called again, it resumes where it stopped.
    """
    source = locate(model)
    config, tensors = read_model_config(source), Tensors.open(source)
    if config.gated_attention:
        raise ModelError(f"train-head cannot train for Qwen3.5. {model} drafts with its own head.")
    target = {"target_model": model, "target_fingerprint": fingerprint(config, tensors)}
    earlier = read_head(locate(start_from), config, tensors) if start_from else None
    if earlier and not earlier.self_trained:
        raise ModelError(f"{start_from} was not made by train-head, so it cannot be trained on")
    started_from = earlier and earlier.provenance
    work = _claim(folder, target["target_fingerprint"], prompts, started_from)
    corpus, checkpoint = Corpus(work / "corpus"), work / "checkpoint.pt"
    if not checkpoint.exists():
        plain = EngineConfig(
            runner="cpu",
            quantization="w8a8" if suits_w8a8(FEATURES) else "none",
            speculative_steps=0,
            max_batch_size=96,
            threads=threads,
        )
        rng = random.Random(f"{seed} {len(corpus.examples)}")
        with Engine(model, plain) as engine:
            _generate(engine, corpus, 60 * minutes * _GENERATING_SHARE, tokenizer, prompts, rng)
    held_out, examples = _split(corpus.examples)

    torch.manual_seed(seed)
    torch.set_num_threads(threads or host.usable_cores())
    distiller = Distiller(config, tensors, examples)
    if earlier:
        distiller.layer.start_from(earlier.layer)
    seconds = max(60 * minutes - corpus.seconds, 60 * minutes * (1 - _GENERATING_SHARE) / 2)
    _fit(distiller, examples, seconds, checkpoint)

    provenance = target | {
        "prompts": "invented by the model" if prompts is None else "the user's",
        "reply_tokens": sum(map(reply_length, examples)),
        "updates": distiller.steps,
        "started_from": started_from,
    }
    vocabulary = tokens_by_frequency(examples, config.vocab_size)[:_DRAFT_VOCABULARY]
    export(distiller.layer, vocabulary, source, provenance, folder)
    results = _evaluate(model, folder, held_out, threads)
    shutil.rmtree(work)
    return results


def _evaluate(
    model: str, head: Path, held_out: list[Example], threads: int | None
) -> list[Completion]:
    options = EngineConfig(
        runner="cpu",
        draft_head=str(head),
        speculative_steps=DEFAULT_STEPS,
        prompt_lookup=False,  # it would hide a poor head
        threads=threads,
    )
    with Engine(model, options) as engine:
        return engine.generate((e.tokens[: e.prompt_length] for e in held_out), SamplingParams())


def _claim(
    folder: Path, target: str, prompts: Sequence[Sequence[int]] | None, started_from: object
) -> Path:
    """Return the folder for unfinished work, which only the same job may resume."""
    work = folder / "work"
    digest = hashlib.sha256(json.dumps(prompts).encode()).hexdigest()
    job = {"format": HEAD_FORMAT, "target": target, "prompts": digest, "started_from": started_from}
    record = work / "job.json"
    if record.exists():
        if {"started_from": started_from} | read_json(record) != job:  # An older one lacks that.
            raise ModelError(
                f"{folder} holds unfinished training for another model or other prompts, or from "
                "another --draft-head. Repeat that command to finish it, or choose another "
                "--output-dir."
            )
    elif folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ModelError(f"{folder} is not an empty folder. Choose another --output-dir.")
    else:
        work.mkdir(parents=True)
        record.write_text(json.dumps(job))
    return work


def _generate(
    engine: Engine,
    corpus: Corpus,
    seconds: float,
    tokenizer: Any,
    prompts: Sequence[Sequence[int]] | None,
    rng: random.Random,
) -> None:
    source: Prompts
    if prompts is None:
        source = PromptGenerator(tokenizer, rng)
    else:  # shuffled, since time may run out first
        answered = {tuple(e.tokens[: e.prompt_length].tolist()) for e in corpus.examples}
        fresh = sorted(set(map(tuple, prompts)) - answered)
        source = iter(rng.sample(fresh, len(fresh)))
    with _timer("Generating", seconds) as show:
        corpus.extend(
            replies(engine, source, rng),
            seconds,
            lambda spent, count: show(spent, f"{count:,} replies"),
        )


def _split(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Split examples into held-out and training sets that share no prompt."""

    def prompt(example: Example) -> bytes:
        return example.tokens[: example.prompt_length].tobytes()

    held_out = examples[::_HELD_OUT_EVERY][:_MOST_HELD_OUT]
    unseen = set(map(prompt, held_out))
    learnt = [example for example in examples if prompt(example) not in unseen]
    if not learnt:
        raise ModelError(
            "fewer than two prompts got a reply of three tokens or more. "
            "Give --dataset more prompts, and a new --output-dir."
        )
    return held_out, learnt


def _fit(distiller: Distiller, examples: list[Example], seconds: float, checkpoint: Path) -> None:
    spent = 0.0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        distiller.load_state_dict(state)
        spent = state["seconds"]

    def save() -> None:
        torch.save(distiller.state_dict() | {"seconds": spent}, checkpoint.with_suffix(".part"))
        checkpoint.with_suffix(".part").replace(checkpoint)

    tokens = sum(map(reply_length, examples))
    rows = BATCH_ROWS * (2 if tokens >= _LARGE_CORPUS else 1)
    most_steps = _MOST_PASSES * math.ceil(tokens / rows)
    rng = random.Random(distiller.steps)
    passes = (one_pass(examples, rows, rng) for _ in itertools.count())
    saved_at, accuracy = spent, None
    with _timer("Training", seconds) as show:
        for batch in itertools.chain.from_iterable(passes):
            progress = max(spent / seconds, distiller.steps / most_steps)
            if progress >= 1:
                break
            started = time.monotonic()
            hits = distiller.step(batch, progress)
            spent += time.monotonic() - started
            accuracy = hits if accuracy is None else 0.95 * accuracy + 0.05 * hits
            show(progress * seconds, f"{distiller.steps:,} updates, first draft {accuracy:.1%}")
            if spent - saved_at >= _CHECKPOINT_SECONDS:
                save()
                saved_at = spent
    save()


@contextmanager
def _timer(label: str, seconds: float) -> Iterator[Callable[[float, str], None]]:
    layout = "{desc} {percentage:3.0f}% |{bar}| {n:.0f}/{total:.0f} s{postfix}"
    with tqdm(desc=label, total=seconds, bar_format=layout, mininterval=1, miniters=0) as bar:

        def show(spent: float, status: str) -> None:
            bar.set_postfix_str(status, refresh=False)
            bar.update(min(spent, seconds) - bar.n)

        yield show
