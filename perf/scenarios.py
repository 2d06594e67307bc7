"""The default benchmark in each of its scenarios."""

import argparse

from perf.race import print_table
from perf.runs import run
from perf.workload import BENCHMARK


def row(scenario: str, flags: list[str]) -> list[str]:
    result = run(f"--scenario={scenario}", *flags, allowed=(0, 1))
    rates = f"{result['requests_per_s']:.2f}", f"{result['tokens_per_s']:.1f}"
    tails = (f"{result[name]['p99']:,.0f}" for name in ("ttft_ms", "tpot_ms"))
    return [scenario, result["status"], *rates, *tails, f"{result['duration_s']:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `run`.")
    parser.add_argument("--scenarios", nargs="+", default=list(BENCHMARK.scenarios), metavar="NAME")
    args, flags = parser.parse_known_args()
    print_table(
        ["Scenario", "Status", "Requests/s", "Tokens/s", "p99 TTFT, ms", "p99 TPOT, ms", "Seconds"],
        [row(scenario, flags) for scenario in args.scenarios],
    )


if __name__ == "__main__":
    main()
