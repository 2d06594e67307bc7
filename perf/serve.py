"""What HTTP costs: Offline through `run --url` to `serve`, against the local backend, in turns."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from mtp_engine import host
from perf.race import print_table
from perf.served import Served


def offline(flags: list[str]) -> tuple[float, int]:
    """LoadGen's tokens a second, and the output tokens."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "harness", "run", "--min-duration=0", *flags]
        done = subprocess.run(
            [*command, f"--output-dir={folder}/run"],
            env=os.environ | {"NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"the run ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
        result = json.loads(Path(folder, "run/result.json").read_text())
    return result["tokens_per_s"], result["tokens"]["output"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `run`.")
    parser.add_argument("--samples", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    parser.add_argument("--every-token", action="store_true", help="also with an event a step")
    args, flags = parser.parse_known_args()
    threads = f"--threads={args.threads}"
    with Served(threads) as server:  # It takes no CPU while it is idle.
        ways = {"local backend": [threads], "run --url": [f"--url={server.url}"]}
        if args.every_token:
            ways["an event a step"] = [*ways["run --url"], '--extra-body={"stream_interval": 1}']
        rates: dict[str, list[float]] = {name: [] for name in ways}
        work = set()
        for turn in range(args.rounds):
            for name in reversed(ways) if turn % 2 else ways:
                rate, tokens = offline([f"--samples={args.samples}", *flags, *ways[name]])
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
