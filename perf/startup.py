"""Time `--help`, and the way from `run` to LoadGen's first query, with warm caches.

python -m perf.startup [--rounds 3] [FLAGS OF run]

`--only bench` times `bench` against the paced server instead.

Each run is stopped at its first row. That row tells how long after the first query its reply
ended, and it is seen no sooner than that, so the figure errs a little on the long side.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from loadgen_harness.flags import whole
from loadgen_harness.folder import REQUESTS
from perf.paced import TOKENIZER, paced_server

_HARNESS = str(Path(sys.executable).with_name("loadgen-harness"))
_POLL_S = 0.01
_HELPS_PER_ROUND = 2
# As in the harness, transformers is kept from importing torch.
_TOKENIZER_IMPORT = (
    "import sys; sys.modules['torch'] = None; from transformers import AutoTokenizer"
)


def to_exit(*command: str) -> float:
    start = time.monotonic()
    subprocess.run(command, capture_output=True, check=True)
    return time.monotonic() - start


def to_first_query(flags: Sequence[str]) -> float:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        command = [_HARNESS, *flags, "--output-dir", scratch]
        start = time.monotonic()
        with subprocess.Popen(command, stdout=output, stderr=output) as run:
            try:
                while (row := first_row(Path(scratch))) is None and run.poll() is None:
                    time.sleep(_POLL_S)
                seen = time.monotonic()
            finally:
                run.terminate()
        if row is None:
            output.seek(0)
            sys.exit(f"error: the run ended before any reply:\n{output.read()}")
    return seen - row["done_s"] - start


def first_row(folder: Path) -> dict[str, float] | None:
    for rows in folder.rglob(REQUESTS):
        line, is_whole, _ = rows.read_text().partition("\n")
        if is_whole:
            return dict(json.loads(line))
    return None


def commands() -> list[str]:
    listing = subprocess.check_output([_HARNESS, "--help"], text=True)
    return re.findall(r"^ {4}([a-z-]+)\s", listing, re.MULTILINE)


def show(contestants: dict[str, Callable[[], float]], rounds: int) -> None:
    """Time the contestants in turns, so that drift affects all alike. The first is the peer."""
    turns = [[timer() for timer in contestants.values()] for _ in range(rounds)]
    timings = dict(zip(contestants, zip(*turns, strict=True), strict=True))
    peer = median(next(iter(timings.values())))
    print("\n| | Median s | Range | Times the first row |\n|---|---|---|---|")
    for name, each in timings.items():
        middle = median(each)
        print(
            f"| {name} | {middle:.2f} | {min(each):.2f} to {max(each):.2f} | {middle / peer:.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=whole(1), default=3, metavar="N", help="for their median")
    parser.add_argument("--only", choices=("help", "run", "bench"))
    args, flags = parser.parse_known_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Bytecode is one of the caches.
    python = partial(to_exit, sys.executable, "-c")

    if args.only in (None, "help"):
        helps = [["--help"], *([command, "--help"] for command in commands())]
        timers = {f"`{' '.join(words)}`": partial(to_exit, _HARNESS, *words) for words in helps}
        show(
            {"`python -c pass`": partial(python, "pass"), **timers}, _HELPS_PER_ROUND * args.rounds
        )
    if args.only == "help":
        return
    with paced_server(ttft_ms=1, tokens=2) as server:
        command = "bench" if args.only == "bench" else "run"
        run = f"`{' '.join([command, *flags])}`, to its first query"
        target = f"--url={server.url} --tokenizer={TOKENIZER} --isl=64 --osl=2 --duration=60"
        flags = [command, *(target.split() if command == "bench" else ()), *flags]
        to_first_query(flags)  # to warm the caches
        peer = "Importing transformers' `AutoTokenizer`"
        timers = {peer: partial(python, _TOKENIZER_IMPORT), run: partial(to_first_query, flags)}
        show({**timers}, args.rounds)


if __name__ == "__main__":
    main()
