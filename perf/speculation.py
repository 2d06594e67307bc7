"""What a draft tree, a chain and delayed sampling buy, against plain decoding and the peers."""

import argparse
from contextlib import ExitStack
from typing import Any

from loadgen_harness.flags import whole
from mtp_engine.tree import DEFAULT_NODES
from perf import race
from perf.acceptance import describe
from perf.contestants import Ours
from perf.workload import WorkItem, load_prompts, load_tasks, make_jobs

_LLAMA_LOOKUPS = [
    f"--spec-type ngram-simple --spec-ngram-simple-size-n {n} --spec-ngram-simple-size-m {drafts}"
    for n, drafts in ((2, 3), (3, 3), (3, 7))
]
"""Its own prompt lookup. Its default waits for a match of 12 tokens."""


def contestants(args: argparse.Namespace) -> list[Ours]:
    """Return the contestants, of which the first drafts a tree."""
    variants: dict[str, dict[str, Any]] = {
        "tree": {"draft_tree": args.draft_tree},
        f"chain of {args.steps}": {"speculative_steps": args.steps},
        "plain": {"speculative_steps": 0},
    }
    if args.head_alone:
        variants["chain, head alone"] = {"speculative_steps": args.steps, "prompt_lookup": False}
    if args.offline:
        variants["adaptive chain"] = {"draft_tree": 0}
    return [
        Ours(
            f"{label}{', delayed sampling' if delayed else ''}",
            **race.engine_options(args),
            **options,
            draft_head=args.draft_head,
            delayed_sampling=delayed,
        )
        for delayed in ((False, True) if args.delayed else (False,))
        for label, options in variants.items()
    ]


def single_stream(
    args: argparse.Namespace, ours: list[Ours], task: str, jobs: list[WorkItem]
) -> None:
    with ExitStack() as stack:
        llamas = race.llama_variants(args, jobs, [1], stack, _LLAMA_LOOKUPS)
        openvino = race.openvino_variants(args, stack, [1024], drafts=[0, 3, 7])
        results = race.race_alone([*ours, *llamas, *openvino], jobs)
    best = results[ours[0].name]
    race.print_heading(f"Single stream, {task}", jobs, args.threads)
    race.print_table(
        ["", "Decode tokens/s", "Ratio", "With prefill, tokens/s", "Ratio", "Mean TTFT, ms"],
        (
            [
                name,
                f"{r.decode_rate:.1f}",
                f"{best.decode_rate / r.decode_rate:.2f}x",
                f"{r.overall_rate:.1f}",
                f"{best.overall_rate / r.overall_rate:.2f}x",
                f"{r.ttft_ms:.0f}",
            ]
            for name, r in results.items()
        ),
    )
    print()
    race.print_table(
        ["", "Tokens per step", "Drafts per step", "Acceptance by position"],
        ([o.name, *describe(o.ends[-len(jobs) :])] for o in ours if o.engine.speculative_steps),
    )


def first_tokens(args: argparse.Namespace, ours: list[Ours], prompts: list[list[int]]) -> None:
    """Measure TTFT. Replies of a few tokens keep turns short, which limits drift."""
    jobs = [WorkItem(prompt, args.steps + 2, is_forced=True) for prompt in prompts]
    results = race.race_alone(ours, jobs)
    plain = results["plain"].ttft_ms
    race.print_heading("First tokens", jobs, args.threads)
    race.print_table(
        ["", "Mean TTFT, ms", "Against plain"],
        ([n, f"{r.ttft_ms:.1f}", f"{r.ttft_ms / plain - 1:+.1%}"] for n, r in results.items()),
    )


def offline(args: argparse.Namespace, ours: list[Ours], jobs: list[WorkItem]) -> None:
    rates = race.race_together(ours, jobs, args.rounds)
    race.print_heading("Offline", jobs, args.threads)
    race.print_rates(rates, ours[0].name)


def main() -> None:
    parser = race.common_flags(__doc__)
    parser.add_argument("--steps", type=whole(1), default=3, metavar="K")
    parser.add_argument("--draft-tree", type=whole(1), default=DEFAULT_NODES, metavar="N")
    parser.add_argument("--by-task", action="store_true", help="--single for each Spec-Bench task")
    parser.add_argument("--draft-head", metavar="DIR")
    parser.add_argument("--delayed", action="store_true", help="also with delayed sampling")
    parser.add_argument("--head-alone", action="store_true", help="also without prompt lookup")
    parser.add_argument(
        "--ttft", type=whole(0), default=0, metavar="N", help="prompts for TTFT alone"
    )
    args = parser.parse_args()
    ours = contestants(args)
    print(f"\nThe tree's costs: {ours[0].engine._runner.costs}")
    if args.single:
        tasks = load_tasks(args.dataset, args.prompt_column, args.single, args.by_task)
        for task, prompts in tasks.items():
            single_stream(args, ours, task, make_jobs(prompts, **race.engine_options(args)))
    if args.offline:
        offline(args, ours, race.load_jobs(args, args.offline))
    if args.ttft:
        first_tokens(args, ours, load_prompts(args.dataset, args.prompt_column, args.ttft))


if __name__ == "__main__":
    main()
