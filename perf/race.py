"""Time contestants in turns, so that changes in the machine's speed affect all of them alike."""

import argparse
import contextlib
import itertools
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any, TypeVar

from harness.results.system import describe_system
from loadgen_harness.arguments import path
from loadgen_harness.flags import whole
from loadgen_harness.spec import QUANTIZATIONS
from mtp_engine import host
from perf.contestants import Contestant, OpenVino, SingleStreamContestant, llama_server
from perf.workload import BENCHMARK, SingleStream, Timing, WorkItem, load_prompts, make_jobs

C = TypeVar("C")
_SETTLE_S = 0.1
"""The wait for the last contestant's threads to stop spinning."""


def model_flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--model", default=BENCHMARK.model, help="must use the default model's tokenizer")
    add("--llama-server", type=path, metavar="PROGRAM", help="built for this CPU")
    add("--gguf", type=path, nargs="+", default=[], help="the model in each type to try")
    add("--openvino", type=path, metavar="VENV", help="an environment that has openvino-genai")
    add("--openvino-model", type=path, nargs="+", default=[], metavar="DIR", help="as exported")
    add("--threads", type=whole(1), default=host.usable_cores())
    return parser


def peer_flags(description: str | None) -> argparse.ArgumentParser:
    parser = model_flags(description)
    add = parser.add_argument
    add("--dtype", choices=("float32", "bfloat16"), help="of our engine")
    add("--quantization", choices=QUANTIZATIONS, default="none", help="of our engine")
    add("--dataset", default=BENCHMARK.dataset, metavar="FILE")
    add("--prompt-column", metavar="NAME")
    return parser


def common_flags(description: str | None) -> argparse.ArgumentParser:
    parser = peer_flags(description)
    add = parser.add_argument
    add("--single", type=whole(0), default=12, metavar="N", help="prompts served alone; 0 skips it")
    add(
        "--offline",
        type=whole(0),
        default=96,
        metavar="N",
        help="prompts served at once; 0 skips it",
    )
    add("--rounds", type=whole(1), default=1, metavar="N", help="Offline passes, for their median")
    return parser


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("model", "threads", "dtype", "quantization")}


def load_jobs(args: argparse.Namespace, count: int) -> list[WorkItem]:
    prompts = load_prompts(args.dataset, args.prompt_column, count)
    return make_jobs(prompts, **engine_options(args))


def llama_variants(
    args: argparse.Namespace,
    jobs: Sequence[WorkItem],
    slots: Sequence[int],
    stack: contextlib.ExitStack,
    more: Sequence[str] = (),
) -> list[Contestant]:
    """Start a server for each weight type, slot count, and attention kernel or `more` flags.

    Idle ones take no CPU.
    """
    if bool(args.llama_server) != bool(args.gguf):
        sys.exit("error: --llama-server and --gguf go together")
    context = max(len(job.prompt) + job.new_tokens for job in jobs) + 1
    return [
        stack.enter_context(
            llama_server(args.llama_server, gguf, tuning, count, context, args.threads)
        )
        for gguf, tuning, count in itertools.product(args.gguf, ("-fa on", "-fa off", *more), slots)
    ]


def openvino_variants(
    args: argparse.Namespace,
    stack: contextlib.ExitStack,
    step_tokens: Sequence[int] = (256, 1024),
    drafts: Sequence[int] = (0,),
) -> list[Contestant]:
    """Start a process for each model, `max_num_batched_tokens` and number of lookup drafts."""
    if bool(args.openvino) != bool(args.openvino_model):
        sys.exit("error: --openvino and --openvino-model go together")
    return [
        stack.enter_context(contextlib.closing(OpenVino(args.openvino, model, args.threads, *rest)))
        for model, *rest in itertools.product(args.openvino_model, step_tokens, drafts)
    ]


def warm_up(contestants: Iterable[SingleStreamContestant], job: WorkItem) -> None:
    for contestant in contestants:
        contestant.alone(WorkItem(job.prompt[:8], 4, is_forced=True))


def _turns(contestants: Sequence[C], count: int) -> Iterator[tuple[int, C]]:
    """Order the turns. Every other one is reversed, so that nobody always follows the same peer."""
    for turn in range(count):
        for contestant in contestants[:: -1 if turn % 2 else 1]:
            time.sleep(_SETTLE_S)
            yield turn, contestant


def race_alone(
    contestants: Sequence[SingleStreamContestant], jobs: Sequence[WorkItem]
) -> dict[str, SingleStream]:
    warm_up(contestants, jobs[0])
    timings: dict[str, list[Timing]] = {contestant.name: [] for contestant in contestants}
    for turn, contestant in _turns(contestants, len(jobs)):
        timings[contestant.name].append(contestant.alone(jobs[turn]))
    return {name: SingleStream(own) for name, own in timings.items()}


def race_together(
    contestants: Sequence[Contestant], jobs: Sequence[WorkItem], rounds: int
) -> dict[str, float]:
    """Measure output tokens per second."""
    warm_up(contestants, jobs[0])
    rates: dict[str, list[float]] = {contestant.name: [] for contestant in contestants}
    for _, contestant in _turns(contestants, rounds):
        started = time.perf_counter()
        contestant.together(jobs)
        rate = sum(job.new_tokens for job in jobs) / (time.perf_counter() - started)
        rates[contestant.name].append(rate)
        print(f"{contestant.name}: {rate:.1f} tokens/s", file=sys.stderr)
    return {name: median(values) for name, values in rates.items()}


def print_heading(title: str, jobs: Sequence[WorkItem], threads: int) -> None:
    prompt, reply = sum(len(job.prompt) for job in jobs), sum(job.new_tokens for job in jobs)
    print(
        f"\n{title}: {len(jobs)} prompts, {prompt:,} tokens in and {reply:,} out, "
        f"{threads} threads of {describe_system()['cpu']}\n"
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] + ["---:"] * (len(header) - 1), *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def print_rates(rates: dict[str, float], ours: str) -> None:
    rows = ([name, f"{rate:.0f}", f"{rates[ours] / rate:.2f}x"] for name, rate in rates.items())
    print_table(["", "Tokens/s", f"Ratio of: {ours}"], rows)
