"""What HTTP costs: Offline through `run --url` to `serve`, against the local backend, in turns."""

import argparse
import sys
from statistics import median

from loadgen_harness.flags import whole
from mtp_engine import host
from perf.race import print_table
from perf.runs import run
from perf.served import Served


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `run`.")
    parser.add_argument("--samples", type=whole(1), default=96)
    parser.add_argument("--rounds", type=whole(1), default=3)
    parser.add_argument("--threads", type=whole(1), default=host.usable_cores())
    args, flags = parser.parse_known_args()
    threads = f"--threads={args.threads}"
    with Served(threads) as server:  # It takes no CPU while it is idle.
        ways = {"local backend": [threads], "run --url": [f"--url={server.url}"]}
        rates: dict[str, list[float]] = {name: [] for name in ways}
        work = set()
        for turn in range(args.rounds):
            for name in reversed(ways) if turn % 2 else ways:
                result = run("--min-duration=0", f"--samples={args.samples}", *flags, *ways[name])
                rate, tokens = result["tokens_per_s"], result["tokens"]["output"]
                rates[name].append(rate)
                work.add(tokens)
                print(f"{name}: {rate:.1f} tokens/s, {tokens} tokens", file=sys.stderr)
    rows = []
    for name, own in rates.items():
        shares = [rate / local for rate, local in zip(own, rates["local backend"], strict=True)]
        spread = f"{min(shares):.1%} to {max(shares):.1%}"
        rows.append([name, f"{median(own):.0f}", f"{median(shares):.1%}", spread])
    print_table(["", "Median tokens/s", "Median share of local", "Over the rounds"], rows)
    if len(work) > 1:
        sys.exit(f"the runs did different work: {sorted(work)} tokens")


if __name__ == "__main__":
    main()
