"""Plain decoding against llama.cpp, OpenVINO, transformers and the memory's bandwidth."""

import argparse
from contextlib import ExitStack

from loadgen_harness.flags import whole
from mtp_engine.checkpoint import Tensors, locate
from mtp_engine.cpu.weights import int8_bytes
from perf import race
from perf.bandwidth import MemoryLimit
from perf.contestants import Ours, Transformers
from perf.workload import WorkItem


def single_stream(args: argparse.Namespace, ours: Ours, jobs: list[WorkItem]) -> None:
    weights = Tensors.open(locate(args.model)).file_bytes()
    if args.quantization != "none":
        weights = int8_bytes(weights // 2)
    with ExitStack() as stack:
        peers = race.llama_variants(args, jobs, [1], stack)
        peers += race.openvino_variants(args, stack)
        peers += [Transformers(args.model, dtype, 1, args.threads) for dtype in args.dtypes]
        results = race.race_alone([MemoryLimit(weights, args.threads), ours, *peers], jobs)
    limit, rate = results.pop(MemoryLimit.name).decode_rate, results[ours.name].decode_rate

    race.print_heading("Single stream", jobs, args.threads)
    race.print_table(
        ["", "Decode tokens/s", "Ratio of ours", "Mean TTFT, ms"],
        (
            [name, f"{r.decode_rate:.1f}", f"{rate / r.decode_rate:.2f}x", f"{r.ttft_ms:.0f}"]
            for name, r in results.items()
        ),
    )
    print(
        f"\nReading {weights / 1e6:.0f} MB of weights at {limit * weights / 1e9:.1f} GB/s allows "
        f"{limit:.1f} tokens/s. We reach {rate / limit:.0%} of that."
    )


def offline(args: argparse.Namespace, ours: Ours, jobs: list[WorkItem]) -> None:
    with ExitStack() as stack:
        peers = race.llama_variants(args, jobs, args.slots, stack, ["-fa on --kv-unified"])
        peers += race.openvino_variants(args, stack)
        for dtype in args.dtypes:
            peers += [Transformers(args.model, dtype, slots, args.threads) for slots in args.slots]
        race.print_heading("Offline, one pass each", jobs, args.threads)
        rates = race.race_together([ours, *peers], jobs, 1)
        race.print_rates(rates, ours.name)
        if args.rounds > 1:
            finalists = sorted(peers, key=lambda peer: rates[peer.name])[-2:]
            race.print_heading(f"Offline, medians of {args.rounds} passes", jobs, args.threads)
            race.print_rates(race.race_together([ours, *finalists], jobs, args.rounds), ours.name)


def main() -> None:
    parser = race.common_flags(__doc__)
    parser.add_argument(
        "--slots", type=whole(1), nargs="+", default=[32, 64], help="the peers' batch sizes"
    )
    parser.add_argument(
        "--dtypes", nargs="*", default=["float32", "bfloat16"], help="for transformers"
    )
    args = parser.parse_args()
    ours = Ours("ours", **race.engine_options(args), speculative_steps=0)
    if args.single:
        single_stream(args, ours, race.load_jobs(args, args.single))
    if args.offline:
        offline(args, ours, race.load_jobs(args, args.offline))


if __name__ == "__main__":
    main()
