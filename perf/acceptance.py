"""Tokens per step of a draft tree and of a chain, for one stream. Nothing is timed."""

import argparse
from dataclasses import replace

from harness.results.speculation import DraftTally
from loadgen_harness.flags import whole
from loadgen_harness.spec import QUANTIZATIONS
from mtp_engine import Completion, Engine, EngineConfig
from mtp_engine.runner import PassCosts
from mtp_engine.tree import DEFAULT_NODES
from perf.race import print_table
from perf.workload import BENCHMARK, GREEDY, load_tasks

_VARIANTS = {
    "tree": "Tree, with prompt lookup",
    "tree-head": "Tree, head alone",
    "chain": "Chain, with prompt lookup",
    "chain-head": "Chain, head alone",
}
_HEAD_COST = 0.04


def describe(ends: list[Completion]) -> list[str]:
    """Return tokens per step, drafts per step, and acceptance at the first positions."""
    tally = DraftTally()
    for end in ends:
        tally.add(end, len(end.token_ids))
    summary = tally.summary(steps=max(1, *(len(end.drafted) for end in ends)))
    if summary is None or not summary.decode_steps:
        return ["-"] * 3
    drafts = sum(end.drafted_tokens for end in ends) / summary.decode_steps
    by_position = ", ".join(f"{share:.0%}" for share in summary.acceptance_by_position[:4])
    return [f"{summary.tokens_per_step:.2f}", f"{drafts:.1f}", by_position]


def measure(args: argparse.Namespace, variant: str, tasks: dict[str, list[list[int]]]) -> None:
    config = EngineConfig(
        runner="cpu",
        threads=args.threads,
        quantization=args.quantization,
        dtype=args.dtype,
        draft_head=args.draft_head,
        prompt_lookup=not variant.endswith("head"),
    )
    if variant.startswith("tree"):  # a tree's shape depends on the batch
        config = replace(config, draft_tree=args.draft_tree, max_batch_size=1)
    else:
        config = replace(config, speculative_steps=args.steps)
    with Engine(BENCHMARK.model, config) as engine:
        runner = engine._runner
        if runner.costs and args.row_cost is not None:
            rows = 1 + args.draft_tree
            runner.costs = PassCosts([1, rows], [1, 1 + (rows - 1) * args.row_cost], _HEAD_COST)
        shape = f"N = {args.draft_tree}; {runner.costs}" if runner.costs else f"K = {args.steps}"
        print(f"\n{_VARIANTS[variant]} ({shape})\n")
        print_table(
            ["", "Prompts", "Tokens per step", "Drafts per step", "Acceptance by position"],
            (
                [name, str(len(prompts)), *describe(engine.generate(prompts, GREEDY))]
                for name, prompts in tasks.items()
            ),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--dataset", default=BENCHMARK.dataset, metavar="FILE")
    add("--by-task", action="store_true", help="report each task of Spec-Bench")
    add("--prompts", type=whole(1), default=80, metavar="N", help="of each task")
    add("--variants", nargs="+", choices=_VARIANTS, default=list(_VARIANTS))
    add("--steps", type=whole(1), default=3, metavar="K", help="of the chain")
    add("--draft-tree", type=whole(1), default=DEFAULT_NODES, metavar="N")
    add("--row-cost", type=float, metavar="SHARE", help="of a one-row pass (default: measured)")
    add("--draft-head", metavar="DIR")
    add("--quantization", choices=QUANTIZATIONS, default="none")
    add("--dtype", choices=("float32", "bfloat16"))
    add("--threads", type=whole(1))
    args = parser.parse_args()
    tasks = load_tasks(args.dataset, None, args.prompts, args.by_task)
    for variant in args.variants:
        measure(args, variant, tasks)


if __name__ == "__main__":
    main()
