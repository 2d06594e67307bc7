"""What each arithmetic changes: the model's predictions, and the default benchmark's scores."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import cast

import numpy as np

from loadgen_harness.flags import whole
from mtp_engine import Engine, EngineConfig
from mtp_engine.loading import load
from mtp_engine.runner import HostRunner, Span
from mtp_engine.types import Floats
from perf import race
from perf.contestants import MODES, LlamaServer, OpenVino, llama_server
from perf.runs import harness
from perf.workload import BENCHMARK, GREEDY, load_prompts

Predictor = Callable[[list[int], list[int]], Floats]
"""Gives the logprobs at each position of a reply to a prompt, given the tokens before it."""
_LLAMA_TOP = 100


def _log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def log_probabilities(runner: HostRunner, prompt: list[int], reply: list[int]) -> Floats:
    span = Span(prompt + reply[:-1], 0, range(runner.capacity.pages), len(reply))
    return _log_softmax(runner.forward([span]).logits)


def _of_openvino(peer: OpenVino, prompt: list[int], reply: list[int]) -> Floats:
    return _log_softmax(peer.logits(prompt + reply[:-1], len(reply)))


def _of_llama(server: LlamaServer, size: int, prompt: list[int], reply: list[int]) -> Floats:
    """Those that the server does not give are -inf."""
    logprobs = np.full((len(reply), size), -np.inf, np.float32)
    for place, row in enumerate(logprobs):
        top = server.likeliest(prompt + reply[:place], _LLAMA_TOP)
        row[list(top)] = list(top.values())
    return logprobs


def compare(exact: Floats, other: Floats) -> tuple[Floats, Floats]:
    """Return each position's KL divergence, and whether its likeliest token is the same.

    Tokens whose logprob is not known count as one, which can only lower the divergence.
    """
    given = np.isfinite(other).any(axis=1)
    exact, other = exact[given], other[given]
    known, chances = np.isfinite(other), np.exp(exact)
    divergence = (chances * np.where(known, exact - other, 0)).sum(axis=1)
    if not known.all():
        rest = (chances * ~known).sum(axis=1).clip(1e-6)
        divergence += rest * np.log(rest / (1 - np.exp(other).sum(axis=1)).clip(1e-6))
    return divergence, exact.argmax(axis=1) == other.argmax(axis=1)


def _predictors(
    args: argparse.Namespace, longest: int, stack: ExitStack
) -> Iterator[tuple[str, Predictor]]:
    """Start each mode, the exact one first, and each peer."""
    for mode, options in MODES.items():
        config = EngineConfig(
            runner="cpu",
            threads=args.threads,
            prefill_chunk=longest,
            context_length=longest,
            max_batch_size=GREEDY.max_new_tokens,  # room for a reply's logits
            speculative_steps=0,
            **options,
        )
        loaded = load(args.model, config)
        runner = stack.enter_context(closing(cast(HostRunner, loaded.runner)))
        yield f"ours, {mode}", partial(log_probabilities, runner)
    for peer in race.openvino_variants(args, stack, [longest]):
        yield peer.name.rpartition(",")[0], partial(_of_openvino, cast(OpenVino, peer))
    if bool(args.llama_server) != bool(args.gguf):
        sys.exit("error: --llama-server and --gguf go together")
    for gguf in args.gguf:
        starting = llama_server(args.llama_server, gguf, "-fa on", 1, longest + 1, args.threads)
        predict = partial(_of_llama, stack.enter_context(starting), loaded.model.vocab_size)
        yield f"llama.cpp, {gguf.name}, from its top {_LLAMA_TOP}", predict


def predictions(args: argparse.Namespace) -> None:
    prompts = load_prompts(args.dataset, args.prompt_column, args.prompts)
    config = EngineConfig(runner="cpu", threads=args.threads, speculative_steps=0)
    with Engine(args.model, config) as engine:
        replies = [end.token_ids for end in engine.generate(prompts, GREEDY)]
    with ExitStack() as stack:
        longest = max(map(len, prompts)) + GREEDY.max_new_tokens
        (_, reference), *others = _predictors(args, longest, stack)
        found: dict[str, list[tuple[Floats, Floats]]] = {name: [] for name, _ in others}
        for prompt, reply in zip(prompts, replies, strict=True):
            exact = reference(prompt, reply)
            for name, predict in others:
                found[name].append(compare(exact, predict(prompt, reply)))
    print(f"\nAgainst float32, along its replies to {len(prompts)} prompts, in {args.model}\n")
    rows = []
    for name, parts in found.items():
        divergence, agrees = map(np.concatenate, zip(*parts, strict=True))
        figures = f"{divergence.mean():.5f}", f"{np.percentile(divergence, 99):.4f}"
        rows.append([name, f"{len(agrees):,}", *figures, f"{agrees.mean():.1%}"])
    race.print_table(["", "Tokens", "Mean KL divergence", "p99", "Top-1 agreement"], rows)


def scores() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders = [f"{scratch}/{mode}" for mode in MODES]
        for options, folder in zip(MODES.values(), folders, strict=True):
            flags = "--accuracy", "--runner=cpu", *(f"--{k}={v}" for k, v in options.items())
            print(harness("run", *flags, f"--output-dir={folder}", allowed=(0, 1)))
        print(harness("compare", *folders))


def main() -> None:
    parser = race.model_flags(__doc__)
    add = parser.add_argument
    add("--dataset", default=BENCHMARK.dataset, metavar="FILE", help="to predict")
    add("--prompt-column", metavar="NAME")
    add("--prompts", type=whole(1), default=32, metavar="N")
    add("--no-scores", action="store_true", help="skip the default benchmark's accuracy runs")
    args = parser.parse_args()
    predictions(args)
    if not args.no_scores:
        scores()


if __name__ == "__main__":
    main()
