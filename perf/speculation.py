"""What the draft head and delayed sampling buy, against plain decoding and llama.cpp."""

import argparse
from contextlib import ExitStack

from harness.speculation import DraftTally
from perf import race
from perf.contestants import Ours
from perf.workload import Job, load_prompts, make_jobs


def acceptance(ours: Ours) -> str:
    tally = DraftTally()
    for end in ours.ends:
        tally.add(end, len(end.token_ids))
    return str(tally.summary(ours.engine.speculative_steps))


def contestants(args: argparse.Namespace, steps: int | None, name: str) -> list[Ours]:
    """The first speculates."""
    return [
        Ours(
            f"{label}{', delayed sampling' if delayed else ''}",
            **race.engine_options(args),
            draft_head=args.draft_head,
            speculative_steps=drafts,
            delayed_sampling=delayed,
        )
        for delayed in ((False, True) if args.delayed else (False,))
        for label, drafts in ((name, steps), ("plain", 0))
    ]


def single_stream(args: argparse.Namespace, jobs: list[Job]) -> None:
    ours = contestants(args, args.steps, f"K = {args.steps}")
    if args.head_alone:
        head = {"draft_head": args.draft_head, "speculative_steps": args.steps}
        ours.insert(1, Ours("head alone", **race.engine_options(args), **head, prompt_lookup=False))
    with ExitStack() as stack:
        results = race.race_alone([*ours, *race.llama_variants(args, jobs, [1], stack)], jobs)
    best = results[ours[0].name]
    race.print_heading("Single stream", jobs, args.threads)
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
    del ours[0].ends[0]  # the warm-up
    print(f"\n{ours[0].name}: {acceptance(ours[0])}")


def offline(args: argparse.Namespace, jobs: list[Job]) -> None:
    ours = contestants(args, None, "default")
    rates = race.race_together(ours, jobs, args.rounds)
    race.print_heading("Offline", jobs, args.threads)
    race.print_rates(rates, ours[0].name)


def main() -> None:
    parser = race.common_flags(__doc__)
    parser.add_argument("--steps", type=int, default=3, metavar="K")
    parser.add_argument("--draft-head", metavar="DIR")
    parser.add_argument("--delayed", action="store_true", help="also with delayed sampling")
    parser.add_argument("--head-alone", action="store_true", help="also without prompt lookup")
    args = parser.parse_args()
    prompts = load_prompts(args.dataset, args.prompt_column, max(args.single, args.offline))
    jobs = make_jobs(prompts, **race.engine_options(args))
    if args.single:
        single_stream(args, jobs[: args.single])
    if args.offline:
        offline(args, jobs[: args.offline])


if __name__ == "__main__":
    main()
