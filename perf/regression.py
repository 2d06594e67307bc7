"""Does `compare --fail-on-regression` pass equal runs, and flag each kind of regression?

Against paced servers. Each equal run is the baseline of every other run, so pairs share runs.
A slow tail is one server in a fleet of five with three times the TTFT. That run also misses the
TTFT limit, which is checked with a threshold too high for any metric to reach.
"""

import argparse
import io
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from itertools import permutations, product
from pathlib import Path

from harness.cli.commands import execute
from loadgen_harness.flags import PositiveOrZero, argument_type, whole
from perf.paced import TOKENIZER, paced_server
from perf.runs import harness

_TTFT_MS, _TPOT_MS, _SLOWDOWN, _TAIL = 80, 10, 1.2, 3
_FLEET = 5
_OUT_OF_REACH = 10_000
_LIMIT = "--ttft-limit-ms=200"
_SERVER = f"run --scenario=Server {_LIMIT}"
_SHAPES = {
    "Offline": "run --scenario=Offline --samples=128 --min-queries=128 --max-concurrency=32",
    "SingleStream, 20": "run --scenario=SingleStream --samples=20 --min-queries=20",
    "Server, 40": f"{_SERVER} --target-qps=25 --min-queries=40 --samples=20",
    "Server, 460": f"{_SERVER} --target-qps=160 --min-queries=460 --samples=23",
    "sweep": f"sweep --concurrency=1,8 --samples=8 {_LIMIT}",
    "sweep, 3 repeats": f"sweep --concurrency=1,8 --samples=8 --repeats=3 {_LIMIT}",
}


def make_run(command: str, folder: Path, pace: float = 1, tail: float = 1) -> Path:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(
                paced_server(ttft_ms=own * pace * _TTFT_MS, tpot_ms=pace * _TPOT_MS, tokens=8)
            )
            for own in (*[1] * (_FLEET - 1), tail)
        ]
        urls = (f"--url={server.url}" for server in servers)
        fixed = f"--tokenizer={TOKENIZER}", "--min-duration=0", f"--output-dir={folder}"
        harness(*command.split(), *urls, *fixed, allowed=(0, 1))  # A short run is invalid.
    return folder


def is_flagged(base: Path, other: Path, percent: float) -> bool:
    with redirect_stdout(io.StringIO()):
        status = execute(["compare", str(base), str(other), f"--fail-on-regression={percent}"])
    if status > 1:
        sys.exit(status)
    return status == 1


def measure(command: str, root: Path, runs: int, percent: float) -> list[list[bool]]:
    """Return the verdicts on the pairs of each column."""
    equal = [make_run(command, root / f"equal-{number}") for number in range(runs)]
    slow = [make_run(command, root / "slow", pace=_SLOWDOWN)]
    tail = [] if "Offline" in command else [make_run(command, root / "tail", tail=_TAIL)]
    return [
        [is_flagged(base, other, threshold) for base, other in pairs]
        for pairs, threshold in (
            (permutations(equal, 2), percent),
            (product(equal, slow), percent),
            (product(equal, tail), percent),
            (product(equal, tail if _LIMIT in command else []), _OUT_OF_REACH),
        )
    ]


def print_row(name: str, verdicts: list[list[bool]]) -> None:
    cells = (f"{sum(own)} of {len(own)}" if own else "-" for own in verdicts)
    print(f"{name:<18}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=whole(1), default=4, metavar="N", help="of equal settings")
    parser.add_argument(
        "--percent", type=argument_type(PositiveOrZero), default=5, help="for --fail-on-regression"
    )
    parser.add_argument("--only", choices=_SHAPES, help="one row of the table")
    args = parser.parse_args()

    print(f"Each of {args.runs} equal runs is the baseline of every other run in its row.")
    columns = ("equal", "20% slower", "3x tail", "missed limit")
    print(f"{'pairs flagged':<18}" + "".join(f"{name:>14}" for name in columns))
    totals: list[list[bool]] = [[] for _ in columns]
    for name in [args.only] if args.only else _SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            verdicts = measure(_SHAPES[name], Path(scratch), args.runs, args.percent)
        print_row(name, verdicts)
        totals = [before + own for before, own in zip(totals, verdicts, strict=True)]
    print_row("all", totals)


if __name__ == "__main__":
    main()
