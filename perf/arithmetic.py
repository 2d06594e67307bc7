"""Prefill and Offline in each arithmetic, against the best setting of each peer.

Give the peers weights of the same size as those of --modes.
"""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median

from loadgen_harness.flags import whole
from perf import race
from perf.contestants import MODES, Contestant, Ours
from perf.workload import WorkItem

_CLOSE = 0.7
"""A peer that stays below this share of the best peer's Offline rate gets only two rounds."""


def random_jobs(count: int, prompt_tokens: int, new_tokens: int) -> list[WorkItem]:
    draw = random.Random(prompt_tokens)
    prompts = (draw.choices(range(100, 10_000), k=prompt_tokens) for _ in range(count))
    return [WorkItem(prompt, new_tokens, is_forced=True) for prompt in prompts]


def print_against_best(rates: dict[str, list[float]], peers: Sequence[Contestant]) -> None:
    best = max((median(rates[peer.name]) for peer in peers), default=None)
    race.print_table(
        ["", "Tokens/s", "Range", "Passes", "Times the best peer"],
        (
            [
                name,
                f"{median(own):,.0f}",
                f"{min(own):,.0f} to {max(own):,.0f}",
                str(len(own)),
                f"{median(own) / best:.2f}x" if best else "",
            ]
            for name, own in rates.items()
        ),
    )


def prefill(ours: list[Ours], peers: list[Contestant], jobs: list[WorkItem]) -> None:
    """The first job is not counted: OpenVINO compiles kernels for each new shape."""
    results = race.race_alone([*ours, *peers], jobs)
    rates = {
        name: [len(jobs[0].prompt) / timing.first_token_s for timing in result.timings[1:]]
        for name, result in results.items()
    }
    print_against_best(rates, peers)


def offline(
    ours: list[Ours], settings: list[list[Contestant]], jobs: list[WorkItem], rounds: int
) -> None:
    """Pick the fastest of each list in `settings` in a short trial, then time those and ours."""
    short = [WorkItem(j.prompt[: len(j.prompt) // 4], -(-j.new_tokens // 4), True) for j in jobs]
    trial = race.race_together([each for own in settings for each in own], short, 1)
    peers = [max(own, key=lambda each: trial[each.name]) for own in settings if own]
    running: list[Contestant] = [*ours, *peers]
    rates: dict[str, list[float]] = {each.name: [] for each in running}
    for turn in range(rounds):
        for name, rate in race.race_together(running, jobs, 1).items():
            rates[name].append(rate)
        best = max((median(rates[peer.name]) for peer in peers), default=0)
        least = _CLOSE * best if turn else 0
        running = [each for each in running[::-1] if each in ours or max(rates[each.name]) >= least]
    print_against_best(rates, peers)


def main() -> None:
    parser = race.model_flags(__doc__)
    add = parser.add_argument
    add("--modes", nargs="+", choices=MODES, default=list(MODES))
    add("--rounds", type=whole(1), default=3, metavar="N")
    add("--prefill", type=whole(1), default=512, metavar="TOKENS")
    add("--offline", type=whole(4), nargs=3, default=[32, 100, 64], metavar=("N", "IN", "OUT"))
    args = parser.parse_args()
    alone, together = random_jobs(1 + args.rounds, args.prefill, 1), random_jobs(*args.offline)
    options = {"model": args.model, "threads": args.threads, "speculative_steps": 0}
    ours = [Ours(f"ours, {mode}", **options, **MODES[mode]) for mode in args.modes]
    with ExitStack() as stack:
        openvino = race.openvino_variants(args, stack)
        with ExitStack() as servers:
            race.print_heading(f"Prefill of {args.model}", alone[1:], args.threads)
            prefill(ours, [*race.llama_variants(args, alone, [1], servers), *openvino], alone)
        llamas = race.llama_variants(
            args, together, [len(together)], stack, ["-fa on --kv-unified"]
        )
        race.print_heading(f"Offline of {args.model}", together, args.threads)
        offline(ours, [llamas, *([each] for each in openvino)], together, args.rounds)


if __name__ == "__main__":
    main()
